"""The demo's data: Python's own reference manual, as bytes."""

import torch


def load_windows(context: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Training and held-out rows of ``context + 1`` ASCII codes, from different paragraphs."""
    from pydoc_data.topics import topics

    # Many topics quote others whole. Left in, the repeats would leak into the held-out text.
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split())
        for _, text in sorted(topics.items())
        for paragraph in text.split("\n\n")
    )
    train = "\n".join(text for number, text in enumerate(paragraphs) if number % 10)
    held_out = "\n".join(list(paragraphs)[::10])
    return _codes(train).unfold(0, context + 1, 1), _codes(held_out).unfold(0, context + 1, context)


def _codes(text: str) -> torch.Tensor:
    return torch.tensor(list(text.encode("ascii", "replace")))
