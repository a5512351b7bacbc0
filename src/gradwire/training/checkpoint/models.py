"""Models in a checkpoint: their state dicts under plain keys, and their compression state."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradwire._torch.ddp import without_compiler
from gradwire._torch.replicas import managed_parameters
from gradwire.parallel.unwrap import bare, plain_keys, shardings
from gradwire.training.checkpoint import values
from gradwire.training.checkpoint.matching import Matching
from gradwire.training.checkpoint.values import Stored, StoredSparse

_COMPRESSION = "_gradwire_state"


def replicated_parameters(things: Mapping[str, Any]) -> set[torch.Tensor]:
    """Those that DDP keeps equal on all ranks."""
    return {
        parameter
        for model in things.values()
        if isinstance(model, nn.Module)
        for each in model.modules()
        if isinstance(each, DistributedDataParallel)
        and each.process_group.size() == torch.distributed.get_world_size()
        for parameter in managed_parameters(each)
    }


def capture(model: nn.Module, replicated: set[torch.Tensor]) -> tuple[dict[str, Any], list[Any]]:
    """Also returns the tensors that are equal on all ranks."""
    model = bare(model)
    shardings(model)
    state, originals = model.state_dict(), model.state_dict(keep_vars=True)
    result, alike = {}, []
    tied: dict[int, Any] = {}
    for key, plain in plain_keys(model, state).items():
        result[plain] = value = state[key]
        if isinstance(original := originals.get(key), nn.Parameter):
            result[plain] = tied.setdefault(id(original), value)
            if original in replicated:
                alike.append(value)
    return result, alike


def prepare(name: str, model: nn.Module, saved: Any, matching: Matching) -> Callable[[], object]:
    model = bare(model)
    shardings(model)
    state = model.state_dict()  # It carries the versions that modules read as they load.
    keys = plain_keys(model, state)
    matching.compare_keys(name, saved, dict.fromkeys(keys.values()))
    read: dict[Any, torch.Tensor] = {}
    for key, plain in keys.items():
        own, value = state[key], saved.get(plain)
        if plain not in saved:
            del state[key]
        elif isinstance(own, torch.Tensor) and not plain.endswith("_extra_state"):
            lazy = nn.parameter.is_lazy(own)
            tie = id(value), type(own), None if lazy else own.shape
            if tie not in read:
                reused = matching.reuses(value, own)
                read[tie] = own if reused else matching.tensor(f"{name}/{plain}", value, own)
            state[key] = read[tie]
        else:
            state[key] = matching.reader.read_all(value)
    return partial(model.load_state_dict, state, strict=False)


def capture_compression(model: nn.Module) -> dict[str, Any] | None:
    holder = vars(without_compiler(model)).get(_COMPRESSION)
    return None if holder is None else {"verb": _verb(model), "state": holder.state_dict()}


def prepare_compression(
    entry: str, model: nn.Module, matching: Matching
) -> tuple[Any, dict[str, Any]] | None:
    """The holder of the model's compression state, and what it is to load."""
    holder = vars(without_compiler(model)).get(_COMPRESSION)
    if holder is None or entry not in matching.reader.entries:
        return None
    saved = matching.saved(entry)
    if saved is None:
        return None
    if matching.same_size and saved["verb"] == _verb(model):
        return holder, matching.reader.read_all(saved["state"])
    first = matching.reader.value(entry)
    return None if first is None else (holder, _without_tensors(first["state"]))


def _verb(model: nn.Module) -> str:
    return "shard" if shardings(model) else "replicate"


def _without_tensors(state: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: _without_tensors(each) if isinstance(each, dict) else each
        for key, each in state.items()
        if isinstance(each, dict) or not values.leaves(each, Stored | StoredSparse)
    }
