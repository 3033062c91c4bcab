"""What is written here is read back by TensorBoard's own reader."""

import gc
import json
import subprocess
import sys

import pytest
import torch
from fp8opt.torch import from_config
from support import backward, parameters
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray


def scalars_in(folder):
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def monitored(folder, **own):
    weights = parameters(shapes=[(4, 4)])
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.25}},
        "gradient_clipping": 0,
        "tensorboard": {"enabled": True, "output_path": str(folder), "job_name": "job"},
        "fp8opt": own,
    }
    return weights, from_config(weights.named_parameters(), config)


def learn(weights, optimizer, losses):
    for loss in losses:
        backward(weights, 0)
        optimizer.report_loss(loss)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("own", [{}, {"history_length": 3}, {"gradients": "held"}])
def test_every_step_arrives(tmp_path, own, caplog):
    weights, optimizer = monitored(tmp_path, tensor_norm_history=100, **own)
    assert not caplog.records
    learn(weights, optimizer, range(1, 46))
    weights[0].grad = torch.full((4, 4), torch.inf)
    optimizer.step()
    weights[0].grad = torch.full((4, 4), 0.5)
    optimizer.step()
    del optimizer
    gc.collect()
    scalars = scalars_in(tmp_path / "job")
    assert scalars["Train/loss"] == [(step, step) for step in range(1, 46)]
    assert scalars["Train/lr"] == [(step, 0.25) for step in range(1, 48)]
    assert scalars["Train/skipped"][-3:] == [(45, 0), (46, 1), (47, 0)]
    assert scalars["Train/grad_norm"][-1] == scalars["Gradient norms/0"][-1] == (47, 2)
    assert scalars["Train/grad_norm"][-2][0] == 45


def test_going_back_hides_the_abandoned_steps(tmp_path):
    weights, optimizer = monitored(tmp_path)
    learn(weights, optimizer, [1, 2])
    optimizer.save(tmp_path / "saved")
    learn(weights, optimizer, [30, 40, 50])
    optimizer.load(tmp_path / "saved")
    learn(weights, optimizer, [3, 4])
    optimizer.save(tmp_path / "saved")
    assert scalars_in(tmp_path / "job")["Train/loss"] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    weights, optimizer = monitored(tmp_path / "file")
    learn(weights, optimizer, range(25))
    assert optimizer.last_step().step == 25
    assert [record.message.startswith("no more metrics") for record in caplog.records] == [True]


def test_a_metrics_file_is_converted(tmp_path):
    def convert():
        return subprocess.run(
            [sys.executable, "-m", "fp8opt.tensorboard", tmp_path], capture_output=True, text=True
        )

    lines = [
        {
            "kind": "step",
            "step": 501,
            "skipped": False,
            "grad_norm": 3,
            "loss": 2.5,
            "tensor_norms": {"w": 3},
        },
        {"kind": "step", "step": 502, "skipped": True, "grad_norm": None},
        {"kind": "throughput", "step": 2, "tokens_per_second": 16, "mfu": None},
    ]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    (tmp_path / "metrics.jsonl").write_text("step,loss\n1,2\n")
    assert convert().returncode == 1
    (tmp_path / "metrics.jsonl").write_text(text + '{"kind": "st')
    assert not convert().stderr
    (tmp_path / "metrics.jsonl").write_text(text + '{"kind": "st\n' + text)  # killed, and resumed
    again = convert()
    assert again.returncode == 0 and "line 4" in again.stderr
    assert scalars_in(tmp_path) == {
        "Train/loss": [(501, 2.5)],
        "Train/grad_norm": [(501, 3)],
        "Train/skipped": [(501, 0), (502, 1)],
        "Gradient norms/w": [(501, 3)],
        "Throughput/tokens_per_second": [(502, 16)],
    }
