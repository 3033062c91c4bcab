"""fp8opt's own checkpoints, and the command on them."""

import json
import subprocess
import sys

import fp8opt
import pytest
import torch
from fp8opt.torch import AdamW
from support import assert_same_run, flat, masters, parameters, train

pytestmark = pytest.mark.usefixtures("device")


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "fp8opt", *arguments], capture_output=True, text=True, check=False
    )


def optimizer_for(weights, **arguments):
    named = list(weights.named_parameters("layer"))
    return AdamW([{"params": named[:2]}, {"params": named[2:]}], **arguments)


@pytest.mark.parametrize("background", [False, True])
def test_a_run_resumes_with_its_weights_and_settings(tmp_path, background):
    weights = parameters(torch.bfloat16)
    optimizer = optimizer_for(weights, max_grad_norm=0.1)
    optimizer.param_groups[1].update(lr=0.02, betas=(0.5, 0.75), eps=1e-3)
    train(weights, optimizer, 3)
    assert not fp8opt.has_checkpoint(tmp_path)
    optimizer.save(tmp_path, user_data=b"\0\xff", keep_last=2, background=background)
    train(weights, optimizer, 3, 3)
    optimizer.wait_for_save()
    assert fp8opt.has_checkpoint(tmp_path)

    others = parameters(torch.bfloat16, seed=5)
    other = optimizer_for(others)
    report = other.load(tmp_path)
    assert (report.path, report.step, report.user_data) == (tmp_path / "step-00000003", 3, b"\0\xff")
    assert other.param_groups[1]["betas"] == (0.5, 0.75)
    other.load_state_dict(other.state_dict())  # the loaded clipping has to outlast this
    train(others, other, 3, 3)
    assert_same_run(optimizer, other)


def test_kept_settings_win(tmp_path):
    weights = parameters()
    optimizer_for(weights, lr=0.5).save(tmp_path)
    other = optimizer_for(weights, lr=0.25)
    other.load(tmp_path, keep_settings=True)
    train(weights, other, 1)
    assert other.last_step().lr == other.param_groups[1]["lr"] == 0.25


def test_the_command_reads_it(tmp_path):
    weights = parameters(torch.bfloat16)
    optimizer = optimizer_for(weights)
    train(weights, optimizer, 3)
    optimizer.save(tmp_path / "run")
    for verb in "verify", "stats", "doctor":
        assert command(verb, tmp_path / "run").returncode == 0
    assert json.loads(command("inspect", "--json", tmp_path / "run").stdout)["step"] == 3
    assert command("export", tmp_path / "run", tmp_path / "model.safetensors").returncode == 0
    exported = pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors")
    assert torch.equal(
        flat(exported[f"layer.{index}"] for index in range(len(weights))), masters(optimizer).cpu()
    )
    failed = command("verify", tmp_path / "absent")
    assert failed.returncode == 2
    assert "absent" in failed.stderr


def test_another_memory_format_is_refused_and_changes_nothing(tmp_path):
    shapes = [(512, 3, 3, 3)]
    AdamW(parameters(shapes=shapes).to(memory_format=torch.channels_last)).save(tmp_path)
    weights = parameters(seed=5, shapes=shapes)
    with pytest.raises(fp8opt.CheckpointError, match=r"permute\(0,2,3,1\)"):
        AdamW(weights).load(tmp_path)
    assert torch.equal(flat(weights), flat(parameters(seed=5, shapes=shapes)))


def test_a_failed_save_is_an_os_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        AdamW(parameters()).save(tmp_path / "file" / "run")


SAVE_AND_END = """
import sys, torch, fp8opt.torch
optimizer = fp8opt.torch.AdamW([torch.ones(1 << 25, requires_grad=True)], state="fp32")
torch.keeps_the_state = optimizer.state
optimizer.save(sys.argv[1], background=True)
"""


def test_a_background_save_is_finished_before_python_ends(tmp_path):
    subprocess.run([sys.executable, "-c", SAVE_AND_END, tmp_path], check=True)
    assert command("verify", tmp_path).returncode == 0
