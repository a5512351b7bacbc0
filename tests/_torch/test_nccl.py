import torch.distributed as dist

from gradwire._torch import nccl


def names():
    world, cpu_only = dist.group.WORLD, dist.new_group(backend="cpu:gloo")
    return (
        nccl.backend_name(world, "cpu"),
        nccl.backend_name(cpu_only, "cuda"),
        nccl.has_nccl(world),
    )


def test_backend_names(ranks):
    assert ranks(2).run(names) == [("gloo", "", False)] * 2
