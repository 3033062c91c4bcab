"""Sequences of gradients for one small matrix, made to be hard on compressed optimizer state."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import torch
from torch import Tensor

STEPS = 1000
ROWS, COLUMNS = 128, 64
SHAPE = (STEPS, ROWS, COLUMNS)


class Start(Enum):
    GAUSSIAN = auto()
    ONES = auto()
    VECTOR_OF_ONES = auto()


@dataclass(frozen=True)
class Settings:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


QUICK = Settings((0.9, 0.95))


@dataclass(frozen=True)
class Stream:
    name: str
    gradients: Callable[[], Tensor]
    settings: Settings = Settings()
    later: Settings | None = None  # from halfway on
    lr: float = 1e-3
    schedule: Callable[[int], float] = lambda step: 1  # a factor of the rate
    jitter: float = 0  # each step's rate is off by up to this share
    start: Start = Start.GAUSSIAN

    def with_rates(self, gradients: Tensor) -> Iterator[tuple[Tensor, float]]:
        draw = random.Random(0).uniform
        for step, gradient in enumerate(gradients):
            yield gradient, self.lr * self.schedule(step) * (1 + draw(-self.jitter, self.jitter))


def dense(noise: Tensor | None = None) -> Tensor:
    drift = 0.2 * torch.randn(ROWS, COLUMNS)
    return 1e-3 * (drift + (torch.randn(SHAPE) if noise is None else noise))


def wide() -> Tensor:
    return dense() * (1.5 * torch.randn(ROWS, COLUMNS)).exp()


def sparse() -> Tensor:
    return wide() * (torch.rand(SHAPE) < 0.02)


def heavy_tails() -> Tensor:
    return dense(torch.distributions.StudentT(1.5).sample(SHAPE))


def rare_rows() -> Tensor:
    """The row of rank r has a gradient on one step in r^1.3, as a word's embedding has."""
    chance = (1.0 + torch.randperm(ROWS)) ** -1.3
    return dense() * (torch.rand(STEPS, ROWS) < chance)[..., None]


def spike() -> Tensor:
    """Once, one element in a hundred is 10,000 times as large."""
    gradients = dense()
    gradients[300] *= torch.where(torch.rand(ROWS, COLUMNS) < 0.01, 1e4, 1)
    return gradients


def decaying() -> Tensor:
    return wide() * torch.logspace(0, -4, STEPS)[:, None, None]


def outlier(factor: float) -> Tensor:
    """One element in each block of 128 is always larger than the others."""
    gradients = dense()
    gradients[:, ::2, 0] *= factor
    return gradients


def spread() -> Tensor:
    return dense() * 1e3 * 1e-8 ** torch.rand(ROWS, COLUMNS)


def in_turns() -> Tensor:
    """Each element has gradients for 100 steps, and then none for as long."""
    return dense() * ((torch.arange(STEPS)[:, None, None] + torch.randint(200, (ROWS, COLUMNS))) // 100 % 2)


def long() -> Tensor:
    return dense(torch.randn(50 * STEPS, ROWS, COLUMNS))


def recorded(text: Path) -> Tensor:
    """Those of the token embedding, while fp32 AdamW trains a one-layer transformer on the text."""
    context, batch = 32, 8
    windows = (torch.tensor(list(text.read_bytes())) % ROWS).unfold(0, context + 1, 1)
    nn = torch.nn
    tokens, places = nn.Embedding(ROWS, COLUMNS), nn.Embedding(context, COLUMNS)
    block = nn.TransformerEncoderLayer(COLUMNS, 2, 4 * COLUMNS, dropout=0, batch_first=True, norm_first=True)
    nn.init.normal_(tokens.weight, std=0.02)
    nn.init.normal_(places.weight, std=0.02)
    optimizer = torch.optim.AdamW(nn.ModuleList([tokens, places, block]).parameters(), 1e-3, fused=True)
    mask = nn.Transformer.generate_square_subsequent_mask(context)
    gradients = torch.empty(SHAPE)
    for step in range(STEPS):
        sample = windows[torch.randint(len(windows), (batch,))]
        hidden = block(tokens(sample[:, :-1]) + places.weight, mask, is_causal=True)
        logits = nn.functional.layer_norm(hidden, (COLUMNS,)) @ tokens.weight.T
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), sample[:, 1:].flatten()).backward()
        gradients[step] = tokens.weight.grad
        optimizer.step()
    return gradients


def all_streams(text: Path) -> list[Stream]:
    return [
        Stream("dense", dense),
        Stream("dense, lr 1e-5", dense, lr=1e-5),
        Stream("dense, lr 1e-6", dense, lr=1e-6),
        Stream("wide", wide),
        Stream("sparse", sparse, QUICK),
        Stream("heavy tails", heavy_tails),
        Stream("rare rows", rare_rows, QUICK),
        Stream("spike", spike),
        Stream("decaying", decaying, QUICK),
        Stream("recorded", lambda: recorded(text), QUICK),
        Stream("long", long, lr=1e-4),
        Stream("jitter", dense, jitter=0.2),
        Stream("ones", dense, lr=1e-4, start=Start.ONES),
        Stream("gains", dense, lr=1e-5, start=Start.VECTOR_OF_ONES),
        Stream("outlier 1e4", lambda: outlier(1e4)),
        Stream("outlier 1e5", lambda: outlier(1e5)),
        Stream("spread", spread),
    ]


def unusual_settings() -> list[Stream]:
    return [
        Stream("beta1 of 0", dense, Settings((0.0, 0.999))),
        Stream("beta1 of 0.99", dense, Settings((0.99, 0.999))),
        Stream("beta1 of 0.99, without drift", lambda: 1e-3 * torch.randn(SHAPE), Settings((0.99, 0.999))),
        Stream("betas change to 0.8 and 0.95", wide, later=Settings((0.8, 0.95))),
        Stream("eps changes to 1e-3", wide, later=Settings(eps=1e-3)),
        Stream("eps changes from 1e-3", wide, Settings(eps=1e-3), later=Settings()),
        Stream("a rate of zero for 50 steps in 100", dense, schedule=lambda step: step // 50 % 2),
        Stream(
            "a warm restart every 100 steps",
            dense,
            schedule=lambda step: (1 + math.cos(math.pi * (step % 100) / 100)) / 2,
        ),
        Stream("gradients for 100 steps in 200", in_turns, QUICK),
        Stream("sparse, with betas of 0.99 and 0.95", sparse, Settings((0.99, 0.95))),
    ]
