"""Process groups."""

import os
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist

_BLOCKING_FILES = tuple(
    os.path.join("torch", *parts)
    for parts in (
        ("distributed", "distributed_c10d.py"),
        ("distributed", "utils.py"),
        ("distributed", "algorithms", "join.py"),
        ("nn", "parallel", "distributed.py"),
    )
)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """The key-value store that the members of `group` share."""
    return dist.distributed_c10d._get_process_group_store(group)


def gloo_of(group: dist.ProcessGroup) -> Any:
    """The gloo backend that serves the CPU tensors of `group`, or None."""
    if torch.device("cpu") not in group._device_types:
        return None
    backend = group._get_backend(torch.device("cpu"))
    return backend if isinstance(backend, dist.ProcessGroupGloo) else None


def collectives_started(gloo: Any) -> int:
    """How many collectives this rank has started on a gloo backend."""
    return gloo._get_sequence_number_for_group()


def set_timeout(group: dist.ProcessGroup, timeout: Any) -> None:
    """Changes how long the stock collectives of `group` wait."""
    for device in group._device_types:
        backend = group._get_backend(device)
        if hasattr(backend, "_set_default_timeout"):
            backend._set_default_timeout(timeout)


def wait_for_stock(name: str, work: Any, timeout: Any) -> None:
    """Waits for the stock call `name` in a way that `stock_call_of_main_thread` can see."""
    work.wait(timeout)


def stock_call_of_main_thread() -> str | None:
    """The function of torch.distributed or DDP in which the main thread stands, if any."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is not None and frame.f_code is wait_for_stock.__code__:
        return frame.f_locals["name"]
    if frame is not None and frame.f_code.co_filename.endswith(_BLOCKING_FILES):
        return frame.f_code.co_name
    return None
