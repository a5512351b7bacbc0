"""Which compression the timings speak for."""

from dataclasses import dataclass

# Compression adds noise to gradients, so it has to win by more than a timing's own noise.
CLEARLY_FASTER = 1.5
WORTH_FEWER_BITS = 1.25


@dataclass(frozen=True)
class Advice:
    compression: str | None
    reason: str


def advise(exact: float, eight: float, four: float) -> Advice:
    """From the seconds that an exact, an 8-bit and a 4-bit all-reduce take."""
    speeds = (
        f"The 8-bit all-reduce ran at {exact / eight:.2f}x the speed of the exact one, and the "
        f"4-bit at {exact / four:.2f}x."
    )
    eight_wins, four_wins = (exact >= CLEARLY_FASTER * seconds for seconds in (eight, four))
    if eight_wins and eight < WORTH_FEWER_BITS * four:
        return Advice("8bit", f"{speeds} Going down to 4 bits would add error for little gain.")
    if four_wins:
        return Advice("4bit", f"{speeds} The link is the bottleneck, so fewer bytes save time.")
    return Advice(None, f"{speeds} Below {CLEARLY_FASTER}x, compression is not worth its error.")
