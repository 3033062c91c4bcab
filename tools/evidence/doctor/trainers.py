"""Carries out a run of runs.py, with train_gpt or with a PyTorch loop, into a run directory."""

import json
import math
import random
import subprocess
from pathlib import Path
from typing import Any

import fp8opt.torch
import torch
import transformers
from runs import Settings

ROOT = Path(__file__).resolve().parents[3]
SAVES = 5
CONTEXT = 32


def other_text(kind: str) -> bytes:
    """What a "detour" trains on, after its first step and up to its last."""
    if kind == "code":
        return (ROOT / "LICENSE").read_bytes() + (ROOT / "include/fp8opt/config.h").read_bytes()
    return random.Random(0).randbytes(20000) if kind == "noise" else b"=" * 20000


def train_gpt(settings: Settings, text: Path, run: Path) -> float:
    options = {"layers": 4, "width": 64, "heads": 2, "context": CONTEXT, "steps": 300} | settings
    del options["model"]
    last = options.pop("stop_after", options["steps"])
    parts = [(text, last)]
    if "detour" in options:
        kind, start, end = options.pop("detour")
        other = run.with_suffix(".txt")
        other.write_bytes(other_text(kind))
        parts = [(text, start), (other, min(end, last)), (text, last)]
    command: list[str | Path] = [
        ROOT / "build/bin/train_gpt",
        "--threads=1",
        "--sample=0",
        "--validation-bytes=16384",
    ]
    command += ["--save", run, f"--keep-last={SAVES + 3}", f"--save-every={options['steps'] // SAVES}"]
    for key, value in options.items():
        command += ["--set", f"fp8opt.{key}={json.dumps(value)}"] if "." in key else [f"--{key}={value}"]
    for source, stop in parts:
        resume = ["--resume", str(run)] if run.exists() else []
        done = subprocess.run(
            [*command, *resume, "--text", source, f"--stop-after={stop}"], capture_output=True
        )
        if b"doctor" in done.stdout:
            return math.inf
        done.check_returncode()
    return json.loads(done.stdout.splitlines()[-1])["validation_loss"] or math.inf


class Lstm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, 64)
        self.cell = torch.nn.LSTM(64, 128, batch_first=True)
        self.head = torch.nn.Linear(128, 256)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.head(self.cell(self.embedding(tokens))[0]),)


def model_and_tokens(name: str, text: bytes) -> tuple[Any, list[int]]:
    if name == "distilgpt2":
        hub = "distilbert/distilgpt2"
        tokens = transformers.AutoTokenizer.from_pretrained(hub)(text[:200000].decode())["input_ids"]
        return transformers.AutoModelForCausalLM.from_pretrained(hub).train(), tokens
    if name == "lstm":
        return Lstm(), list(text)
    kind = transformers.LlamaConfig if name == "llama" else transformers.GPTNeoXConfig
    config = kind(
        vocab_size=256, hidden_size=64, intermediate_size=256, num_hidden_layers=3, num_attention_heads=2
    )
    return transformers.AutoModelForCausalLM.from_config(config), list(text)


def make_optimizer(model: Any, settings: Settings) -> Any:
    kind = settings["optimizer"]
    arguments = {
        "lr": settings["optimizer.lr"],
        "weight_decay": settings["optimizer.weight_decay"],
        "max_grad_norm": settings["gradient_clipping"],
        "state": settings["state"],
        "loss_scale": "dynamic" if settings.get("loss_scale.dynamic") else settings.get("loss_scale.initial"),
        "spike_threshold": settings.get("spike_threshold"),
    }
    if kind.startswith("Adam"):
        arguments.update(betas=(0.9, settings["optimizer.beta2"]), eps=settings["optimizer.eps"])
    own: dict[str, Settings] = {"SGD": {"momentum": 0.9}, "Muon": {"adjust_lr_fn": "match_rms_adamw"}}
    arguments.update(own.get(kind, {}))
    return getattr(fp8opt.torch, kind)(model.named_parameters(), **arguments)


def batch_loss(model: Any, tokens: torch.Tensor, batch: int) -> torch.Tensor:
    windows = tokens.unfold(0, CONTEXT + 1, 1)
    rows = windows[torch.randint(len(windows), (batch,))]
    logits = model(rows[:, :-1])[0].float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


PYTORCH_DEFAULTS = {
    "steps": 200,
    "batch": 16,
    "seed": 0,
    "dtype": "bfloat16",
    "state": "compact",
    "optimizer": "AdamW",
    "optimizer.beta2": 0.95,
    "optimizer.eps": 1e-8,
    "optimizer.weight_decay": 0.1,
    "gradient_clipping": 1,
    "schedule.warmup_steps": 20,
    "detour": ("noise", 0, 0),
    "text_bytes": None,  # a few hundred are soon known by heart
    "loss_factor": 1,
    "unnormalized_step": 0,  # whose loss is summed over its tokens
    "reports_loss": True,
    "steps_scheduler": True,
}


def train_pytorch(given: Settings, text: Path, run: Path) -> float:
    settings: Settings = PYTORCH_DEFAULTS | given
    steps, batch = settings["steps"], settings["batch"]
    torch.manual_seed(settings["seed"])
    model, tokens = model_and_tokens(settings["model"], text.read_bytes())
    model.to(getattr(torch, settings["dtype"]))
    training, validation = torch.tensor(tokens).tensor_split([len(tokens) * 9 // 10])
    training = training[: settings["text_bytes"]]
    kind, start, end = settings["detour"]
    other = torch.tensor(list(other_text(kind)))
    optimizer = make_optimizer(model, settings)
    scheduler = transformers.get_linear_schedule_with_warmup(
        optimizer, settings["schedule.warmup_steps"], settings.get("schedule.total_steps", steps)
    )
    saves = 2 if settings["model"] == "distilgpt2" else SAVES
    try:
        for step in range(1, steps + 1):
            loss = (
                batch_loss(model, other if start < step <= end else training, batch) * settings["loss_factor"]
            )
            if step == settings["unnormalized_step"]:
                loss = loss * batch * CONTEXT
            optimizer.scale(loss).backward()
            if settings["reports_loss"]:
                optimizer.report_loss(loss)
            optimizer.step()
            optimizer.zero_grad()
            if settings["steps_scheduler"]:
                scheduler.step()
            if step % (steps // saves) == 0:
                optimizer.save(run, keep_last=saves)
    except fp8opt.LossScaleError:
        optimizer.save(run, keep_last=saves + 1)
        return math.inf
    torch.manual_seed(0)
    with torch.no_grad():
        result = batch_loss(model.eval(), validation, 128).item()
    return result if math.isfinite(result) else math.inf


def train(settings: Settings, text: Path, run: Path) -> float:
    """Returns the validation loss, which is infinite if the run died."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return (train_gpt if settings["model"] == "train_gpt" else train_pytorch)(settings, text, run)
