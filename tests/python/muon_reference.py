"""Muon in float64, straight from its definition."""

import math

import torch

SIMPLE = [(3.4445, -4.7750, 2.0315)] * 5
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def usual_scale(rows, columns):
    return math.sqrt(max(1, rows / columns))


def orthogonalized(matrices, coefficients=SIMPLE, scale=usual_scale):
    """The iteration is an odd polynomial of the singular values, so this multiplies no Gram matrix."""
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True).clamp(min=1e-7)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    return scale(*matrices.shape[-2:]) * (left * values[..., None, :]) @ right


class Reference(torch.optim.Optimizer):
    """Its weights are float64. `direction` takes a tensor's momentum to its update."""

    def __init__(self, params, lr, weight_decay=0.1, momentum=0.95, nesterov=True, direction=orthogonalized):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.nesterov = nesterov
        self.direction = direction

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 1 - group["momentum"])
                ahead = weight.grad.lerp(mean, group["momentum"]) if self.nesterov else mean
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * self.direction(ahead))
