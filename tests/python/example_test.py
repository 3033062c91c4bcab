import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]


def test_the_example_learns_and_resumes_to_the_same_bits_after_a_kill(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=384, n_embd=64, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(20 * (ROOT / "LICENSE").read_text())

    def command(name):
        script = ROOT / "examples/python/finetune.py"
        return [
            sys.executable,
            script,
            tmp_path / "text",
            tmp_path / name,
            "--model",
            tmp_path / "model",
            "--steps",
            "200",
        ]

    with subprocess.Popen(command("killed")) as process:
        while process.poll() is None and not any(tmp_path.glob("killed/checkpoint-100")):
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "killed/checkpoint-200").exists()

    resumed, unbroken = (subprocess.check_output(command(name), text=True) for name in ("killed", "unbroken"))
    before, after = map(float, re.findall(r"validation loss \w+: (\S+)", unbroken))
    assert after < before - 0.3
    assert "before" not in resumed
    weights = (tmp_path / name / "checkpoint-200/model.safetensors" for name in ("killed", "unbroken"))
    assert len({file.read_bytes() for file in weights}) == 1
