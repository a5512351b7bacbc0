"""Whether the hosts can reach each other at the addresses that gloo will give out."""

import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gradwire.cli.doctor.addresses import is_loopback
from gradwire.cli.doctor.cards import Card, by_host, group_by, ranks_of
from gradwire.cli.doctor.problems import Problem, name_ranks
from gradwire.cli.doctor.roll_call import RollCall

_VARIABLE = "GLOO_SOCKET_IFNAME"
_CALL_SECONDS = 5.0
CURE = (
    f"Set {_VARIABLE} on each host to an interface that the other hosts can reach "
    "(`ip -brief address` lists them), and let all TCP ports through any firewall between them."
)


def check(roll: RollCall, own: Card, seconds: float, deadline: float) -> list[Problem]:
    """All ranks call it and get the same. Each one's probe must be listening until it returns."""
    cards = roll.cards
    several_hosts = len(by_host(cards)) > 1
    hidden = [card for card in cards if several_hosts and is_loopback(card["address"])]
    failed = {} if hidden else _call_other_hosts(cards, own, min(seconds / 2, _CALL_SECONDS))
    found = roll.share("interfaces", {"unknown": _unknown_interface(), "failed": failed}, deadline)

    problems = []
    for text, group in group_by(cards, lambda card: found[card["rank"]]["unknown"]).items():
        if text:
            what = f"On {name_ranks(ranks_of(group))}, {text}."
            cure = f"Set {_VARIABLE} to the full name of one of those, or unset it."
            problems.append(Problem("unknown_interface", what, cure))
    if hidden and not problems:
        what = (
            f"The ranks are on several hosts, but on {name_ranks(ranks_of(hidden))} gloo would "
            f"listen on loopback ({hidden[0]['address']}), which no other host can reach. It takes "
            f"the address of {_VARIABLE}, or else the one that the host's name resolves to."
        )
        problems.append(Problem("unreachable_interface", what, CURE))
    for card in cards:
        key = card["id"]
        errors = {
            rank: each["failed"][key] for rank, each in enumerate(found) if key in each["failed"]
        }
        if errors:
            what = (
                f"On {card['host']}, rank {card['rank']} would listen at {card['address']}, which "
                f"{name_ranks(errors)} cannot reach: {', '.join(sorted(set(errors.values())))}."
            )
            problems.append(Problem("unreachable_interface", what, CURE))
    return problems


def _unknown_interface() -> str:
    present = [name for _, name in socket.if_nameindex()]
    for name in filter(None, os.environ.get(_VARIABLE, "").split(",")):
        if name not in present:
            return f"{_VARIABLE} names {name!r}, but the interfaces are {', '.join(present)}"
    return ""


def _call_other_hosts(cards: Sequence[Card], own: Card, seconds: float) -> dict[str, str]:
    """The errors by card. One rank of each address calls one rank of each other."""
    groups = group_by(cards, lambda card: (card["host_key"], card["address"]))
    speakers = [group[0] for group in groups.values()]
    if own not in speakers:
        return {}
    others = [card for card in speakers if card["host_key"] != own["host_key"]]

    def call(card: Card) -> str:
        try:
            socket.create_connection((card["address"], card["port"]), seconds).close()
        except OSError as error:
            return error.strerror or "no answer"
        return ""

    with ThreadPoolExecutor(max_workers=256) as pool:
        errors = zip(others, pool.map(call, others), strict=True)
        return {card["id"]: error for card, error in errors if error}
