"""Flags between processes, and waiting for them without burning a core.

Every flag is sequentially consistent: data written before a flag is visible to whoever has read
the flag, and a rank that goes to sleep cannot miss the rank that wakes it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gradwire._native.jit import inline
from gradwire.transport.shm.layout import (
    ASLEEP,
    CONTROL,
    CONTROL_AT,
    FUTEX,
    NAP_SECONDS,
    RANK,
    YIELDS,
)

_WORD = ir.IntType(64).as_pointer()
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 5))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


def _load(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], _WORD), "seq_cst", 8)

    return types.int64(types.int64), emit


def _store(typing_context: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(arguments[1], builder.inttoptr(arguments[0], _WORD), "seq_cst", 8)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


load, store = intrinsic(_load), intrinsic(_store)


@inline
def control(view: Any, rank: int) -> int:
    return view[CONTROL_AT] + rank * CONTROL


@inline
def wake(view: Any, rank: int) -> None:
    """Call this after changing something that `rank` may be waiting for."""
    asleep = control(view, rank) + ASLEEP
    if load(asleep):
        store(asleep, 0)
        _syscall(view[FUTEX], asleep, _FUTEX_WAKE, 1, 0)


@inline
def pause(view: Any, turns: int) -> bool:
    """One turn of a wait loop that has found nothing `turns` times.

    At first it offers the core to other ranks. Later it announces sleep, lets the caller look once
    more, and sleeps. True means that a nap passed or a signal came: time to return to Python.
    """
    if turns < view[YIELDS]:
        _sched_yield()
        return False
    asleep = control(view, view[RANK]) + ASLEEP
    if not load(asleep):
        store(asleep, 1)
        return False
    _syscall(view[FUTEX], asleep, _FUTEX_WAIT, 1, view.ctypes.data + 8 * NAP_SECONDS)
    return load(asleep) != 0
