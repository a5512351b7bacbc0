"""Groups of neighbouring ranks."""

from numbers import Integral

import torch.distributed as dist

from gradwire.runtime import session


def check_group_size(group_size: object) -> int:
    """`group_size`, or the world's size for None."""
    world = dist.get_world_size()
    if group_size is None:
        return world
    divisors = [size for size in range(1, world + 1) if world % size == 0]
    if isinstance(group_size, bool) or not isinstance(group_size, Integral):
        problem = "is not a whole number"
    elif group_size not in divisors:
        problem = f"does not divide the world's {world} ranks"
    else:
        return int(group_size)
    raise ValueError(f"group_size={group_size!r} {problem}. Use None or one of {divisors}.")


def neighbourhood(size: int) -> dist.ProcessGroup | None:
    """This rank's run of `size` consecutive ranks. All ranks make the first call together."""
    if size == dist.get_world_size():
        return None
    cache = session.current().cache
    if (neighbourhood, size) not in cache:
        cache[neighbourhood, size] = dist.new_subgroups(size)[0]
    return cache[neighbourhood, size]
