"""What each process of ranks_test.py does. Run alone, the same functions give the expected results."""

import datetime
import os
import sys
from pathlib import Path

import fp8opt
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fp8opt.torch import AdamW
from support import end_rank, flat, noise, through_a_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

BATCH = 6


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def model_of(dtype=torch.float32, seed=0):
    """On two and on three ranks its shards are uneven, and some are empty."""
    layers = nn.Linear(75, 131), nn.Tanh(), nn.Linear(131, 128, bias=False), nn.Linear(128, 1)
    return drawn(nn.Sequential(*layers), seed).to(dtype)


def aligned_model(seed=0):
    """Its shards cut no block."""
    return drawn(nn.Sequential(*(nn.Linear(128, rows, bias=False) for rows in (131, 40, 1))), seed).bfloat16()


def drawn(model, seed):
    """With the same weights on any device."""
    for index, weight in enumerate(model.parameters()):
        weight.data.copy_(noise(weight.shape, 500 + 10 * seed + index, 0.06))
    return model


def sharded(model, shape=None):
    if dist.is_initialized():
        names = ("replicas", "shards") if shape else ("shards",)
        mesh = init_device_mesh(
            torch.get_default_device().type, shape or (rank_and_size()[1],), mesh_dim_names=names
        )
        for layer in model[0], model:
            fully_shard(layer, mesh=mesh)
    return model


def replicated(model):
    return DistributedDataParallel(model) if dist.is_initialized() else model


def optimizer_for(model, **options):
    return AdamW(model.parameters(), 1e-3, max_grad_norm=0.05, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def outcome(optimizer):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return {
        "weights": flat(map(whole, weights)),
        "masters": flat(whole(optimizer.master(weight)) for weight in weights),
        "norm": optimizer.last_step().grad_norm,
        "bytes": optimizer.state_bytes(),
    }


def learn(model, optimizer, steps):
    rank, size = rank_and_size()
    for step in steps:
        inputs = noise((BATCH, 75), step)[rank::size]
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return outcome(optimizer)


def feed(model, optimizer, steps):
    """The same gradients on any number of ranks, where a backward pass would round in other ways."""
    for step in steps:
        for index, weight in enumerate(model.parameters()):
            grad = (noise(weight.shape, index) + noise(weight.shape, 100 * step + index + 9)).to(weight.dtype)
            is_sharded = isinstance(weight, DTensor)
            weight.grad = (
                distribute_tensor(grad, weight.device_mesh, weight.placements) if is_sharded else grad
            )
        optimizer.step()
        optimizer.zero_grad()
    return outcome(optimizer)


def run(wrap, train, model, **options):
    model = wrap(model)
    return train(model, optimizer_for(model, **options), range(20 if train is learn else 6))


def state_sharded_over_ddp(folder):
    """Through a save by one rank, a load, a new group and one of fp8opt's own checkpoints."""
    model, rank = model_of(torch.bfloat16), rank_and_size()[0]
    optimizer = AdamW(model[0].parameters(), process_group=dist.group.WORLD)
    feed(model, optimizer, range(2))
    if dist.is_initialized():
        with pytest.raises(fp8opt.Error, match="consolidate_state_dict"):
            optimizer.state_dict()
    optimizer.consolidate_state_dict()
    if rank == 0:
        torch.save(optimizer.state_dict(), folder / "ddp.pt")
    optimizer.save(folder / "own")  # which is a barrier too
    optimizer = AdamW(model[0].parameters(), process_group=dist.group.WORLD)
    optimizer.load_state_dict(torch.load(folder / "ddp.pt", weights_only=True))
    feed(model, optimizer, range(2, 4))
    for weight, entry in optimizer.state.items():
        optimizer.state[weight] = {key: value.clone() for key, value in entry.items()}
    optimizer.add_param_group({"params": model[2:].parameters()})
    return feed(model, optimizer, range(4, 6))


def an_overflow_on_one_rank():
    model = sharded(model_of())
    optimizer = optimizer_for(model)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    rank, size = rank_and_size()
    grad = model[0].weight.grad
    if rank == size - 1:
        (grad.to_local() if size > 1 else grad)[0, 0] = float("inf")
    optimizer.step()
    return {**outcome(optimizer), "skipped": optimizer.last_step().skipped}


def resumed(make_model, folder, **options):
    """Saves after three steps unless the folder is there, and goes on from it in another optimizer."""
    options = StateDictOptions(**options)
    is_saved = folder.exists()
    model = sharded(make_model(seed=0))
    optimizer = optimizer_for(model)
    feed(model, optimizer, range(3))
    if not is_saved:
        dcp.save(
            dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True)),
            checkpoint_id=folder,
        )
    model = sharded(make_model(seed=1))
    optimizer = optimizer_for(model)
    loaded = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
    )
    steps = [int(entry["step"]) for entry in optimizer.state.values()]
    return {**feed(model, optimizer, range(3, 6)), "steps": steps}


def gathered_and_scattered():
    model = sharded(model_of(torch.bfloat16))
    optimizer = optimizer_for(model)
    feed(model, optimizer, range(3))
    options = StateDictOptions(full_state_dict=True)
    weights, state = through_a_file(get_state_dict(model, optimizer, options=options))
    model = sharded(model_of(torch.bfloat16, seed=1))
    optimizer = optimizer_for(model)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
    return feed(model, optimizer, range(3, 6))


def misaligned_model(seed=0):
    return model_of(torch.bfloat16, seed=seed)


def results_alone_or_together(folder):
    size = rank_and_size()[1]
    return {
        "ddp": run(replicated, learn, model_of(), state="fp32"),
        "ddp, sharded state": run(
            replicated, learn, model_of(), state="fp32", process_group=dist.group.WORLD
        ),
        "fsdp": run(sharded, learn, model_of(), state="fp32"),
        "ddp, compact": run(replicated, learn, model_of()),
        "fsdp, compact": run(sharded, learn, model_of()),
        "fed, sharded state": state_sharded_over_ddp(folder),
        "fed, aligned": run(sharded, feed, aligned_model()),
        "fed, aligned, replicas": run(lambda model: sharded(model, (size, 1)), feed, aligned_model()),
        "fed, misaligned": run(sharded, feed, misaligned_model()),
        "overflow": an_overflow_on_one_rank(),
    }


def main(folder, shared):
    """`shared` holds the checkpoints of the ranks that ran first."""
    has_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    torch.set_default_device(f"cuda:{os.environ['RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(torch.get_default_device())
    dist.init_process_group(
        "nccl" if has_gpus else "gloo",
        (folder / "store").as_uri(),
        datetime.timedelta(seconds=120),
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
    )
    results = {
        **results_alone_or_together(folder),
        "resumed, aligned": resumed(aligned_model, shared / "aligned"),
        "resumed, misaligned": resumed(misaligned_model, shared / "misaligned"),
        "resumed, flattened": resumed(misaligned_model, folder / "flat", flatten_optimizer_state_dict=True),
        "resumed, gathered": gathered_and_scattered(),
    }
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    end_rank()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
