import io
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn

STATES = ["compact", "fp32", "fp8", "lean", "minimal"]
TYPES = [torch.float32, torch.bfloat16, torch.float16]

# Both give the bits of borrowed gradients.
HELD = {"gradients": "held", "held_dtype": torch.float32}
RELEASED = {"gradients": "released"}

# Tensors of 4096 elements and more are compressed. The first is no whole number of blocks.
SHAPES = [(67, 75), (64, 128), (4100,), (33,), ()]


def noise(shape, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return (scale * torch.randn(shape, generator=generator, device="cpu")).to(torch.get_default_device())


def parameters(dtype=torch.float32, seed=0, shapes=SHAPES):
    return nn.ParameterList(noise(shape, seed + 31 * i, 0.02).to(dtype) for i, shape in enumerate(shapes))


def gradients(weights, step, scale=1.0):
    """With a drift, and exact in every type."""
    drawn = (
        noise(w.shape, 1000 + i, 0.3) + noise(w.shape, 2000 + 50 * step + i) for i, w in enumerate(weights)
    )
    return [(scale * (values * 16).round() / 1024).to(w) for w, values in zip(weights, drawn, strict=True)]


def set_gradients(weights, step, scale=1.0):
    for weight, gradient in zip(weights, gradients(weights, step, scale), strict=True):
        weight.grad = gradient


def backward(weights, step, scale=1.0):
    """The same gradients, by way of autograd."""
    torch.autograd.backward(list(weights), gradients(weights, step, scale))


def learn(weights, optimizer, steps, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        backward(weights, step)
        optimizer.step()
        optimizer.zero_grad()


def train(weights, optimizer, steps, first=0):
    for step in range(first, first + steps):
        set_gradients(weights, step)
        optimizer.step()
        optimizer.zero_grad()


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def masters(optimizer):
    return flat(optimizer.master(p) for group in optimizer.param_groups for p in group["params"])


def displacement_error(start, actual, expected):
    return float((actual - expected).norm() / (expected - start).norm())


def assert_same_run(first, second):
    """Weights, masters and moments, bit for bit."""
    assert torch.equal(masters(first), masters(second))
    for ours, theirs in zip(first.param_groups, second.param_groups, strict=True):
        assert torch.equal(flat(ours["params"]), flat(theirs["params"]))
    torch.testing.assert_close(
        first.torch_state_dict()["state"], second.torch_state_dict()["state"], rtol=0, atol=0
    )


def run_ranks(size, *arguments):
    """Returns each one's exit status."""
    shared = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    settings = [{**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
    processes = [subprocess.Popen([sys.executable, *arguments], env=own) for own in settings]
    return [process.wait() for process in processes]


def end_rank():
    """Skips Python's shutdown, in which Gloo aborts if one of its threads is still freeing a tensor."""
    dist.destroy_process_group()
    os._exit(0)
