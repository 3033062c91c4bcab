"""transformers loads the folders that `fp8opt quantize` writes, whether it decodes them or not."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer


def sizes(width):
    return {
        "vocab_size": 32,
        "hidden_size": width,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }


EXPERTS = {"moe_intermediate_size": 128, "num_experts": 16, "num_experts_per_tok": 2}
CONFIGS = {
    "ragged": lambda: transformers.LlamaConfig(**sizes(192), tie_word_embeddings=True),
    "experts": lambda: transformers.Qwen3MoeConfig(**sizes(128), **EXPERTS, head_dim=128),
    "stacks": lambda: transformers.GraniteMoeConfig(**sizes(128), num_local_experts=2),
    "conv1d": lambda: transformers.GPT2Config(vocab_size=32, n_embd=128, n_layer=1, n_head=2, n_positions=8),
}

# Rounding to three bits of mantissa costs normal values 2.65%, and NVFP4 costs them 9.5%.
LARGEST_ERROR = {"tensorwise": 0.03, "blockwise": 0.03, "mxfp8": 0.03, "nvfp4": 0.11}


def run(*arguments):
    command = [sys.executable, "-m", "fp8opt", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def load(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return model


def values_of(model):
    """Each parameter as the kernels would read it, with the block size that the model was built for."""
    values = {name: parameter.detach().float() for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters():
        if parameter.dtype != torch.float8_e4m3fn:
            continue
        scales = values.pop(name + "_scale_inv")
        if block := model.get_submodule(name.rpartition(".")[0]).block_size:
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        values[name] = values[name] * scales
    return values


@pytest.mark.parametrize(
    ("kind", "recipe", "options", "matrices"),
    [
        *[("ragged", recipe, [], 7) for recipe in LARGEST_ERROR],
        ("ragged", "blockwise", ["--exclude", "down_proj"], 6),
        ("experts", "blockwise", [], 4 + 3 * 16),
        ("experts", "blockwise", ["--exclude", "experts.3"], 4),
        ("experts", "mxfp8", [], 4 + 3 * 16),
        ("experts", "tensorwise", [], 4),
        ("stacks", "nvfp4", [], 4),
        ("stacks", "blockwise", [], 4),
        ("conv1d", "blockwise", [], 4),
    ],
)
def test_transformers_loads_what_was_quantized(tmp_path, monkeypatch, kind, recipe, options, matrices):
    torch.manual_seed(0)
    original = AutoModelForCausalLM.from_config(CONFIGS[kind]())
    original.save_pretrained(tmp_path / "in", max_shard_size="500KB")
    report = run("quantize", tmp_path / "in", tmp_path / "out", "--recipe", recipe, *options)
    assert report["quantized_tensors"] == matrices

    run("dequantize", tmp_path / "out", tmp_path / "back", "--dtype", "fp32")
    plain = load(tmp_path / "back")
    assert getattr(plain.config, "quantization_config", None) is None
    decoded = values_of(plain)
    for name, value in values_of(original).items():
        assert (decoded[name] - value).norm() <= LARGEST_ERROR[recipe] * value.norm(), name

    if recipe == "nvfp4":
        # compressed-tensors rounds the scale and the product to bf16.
        torch.testing.assert_close(values_of(load(tmp_path / "out")), decoded, rtol=2**-7 + 2**-16, atol=0)
        return
    torch.testing.assert_close(values_of(load(tmp_path / "out")), decoded, rtol=0, atol=0)

    # Without its check for a GPU, the loader keeps the codes, as it does on one.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    kept = load(tmp_path / "out")
    assert any(each.dtype == torch.float8_e4m3fn for each in kept.parameters()) == (kind != "conv1d")
    torch.testing.assert_close(values_of(kept), decoded, rtol=0, atol=0)
