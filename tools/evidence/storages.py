"""AdamW on the storage of libraries that need a GPU, simulated from their formats."""

import math
from collections.abc import Callable

import torch
from streams import Stream
from torch import Tensor

Store = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]  # the weight, m and v


def adamw_through(store: Store, start: Tensor, gradients: Tensor, stream: Stream) -> Tensor:
    weight, m, v = start, torch.zeros_like(start), torch.zeros_like(start)
    (beta1, beta2), eps = stream.settings.betas, stream.settings.eps
    for t, (gradient, lr) in enumerate(stream.with_rates(gradients), 1):
        m = beta1 * m + (1 - beta1) * gradient
        v = beta2 * v + (1 - beta2) * gradient.square()
        weight, m, v = store(weight - lr * m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + eps), m, v)
    return weight


def nearest(values: Tensor, dtype: torch.dtype, headroom: float = 1) -> Tensor:
    """With one power-of-two scale for the tensor."""
    amax = float(values.abs().max()) * headroom
    scale = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max / amax)) if amax > 0 else 1
    return (values * scale).to(dtype).float() / scale


def ms_amp(weight: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return nearest(weight, torch.float16), nearest(m, torch.float8_e4m3fn), nearest(v, torch.float16)


def in_groups(values: Tensor, round_shares: Callable[[Tensor], Tensor]) -> Tensor:
    """Each 32 values as shares of their amax, which is kept in FP16."""
    groups = values.view(-1, 32)
    amax = groups.abs().amax(1, keepdim=True).clamp(min=1e-12)
    return (round_shares(groups / amax) * amax.half().float()).view_as(values)


def companded_byte(shares: Tensor) -> Tensor:
    stored = (127 * 2 * shares / (1 + shares.abs())).round() / 127
    return stored / (2 - stored.abs())


def flash_optim(weight: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A bf16 weight with a byte for its error, a companded byte for m, and a byte for the root of v."""
    narrow = weight.bfloat16().float()
    unit = torch.exp2(narrow.abs().clamp(min=2.0**-100).log2().floor() - 8) / 127
    root = in_groups(v.sqrt(), lambda shares: (255 * shares).round() / 255)
    return narrow + ((weight - narrow) / unit).round() * unit, in_groups(m, companded_byte), root.square()
