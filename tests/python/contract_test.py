"""What PyTorch promises of any optimizer."""

import collections
import copy
import pickle

import pytest
import torch
from fp8opt.torch import SGD, AdamW
from support import assert_same_run, displacement_error, flat, masters, parameters, set_gradients, train

pytestmark = pytest.mark.usefixtures("device")


def test_a_closure_runs_first_and_with_gradients():
    weight = torch.ones(3, requires_grad=True)

    def closure():
        loss = weight.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert SGD([weight], 0.25).step(closure) == 3
    assert weight.tolist() == [0.5] * 3


def test_every_kind_of_hook_runs_once_and_sees_real_entries():
    weights = parameters()
    optimizer = AdamW(weights)
    calls = []

    def note(kind, state_dict=None):
        calls.append(kind)
        assert state_dict is None or state_dict["state"][0]["step"] == 1

    optimizer.register_step_pre_hook(lambda *_: note("before step"))
    optimizer.register_step_post_hook(lambda *_: note("after step"))
    optimizer.register_state_dict_pre_hook(lambda _: note("before save"))
    optimizer.register_state_dict_post_hook(lambda _, saved: note("after save", saved))
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: note("before load", saved))
    optimizer.register_load_state_dict_post_hook(
        lambda o: note("after load", {"state": [o.state[weights[0]]]})
    )
    train(weights, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [f"{when} {what}" for what in ("step", "save", "load") for when in ("before", "after")]


def test_a_group_added_later_leaves_the_others_bits_alone():
    weights, others = parameters(torch.bfloat16), parameters(torch.bfloat16)
    growing = AdamW(weights[:2])
    whole = AdamW([{"params": others[:2]}, {"params": others[2:], "lr": 0.1}])
    train(weights[:2], growing, 3)
    train(others[:2], whole, 3)
    growing.add_param_group({"params": weights[2:], "lr": 0.1})
    train(weights, growing, 3, 3)
    train(others, whole, 3, 3)
    assert_same_run(growing, whole)
    assert growing.last_step().step == 6


def test_absent_frozen_and_thawed_parameters_go_as_in_pytorch():
    runs = []
    for make in lambda weights: AdamW(weights, state="fp32"), torch.optim.AdamW:
        weights = parameters()
        weights[1].requires_grad_(False)
        optimizer = make(weights)
        for step in range(8):
            weights[1].requires_grad_(step >= 4)
            weights[2].requires_grad_(step not in (2, 3))
            set_gradients(weights, step)
            for index, weight in enumerate(weights):
                if not weight.requires_grad or (index == 0 and step % 2 == 0):
                    weight.grad = None
            optimizer.step()
            assert (weights[1] in optimizer.state) == (step >= 4)
        runs.append((flat(weights), [int(optimizer.state[weight]["step"]) for weight in weights]))
    assert runs[0][1] == runs[1][1] == [4, 4, 6, 8, 8]
    assert displacement_error(flat(parameters()), runs[0][0], runs[1][0]) < 1e-4


def test_frozen_parameters_may_have_any_type_and_be_all_there_is():
    frozen = torch.nn.Parameter(torch.ones(5, dtype=torch.int8), requires_grad=False)
    optimizer = AdamW([frozen])
    optimizer.step()
    assert optimizer.state_bytes() == 0
    assert optimizer.master(frozen).tolist() == [1] * 5
    with pytest.raises(ValueError, match="not one of"):
        optimizer.master(torch.ones(5))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_copy_goes_on_alone_with_the_same_bits(duplicate, steps):
    weights = parameters(torch.bfloat16)
    optimizer = AdamW(weights, state="lean", max_grad_norm=0.1, seed=5)
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    train(weights, optimizer, steps)
    others, other = duplicate((weights, optimizer))
    train(weights, optimizer, 3, steps)
    train(others, other, 3, steps)
    assert_same_run(optimizer, other)
    assert other.last_step() == optimizer.last_step()


def test_state_that_is_cleared_or_edited_is_taken_up():
    runs = []
    for make in lambda weights: AdamW(weights, state="fp32"), torch.optim.AdamW:
        weights = parameters()
        optimizer = make(weights)
        train(weights, optimizer, 2)
        optimizer.state[weights[0]]["exp_avg"].mul_(-3)
        train(weights, optimizer, 2, 2)
        del optimizer.state[weights[1]]
        optimizer.state[weights[2]]["exp_avg_sq"] = torch.ones_like(weights[2])
        train(weights, optimizer, 2, 4)
        optimizer.state.clear()
        train(weights, optimizer, 2, 6)
        runs.append(flat(weights))
    assert displacement_error(flat(parameters()), *runs) < 1e-4


def test_state_that_is_replaced_unread_starts_afresh():
    weights = parameters()
    optimizer = AdamW(weights)
    train(weights, optimizer, 2)
    saved = optimizer.state_dict()
    train(weights, optimizer, 1, 2)
    assert saved["state"][0]["step"] == 3  # views, as PyTorch's are
    optimizer.state = collections.defaultdict(dict)
    train(weights, optimizer, 1, 3)
    assert optimizer.state[weights[0]]["step"] == 1


def move_by_key(state, weight):
    state[weight].update({key: value.to("cpu", copy=True) for key, value in state[weight].items()})


def move_whole(state, weight):
    state[weight] = {key: value.to("cpu", copy=True) for key, value in state[weight].items()}


def move_through_data(state, weight):
    for value in state[weight].values():
        value.data = value.data.clone()


@pytest.mark.parametrize("move", [move_by_key, move_whole, move_through_data])
def test_state_that_a_framework_moves_away_keeps_its_bits(move):
    weights, others = (
        parameters(torch.bfloat16, shapes=[(67, 75), (32, 24, 3, 3)]).to(memory_format=torch.channels_last)
        for _ in range(2)
    )
    optimizer, other = AdamW(weights), AdamW(others)
    for step in 0, 2, 4:
        train(weights, optimizer, 2, step)
        for weight in weights:
            move(optimizer.state, weight)
    train(others, other, 6)
    assert_same_run(optimizer, other)


def test_autograd_notices_that_a_step_wrote_a_saved_weight():
    weight, idle = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    stale, sound = weight.square().sum(), idle.square().sum()
    weight.grad = torch.ones(3)
    AdamW([weight, idle]).step()
    sound.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_view_of_the_state_outlives_its_optimizer():
    weights = parameters(shapes=[(1024, 1024)])
    optimizer = SGD(weights, momentum=0.9, state="fp32")
    set_gradients(weights, 0)
    optimizer.step()
    momentum = optimizer.state_dict()["state"][0]["momentum_buffer"]
    del optimizer
    assert torch.equal(momentum, weights[0].grad)


def test_the_number_of_threads_changes_no_bit():
    usual, results = torch.get_num_threads(), []
    for threads in 1, 3:
        weights = parameters(torch.bfloat16, shapes=[(512, 300)])
        optimizer = AdamW(weights)
        train(weights, optimizer, 1)
        torch.set_num_threads(threads)
        train(weights, optimizer, 2, 1)
        results.append(masters(optimizer))
    torch.set_num_threads(usual)
    assert torch.equal(*results)
