#!/usr/bin/env python3
"""Times PyTorch's fused AdamW on gpu_bench's tensors, alone and as a whole mixed-precision step."""

import statistics
import sys
import time
from collections.abc import Callable

LEFT_OUT = 77
ROUNDS = 5

try:
    import torch
except ImportError:
    print("fp8opt was timed, but this Python has no PyTorch to compare it with")
    sys.exit(LEFT_OUT)

Shape = tuple[int, ...]


def gpt2_shapes(width: int = 768) -> list[Shape]:
    layer: list[Shape] = [(width,)] * 4
    for outputs, inputs in (3, 1), (1, 1), (4, 1), (1, 4):
        layer += [(outputs * width, inputs * width), (outputs * width,)]
    return [(50257, width), (1024, width), (width,), (width,), *layer * 12]


MODELS: dict[str, list[Shape]] = {
    "state/*": [(512, 4096)] * 256,
    "model/small": [(1024,)] * 10000,
    "model/gpt2/*": gpt2_shapes(),
}


def seconds_per_call(call: Callable[[], object]) -> float:
    """The median over rounds, each of which queues several calls and then waits."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    timed(1)
    return statistics.median(timed(ROUNDS) for _ in range(ROUNDS))


def time_model(name: str, shapes: list[Shape]) -> None:
    masters = [0.02 * torch.randn(shape, device="cuda") for shape in shapes]
    weights = [master.bfloat16() for master in masters]
    grads = [1e-5 * torch.randn_like(weight) for weight in weights]
    wide_grads = [grad.float() for grad in grads]
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = torch.optim.AdamW(masters, lr=1e-5, weight_decay=0.1, fused=True)

    def whole_step() -> None:
        torch._foreach_copy_(wide_grads, grads)
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    size = sum(master.numel() for master in masters)
    for work, call in (
        ("fused AdamW alone, all fp32", optimizer.step),
        ("widen bf16 gradients, clip, fused AdamW, copy to bf16", whole_step),
    ):
        seconds = seconds_per_call(call)
        print(f"{name:<32} {seconds * 1e3:8.3f} {seconds * 1e12 / size:7.2f}  {work}", flush=True)


def main() -> int:
    if not torch.cuda.is_available():
        print("fp8opt was timed, but this PyTorch sees no GPU")
        return LEFT_OUT
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    for name, shapes in MODELS.items():
        time_model(name, shapes)
    return 0


if __name__ == "__main__":
    sys.exit(main())
