"""What any optimizer offers a long run: an average, a guard, reports, a schedule and a growing vocabulary."""

import copy
import math

import fp8opt
import pytest
import torch
import transformers
from fp8opt.torch import SGD, Adagrad, AdamW, Lion, Muon, from_config
from support import (
    HELD,
    RELEASED,
    STATES,
    assert_same_run,
    backward,
    flat,
    gradients,
    learn,
    masters,
    noise,
    parameters,
    set_gradients,
    through_a_file,
    train,
)
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

pytestmark = pytest.mark.usefixtures("device")


def averages(weights, optimizer):
    return flat(map(optimizer.weight_average, weights))


@pytest.mark.parametrize("make", [AdamW, SGD, Lion, Adagrad, Muon])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_average_is_pytorchs_of_the_masters(make, dtype):
    weights, wide = parameters(dtype), parameters()
    optimizer = make(weights, 0.01, weight_average=0.8)
    theirs = AveragedModel(wide, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for step in range(6):
        train(weights, optimizer, 1, step)
        wide.load_state_dict({str(index): optimizer.master(weight) for index, weight in enumerate(weights)})
        theirs.update_parameters(wide)
    torch.testing.assert_close(averages(weights, optimizer), flat(theirs.parameters()), rtol=0, atol=1e-7)


@pytest.mark.parametrize("make", [AdamW, SGD, Muon])
def test_the_average_resumes_and_may_begin_or_end_on_a_load(make):
    weights = parameters(torch.bfloat16)
    optimizer = make(weights, 0.01, weight_average=0.9)
    train(weights, optimizer, 3)
    others = copy.deepcopy(weights)
    resumed, without, begun = (make(others, weight_average=decay) for decay in (0.9, None, 0.9))
    for each in resumed, without:
        each.load_state_dict(through_a_file(optimizer.state_dict()))
    with pytest.raises(fp8opt.ArgumentError, match="keeps no average"):
        without.weight_average(others[0])
    begun.load_state_dict(without.state_dict())
    assert torch.equal(averages(others, begun), flat(map(optimizer.master, weights)))
    assert not any("weight_average" in entry for entry in optimizer.torch_state_dict()["state"].values())
    train(weights, optimizer, 2, 3)
    train(others, resumed, 2, 3)
    assert torch.equal(averages(others, resumed), averages(weights, optimizer))


@pytest.mark.parametrize("make", [AdamW, Muon])
def test_spikes_are_skipped_across_a_state_dict_but_not_for_ever(make):
    weights = parameters()
    optimizer = make(weights, spike_threshold=3)
    train(weights, optimizer, 12)
    before, reasons = masters(optimizer), []
    for step in range(5):
        assert torch.equal(masters(optimizer), before)
        saved = through_a_file(optimizer.state_dict())
        optimizer = make(weights, spike_threshold=3)
        optimizer.load_state_dict(saved)
        set_gradients(weights, step, 64)
        optimizer.step()
        reasons.append(optimizer.last_step().skip_reason)
    assert reasons == ["spike"] * 4 + [""]


def test_progress_that_lacks_the_guard_loads():
    weights = parameters()
    optimizer = AdamW(weights, spike_threshold=3)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["fp8opt_progress"] = "[7, 2, null]"
    optimizer.load_state_dict(saved)
    train(weights, optimizer, 1)
    assert optimizer.last_step().step == 10


@pytest.mark.parametrize("make", [AdamW, Muon])
@pytest.mark.parametrize("options", [{}, HELD, RELEASED])
def test_the_report_has_each_norm_and_the_loss(make, options):
    weights = parameters(shapes=[(33,), (8, 32, 3, 3), (67, 75), (5,)]).to(memory_format=torch.channels_last)
    optimizer = make(weights.named_parameters(), tensor_norms=True, **options)
    backward(weights[:3], 0)
    optimizer.report_loss(torch.tensor(2.5, dtype=torch.bfloat16, requires_grad=True))
    optimizer.step()
    expected = {str(index): float(grad.norm()) for index, grad in enumerate(gradients(weights[:3], 0))}
    assert optimizer.last_step().tensor_norms == pytest.approx(expected, rel=1e-5)
    assert optimizer.last_step().loss == 2.5
    learn(weights, optimizer, 1)
    assert optimizer.last_step().loss is None


@pytest.mark.parametrize(
    ("returned", "loss"),
    [(torch.tensor([1.5]), 1.5), (3, 3), (None, None), (torch.ones(2), None), ({}, None)],
)
def test_a_closures_loss_is_reported_if_it_is_one_number(returned, loss):
    optimizer = AdamW(parameters())
    assert optimizer.step(lambda: returned) is returned
    assert (optimizer.last_step().loss, optimizer.last_step().tensor_norms) == (loss, {})
    with pytest.raises(fp8opt.ArgumentError, match="one number"):
        optimizer.report_loss(torch.ones(2))


def with_schedule(weights, **schedule):
    schedule = {"type": "warmup_stable_decay", "warmup_steps": 4, **schedule}
    return from_config(
        weights, {"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}, "fp8opt": {"schedule": schedule}}
    )


def rates(weights, optimizer, steps):
    return [train(weights, optimizer, 1) or optimizer.last_step().lr for _ in range(steps)]


def rates_of_transformers(decay_type):
    optimizer = torch.optim.SGD(parameters(), 0.5)
    scheduler = transformers.get_wsd_schedule(optimizer, 4, 6, 15, decay_type=decay_type)
    return [0.5 * scheduler.lr_lambdas[0](step) for step in range(17)]


@pytest.mark.parametrize(
    ("shape", "theirs"), [("linear", "linear"), ("cosine", "cosine"), ("root", "1-sqrt")]
)
def test_warmup_stable_decay_is_that_of_transformers(shape, theirs):
    weights = parameters()
    optimizer = with_schedule(weights, total_steps=15, decay_steps=6, decay_shape=shape)
    assert rates(weights, optimizer, 17) == pytest.approx(rates_of_transformers(theirs), abs=1e-12)


@pytest.mark.parametrize("own_checkpoint", [False, True])
def test_the_decay_can_be_planned_on_a_resume(own_checkpoint, tmp_path):
    weights = parameters()
    endless, ending = with_schedule(weights), with_schedule(weights, total_steps=15, decay_steps=6)
    before = rates(weights, endless, 8)
    if own_checkpoint:
        endless.save(tmp_path / "run")
        ending.load(tmp_path / "run")
    else:
        ending.load_state_dict(endless.state_dict())
    assert before + rates(weights, ending, 9) == pytest.approx(rates_of_transformers("linear"), abs=1e-12)


def with_more_rows(weights):
    added = noise((9, weights[0].shape[1]), 77, 0.02).to(weights[0])
    return nn.ParameterList([torch.cat([weights[0].detach(), added]), *copy.deepcopy(weights[1:])])


@pytest.mark.parametrize("make", [AdamW, Muon])
@pytest.mark.parametrize("state", STATES)
def test_grown_rows_keep_the_old_state_and_start_without(make, state):
    weights = parameters(torch.bfloat16)
    optimizer = make(weights, state=state, weight_average=0.9)
    train(weights, optimizer, 3)
    longer = with_more_rows(weights)
    other = make(longer, state=state, weight_average=0.9)
    with pytest.raises(fp8opt.ArgumentError, match=r"params.0 is \(67, 75\).*\(76, 75\); grow_rows=True"):
        other.load_state_dict(optimizer.state_dict())
    other.load_state_dict(through_a_file(optimizer.state_dict()), grow_rows=True)
    for read in "master", "weight_average":
        expected = torch.cat([getattr(optimizer, read)(weights[0]), longer[0][67:]])
        assert torch.equal(getattr(other, read)(longer[0]), expected)
    old, new = (each.torch_state_dict()["state"][0] for each in (optimizer, other))
    assert new.pop("step") == 3
    for role, moment in new.items():
        if (state, role) == ("compact", "exp_avg_sq"):  # a root is never zero beside live ones
            rest_of_block = moment.view(-1)[67 * 75 : 40 * 128]
            assert rest_of_block.max() < 1e-4 * old[role].mean()
            rest_of_block.zero_()
        assert torch.equal(moment, torch.cat([old[role], moment.new_zeros(9, 75)])), role
    train(longer, other, 1, 3)
    assert not other.last_step().skipped and math.isfinite(masters(other).sum())


def test_rows_grow_alike_from_a_checkpoint(tmp_path):
    weights = parameters(torch.bfloat16, shapes=[(64, 128), (33,)])
    optimizer = AdamW(weights)
    train(weights, optimizer, 3)
    optimizer.save(tmp_path / "run")
    first, second = with_more_rows(weights), with_more_rows(weights)
    from_checkpoint, from_state_dict = AdamW(first), AdamW(second)
    assert from_checkpoint.load(tmp_path / "run", grow_rows=True).grown == ["params.0"]
    from_state_dict.load_state_dict(optimizer.state_dict(), grow_rows=True)
    train(first, from_checkpoint, 2, 3)
    train(second, from_state_dict, 2, 3)
    assert_same_run(from_checkpoint, from_state_dict)


def test_rows_grow_from_pytorchs_state_and_nothing_else_does():
    weights = parameters()
    theirs = torch.optim.AdamW(weights)
    train(weights, theirs, 2)
    longer = with_more_rows(weights)
    optimizer = AdamW(longer, state="fp32")
    optimizer.load_state_dict(theirs.state_dict(), grow_rows=True)
    train(weights, theirs, 1, 2)
    set_gradients(longer, 2)
    longer[0].grad[:67] = gradients(weights, 2)[0]
    optimizer.step()
    torch.testing.assert_close(longer[0][:67], weights[0], rtol=0, atol=1e-7)
    for shape in (66, 75), (76, 76):
        with pytest.raises(fp8opt.ArgumentError, match="calls for"):
            AdamW([*parameters(shapes=[shape]), *weights[1:]]).load_state_dict(
                theirs.state_dict(), grow_rows=True
            )


def test_each_group_may_have_its_own_state_and_optimizer():
    weights, others = parameters(torch.bfloat16), parameters(torch.bfloat16)
    own = [
        {"state": "fp32"},
        {"optimizer": "lion"},
        {"optimizer": "sgd", "momentum": 0.9, "state": "lean"},
        {},
    ]
    named, named_others = (list(each.named_parameters()) for each in (weights, others))

    def make():
        return AdamW(
            [{"params": [pair], **keys} for pair, keys in zip(named, own, strict=False)], 0.01, weight_decay=0
        )

    apart = [
        AdamW(named_others[:1], 0.01, weight_decay=0, state="fp32"),
        Lion(named_others[1:2], 0.01),
        SGD(named_others[2:3], 0.01, 0.9, state="lean"),
        AdamW(named_others[3:4], 0.01, weight_decay=0),
    ]
    optimizer = make()
    for step in range(3):
        saved, optimizer = through_a_file(optimizer.state_dict()), make()
        optimizer.load_state_dict(saved)
        train(weights, optimizer, 1, step)
        for each in apart:
            train(others, each, 1, step)
    assert torch.equal(masters(optimizer), torch.cat([masters(each) for each in apart]))


def test_a_files_groups_take_parameters_by_name_and_dimensions():
    groups = [
        {"name": "signed", "patterns": ["1"], "optimizer": {"type": "lion", "lr": 1e-4, "beta2": 0.99}},
        {"name": "vectors", "max_dims": 1, "weight_decay": 0, "beta1": 0.5, "state": "fp32"},
    ]
    section = {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.5}}
    weights, others = parameters(torch.bfloat16), parameters(torch.bfloat16)
    config = {"optimizer": section, "gradient_clipping": 0, "fp8opt": {"groups": groups}}
    optimizer = from_config(weights.named_parameters(), config)
    named = list(others.named_parameters())
    by_hand = [
        {"params": named[:1]},
        {"params": named[1:2], "optimizer": "lion", "lr": 1e-4, "weight_decay": 0},
        {"params": named[2:], "weight_decay": 0, "betas": (0.5, 0.999), "state": "fp32"},
    ]
    other = AdamW(by_hand, 0.01, weight_decay=0.5)
    train(weights, optimizer, 3)
    train(others, other, 3)
    assert_same_run(optimizer, other)
