#!/usr/bin/env python3
"""Records what transformers saves for tiny models, with their parameters and PyTorch's count of their FLOPs.

Usage: tools/dev/record_saved_models.py tests/data/config/saved_models.json
Needs the torch and transformers packages. It downloads nothing.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

SEQUENCE = 24
SIZES = {
    **{"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 80, "vocab_size": 101},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
VISION = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
MODELS: dict[str, dict[str, Any]] = {
    "gemma3": {"text_config": SIZES, "vision_config": VISION},
    "gpt_oss": SIZES | EXPERTS,
    "glm4": SIZES,
    "llama4_text": SIZES | EXPERTS | {"intermediate_size_mlp": 112, "interleave_moe_layer_step": 2},
    "olmo2": SIZES,
    "phi3": SIZES,
    "smollm3": SIZES,
}


def forward_flops(model: Any) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(input_ids=torch.arange(SEQUENCE)[None], use_cache=False)
    flops = counter.get_total_flops()
    for name, counts in counter.get_flop_counts().items():
        if name.endswith("rotary_emb"):  # a table of angles
            flops -= sum(counts.values())
        # Llama 4 runs every expert, on zeros where it is not chosen.
        if name.endswith("feed_forward.experts"):
            idle = EXPERTS["num_local_experts"] - EXPERTS["num_experts_per_tok"]
            flops -= sum(counts.values()) * idle // EXPERTS["num_local_experts"]
    return int(flops)


def record(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = json.loads(Path(folder, "config.json").read_text())
        data = Path(folder, "model.safetensors").read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    del header["__metadata__"]
    return {
        "parameters": model.num_parameters(),
        "forward_flops": forward_flops(model.eval()),
        "config": config,
        "shapes": {name: entry["shape"] for name, entry in header.items()},
    }


def main() -> None:
    models = ",\n".join(json.dumps(record(kind, settings)) for kind, settings in MODELS.items())
    facts = f'"transformers": "{transformers.__version__}", "sequence": {SEQUENCE}'
    Path(sys.argv[1]).write_text(f'{{{facts}, "models": [\n{models}\n]}}\n')


if __name__ == "__main__":
    main()
