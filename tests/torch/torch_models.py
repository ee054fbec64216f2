"""Small models and their data. A rank's batches depend on the step and the rank alone."""

import io

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import chainer_ub.torch as ubt


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 80), nn.Tanh(), nn.Linear(80, 64))


class Mixed(nn.Module):
    """It has tied weights, buffers, ``channels_last``, and a layer that is used when asked for."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(4, 8, 3, bias=False).to(memory_format=torch.channels_last)
        self.norm, self.optional = nn.BatchNorm2d(8), nn.Linear(64, 64)
        self.first, self.second = nn.Linear(32, 64), nn.Linear(64, 64)
        self.third = nn.Linear(64, 64)
        self.third.weight = self.second.weight
        self.register_buffer("table", torch.randn(5000))

    def forward(self, x, optional=True):
        x = self.first(self.norm(self.convolution(x.view(-1, 4, 4, 4))).flatten(1))
        x = self.second(x.tanh() + self.table[:64] / 10)
        return self.third((self.optional(x) if optional else x).tanh())


def batch(step, rank=None, like=torch.float32):
    rank = dist.get_rank() if rank is None else rank
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(100 * step + rank))
    return x.to(like), x.roll(1, 1).sin().to(like)


def loss_of(model, step, rank=None, **options):
    x, t = batch(step, rank, next(model.parameters()))
    return F.mse_loss(model(x, **options), t)


def train(model, optimizer, steps, rank=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, rank).backward()
        optimizer.step()


def wrapped(model, codec="onebit", kind=torch.optim.Adam, lr=0.01, **options):
    return ubt.DistributedOptimizer(kind(model.parameters(), lr), model, codec, **options)


def saved(state):
    """Through a file, with ``torch.load``'s defaults."""
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def assert_close(model, other, tolerance=2e-6):
    ours, theirs = (dict(each.named_parameters()) for each in (model, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
