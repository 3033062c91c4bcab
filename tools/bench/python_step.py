#!/usr/bin/env python3
"""Times the Python package: its step beside the C++ one, its cost for each tensor, and a whole training step
beside PyTorch's fused AdamW. The last needs transformers. The two sides of each ratio take turns.
"""

import argparse
import importlib.util
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

# LLVM's OpenMP, which some builds of PyTorch have, would spin through the other side's step.
os.environ.setdefault("KMP_BLOCKTIME", "10")

import fp8opt.torch  # noqa: E402
import torch  # noqa: E402

Timer = Callable[[], float]  # makes a step, and returns its milliseconds

WARM_UP = 3
SETTLE_SECONDS = 0.03  # lets the other side's idle threads stop spinning

# The arguments of each of our trainers. Released gradients are clipped in their own way.
OURS: dict[str, dict[str, Any]] = {
    "fp8opt": {"max_grad_norm": 1},
    "fp8opt autocast": {"max_grad_norm": 1},
    "held": {"max_grad_norm": 1, "gradients": "held", "held_dtype": "e4m3"},
    "released": {"tensor_clipping": 2, "gradients": "released"},
}


def timer(step: Callable[[], object]) -> Timer:
    def milliseconds() -> float:
        start = time.perf_counter()
        step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    return milliseconds


def in_turns(timers: list[Timer], rounds: int) -> list[list[float]]:
    """A timer that is listed twice makes its second step without a pause."""
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(WARM_UP + rounds):
        for index, milliseconds in enumerate(timers):
            if index == 0 or milliseconds is not timers[index - 1]:
                time.sleep(SETTLE_SECONDS)
            times[index].append(milliseconds())
    return [own[WARM_UP:] for own in times]


def median_ratio(times: list[float], others: list[float]) -> float:
    return statistics.median(own / other for own, other in zip(times, others, strict=True))


def shapes_of(model: str) -> list[tuple[int, ...]]:
    """As `fp8opt bench` has them."""
    if model == "small-tensors":
        return [(256,)] * 10000
    layer: list[tuple[int, ...]] = [(768,)] * 4
    for outputs, inputs in (3, 1), (1, 1), (4, 1), (1, 4):
        layer += [(outputs * 768, inputs * 768), (outputs * 768,)]
    return [(50257, 768), (1024, 768), (768,), (768,), *layer * 12]


def python_step(model: str) -> Timer:
    weights = [(0.02 * torch.randn(shape)).bfloat16().requires_grad_() for shape in shapes_of(model)]
    for weight in weights:
        weight.grad = 0.02 * torch.randn_like(weight)
    optimizer = fp8opt.torch.AdamW(weights, 1e-4, weight_decay=0.1, max_grad_norm=1)
    optimizer.step()
    optimizer.state_dict()  # as any long run has
    return timer(optimizer.step)


def beside_cpp(model: str, program: list[str], rounds: int) -> list[list[float]]:
    options = ["--json", "--paced", "--state", "compact", "--weights", "bf16", "--model", model]
    options += ["--steps", str(2 * (WARM_UP + rounds)), "--threads", str(torch.get_num_threads())]
    pipe = subprocess.PIPE
    bench = subprocess.Popen(
        [*program, "bench", *options], stdin=pipe, stdout=pipe, stderr=pipe, text=True, bufsize=1
    )

    def cpp_step() -> float:
        assert bench.stdin and bench.stderr
        print(file=bench.stdin)
        while (line := bench.stderr.readline()).startswith("fp8opt: info"):
            pass
        return float(line)

    times = in_turns(2 * [python_step(model)] + 2 * [cpp_step], rounds)
    bench.communicate()
    return times


def trainer(kind: str, device: str, tokens: int, connection: Connection) -> None:
    """A process with a peak of its own. It makes a step for each True, and ends on a False."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_default_device(device if device != "cpu" else None)
    torch.set_default_dtype(torch.float32 if "autocast" in kind else torch.bfloat16)
    model = GPT2LMHeadModel(GPT2Config())
    batch = torch.randint(50257, (1, tokens))
    weights = list(model.parameters())
    if kind in OURS:
        optimizer = fp8opt.torch.AdamW(weights, 1e-4, **OURS[kind])
    else:
        optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled="autocast" in kind):
            loss = model(batch, labels=batch).loss
        loss.backward()
        if kind not in OURS:
            torch.nn.utils.clip_grad_norm_(weights, 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    while connection.recv():
        connection.send(timer(step)())
    if device == "cpu":
        connection.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    else:
        outside_pytorch = optimizer.state_bytes() + optimizer.gradient_bytes() if kind in OURS else 0
        connection.send(torch.cuda.max_memory_allocated() + outside_pytorch)


def print_training(device: str, tokens: int, rounds: int) -> None:
    labels = {
        "fp8opt": "fp8opt, bf16 weights",
        "held": "fp8opt, gradients held in E4M3",
        "released": "fp8opt, gradients released",
        "fp8opt autocast": "fp8opt, fp32 weights under autocast",
        "autocast": "PyTorch, fp32 weights under autocast",
        "bf16": "PyTorch, all in bf16",
    }
    context = multiprocessing.get_context("spawn")
    connections = []
    for kind in labels:
        ours, theirs = context.Pipe()
        context.Process(target=trainer, args=(kind, device, tokens, theirs), daemon=True).start()
        connections.append(ours)

    def asking(connection: Connection, steps: bool) -> Timer:
        def ask() -> float:
            connection.send(steps)
            return connection.recv()

        return ask

    times = in_turns([asking(connection, True) for connection in connections], rounds)
    pytorch = times[list(labels).index("autocast")]
    print(f"\n| A training step on {tokens} tokens | ms | Times as fast | Peak MiB |\n|---|--:|--:|--:|")
    for label, own, connection in zip(labels.values(), times, connections, strict=True):
        peak = asking(connection, False)() / 2**20
        print(f"| {label} | {statistics.median(own):.0f} | {median_ratio(pytorch, own):.2f} | {peak:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--program", nargs=1, default=[sys.executable, "-m", "fp8opt"], help="the fp8opt command"
    )
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--tokens", type=int, default=128, help="of a training step; 0 leaves that out")
    args = parser.parse_args()
    if args.tokens and importlib.util.find_spec("transformers"):
        print_training(
            args.device, args.tokens, max(args.rounds // 3, 1)
        )  # first, as a child inherits our peak

    torch.set_default_device(args.device if args.device != "cpu" else None)
    for model in "gpt2", "small-tensors":
        if args.device == "cuda":  # gpu_bench has the C++ step there
            print(f"{model}: {statistics.median(in_turns([python_step(model)], 5)[0]):.3f} ms in Python")
            continue
        times = beside_cpp(model, args.program, args.rounds)
        for when, ours, cpp in ("after a pause", times[0], times[2]), ("after a step", times[1], times[3]):
            extra = statistics.median(map(float.__sub__, ours, cpp)) / len(shapes_of(model))
            print(
                f"{model}, {when}: {statistics.median(ours):.1f} ms in Python",
                f"and {statistics.median(cpp):.1f} in C++; {median_ratio(ours, cpp):.3f} times as long,",
                f"or {1e3 * extra:.2f} us more for each tensor",
            )


if __name__ == "__main__":
    main()
