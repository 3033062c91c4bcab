import json
import logging

import fp8opt
import fp8opt.torch
import pytest
import torch
from fp8opt.torch import from_config
from support import assert_same_run, parameters, train

CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "weight_decay": 0.1}},
    "gradient_clipping": 0.25,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2},
}
AUTO = {"optimizer.params.lr": 3e-4, "optimizer.params.betas": (0.9, 0.95)}


def test_a_file_gives_what_the_arguments_would(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    weights, others = parameters(torch.bfloat16), parameters(torch.bfloat16)
    optimizer = from_config(weights, str(tmp_path / "ds.json"), auto=AUTO)
    other = fp8opt.torch.AdamW(others, 3e-4, (0.9, 0.95), weight_decay=0.1, max_grad_norm=0.25)
    train(weights, optimizer, 3)
    train(others, other, 3)
    assert type(optimizer) is fp8opt.torch.AdamW
    assert_same_run(optimizer, other)


@pytest.mark.parametrize("name", ["SGD", "Lion", "Adagrad"])
def test_the_file_chooses_the_optimizer_and_the_state(name):
    config = {
        "optimizer": {"type": name, "params": {"lr": 0.5, "momentum": 0.5} if name == "SGD" else {"lr": 0.5}}
    }
    optimizer = from_config(parameters(shapes=[(64, 64)]), config, overrides={"fp8opt.state": "fp32"})
    assert (type(optimizer).__name__, optimizer.param_groups[0]["lr"]) == (name, 0.5)
    assert optimizer.state_bytes() == 4 * 64 * 64


def test_the_files_schedule_and_groups_set_the_rates():
    config = {
        "optimizer": {"type": "SGD", "params": {"lr": 1}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_max_lr": 1, "warmup_num_steps": 4, "warmup_type": "linear"},
        },
        "gradient_clipping": 0,
        "fp8opt": {"groups": [{"name": "slow", "lr": 0.5}]},
    }
    slow, usual = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    slow.grad = torch.ones(1)
    usual.grad = torch.ones(1)
    optimizer = from_config([{"params": [slow], "name": "slow"}, {"params": [usual]}], config)
    for _ in range(7):
        optimizer.step()
    assert (
        usual.item() == 2 * slow.item() == -(0 + 0 + 0.25 + 0.5 + 0.75 + 1 + 1)
    )  # DeepSpeed's lags by a step
    with pytest.raises(fp8opt.ConfigError, match="'slow'"):
        from_config([usual], config)


def test_errors_name_the_key_or_the_file(tmp_path):
    with pytest.raises(fp8opt.ConfigError, match="optimizer.params.lr"):
        from_config(parameters(), CONFIG)
    with pytest.raises(fp8opt.Error, match="absent.json"):
        from_config(parameters(), tmp_path / "absent.json")


def test_the_library_speaks_through_logging(caplog, capfd):
    with caplog.at_level(logging.INFO, "fp8opt"):
        fp8opt.torch.AdamW(parameters(), betas=(0.99, 0.999)).step()
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    assert "adamw with compact state" in caplog.text
    assert capfd.readouterr() == ("", "")
