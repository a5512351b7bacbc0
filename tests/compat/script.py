"""Written for torch_cgx. Like many such scripts, it never destroys its process group."""

import os

import torch
import torch.distributed as dist
import torch_cgx  # noqa: F401
from cgx_utils import CGXState, cgx_hook

rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
dist.init_process_group("cgx", init_method="env://", rank=rank)
inputs = [torch.randn(1, 2000, generator=torch.Generator().manual_seed(each)) for each in (0, 1)]
mean = (inputs[0] + inputs[1]) / 2

for hooked, (least, most) in {False: (0.05, 0.3), True: (0.001, 0.02)}.items():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2000, 1))
    if hooked:
        params = {"bits": 8, "bucket_size": 128}
        state = CGXState(dist.group.WORLD, layer_min_size=1024, compression_params=params)
        model.register_comm_hook(state, cgx_hook)
    model(inputs[rank]).sum().backward()
    assert least < (model.module.weight.grad - mean).norm() / mean.norm() < most

dist.all_reduce(inputs[rank])
assert torch.equal(inputs[rank] / 2, mean)
print(f"rank {rank} of {dist.get_world_size()} is right\n", end="")
