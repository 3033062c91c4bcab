#!/usr/bin/env python3
"""Records how many parameters the transformers package gives some model descriptions, for the tests.

Usage: tools/dev/record_model_sizes.py tests/data/config/model_sizes.json
Needs the torch and transformers packages. It downloads nothing and allocates no weights.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers


def decoder(kind: str, sizes: tuple[int, int, int, int, int, int], **rest: Any) -> dict[str, Any]:
    keys = ["num_hidden_layers", "hidden_size", "intermediate_size"]
    keys += ["num_attention_heads", "num_key_value_heads", "vocab_size"]
    return {"model_type": kind, **dict(zip(keys, sizes, strict=True)), **rest}


LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
MODELS: list[dict[str, Any]] = [
    {"model_type": "gpt2"},
    {
        "model_type": "gpt2",
        "n_embd": 96,
        "n_layer": 2,
        "n_head": 4,
        "n_inner": 200,
        "tie_word_embeddings": False,
    },
    decoder("llama", (32, 4096, 14336, 32, 8, 128256)),
    decoder("llama", (2, 64, 96, 4, 2, 99), head_dim=32, attention_bias=True, mlp_bias=True),
    decoder("mistral", (32, 4096, 14336, 32, 8, 32000)),
    decoder("mixtral", (32, 4096, 14336, 32, 8, 32000), num_local_experts=8, num_experts_per_tok=2),
    decoder("qwen2", (24, 896, 4864, 14, 2, 151936), tie_word_embeddings=True),
    decoder("qwen3", (28, 1024, 3072, 16, 8, 151936), tie_word_embeddings=True),
    decoder(
        "qwen2_moe",
        (24, 2048, 5632, 16, 16, 151936),
        num_experts=60,
        num_experts_per_tok=4,
        moe_intermediate_size=1408,
        shared_expert_intermediate_size=5632,
        decoder_sparse_step=2,
        mlp_only_layers=[1, 2],
    ),
    decoder(
        "qwen3_moe",
        (48, 2048, 6144, 32, 4, 151936),
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    decoder(
        "deepseek_v2",
        (27, 2048, 10944, 16, 16, 102400),
        **LATENT,
        q_lora_rank=None,
        n_routed_experts=64,
        n_shared_experts=2,
        num_experts_per_tok=6,
        moe_intermediate_size=1408,
        first_k_dense_replace=1,
    ),
    decoder(
        "deepseek_v3",
        (61, 7168, 18432, 128, 128, 129280),
        **LATENT,
        q_lora_rank=1536,
        n_routed_experts=256,
        n_shared_experts=1,
        num_experts_per_tok=8,
        moe_intermediate_size=2048,
        first_k_dense_replace=3,
    ),
]


def record(description: dict[str, Any]) -> dict[str, Any]:
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**description)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return {"parameters": sum(weight.numel() for weight in model.parameters()), "config": description}


def main() -> None:
    models = ",\n".join(json.dumps(record(model)) for model in MODELS)
    Path(sys.argv[1]).write_text(
        f'{{"transformers": "{transformers.__version__}", "models": [\n{models}\n]}}\n'
    )


if __name__ == "__main__":
    main()
