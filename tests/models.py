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


class Squeeze(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Sequential(
            nn.Conv2d(width, 2, 1), nn.ReLU(inplace=True), nn.Conv2d(2, width, 1), nn.Sigmoid()
        )

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True))


def conv_norm(inputs, outputs, size, **options):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class Bottleneck(nn.Module):
    def __init__(self, width):
        super().__init__()
        grouped = conv_norm(width, width, 3, groups=2)
        self.body = nn.Sequential(*grouped, Squeeze(width), *conv_norm(width, width, 1)[:2])

    def forward(self, x):
        return functional.relu(x + self.body(x), inplace=True)


class RegNet(nn.Module):
    units = (Bottleneck, nn.Linear)

    def __init__(self, width=10):
        super().__init__()
        self.stem = nn.Sequential(*conv_norm(3, width, 3, stride=2))
        self.blocks = nn.Sequential(Bottleneck(width), Bottleneck(width))
        self.head = nn.Sequential(nn.Linear(width, 37), nn.ReLU(inplace=True), nn.Linear(37, 5))

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))

    @staticmethod
    def loss(model, rank, step):
        logits = model(batch(rank, step, (4, 3, 8, 8)))
        return functional.cross_entropy(logits, tokens(rank, step, (4,), 5))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 70), nn.GELU(), nn.Linear(70, width))

    def forward(self, x):
        heads = self.mix(self.first(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class Transformer(nn.Module):
    """The input and output embeddings are tied."""

    units = (Block, nn.Embedding, nn.Linear)

    def __init__(self, width=22, depth=2):
        super().__init__()
        self.embed = nn.Embedding(61, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 61)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x * 0.2)

    def sample(self, ids):
        for _ in range(3):
            ids = torch.cat([ids, self(ids)[:, -1:].argmax(2)], 1)
        return self.embed(ids)

    @staticmethod
    def loss(model, rank, step):
        ids = tokens(rank, step, (3, 7), 61)
        return functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def seeded(kind, seed=0, *args, **options):
    torch.manual_seed(seed)
    return kind(*args, **options)
