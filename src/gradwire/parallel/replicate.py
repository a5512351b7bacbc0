"""`replicate`: DistributedDataParallel, reducing through gradwire."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradwire._torch import ddp as ddp_internals
from gradwire.collectives.all_reduce import check_ordered
from gradwire.collectives.compression import Compression, parse
from gradwire.collectives.signature import Signature
from gradwire.parallel.attach import SET_UP, Attachment, gradient_communicator
from gradwire.parallel.classifier import leave_classifiers_alone


class Replicated(ddp_internals.BufferSyncDDP):
    """A DDP model on which the attributes of the wrapped model can be read."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Private names are how PyTorch recognises wrappers, and must describe this one.
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def broadcast_buffers_from(self, buffers: Sequence[torch.Tensor], source: int) -> bool:
        """Through gradwire, this waits out a slow rank and names a dead one."""
        if not all(buffer.is_cpu and buffer.layout is torch.strided for buffer in buffers):
            return False
        comm = gradient_communicator(self.process_group)
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for buffer in buffers:
            by_dtype.setdefault(buffer.dtype, []).append(buffer.detach())
        for dtype, group in by_dtype.items():
            sizes = [buffer.numel() for buffer in group]
            flat = torch.cat([buffer.reshape(-1) for buffer in group])
            signature = _buffer_signature(dtype, len(flat), source)
            comm.run(comm.broadcast, signature, flat.view(torch.uint8), source)
            if comm.rank != source:
                for buffer, part in zip(group, flat.split(sizes), strict=True):
                    buffer.data.copy_(part.view(buffer.shape))
        return True


@lru_cache(maxsize=64)
def _buffer_signature(dtype: torch.dtype, count: int, source: int) -> Signature:
    details = {"dtype": dtype, "elements": count, "source": source}
    return Signature("the broadcast of buffers in forward", details)


def replicate(
    model: nn.Module,
    *,
    compression: Compression | str | None = None,
    ordered: bool | None = None,
    **ddp_kwargs: Any,
) -> DistributedDataParallel:
    """Wraps `model` so that its gradients are averaged over all ranks during backward.

    Args:
        compression: None (exact), `"2bit"` to `"8bit"`, `"bf16"`, `"fp16"` or a `Compression`.
        ordered: whether exact sums must follow rank order. On the CPU they always do.
        ddp_kwargs: passed on to `DistributedDataParallel`.
    """
    mesh = ddp_kwargs.get("device_mesh")
    comm = gradient_communicator(mesh.get_group() if mesh else ddp_kwargs.get("process_group"))
    with comm.checking(SET_UP):
        if not isinstance(model, nn.Module):
            raise TypeError(f"replicate takes a torch.nn.Module, not a {type(model).__name__}.")
        if isinstance(ddp_internals.without_compiler(model), DistributedDataParallel):
            raise ValueError("This model is already wrapped in DDP. Use gw.attach(model).")
        check_ordered(ordered)
        attachment = Attachment(parse(compression), ordered)
    leave_classifiers_alone(model)
    # DDP's constructor overwrites the weights, so anything that can be refused is refused first.
    attachment.agree_on_plan(comm, model, ddp_internals.ignored_names(model))
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) == 1 and (device := devices.pop()).type == "cuda":
        ddp_kwargs.setdefault("device_ids", [device])
    replicated = Replicated(model, **ddp_kwargs)
    attachment.install(replicated, just_built=True)
    return replicated
