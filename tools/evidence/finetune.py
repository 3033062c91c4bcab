#!/usr/bin/env python3
"""Fine-tunes distilgpt2 through fp8opt and through PyTorch's AdamW, and prints each one's drop in loss.

All runs see the same batches, without dropout, in a bf16 model. That is slow on a CPU without bf16
arithmetic. One more run of PyTorch's takes the batches in another order, which shows how large a difference
is noise. Exits with 1 if a state with a master and bf16 weights gets under 98% of PyTorch's drop. Needs
PyTorch and transformers.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from fp8opt_ctypes import FP8Optimizer, library
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
CONTEXT = 128
VALIDATION_SEQUENCES = 64
LR, DECAY, CLIP = 1e-5, 0.01, 1.0
STATES = ("compact", "fp8", "lean", "minimal")
REORDERED = "PyTorch, fp32 masters, batches reordered"

Weights = dict[str, Tensor]
Step = Callable[[], object]


def pytorch(with_masters: bool, weights: Weights) -> Step:
    working = list(weights.values())
    updated = [weight.detach().float() for weight in working] if with_masters else working
    optimizer = torch.optim.AdamW(updated, LR, weight_decay=DECAY, fused=True)

    def step() -> None:
        for target, weight in zip(updated, working, strict=True):
            assert weight.grad is not None
            target.grad = weight.grad.to(target.dtype)
        torch.nn.utils.clip_grad_norm_(updated, CLIP)
        optimizer.step()
        torch._foreach_copy_(working, updated)

    return step


def fp8opt(state: str, fp8_matrices: bool, weights: Weights) -> Step:
    optimizer = {"type": "AdamW", "params": {"lr": LR, "weight_decay": DECAY}}
    config = {"optimizer": optimizer, "gradient_clipping": CLIP, "fp8opt": {"state": state}}
    in_fp8 = [
        name for name, weight in weights.items() if fp8_matrices and weight.dim() == 2 and ".h." in name
    ]
    return FP8Optimizer(weights.items(), config, in_fp8).step


def runs_for(states: list[str]) -> dict[str, Callable[[Weights], Step]]:
    return {
        "PyTorch, fp32 masters": partial(pytorch, True),
        REORDERED: partial(pytorch, True),
        "PyTorch, all in bf16": partial(pytorch, False),
        **{f"`{state}`, bf16": partial(fp8opt, state, False) for state in states},
        **{f"`{state}`, E4M3": partial(fp8opt, state, True) for state in states},
    }


def train(make_step: Callable[[Weights], Step], batches: Tensor, validation: Tensor) -> tuple[float, float]:
    """Returns the validation loss before and after."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    step = make_step(dict(model.named_parameters()))

    def loss_of(tokens: Tensor) -> Tensor:
        logits = model(tokens[None, :-1]).logits[0]
        return torch.nn.functional.cross_entropy(logits.float(), tokens[1:])

    @torch.no_grad()
    def validation_loss() -> float:
        return sum(float(loss_of(tokens)) for tokens in validation) / len(validation)

    before = validation_loss()
    for tokens in batches:
        loss_of(tokens).backward()
        with torch.no_grad():
            step()
        model.zero_grad()
    return before, validation_loss()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=500, help=f"each on one sequence of {CONTEXT} tokens")
    parser.add_argument("--states", nargs="+", choices=STATES, default=STATES)
    args = parser.parse_args()
    library.fp8opt_log_to(None, None)

    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(MODEL)(args.text.read_text(), verbose=False).input_ids
    )
    sequences = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
    split = len(sequences) * 9 // 10
    torch.manual_seed(0)
    batches = sequences[torch.randint(split, (args.steps,))]
    validation = sequences[split:][torch.randperm(len(sequences) - split)[:VALIDATION_SEQUENCES]]

    print("| Optimizer and weights | Before | After | Share of PyTorch's drop |\n|---|--:|--:|--:|")
    shares: dict[str, float] = {}
    reference: tuple[float, float] | None = None
    for name, make_step in runs_for(args.states).items():
        before, after = train(make_step, batches.flip(0) if name == REORDERED else batches, validation)
        reference = reference or (before, after)
        shares[name] = (reference[0] - after) / (reference[0] - reference[1])
        print(f"| {name} | {before:.4f} | {after:.4f} | {shares[name]:.1%} |", flush=True)
    return 0 if all(shares[f"`{state}`, bf16"] >= 0.98 for state in args.states if state != "minimal") else 1


if __name__ == "__main__":
    sys.exit(main())
