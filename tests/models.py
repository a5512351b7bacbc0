"""Small models with the features that break data parallelism."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def mlp(seed=0, width=96):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(40, width), nn.Tanh(), nn.Linear(width, 130), nn.Tanh(), nn.Linear(130, 3)
    )


def batch(rank, step=0, shape=(8, 40)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 * step + rank + 1))


def tokens(rank, step=0, shape=(4, 6), vocabulary=30):
    generator = torch.Generator().manual_seed(100 * step + rank + 1)
    return torch.randint(vocabulary, shape, generator=generator)


class Awkward(nn.Module):
    """Tied weights, a branch that only some calls use, checkpointing, a buffer and odd dtypes."""

    def __init__(self, sparse=False, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.embed = nn.Embedding(100, 32)
        self.extra = nn.Embedding(100, 32, sparse=sparse)
        self.body, self.branch = nn.Linear(32, 32), nn.Linear(32, 32)
        self.norm = nn.BatchNorm1d(32)
        self.head = nn.Linear(32, 100, bias=False)
        self.head.weight = self.embed.weight
        self.double_gain = nn.Parameter(torch.ones(1, 32, dtype=torch.float64))
        self.phase = nn.Parameter(torch.ones(32, dtype=torch.complex64))
        self.frozen = nn.Parameter(torch.ones(32), requires_grad=False)

    def forward(self, ids, use_branch=True):
        x = (self.embed(ids) + self.extra(ids)).flatten(0, 1)
        x = self.norm(checkpoint(self.body, x, use_reentrant=self.reentrant))
        x = x * self.double_gain.float() * (self.phase * (1 + 1j)).real * self.frozen
        if use_branch:
            x = self.branch(x)
        return functional.cross_entropy(self.head(x), ids.flatten())


class PermutingNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def conv_net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3),
        PermutingNorm(16),
        nn.Conv2d(16, 16, 3, groups=16),
        PermutingNorm(16),
        nn.Conv2d(16, 80, 1),
        nn.Conv2d(80, 1, (1, 2)),
    )
