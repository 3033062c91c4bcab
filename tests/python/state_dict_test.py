import io
import itertools

import fp8opt
import fp8opt.torch
import pytest
import torch
from fp8opt.torch import AdamW
from support import (
    STATES,
    TYPES,
    assert_same_run,
    displacement_error,
    flat,
    masters,
    parameters,
    set_gradients,
    through_a_file,
    train,
)

pytestmark = pytest.mark.usefixtures("device")

KINDS = [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("Lion", {})]


def trained(make, dtype=torch.bfloat16, steps=3):
    weights = parameters(dtype)
    optimizer = make(weights)
    train(weights, optimizer, steps)
    return weights, optimizer


def check_resume(make, dtype, model_first):
    weights, optimizer = trained(make, dtype)
    saved = through_a_file([weights.state_dict(), optimizer.state_dict()])
    train(weights, optimizer, 3, 3)

    others = parameters(dtype, seed=7)
    others[0].data.zero_()
    other = make(others)
    train(others[1:], other, int(model_first))  # it may be in use already
    for target, state_dict in list(zip((others, other), saved, strict=True))[:: 1 if model_first else -1]:
        target.load_state_dict(state_dict)
    train(others, other, 3, 3)
    assert_same_run(optimizer, other)
    assert other.last_step() == optimizer.last_step()


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("state", STATES)
def test_resumes_bit_for_bit_in_either_order(state, dtype, model_first):
    check_resume(lambda weights: AdamW(weights, state=state), dtype, model_first)


@pytest.mark.parametrize(("name", "arguments"), [*KINDS[1:], ("SGD", {})])
def test_every_optimizer_resumes(name, arguments):
    check_resume(lambda weights: getattr(fp8opt.torch, name)(weights, **arguments), torch.bfloat16, False)


@pytest.mark.parametrize(("state", "bytes_each"), [("compact", 3.02), ("fp8", 5.02), ("minimal", 2.02)])
def test_stays_compressed(state, bytes_each):
    weights = parameters(torch.bfloat16, shapes=[(1024, 1024)])
    optimizer = AdamW(weights, state=state)
    train(weights, optimizer, 1)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    assert file.tell() / 2**20 == pytest.approx(bytes_each, abs=0.01)


def test_a_loaded_dictionary_is_not_aliased():
    weights, optimizer = trained(AdamW)
    others = parameters(torch.bfloat16)
    others.load_state_dict(weights.state_dict())
    other = AdamW(others)
    other.load_state_dict(optimizer.state_dict())
    train(weights, optimizer, 2, 3)
    train(others, other, 2, 3)
    assert_same_run(optimizer, other)


@pytest.mark.parametrize("state", STATES)
def test_the_way_back_has_the_moments_of_the_mathematics(state):
    weights = parameters(torch.bfloat16)
    optimizer = AdamW(weights, 0 if state != "minimal" else 1e-3, (0.25, 0.75), state=state)
    set_gradients(weights, 0)
    optimizer.step()
    for weight, entry in zip(weights, optimizer.torch_state_dict()["state"].values(), strict=True):
        grad = weight.grad.float()
        for actual, expected in (entry["exp_avg"], 0.75 * grad), (entry["exp_avg_sq"], 0.25 * grad**2):
            assert (actual - expected).norm() <= (0 if state == "fp32" else 0.07) * expected.norm()


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(STATES, 2)))
def test_loads_into_another_state(first, second):
    weights, optimizer = trained(lambda weights: AdamW(weights, state=first))
    before, moments = masters(optimizer), through_a_file(optimizer.torch_state_dict())["state"]
    other = AdamW(weights, state=second)
    other.load_state_dict(optimizer.state_dict())
    kept_bits = {"minimal": 8, "compact": 16}.get(second, 60)
    assert ((masters(other) - before).abs() <= before.abs() * 2.0**-kept_bits).all()
    for key, entry in other.torch_state_dict()["state"].items():
        assert entry["step"] == 3
        for role in "exp_avg", "exp_avg_sq":
            expected = moments[key][role]
            assert (entry[role] - expected).norm() <= (0 if second == "fp32" else 0.1) * expected.norm()


@pytest.mark.parametrize(("name", "arguments"), KINDS[:3])
def test_a_run_switches_over_from_pytorch_and_back(name, arguments):
    def pytorchs(weights):
        return getattr(torch.optim, name)(weights, 2e-3, **arguments)

    expected, _ = trained(pytorchs, torch.float32, 9)
    weights, optimizer = trained(pytorchs, torch.float32)
    ours = getattr(fp8opt.torch, name)(weights, state="fp32")
    ours.load_state_dict(through_a_file(optimizer.state_dict()))
    train(weights, ours, 3, 3)
    assert ours.last_step().step == (3 if name == "SGD" else 6)  # which keeps no count
    optimizer = getattr(torch.optim, name)(weights)
    optimizer.load_state_dict(through_a_file(ours.torch_state_dict()))
    train(weights, optimizer, 3, 6)
    assert displacement_error(flat(parameters()), flat(weights), flat(expected)) < 1e-4


def test_pytorchs_bf16_moments_load_into_the_compact_state():
    weights, theirs = trained(torch.optim.AdamW)
    ours = AdamW(weights)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state_bytes() < 3.1 * len(flat(weights))
    expected = theirs.state[weights[0]]["exp_avg"].float()
    assert 0 < (ours.torch_state_dict()["state"][0]["exp_avg"] - expected).norm() < 0.1 * expected.norm()


WORDS = "exp_avg:direction_5"
DAMAGE = [
    (lambda saved: saved["state"][0].pop(WORDS + ":scales"), "params.0 lacks exp_avg:direction_5:scales"),
    (lambda saved: saved["state"][0].pop("root_offset"), "lacks root_offset"),
    (lambda saved: saved["state"][3].pop("exp_avg_sq"), "params.3 lacks exp_avg_sq"),
    (lambda saved: saved["state"][0].update(max_exp_avg_sq=torch.ones(67, 75)), "holds max_exp_avg_sq"),
    (
        lambda saved: saved["state"][0].update({"master:split_bf16_4": torch.ones(1)}),
        "holds master:split_bf16",
    ),
    (
        lambda saved: saved["state"][0].update({WORDS: saved["state"][0][WORDS].bfloat16()}),
        "is torch.bfloat16",
    ),
    (lambda saved: saved["state"][0].update(exp_avg=torch.ones(67, 75)), "beside another form"),
    (lambda saved: saved["state"][0].update(step=-1), "step is -1"),
    (lambda saved: saved["state"].update({0: saved["state"][1]}), r"calls for \(67, 75"),
    (lambda saved: saved["state"].update({9: {}}), "state for 9"),
    (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad"),
    (lambda saved: saved["param_groups"][0].update(fp8opt_progress="[-1, 0, null]"), "fp8opt_progress"),
    (lambda saved: saved["param_groups"][0]["params"].pop(), "doesn't match the size"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE)
def test_a_refused_load_names_the_cause_and_changes_nothing(damage, message):
    saved = through_a_file(trained(AdamW, steps=1)[1].state_dict())
    damage(saved)
    (weights, optimizer), (others, other) = trained(AdamW), trained(AdamW)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    train(weights, optimizer, 1, 3)
    train(others, other, 1, 3)
    assert_same_run(optimizer, other)
