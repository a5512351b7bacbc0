"""What hooks and wrappers leave on a module."""

from torch import nn


def drop_backward_hooks(module: nn.Module) -> None:
    module._backward_hooks.clear()
    module._backward_pre_hooks.clear()


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP gathers this module's weights, even if they are whole at the moment."""
    return bool(vars(module).get("_is_fsdp_managed_module"))
