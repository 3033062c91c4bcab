#!/usr/bin/env python3
"""Quantizes models with `fp8opt quantize`, loads them with transformers, and prints their perplexity.

It runs on the CPU in fp32, where transformers decodes the weights, so it measures their rounding and not
that of activations. Exits with 1 if `blockwise` costs more than 2%. Needs transformers, accelerate and, for
`nvfp4`, compressed-tensors.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
RECIPES = ("blockwise", "tensorwise", "mxfp8", "nvfp4")
CONTEXT = 256


def windows_of(folder: str, text: str, count: int) -> Tensor:
    """Spread evenly over the text."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids)
    if len(tokens) < count * CONTEXT:
        sys.exit(f"the text has {len(tokens)} tokens, and {count} windows need {count * CONTEXT}")
    return tokens.unfold(0, CONTEXT, len(tokens) // count)[:count]


@torch.no_grad()
def perplexity(folder: str, text: str, count: int) -> float:
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if info["missing_keys"] or any("scale" in key for key in info["unexpected_keys"]):
        sys.exit(f"{folder} did not load whole: {info}")
    losses = [model(row[None], labels=row[None]).loss.item() for row in windows_of(folder, text, count)]
    return math.exp(sum(losses) / len(losses))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--command", default="fp8opt")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--windows", type=int, default=32, help=f"of {CONTEXT} tokens")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")

    is_close = True
    for name in arguments.models:
        source = snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"
        )
        before = perplexity(source, text, arguments.windows)
        print(f"{name}: perplexity {before:.2f}", flush=True)
        for recipe in arguments.recipes:
            with tempfile.TemporaryDirectory() as folder:
                command = [arguments.command, "quantize", source, folder, "--recipe", recipe, "--json"]
                report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
                after = perplexity(folder, text, arguments.windows)
            print(
                f"  {recipe}: {after:.2f} ({after / before - 1:+.2%}), "
                f"{report['quantized_share']:.0%} of the bytes quantized, "
                f"{report['output_bytes'] / report['input_bytes']:.0%} of the size, "
                f"worst relative error {report['worst_relative_error']:.4f}",
                flush=True,
            )
            is_close &= recipe != "blockwise" or after <= 1.02 * before
    return 0 if is_close else 1


if __name__ == "__main__":
    sys.exit(main())
