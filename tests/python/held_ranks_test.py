"""Held gradients on two and three processes. Each process runs this file, and compares with one alone."""

import datetime
import os
import sys
import threading
from pathlib import Path

import fp8opt
import pytest
import torch
import torch.distributed as dist
from fp8opt.torch import SGD, AdamW, from_config
from ranks_program import learn, model_of, optimizer_for, outcome, sharded
from support import HELD, RELEASED, backward, end_rank, flat, gradients, masters, noise, parameters, run_ranks
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

# In fp32, several buckets.
SHAPES = [(600, 500), (67, 75), (512, 512), (33,), (700, 400), (5,)]


def used(weights, rank, batch):
    """Ranks and micro-batches use different ones, and none uses the last."""
    return [weight for index, weight in enumerate(weights[:-1]) if (index + rank + batch) % 3]


def the_mean_of_micro_batches_gives_the_bits_of_one_process(rank, size):
    """With the number of ranks for a factor, each rank's part of the mean is exact."""
    weights, others = parameters(shapes=SHAPES), parameters(shapes=SHAPES)
    optimizer = AdamW(weights, max_grad_norm=1, process_group=dist.group.WORLD, **HELD)
    alone = AdamW(others, max_grad_norm=1)
    backward(used(weights, rank, 0), 99)
    optimizer.zero_grad()
    for batch in range(4):
        backward(used(weights, rank, batch), batch + 10 * rank, size)
        dist.barrier()
        for other in range(size):
            backward(used(others, other, batch), batch + 10 * other)
        if batch % 2:
            with pytest.raises(fp8opt.ArgumentError, match=r"master\(\) cannot come in the middle"):
                optimizer.master(weights[0])
            optimizer.step()
            alone.step()
            alone.zero_grad()
    assert torch.equal(flat(weights), flat(others))
    assert optimizer.last_step() == alone.last_step()
    assert optimizer.state_bytes() == pytest.approx(alone.state_bytes() / size, rel=0.05)
    optimizer.consolidate_state_dict(to=None)
    torch.testing.assert_close(optimizer.state_dict()["state"], alone.state_dict()["state"], rtol=0, atol=0)


def a_rank_holds_its_share_and_may_miss_a_pass(rank, size):
    weights = parameters(shapes=[(512, 512)] * 96)
    optimizer = SGD(weights, 1, process_group=dist.group.WORLD, **HELD)
    assert optimizer.gradient_bytes() < 1.1 * 4 * 96 * 512 * 512 / size + 2**23
    start = weights[0].detach().clone()
    if rank == 0:
        weights[0].backward(torch.full_like(start, size))
    optimizer.step()
    assert torch.equal(weights[0], start - 1)


def buckets_travel_while_the_pass_goes_on(rank, size):
    """The last rank starts its pass only once the first has ended its own, which has therefore not waited."""
    weights = parameters(shapes=SHAPES)
    optimizer = SGD(weights, 1, process_group=dist.group.WORLD, **HELD)
    optimizer.state_bytes()
    if rank == size - 1:
        dist.barrier()
    backward(weights, 0)
    if rank != size - 1:
        assert any(thread.name == "fp8opt" for thread in threading.enumerate())
        dist.barrier()
    optimizer.step()
    expected = map(torch.sub, parameters(shapes=SHAPES), gradients(weights, 0))
    assert torch.equal(flat(weights), flat(expected))


def two_optimizers_keep_their_buckets_apart(rank, size):
    both = [parameters(shapes=SHAPES), parameters(shapes=SHAPES)]
    optimizers = [SGD(weights, 1, process_group=dist.group.WORLD, **HELD) for weights in both]
    for optimizer in optimizers:
        optimizer.state_bytes()
    for index in (0, 1) if rank else (1, 0):
        backward(both[index], index)
    for index, (weights, optimizer) in enumerate(zip(both, optimizers, strict=True)):
        optimizer.step()
        expected = map(torch.sub, parameters(shapes=SHAPES), gradients(weights, index))
        assert torch.equal(flat(weights), flat(expected))


def nested_passes_are_one_micro_batch(rank, size):
    """Or else the ranks, which have different numbers of them, would not meet."""
    weights = parameters(shapes=[(5,)] * 4)
    optimizer = SGD(weights, 1, process_group=dist.group.WORLD, **HELD)
    for _ in range(2):
        values = torch.zeros(5, requires_grad=True)
        for weight in weights[: rank + 1]:
            values = checkpoint(lambda given, own=weight: given + own, values, use_reentrant=True)
        (size * values.sum()).backward()
    optimizer.step()
    expected = (start - 2 * max(size - index, 0) for index, start in enumerate(parameters(shapes=[(5,)] * 4)))
    assert torch.equal(flat(weights), flat(expected))


def a_deepspeed_file_averages_at_any_stage(rank, size):
    for stage in 0, 1, 2:
        weights = parameters(shapes=SHAPES)
        config = {
            "optimizer": {"type": "SGD", "params": {"lr": 1}},
            "gradient_clipping": 0,
            "gradient_accumulation_steps": 2,
            "zero_optimization": {"stage": stage},
            "fp8opt": {"gradients": "held", "held_dtype": "fp32"},
        }
        optimizer = from_config(weights, config)
        for batch in range(2):
            backward(weights, batch, size * (rank == batch))
        optimizer.step()
        total = map(torch.add, gradients(weights, 0), gradients(weights, 1))
        assert torch.equal(flat(weights), flat(map(torch.sub, parameters(shapes=SHAPES), total)))


def an_overflow_on_one_rank_skips_the_step_on_all(rank, size):
    weights = parameters(torch.bfloat16)
    optimizer = AdamW(weights, process_group=dist.group.WORLD, gradients="held", held_dtype="e4m3")
    backward(weights, 0, float("inf") if rank == 1 else 1)
    optimizer.step()
    assert optimizer.last_step().skipped
    assert torch.equal(masters(optimizer), flat(parameters(torch.bfloat16)))


def ddp_is_refused(rank, size):
    def backward_through(model):
        model(noise((2, 75), rank)).sum().backward()

    for options in RELEASED, HELD, {**HELD, "process_group": dist.group.WORLD}:
        model = model_of()
        optimizer = AdamW(model.parameters(), **options)
        with pytest.raises(ValueError, match="^DistributedDataParallel cannot average"):
            backward_through(DistributedDataParallel(model, find_unused_parameters=True))
        assert torch.equal(flat(model.parameters()), flat(model_of().parameters()))

    model = model_of()
    optimizer = AdamW(model.parameters(), **HELD)
    backward_through(model)
    optimizer.step()
    wrapped = DistributedDataParallel(model)
    backward_through(wrapped)
    with pytest.raises(ValueError, match="DistributedDataParallel cannot average"):
        optimizer.step()


def what_cannot_work_over_ranks_is_refused(rank, size):
    with pytest.raises(ValueError, match="cannot be released with a process_group"):
        AdamW(parameters(), process_group=dist.group.WORLD, **RELEASED)
    with pytest.raises(ValueError, match="cannot be released while parameter .* is split"):
        AdamW(sharded(model_of()).parameters(), **RELEASED).step()
    with pytest.raises(ValueError, match="initial"):
        AdamW(parameters(seed=rank), process_group=dist.group.WORLD, **HELD).step()


def fsdp_gives_the_bits_of_borrowed_gradients(rank, size):
    def run(**options):
        model = sharded(model_of())
        optimizer = optimizer_for(model, **options)
        get_state_dict(model, optimizer)  # which sets gradients by hand
        learn(model, optimizer, range(3))
        model(noise((2, 75), rank)).sum().backward()
        assert all((weight.grad is None) == bool(options) for weight in model.parameters())
        optimizer.step()
        assert [int(entry["step"]) for entry in optimizer.state.values()] == [5] * 5  # in empty shards too
        return outcome(optimizer)

    torch.testing.assert_close(run(**HELD), run(), rtol=0, atol=0)


def a_rank_that_has_gone_is_an_error(rank, size):
    weights = parameters(shapes=SHAPES)
    optimizer = SGD(weights, process_group=dist.group.WORLD, **HELD)
    optimizer.state_bytes()
    dist.barrier()
    if rank != 0:
        with pytest.raises(fp8opt.CommunicationError, match="torch.distributed failed"):
            backward(weights, 0)
            optimizer.step()
        assert torch.equal(flat(weights), flat(parameters(shapes=SHAPES)))
    os._exit(0)


def main(folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    has_gpus = torch.cuda.device_count() >= size
    torch.set_default_device(f"cuda:{rank}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(rank)
    deadline = datetime.timedelta(seconds=120)
    dist.init_process_group("nccl" if has_gpus else "gloo", (folder / "store").as_uri(), deadline, size, rank)
    the_mean_of_micro_batches_gives_the_bits_of_one_process(rank, size)
    a_rank_holds_its_share_and_may_miss_a_pass(rank, size)
    if not has_gpus:  # NCCL needs one order on all ranks
        buckets_travel_while_the_pass_goes_on(rank, size)
        two_optimizers_keep_their_buckets_apart(rank, size)
    nested_passes_are_one_micro_batch(rank, size)
    a_deepspeed_file_averages_at_any_stage(rank, size)
    an_overflow_on_one_rank_skips_the_step_on_all(rank, size)
    what_cannot_work_over_ranks_is_refused(rank, size)
    fsdp_gives_the_bits_of_borrowed_gradients(rank, size)
    ddp_is_refused(rank, size)
    if size == 2 and not has_gpus:
        a_rank_that_has_gone_is_an_error(rank, size)
    end_rank()


@pytest.mark.parametrize("size", [2, 3])
def test_held_gradients_over_ranks(size, tmp_path):
    assert run_ranks(size, __file__, tmp_path) == [0] * size


if __name__ == "__main__":
    main(Path(sys.argv[1]))
