"""Muon on two and three processes, against one. Run as a program, it is one of those processes."""

import datetime
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fp8opt.torch import Muon
from ranks_program import feed, rank_and_size, whole
from support import (
    HELD,
    displacement_error,
    end_rank,
    flat,
    learn,
    masters,
    parameters,
    run_ranks,
    through_a_file,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

# Shards are uneven, cut blocks and stacks, and on three ranks one is empty.
SHAPES = [(131, 75), (64, 128), (64, 128), (5, 30, 50), (2, 96), (33,)]
ALIGNED = [(131, 128), (40, 256), (40, 256), (4, 16, 128), (33,)]


class Model(nn.Module):
    def __init__(self, shapes=SHAPES, dtype=torch.bfloat16, seed=0):
        super().__init__()
        for index, weight in enumerate(parameters(dtype, seed, shapes)):
            self.register_parameter(f"weight{index}", weight)


def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])


def by_fsdp(model, replicas=1):
    size = rank_and_size()[1]
    if size == 1:
        return model
    return fully_shard(model, mesh=mesh(size) if replicas == 1 else mesh(replicas, size // replicas))


def by_columns(model):
    """As tensor parallelism cuts a row-wise layer."""
    if dist.is_initialized():
        ranks = mesh(dist.get_world_size())
        for name, weight in list(model.named_parameters()):
            setattr(model, name, nn.Parameter(distribute_tensor(weight, ranks, [Shard(weight.dim() - 1)])))
    return model


def optimizer_for(model, **options):
    return Muon(model, 0.01, weight_average=0.9, tensor_norms=True, **options)


def fed(model, optimizer, steps):
    result = feed(model, optimizer, steps)
    averages = flat(whole(optimizer.weight_average(weight)) for weight in model.parameters())
    return {**result, "averages": averages, "norms": optimizer.last_step().tensor_norms}


def run(model, **options):
    return fed(model, optimizer_for(model, **options), range(4))


def sharded_state_through_a_state_dict():
    model = Model()
    optimizer, fresh = (optimizer_for(model, process_group=dist.group.WORLD) for _ in range(2))
    feed(model, optimizer, range(2))
    optimizer.consolidate_state_dict(None)
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    return fed(model, fresh, range(2, 4))


def held_on_all():
    """The mean of equal gradients is exact here."""
    weights = parameters(torch.bfloat16, shapes=SHAPES)
    optimizer = Muon(weights, 0.01, process_group=dist.group.WORLD, **HELD)
    learn(weights, optimizer, 2)
    optimizer.report_loss(rank_and_size()[0])
    learn(weights, optimizer, 1, 2)
    return {"masters": masters(optimizer), "loss": optimizer.last_step().loss}


def with_grown_rows():
    model, longer = (by_fsdp(Model([(rows, 128)], torch.float32)) for rows in (40, 47))
    optimizer, other = optimizer_for(model), optimizer_for(longer)
    feed(model, optimizer, range(2))
    other.load_state_dict(optimizer.state_dict(), grow_rows=True)
    return fed(longer, other, range(2, 4))


def resumed(shapes, folder, **options):
    """Saves after two steps unless the folder is there, and goes on from it in another optimizer."""
    options, is_saved = StateDictOptions(**options), folder.exists()
    model, other = by_fsdp(Model(shapes)), by_fsdp(Model(shapes, seed=1))
    optimizer, fresh = optimizer_for(model), optimizer_for(other)
    feed(model, optimizer, range(2))
    saved, loaded = (
        dict(zip("mo", get_state_dict(*pair, options=options), strict=True))
        for pair in ((model, optimizer), (other, fresh))
    )
    if not is_saved:
        dcp.save(saved, checkpoint_id=folder)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(other, fresh, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options)
    return fed(other, fresh, range(2, 4))


def results_alone_or_together():
    return {
        "fsdp, fp32": run(by_fsdp(Model()), state="fp32"),
        "replicas, fp32": run(by_fsdp(Model(), rank_and_size()[1]), state="fp32"),
        "columns, fp32": run(by_columns(Model()), state="fp32"),
        "fsdp, aligned": run(by_fsdp(Model(ALIGNED))),
        "fsdp, misaligned": run(by_fsdp(Model())),
        "sharded state": sharded_state_through_a_state_dict(),
        "held": held_on_all(),
        "grown": with_grown_rows(),
    }


def main(folder, shared):
    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    dist.init_process_group("gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=120), size, rank)
    results = {
        **results_alone_or_together(),
        "resumed, aligned": resumed(ALIGNED, shared / "aligned"),
        "resumed, misaligned": resumed(SHAPES, shared / "misaligned"),
        "resumed, flattened": resumed(SHAPES, folder / "flat", flatten_optimizer_state_dict=True),
    }
    torch.save(results, folder / f"{rank}.pt")
    end_rank()


@pytest.fixture(scope="module")
def alone():
    """With one thread, as each rank has, since a product may round otherwise with more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    results = results_alone_or_together()
    torch.set_num_threads(threads)
    return results


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    """By the number of ranks, and then by rank. Two resume from the checkpoints of three."""
    shared, results = tmp_path_factory.mktemp("shared"), {}
    for size in 3, 2:
        own = tmp_path_factory.mktemp("ranks")
        assert run_ranks(size, __file__, own, shared) == [0] * size
        results[size] = [torch.load(own / f"{rank}.pt") for rank in range(size)]
    return results


@pytest.fixture(params=[2, 3])
def ranks(request, together):
    return together[request.param]


def assert_same_bits(actual, expected):
    for key in "weights", "masters", "averages":
        assert torch.equal(actual[key], expected[key]), key
    assert actual["norms"] == pytest.approx(expected["norms"], rel=1e-6)


@pytest.mark.parametrize(
    "name", ["fsdp, fp32", "replicas, fp32", "columns, fp32", "fsdp, aligned", "sharded state", "grown"]
)
def test_the_same_gradients_give_the_bits_of_one_process(ranks, alone, name):
    for results in ranks:
        assert_same_bits(results[name], alone[name])


def test_each_rank_keeps_a_part_of_sharded_state(ranks, alone):
    own, all_of_it = [results["sharded state"]["bytes"] for results in ranks], alone["sharded state"]["bytes"]
    assert sum(own) == pytest.approx(all_of_it, rel=0.02)
    assert max(own) < 1.5 * all_of_it / len(ranks)


def test_held_gradients_and_the_loss_are_averaged(ranks, alone):
    for results in ranks:
        assert torch.equal(results["held"]["masters"], alone["held"]["masters"])
        assert results["held"]["loss"] == (len(ranks) - 1) / 2


@pytest.mark.parametrize("name", ["fsdp, misaligned", "resumed, misaligned"])
def test_shards_that_cut_blocks_agree_within_rounding(ranks, alone, name):
    start = flat(weight for group in optimizer_for(Model()).param_groups for weight in group["params"])
    assert displacement_error(start, ranks[0][name]["masters"], alone["fsdp, misaligned"]["masters"]) < 0.03


def test_a_distributed_checkpoint_resumes_bit_for_bit(ranks, alone):
    assert_same_bits(ranks[0]["resumed, aligned"], alone["fsdp, aligned"])
    assert_same_bits(ranks[0]["resumed, flattened"], ranks[0]["fsdp, misaligned"])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
