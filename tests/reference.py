"""What one process would compute, written without gradwire's schedules."""

import torch
import torch.distributed as dist


def values(rank, shape, dtype=torch.float32, seed=0):
    """Differs by rank and by element, over enough magnitudes that the order of a sum shows."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(0, 20, shape, generator=generator).to(dtype)
    draw = torch.randn(shape, generator=generator, dtype=torch.promote_types(dtype, torch.float32))
    return (draw * 2.0 ** torch.randint(-2, 3, shape, generator=generator)).to(dtype)


def ordered_sum(terms, divisor=1):
    dtype = terms[0].dtype
    wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    total = terms[0].to(wide)
    for term in terms[1:]:
        total = total + term.to(wide)
    if divisor == 1:
        return total.to(dtype)
    if total.is_complex():
        return torch.view_as_complex(torch.view_as_real(total) / divisor)
    return (total / divisor).to(dtype)


def everyones(tensor, group=None):
    """Each rank's `tensor`, fetched through stock gloo."""
    flat = tensor.detach().contiguous().view(-1).view(torch.uint8)
    parts = [torch.empty_like(flat) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, flat, group=group)
    return [part.view(tensor.dtype).view(tensor.shape) for part in parts]


def assert_same_on_all_ranks(tensor, group=None):
    first, *others = (each.view(-1).view(torch.uint8) for each in everyones(tensor, group))
    assert all(torch.equal(first, other) for other in others)


def relative_error(got, want):
    return float((got.detach().double() - want.double()).norm() / want.double().norm())
