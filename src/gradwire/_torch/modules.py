"""Modules and the nested values that they take and return."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

BatchNorm = nn.modules.batchnorm._BatchNorm


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with `function` applied to its tensors; `value` itself if that changes none."""
    leaves, structure = _pytree.tree_flatten(value)
    mapped = [_map_leaf(function, leaf) for leaf in leaves]
    if all(new is old for new, old in zip(mapped, leaves, strict=True)):
        return value
    return _pytree.tree_unflatten(mapped, structure)


def _map_leaf(function: Callable[[torch.Tensor], torch.Tensor], leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return function(leaf)
    if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
        return leaf
    fields = {each.name: getattr(leaf, each.name, None) for each in dataclasses.fields(leaf)}
    if (mapped := map_tensors(function, fields)) is fields:
        return leaf
    changed = copy.copy(leaf)
    for name, value in mapped.items():
        object.__setattr__(changed, name, value)
    return changed


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def initialiser(module: nn.Module) -> Callable[[], None] | None:
    """The method by which PyTorch's own layers draw their initial values."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def lerp_each(targets: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """`lerp_` for many tensors, in few launches on a GPU."""
    if targets:
        torch._foreach_lerp_(targets, ends, weight)
