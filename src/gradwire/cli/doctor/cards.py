"""What each process tells the others about itself, and where those accounts differ."""

import importlib.metadata
import os
import platform
import secrets
import socket
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypedDict, TypeVar

import numpy
import torch
import torch.distributed as dist

from gradwire.runtime import topology
from gradwire.runtime.launcher import Launch

K = TypeVar("K", bound=Hashable)


class Card(TypedDict):
    """Travels as JSON between ranks that may run different gradwires: only ever add keys."""

    id: str
    rank: int
    size: int
    host: str
    host_key: str
    pid: int
    cores: list[int]
    gpus: int
    address: str
    port: int
    versions: dict[str, str]
    variables: dict[str, str]


def own_card(launch: Launch, probe: socket.socket) -> Card:
    """`probe` listens where gloo would."""
    address, port = probe.getsockname()[:2]
    return Card(
        id=secrets.token_hex(8),
        rank=launch.rank,
        size=launch.size,
        host=socket.gethostname(),
        host_key=topology.host_key(),
        pid=os.getpid(),
        cores=_cores(),
        gpus=torch.cuda.device_count(),
        address=address,
        port=port,
        versions=versions(),
        variables=variables(),
    )


def versions() -> dict[str, str]:
    found = {
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "gradwire": _installed("gradwire"),
        "numba": _installed("numba"),
        "numpy": numpy.__version__,
        "CUDA": torch.version.cuda,
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None,
        "Triton": _installed("triton") or _installed("pytorch-triton"),
    }
    return {name: version for name, version in found.items() if version}


def variables() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("GRADWIRE_") or name == "GLOO_DEVICE_TRANSPORT"
    }


def group_by(cards: Iterable[Card], key: Callable[[Card], K]) -> dict[K, list[Card]]:
    """Groups stand in the order of their first rank."""
    groups: dict[K, list[Card]] = {}
    for card in sorted(cards, key=lambda card: card["rank"]):
        groups.setdefault(key(card), []).append(card)
    return groups


def by_host(cards: Iterable[Card]) -> list[list[Card]]:
    return list(group_by(cards, lambda card: card["host_key"]).values())


def ranks_of(cards: Iterable[Card]) -> list[int]:
    return [card["rank"] for card in cards]


def differences(cards: Sequence[Card]) -> dict[str, list[dict[str, Any]]]:
    """For each version or variable that differs, its values and their ranks. None is absence."""
    facts = {card["id"]: card["versions"] | card["variables"] for card in cards}

    def values(name: str) -> list[dict[str, Any]]:
        groups = group_by(cards, lambda card: facts[card["id"]].get(name))
        return [{"value": value, "ranks": ranks_of(group)} for value, group in groups.items()]

    names = dict.fromkeys(name for each in facts.values() for name in each)
    return {name: found for name in names if len(found := values(name)) > 1}


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
