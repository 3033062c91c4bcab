"""Small real runs, healthy and broken, on which `fp8opt doctor` is scored.

A broken run is a healthy one with one mistake. Keys with a dot are the library's settings; trainers.py has
the others. The rules were written from DEVELOPMENT alone, so never tune them on HELD_OUT.
"""

from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]

# The findings that name each cause.
CAUSES = {
    "high rate": {"diverged", "large_updates"},
    "low rate": {"small_updates"},
    "no warmup": {"missing_warmup"},
    "eps": {"large_eps"},
    "decay": {"strong_decay"},
    "high scale": {"frequent_skips"},
    "low scale": {"gradient_underflow"},
    "bad batch": {"bad_batch"},
    "schedule": {"frozen_schedule"},
}


@dataclass(frozen=True)
class Run:
    healthy: Settings
    cause: str | None = None
    mistake: Settings = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.healthy | self.mistake


GPT = {"model": "train_gpt"}
GPT_BF16 = GPT | {"recipe": "bf16_mixed"}
GPT_MXFP8 = GPT | {"recipe": "bf16_with_mxfp8_mixed"}
GPT_FP16 = GPT | {"recipe": "fp16_mixed"}
GPT_MUON = GPT_BF16 | {"optimizer": "muon", "state": "compact"}
LLAMA = {"model": "llama", "optimizer.lr": 3e-3}
LLAMA_NO_LOSS = LLAMA | {"reports_loss": False}
LLAMA_UNCLIPPED = LLAMA | {"gradient_clipping": 0, "optimizer.beta2": 0.999}
LLAMA_SGD = LLAMA | {
    "optimizer": "SGD",
    "optimizer.lr": 0.1,
    "optimizer.weight_decay": 0,
    "gradient_clipping": 0,
}
LLAMA_HOT = LLAMA_UNCLIPPED | {"optimizer.lr": 2e-2, "schedule.warmup_steps": 100}
FINETUNE = {"model": "distilgpt2", "optimizer.lr": 5e-5, "steps": 60, "batch": 2, "schedule.warmup_steps": 0}

DEVELOPMENT = [
    Run(GPT),
    Run(GPT_BF16),
    Run(GPT_MXFP8),
    Run(GPT_FP16),
    Run(GPT_MUON),
    Run(GPT | {"gradients": "released", "experts": 4}),
    Run(GPT_BF16 | {"batch": 2}),
    Run(GPT_BF16 | {"stop_after": 25}),
    Run(GPT_BF16 | {"detour": ("code", 150, 300), "stop_after": 170}),
    Run(GPT_BF16 | {"detour": ("noise", 200, 201)}),
    Run(LLAMA),
    Run(LLAMA_NO_LOSS),
    Run(LLAMA_UNCLIPPED),
    Run(LLAMA_SGD),
    Run(LLAMA_HOT),
    Run(LLAMA | {"optimizer": "Lion", "optimizer.lr": 5e-4, "optimizer.weight_decay": 1}),
    Run(LLAMA | {"text_bytes": 300, "steps": 400}),
    Run(LLAMA | {"loss_factor": 512}),
    Run(FINETUNE),
    Run(FINETUNE | {"optimizer.lr": 1e-6}),
    Run(GPT, "high rate", {"lr": 3}),
    Run(GPT_MXFP8, "high rate", {"lr": 3, "stop_after": 70}),
    Run(GPT_BF16, "high rate", {"lr": 3, "stop_after": 120}),
    Run(GPT_BF16, "high rate", {"lr": 0.2}),
    Run(GPT_MUON, "high rate", {"lr": 1}),
    Run(LLAMA_NO_LOSS, "high rate", {"optimizer.lr": 0.3}),
    Run(LLAMA_SGD, "high rate", {"optimizer.lr": 3}),
    Run(FINETUNE, "high rate", {"optimizer.lr": 5e-3}),
    Run(FINETUNE | {"schedule.warmup_steps": 10, "seed": 1}, "high rate", {"optimizer.lr": 2e-2}),
    Run(GPT_BF16, "low rate", {"lr": 5e-6}),
    Run(LLAMA, "low rate", {"optimizer.lr": 1e-6}),
    Run(LLAMA_HOT, "no warmup", {"schedule.warmup_steps": 0}),
    Run(GPT_BF16 | {"lr": 0.03}, "no warmup", {"schedule.warmup_steps": 2}),
    Run(GPT_BF16, "eps", {"optimizer.eps": 0.1}),
    Run(LLAMA, "eps", {"optimizer.eps": 1e-2}),
    Run(GPT_BF16, "decay", {"optimizer.weight_decay": 10}),
    Run(LLAMA, "decay", {"optimizer": "Adam"}),
    Run(GPT_FP16, "high scale", {"loss_scale.dynamic": False, "loss_scale.initial": 2**24}),
    Run(GPT_FP16, "low scale", {"loss_scale.dynamic": False, "loss_scale.initial": 2**-16}),
    Run(LLAMA_UNCLIPPED, "bad batch", {"unnormalized_step": 60}),
    Run(LLAMA_SGD, "bad batch", {"detour": ("repeats", 170, 171)}),
    Run(GPT_BF16, "schedule", {"schedule.total_steps": 60}),
    Run(LLAMA, "schedule", {"steps_scheduler": False}),
]

GPT_WIDE = GPT | {"width": 96, "layers": 3, "seed": 1, "state": "compact"}
GPT_EXPERTS = GPT | {"experts": 4, "seed": 2, "recipe": "bf16_with_fp8_delayed_scaling_mixed"}
GPT_HELD = GPT_FP16 | {"gradients": "held", "state": "lean", "seed": 3}
NEOX = {"model": "neox", "optimizer.lr": 2e-3, "seed": 1}
NEOX_FP16 = NEOX | {"dtype": "float16", "loss_scale.dynamic": True}
NEOX_MUON = NEOX | {"optimizer": "Muon", "optimizer.lr": 5e-3}
NEOX_UNCLIPPED = NEOX | {"gradient_clipping": 0, "optimizer.beta2": 0.999, "state": "fp32"}
NEOX_HOT = NEOX_UNCLIPPED | {"optimizer.lr": 3e-2, "schedule.warmup_steps": 100}
LSTM = {"model": "lstm", "optimizer.lr": 1e-2, "dtype": "float32", "optimizer.weight_decay": 0.01}
LSTM_SGD = LSTM | {"optimizer": "SGD", "optimizer.lr": 1, "optimizer.weight_decay": 0, "gradient_clipping": 0}
FINETUNE_FAST = FINETUNE | {"optimizer.lr": 2e-4, "schedule.warmup_steps": 10, "seed": 1}
FINETUNE_HOT = FINETUNE_FAST | {"optimizer.lr": 1e-3, "schedule.warmup_steps": 30, "gradient_clipping": 0}
NEOX_SMALL_BATCH = NEOX_HOT | {"batch": 4, "seed": 2, "steps": 300, "schedule.warmup_steps": 200}

HELD_OUT = [
    Run(GPT_WIDE),
    Run(GPT_EXPERTS),
    Run(GPT_HELD),
    Run(GPT_WIDE | {"recipe": "bf16_with_nvfp4_mixed", "steps": 150}),
    Run(NEOX),
    Run(NEOX_FP16),
    Run(NEOX_MUON),
    Run(NEOX_UNCLIPPED),
    Run(NEOX_HOT),
    Run(NEOX | {"schedule.warmup_steps": 2000}),
    Run(NEOX | {"batch": 1, "steps": 1200}),
    Run(NEOX | {"detour": ("code", 120, 200)}),
    Run(NEOX | {"detour": ("repeats", 100, 101)}),
    Run(LSTM),
    Run(LSTM_SGD),
    Run(LSTM | {"optimizer": "Adagrad", "optimizer.lr": 0.05, "optimizer.weight_decay": 0}),
    Run(FINETUNE_FAST),
    Run(NEOX_SMALL_BATCH),
    Run(FINETUNE_HOT),
    Run(GPT_WIDE, "high rate", {"lr": 1}),
    Run(GPT_EXPERTS, "high rate", {"lr": 0.5, "stop_after": 150}),
    Run(NEOX, "high rate", {"optimizer.lr": 0.2}),
    Run(NEOX_MUON, "high rate", {"optimizer.lr": 2, "reports_loss": False}),
    Run(LSTM, "high rate", {"optimizer.lr": 1}),
    Run(FINETUNE_FAST | {"seed": 2, "batch": 4, "steps": 40}, "high rate", {"optimizer.lr": 8e-3}),
    Run(GPT_WIDE, "low rate", {"lr": 1e-5}),
    Run(LSTM, "low rate", {"optimizer.lr": 1e-5}),
    Run(NEOX_HOT, "no warmup", {"schedule.warmup_steps": 0}),
    Run(GPT_EXPERTS | {"lr": 0.04, "schedule.warmup_steps": 100}, "no warmup", {"schedule.warmup_steps": 2}),
    Run(NEOX_SMALL_BATCH, "no warmup", {"schedule.warmup_steps": 0}),
    Run(FINETUNE_HOT, "no warmup", {"schedule.warmup_steps": 0}),
    Run(GPT_HELD, "eps", {"optimizer.eps": 1e-2}),
    Run(NEOX, "eps", {"optimizer.eps": 1}),
    Run(LSTM, "eps", {"optimizer.eps": 0.03}),
    Run(GPT_WIDE, "decay", {"optimizer.weight_decay": 50}),
    Run(NEOX, "decay", {"optimizer.weight_decay": 20}),
    Run(LSTM_SGD, "decay", {"optimizer.weight_decay": 0.01}),
    Run(GPT_HELD, "high scale", {"loss_scale.dynamic": False, "loss_scale.initial": 2**20}),
    Run(NEOX_FP16, "high scale", {"loss_scale.dynamic": False, "loss_scale.initial": 2**19}),
    Run(NEOX_FP16, "low scale", {"loss_scale.dynamic": False, "loss_scale.initial": 2**-14}),
    Run(NEOX_UNCLIPPED, "bad batch", {"unnormalized_step": 40}),
    Run(LSTM_SGD, "bad batch", {"unnormalized_step": 150}),
    Run(GPT_EXPERTS, "schedule", {"schedule.total_steps": 40}),
    Run(NEOX, "schedule", {"schedule.total_steps": 50}),
]
