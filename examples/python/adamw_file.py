"""Carries a run of PyTorch's AdamW to and from the file of `fp8opt import` and `fp8opt export`.

The file has NAME, NAME/m and NAME/v for each parameter, and the counts of steps in its metadata. Under Muon a
matrix has only NAME/m, which is PyTorch's `momentum_buffer`. An export may also have NAME/weight_average, and
NAME/group and NAME/optimizer in its metadata.
"""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def write_adamw(model: torch.nn.Module, optimizer: torch.optim.AdamW, path: Path) -> None:
    tensors, steps = {}, {}
    for name, weight in model.named_parameters():
        tensors[name] = weight.detach().float().contiguous()
        if state := optimizer.state.get(weight):
            tensors[name + "/m"] = state["exp_avg"].float().contiguous()
            tensors[name + "/v"] = state["exp_avg_sq"].float().contiguous()
            steps[name + "/step"] = int(state["step"])
    steps["step"] = max(steps.values(), default=0)
    save_file(tensors, path, {key: str(count) for key, count in steps.items()})


def read_adamw(model: torch.nn.Module, optimizer: torch.optim.AdamW, path: Path) -> None:
    with safe_open(path, "pt") as file:
        steps, saved = file.metadata(), set(file.keys())
        for name, weight in model.named_parameters():
            weight.data.copy_(file.get_tensor(name))
            if name + "/m" in saved:
                optimizer.state[weight] = {
                    "step": weight.new_tensor(int(steps.get(name + "/step", steps["step"]))).float().cpu(),
                    "exp_avg": file.get_tensor(name + "/m").to(weight),
                    "exp_avg_sq": file.get_tensor(name + "/v").to(weight),
                }
