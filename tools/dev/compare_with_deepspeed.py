#!/usr/bin/env python3
"""Checks that `fp8opt config` resolves each file of a folder as DeepSpeed itself does.

Every file is tried on 1, 2, 4 and 8 ranks, with "auto" filled for fp16 and for bf16.
Needs the torch and deepspeed packages, but no GPU.
"""

import argparse
import inspect
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import hjson
import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lion import FusedLion
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

Settings = dict[str, Any]

SCHEDULES = {
    "WarmupLR": "warmup",
    "WarmupDecayLR": "warmup_decay",
    "WarmupCosineLR": "warmup_cosine",
    "OneCycle": "one_cycle",
    "LRRangeTest": "range_test",
}
# An attribute of DeepSpeed's schedulers, and our setting.
SCHEDULE_ATTRIBUTES = {
    "min_lrs": "min_lr",
    "min_lr": "min_lr",
    "max_lrs": "max_lr",
    "warmup_num_steps": "warmup_steps",
    "first_step_size": "warmup_steps",
    "total_num_steps": "total_steps",
    "total_size": "total_steps",
    "warmup_min_ratio": "warmup_min_ratio",
    "cos_min_ratio": "cosine_min_ratio",
    "step_size": "step_size",
    "step_rate": "step_rate",
}
DTYPES = {None: None, torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def auto_values(ranks: int, fp16: bool) -> Settings:
    return {
        "train_batch_size": 12 * ranks,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.7,
        "fp16.enabled": fp16,
        "bf16.enabled": not fp16,
        "optimizer.params.lr": 2e-5,
        "optimizer.params.betas": [0.85, 0.97],
        "optimizer.params.eps": 1e-6,
        "optimizer.params.weight_decay": 0.05,
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": 2e-5,
        "scheduler.params.warmup_num_steps": 50,
        "scheduler.params.total_num_steps": 900,
    }


def fill(section: Settings, values: Settings, prefix: str = "") -> Settings:
    """Replaces each "auto" that has a value, and returns the replacements."""
    used = {}
    for key, value in section.items():
        if isinstance(value, dict):
            used.update(fill(value, values, f"{prefix}{key}."))
        elif value == "auto" and prefix + key in values:
            section[key] = used[prefix + key] = values[prefix + key]
    return used


def deepspeed_config(document: Settings, ranks: int) -> Any:
    class OnRanks(DeepSpeedConfig):
        def _configure_train_batch_size(self) -> None:
            self.world_size = ranks
            super()._configure_train_batch_size()

    return OnRanks(document)


def muon_settings(given: Settings) -> Settings:
    matrix, vector = (torch.zeros(shape, requires_grad=True) for shape in [(2, 2), (2,)])
    matrix.use_muon, vector.use_muon = True, False
    muon, adam = MuonWithAuxAdam(DeepSpeedEngine._muon_param_groups([matrix, vector], given)).param_groups
    return {
        "optimizer.type": "muon",
        "optimizer.lr": muon["lr"],
        "optimizer.weight_decay": muon["weight_decay"],
        "optimizer.beta1": adam["betas"][0],
        "optimizer.beta2": adam["betas"][1],
        "optimizer.eps": adam["eps"],
        "muon.momentum": muon["momentum"],
        "muon.adamw_lr": adam["lr"],
    }


def optimizer_settings(name: str, given: Settings) -> Settings:
    if name == "muon":
        return muon_settings(given)
    classes = {"adam": FusedAdam, "adamw": FusedAdam, "lion": FusedLion, "adagrad": torch.optim.Adagrad}
    chosen = classes.get(name) or getattr(torch.optim, name)
    decoupled = name == "adamw" or (name == "adam" and given.get("adam_w_mode", True))
    if given.get("torch_adam"):
        chosen = torch.optim.AdamW if decoupled else torch.optim.Adam
    params = {key: value.default for key, value in inspect.signature(chosen).parameters.items()} | given
    if "betas" in params:
        params["beta1"], params["beta2"] = params["betas"]
    params["type"] = "adamw" if decoupled else name.lower()
    keys = ["type", "lr", "weight_decay", "beta1", "beta2", "eps", "bias_correction", "momentum", "nesterov"]
    return {f"optimizer.{key}": params[key] for key in keys if key in params}


def schedule_settings(name: str, params: Settings, lr: float, is_muon: bool) -> Settings:
    optimizer = torch.optim.Adam([torch.zeros(1)], lr=lr)
    if is_muon:
        optimizer = MuonWithAuxAdam([{"params": [torch.zeros(2, 2)], "use_muon": True, "lr": lr}])
    scheduler = getattr(lr_schedules, name)(optimizer, **params)
    settings: Settings = {"schedule.type": SCHEDULES[name]}
    for attribute, key in SCHEDULE_ATTRIBUTES.items():
        value = getattr(scheduler, attribute, None)
        if value is not None:
            settings[f"schedule.{key}"] = value[0] if isinstance(value, list) else value
    if hasattr(scheduler, "warmup_type"):
        settings["schedule.linear_warmup"] = scheduler.warmup_type == "linear"
    if getattr(scheduler, "cycle_momentum", False):
        settings["optimizer.beta2"] = optimizer.param_groups[0]["betas"][1]
    return settings


def scaler_settings(fp16: Any) -> Settings:
    if not fp16.enabled or fp16.loss_scale != 0:
        return {"loss_scale.dynamic": False, "loss_scale.initial": fp16.loss_scale if fp16.enabled else 1}
    return {
        "loss_scale.dynamic": True,
        "loss_scale.initial": fp16.initial_dynamic_scale(),
        "loss_scale.window": fp16.loss_scale_window,
        "loss_scale.hysteresis": fp16.hysteresis,
        "loss_scale.consecutive_hysteresis": fp16.consecutive_hysteresis,
        "loss_scale.min": fp16.min_loss_scale,
    }


def theirs(document: Settings, ranks: int) -> Settings | None:
    try:
        config = deepspeed_config(document, ranks)
    except (AssertionError, ValueError):
        return None
    settings = {
        "batch.total": config.train_batch_size,
        "batch.micro": config.train_micro_batch_size_per_gpu,
        "batch.accumulation_steps": config.gradient_accumulation_steps,
        "gradient_clipping": config.gradient_clipping,
        "recipe.fp16": config.float16_config.enabled,
        "recipe.bf16": config.bfloat16_config.enabled,
        "zero_stage": min(int(config.zero_optimization_stage), 2),  # stage 3 runs as 2
        "communication_dtype": DTYPES[config.communication_data_type],
        "schedule.type": "constant",
    } | scaler_settings(config.float16_config)
    if config.optimizer_name:
        settings |= optimizer_settings(config.optimizer_name, config.optimizer_params or {})
    if config.scheduler_name:
        lr = settings.get("optimizer.lr", 1e-3)
        is_muon = config.optimizer_name == "muon"
        settings |= schedule_settings(config.scheduler_name, config.scheduler_params or {}, lr, is_muon)
    return settings


def ours(program: Path, path: Path, filled: Settings, ranks: int) -> Settings | None:
    command = [str(program), "config", str(path), "--json", f"--ranks={ranks}"]
    command += [f"--set={key}={json.dumps(value)}" for key, value in filled.items()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 1:
        return None
    result.check_returncode()
    settings = {row["setting"]: row["value"] for row in json.loads(result.stdout)["settings"]}
    settings.setdefault("schedule.max_lr", settings["optimizer.lr"])
    settings.setdefault("muon.adamw_lr", settings["optimizer.lr"])
    return settings


def differences(expected: Settings | None, actual: Settings | None) -> list[str]:
    if expected is None or actual is None:
        return (
            [] if expected is actual else [f"only {'DeepSpeed' if expected is None else 'fp8opt'} refuses it"]
        )
    return [
        f"{key} is {actual.get(key)}, but {value} in DeepSpeed"
        for key, value in expected.items()
        if actual.get(key) != value
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--program", type=Path, default=Path("build/bin/fp8opt"))
    arguments = parser.parse_args()

    paths = sorted(arguments.folder.glob("*.json"))
    compared = refused = failures = 0
    for path in paths:
        for ranks, fp16 in [(1, True), (1, False), (2, True), (4, False), (8, True)]:
            document = hjson.loads(path.read_text(encoding="utf-8"))
            filled = fill(document, auto_values(ranks, fp16))
            expected = theirs(document, ranks)
            found = differences(expected, ours(arguments.program, path, filled, ranks))
            for difference in found:
                print(f"{path.name} on {ranks} ranks: {difference}")
            failures += len(found)
            compared += len(expected or {})
            refused += expected is None
    print(f"{len(paths)} files, {compared} values, {refused} refusals by DeepSpeed, {failures} differences")
    return 1 if failures or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
