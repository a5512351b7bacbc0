"""What DistributedDataParallel keeps equal on all ranks."""

import torch
from torch.nn.parallel import DistributedDataParallel


def managed_parameters(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    """All of its module's parameters but those that it was told to leave alone."""
    return list(ddp._module_parameters)
