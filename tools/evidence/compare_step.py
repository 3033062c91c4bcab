#!/usr/bin/env python3
"""Times whole optimizer steps of fp8opt and of other libraries on this CPU, in alternation.

Each round times one step of each, so that a ratio comes from a pair that met the same machine.
Needs PyTorch (conda-forge's pytorch-cpu will do); other rivals need their own packages. The rival
"fp8opt" is this library's default case, with bf16 weights if the case has them.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# LLVM's OpenMP, which some builds of PyTorch have, would spin through the other side's step.
os.environ.setdefault("KMP_BLOCKTIME", "10")

import torch  # noqa: E402

Step = Callable[[], None]
Shape = tuple[int, ...]

LR = 1e-4
DECAY = 0.1
CLIP = 1.0
WARM_UP_STEPS = 3
SETTLE_SECONDS = 0.03  # lets the other side's idle threads stop spinning


@dataclass(frozen=True)
class Case:
    model: str = "gpt2"
    all_fp32: bool = False
    options: tuple[str, ...] = ()


BF16 = ("--weights", "bf16")
VARIANTS = {
    "lean": ("--state", "lean"),
    "minimal": ("--state", "minimal"),
    "e4m3-grads": ("--grads", "e4m3"),
    "e5m2-grads": ("--grads", "e5m2"),
    "lion": ("--optimizer", "lion"),
    "sgd": ("--optimizer", "sgd"),
}

CASES = {
    "default": Case(),
    "avx2": Case(options=("--isa", "avx2")),
    "fp32": Case(all_fp32=True, options=("--weights", "f32", "--grads", "f32", "--state", "fp32")),
    "compact-fp32": Case(all_fp32=True, options=("--weights", "f32", "--grads", "f32", "--state", "compact")),
    "small-tensors": Case(model="small-tensors"),
    "1.2b": Case(model="1.2b"),
    "bf16": Case(options=BF16),
    "compact": Case(options=("--state", "compact")),
    "compact-bf16": Case(options=("--state", "compact", *BF16)),
    "fp32-state-bf16": Case(options=("--state", "fp32", *BF16)),
    "compact-e4m3-grads": Case(options=("--state", "compact", "--grads", "e4m3")),
    **{name: Case(options=options) for name, options in VARIANTS.items()},
    **{f"{name}-bf16": Case(options=(*options, *BF16)) for name, options in VARIANTS.items()},
    "blockwise": Case(options=("--scaling", "block_128x128")),
    "mxfp8": Case(options=("--scaling", "mxfp8")),
    "tensorwise": Case(options=("--scaling", "tensor")),
    "nvfp4": Case(options=("--weights", "e2m1", "--scaling", "nvfp4_16x16")),
}


def shapes_of(model: str) -> list[Shape]:
    """As `fp8opt bench` has them."""
    if model == "small-tensors":
        return [(256,)] * 10000
    width = 768
    layer: list[Shape] = [(width,)] * 4
    for outputs, inputs in (3, 1), (1, 1), (4, 1), (1, 4):
        layer += [(outputs * width, inputs * width), (outputs * width,)]
    return [(50257, width), (1024, width), (width,), (width,), *layer * 12]


def random_masters(shapes: list[Shape]) -> list[torch.Tensor]:
    masters = [(0.02 * torch.randn(shape)).requires_grad_() for shape in shapes]
    for master in masters:
        master.grad = 0.02 * torch.randn_like(master)
    return masters


def gradients_of(masters: list[torch.Tensor]) -> list[torch.Tensor]:
    return [master.grad for master in masters if master.grad is not None]


def mixed_precision_step(masters: list[torch.Tensor], clip_and_update: Step, copies: bool = True) -> Step:
    """Widens bf16 gradients, clips and updates, and copies the masters to bf16 weights unless that has."""
    wide_gradients = gradients_of(masters)
    gradients = [gradient.bfloat16() for gradient in wide_gradients]
    weights = [master.detach().bfloat16() for master in masters]

    def step() -> None:
        with torch.no_grad():
            torch._foreach_copy_(wide_gradients, gradients)
            clip_and_update()
            if copies:
                torch._foreach_copy_(weights, masters)

    return step


def clipped(masters: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        torch.nn.utils.clip_grad_norm_(masters, CLIP, foreach=True)
        optimizer.step()

    return step


def gradient_norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    """PyTorch's quickest way on a CPU: a dot product is a parallel sum of squares, which its norm is not."""
    if len(gradients) > 1000:
        return torch.nn.utils.get_total_norm(gradients, foreach=True)
    return torch.stack([torch.dot(g.view(-1), g.view(-1)) for g in gradients]).sum().sqrt()


def clip_divisor(masters: list[torch.Tensor]) -> torch.Tensor:
    return ((gradient_norm(gradients_of(masters)) + 1e-6) / CLIP).clamp(min=1)


def pytorch(masters: list[torch.Tensor], case: Case) -> Step:
    optimizer = torch.optim.AdamW(masters, LR, weight_decay=DECAY, fused=True)
    if case.all_fp32:
        return clipped(masters, optimizer)

    def clip_and_update() -> None:
        vars(optimizer)["grad_scale"] = clip_divisor(masters)  # the fused kernel divides, which saves a pass
        optimizer.step()

    return mixed_precision_step(masters, clip_and_update)


def deepspeed(masters: list[torch.Tensor], _: Case) -> Step:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    optimizer = DeepSpeedCPUAdam(masters, LR, weight_decay=DECAY)
    if not optimizer.copy_supported():
        return mixed_precision_step(
            masters, lambda: optimizer.step(grad_scale=1 / float(clip_divisor(masters)))
        )

    weights = {master: master.detach().bfloat16().view(-1) for master in masters}
    copy = 1 << 30, lambda master, start, count: weights[master][start : start + count], lambda *_: None
    return mixed_precision_step(
        masters,
        lambda: optimizer.step(grad_scale=1 / float(clip_divisor(masters)), bf16_copy=copy),
        copies=False,
    )


def eight_bit(masters: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def clip_and_update() -> None:
        torch._foreach_div_(gradients_of(masters), float(clip_divisor(masters)))
        optimizer.step()

    return mixed_precision_step(masters, clip_and_update)


def torchao(masters: list[torch.Tensor], _: Case) -> Step:
    from torchao.optim import AdamW8bit

    return eight_bit(masters, AdamW8bit(masters, LR, weight_decay=DECAY))


def bitsandbytes(masters: list[torch.Tensor], _: Case) -> Step:
    from bitsandbytes.optim import AdamW8bit

    return eight_bit(masters, AdamW8bit(masters, LR, weight_decay=DECAY))


RIVALS = {rival.__name__: rival for rival in (pytorch, deepspeed, torchao, bitsandbytes)}


class Bench:
    """`fp8opt bench`, a step at a time."""

    def __init__(self, program: Path, case: Case, rounds: int) -> None:
        command = [str(program), "bench", "--json", "--paced", "--model", case.model, "--steps", str(rounds)]
        command += ["--threads", str(torch.get_num_threads()), *case.options]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, bufsize=1)

    def milliseconds(self) -> float:
        assert self.process.stdin and self.process.stderr
        print(file=self.process.stdin)
        while (line := self.process.stderr.readline()).startswith("fp8opt: info"):
            pass
        if not line[:1].isdigit():
            raise SystemExit(f"fp8opt bench failed: {line.strip()}")
        return float(line)

    def report(self) -> dict[str, float]:
        report: dict[str, float] = json.loads(self.process.communicate()[0])
        return report


def timed(step: Step) -> Callable[[], float]:
    def milliseconds() -> float:
        start = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - start)

    return milliseconds


def compare(program: Path, case: Case, rival: Callable[[], float], rounds: int) -> dict[str, float]:
    for _ in range(WARM_UP_STEPS):
        rival()
    bench = Bench(program, case, rounds)
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(rounds):
        for times, milliseconds in (ours, bench.milliseconds), (theirs, rival):
            time.sleep(SETTLE_SECONDS)
            times.append(milliseconds())
    ratios = sorted(rival_ms / our_ms for rival_ms, our_ms in zip(theirs, ours, strict=True))
    report = bench.report()
    return {
        "parameters": report["parameters"],
        "fp8opt_ms": statistics.median(ours),
        "rival_ms": statistics.median(theirs),
        "ratio": statistics.median(ratios),
        "ratio_lower_quartile": ratios[len(ratios) // 4],
        "ratio_upper_quartile": ratios[3 * len(ratios) // 4],
        "limit_ms": report["limit_ms"],
        "share_of_limit": report["share_of_limit"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, default="default")
    parser.add_argument("--rival", choices=[*RIVALS, "fp8opt"], default="pytorch")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[2] / "build/bin/fp8opt")
    arguments = parser.parse_args()
    if arguments.case == "avx2":
        # Both are read when the first kernel runs.
        os.environ.update(ATEN_CPU_CAPABILITY="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2")

    case = CASES[arguments.case]
    if arguments.rival == "fp8opt":
        default = CASES["bf16" if arguments.case.endswith("-bf16") else "default"]
        rival = Bench(arguments.program, default, WARM_UP_STEPS + arguments.rounds).milliseconds
    elif case.model == "1.2b":
        parser.error("the case 1.2b is for the rival fp8opt")
    else:
        rival = timed(RIVALS[arguments.rival](random_masters(shapes_of(case.model)), case))
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{arguments.case} against {arguments.rival}; PyTorch {torch.__version__} with {capability}")
    for name, value in compare(arguments.program, case, rival, arguments.rounds).items():
        print(f"  {name:22} {value:14.3f}")


if __name__ == "__main__":
    main()
