"""Two and three processes under DDP and FSDP2, against one."""

import pytest
import ranks_program
import torch
from fp8opt.torch import AdamW
from support import displacement_error, flat, run_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def alone(folder):
    (folder / "1").mkdir()
    return ranks_program.results_alone_or_together(folder / "1")


@pytest.fixture(scope="module")
def together(folder):
    """By the number of ranks, and then by rank. Two resume from the checkpoints of three."""
    results = {}
    for size in 3, 2:
        own = folder / str(size)
        own.mkdir()
        assert run_ranks(size, ranks_program.__file__, own, folder) == [0] * size
        results[size] = [torch.load(own / f"{rank}.pt", map_location="cpu") for rank in range(size)]
    return results


@pytest.fixture(params=[2, 3])
def ranks(request, together):
    return together[request.param]


def assert_same_bits(actual, expected):
    assert torch.equal(actual["weights"], expected["weights"])
    assert torch.equal(actual["masters"], expected["masters"])
    assert actual["norm"] == expected["norm"]


def error_of(actual, expected, model):
    return displacement_error(flat(model.parameters()), actual["masters"], expected["masters"])


def test_all_ranks_agree(ranks):
    for name, first in ranks[0].items():
        for other in ranks[1:]:
            assert_same_bits(other[name], first)


@pytest.mark.parametrize("name", ["ddp", "ddp, sharded state", "fsdp"])
def test_training_with_fp32_state_matches_one_process(ranks, alone, name):
    assert error_of(ranks[0][name], alone[name], ranks_program.model_of()) < 1e-4
    assert ranks[0][name]["norm"] == pytest.approx(alone[name]["norm"], rel=1e-4)
    assert alone[name]["norm"] > 0.05  # or else nothing was clipped


@pytest.mark.parametrize("name", ["ddp, compact", "fsdp, compact"])
def test_training_with_compact_state_stays_within_its_rounding(ranks, alone, name):
    assert error_of(ranks[0][name], alone["ddp"], ranks_program.model_of()) < 0.1


@pytest.mark.parametrize("name", ["fed, sharded state", "fed, aligned", "fed, aligned, replicas"])
def test_the_same_gradients_give_the_bits_of_one_process(ranks, alone, name):
    assert_same_bits(ranks[0][name], alone[name])


@pytest.mark.parametrize("name", ["ddp, sharded state", "fsdp"])
def test_each_rank_keeps_its_share_of_the_state(ranks, alone, name):
    for results in ranks:
        assert results[name]["bytes"] == pytest.approx(alone[name]["bytes"] / len(ranks), rel=0.03)


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks):
    assert all(results["overflow"]["skipped"] for results in ranks)
    assert torch.equal(ranks[0]["overflow"]["masters"], flat(ranks_program.model_of().parameters()))


@pytest.mark.parametrize("name", ["resumed, flattened", "resumed, gathered"])
def test_a_distributed_checkpoint_resumes_bit_for_bit(ranks, name):
    assert_same_bits(ranks[0][name], ranks[0]["fed, misaligned"])


def test_a_checkpoint_of_three_ranks_loads_on_two(together, alone):
    three, two = together[3][0], together[2][0]
    assert_same_bits(three["resumed, misaligned"], three["fed, misaligned"])
    assert_same_bits(two["resumed, aligned"], alone["fed, aligned"])
    assert two["resumed, misaligned"]["steps"] == [3] * 5
    assert (
        error_of(two["resumed, misaligned"], three["fed, misaligned"], ranks_program.misaligned_model()) < 0.1
    )


@pytest.mark.parametrize("size", [2, 3])
def test_what_ranks_saved_of_sharded_state_loads_in_one_process(together, alone, folder, size):
    states = []
    for source in folder / "1" / "own", folder / str(size) / "own":
        optimizer = AdamW(ranks_program.misaligned_model()[0].parameters())
        optimizer.load(source)
        states.append(optimizer.state_dict()["state"])
    states.append(torch.load(folder / str(size) / "ddp.pt", map_location="cpu")["state"])
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
