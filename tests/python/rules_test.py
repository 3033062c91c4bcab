"""Each optimizer against PyTorch's."""

import fp8opt
import fp8opt.torch
import pytest
import torch
from support import TYPES, displacement_error, flat, masters, parameters, set_gradients, train
from torch.optim import lr_scheduler

pytestmark = pytest.mark.usefixtures("device")

# The arguments, and what the second group has of its own.
RULES = [
    ("AdamW", {}, {"weight_decay": 0.3, "betas": (0.8, 0.95), "eps": 1e-3}),
    ("Adam", {"weight_decay": 0.1}, {"weight_decay": 0.3, "betas": (0.8, 0.95), "eps": 1e-3}),
    ("Adam", {"weight_decay": 0.1}, {"decoupled_weight_decay": True}),
    ("SGD", {}, {"weight_decay": 0.3}),
    ("SGD", {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True, "weight_decay": 0.3}),
    ("Adagrad", {}, {"weight_decay": 0.3, "eps": 1e-3}),
]


def two_groups(weights, own):
    return [{"params": weights[::2]}, {"params": weights[1::2], **own}]


def error_against_pytorch(name, arguments, own, schedule, dtype=torch.float32, steps=40, **options):
    ours = list(parameters(dtype))
    theirs = [weight.detach().float().requires_grad_() for weight in parameters(dtype)]
    start = flat(theirs[::2] + theirs[1::2])
    optimizer = getattr(fp8opt.torch, name)(
        two_groups(ours, own), **arguments, **{"state": "fp32", **options}
    )
    reference = getattr(torch.optim, name)(two_groups(theirs, own), **arguments)
    for weights, each in (ours, optimizer), (theirs, reference):
        scheduler = schedule(each)
        for step in range(steps):
            train(weights, each, 1, step)
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return displacement_error(start, masters(optimizer), flat(theirs[::2] + theirs[1::2]))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("name", "arguments", "own"), RULES)
def test_follows_pytorch_under_one_cycle_with_two_groups(name, arguments, own, dtype):
    def one_cycle(optimizer):
        cycles = name.startswith("Adam") or "momentum" in arguments
        return lr_scheduler.OneCycleLR(
            optimizer, [1e-2, 3e-3], 41, cycle_momentum=cycles, base_momentum=[0.85, 0.7]
        )

    if "decoupled_weight_decay" in own and torch.__version__ < "2.7":
        pytest.skip("this PyTorch's Adam lacks it")
    assert error_against_pytorch(name, arguments, own, one_cycle, dtype) < 1e-4


SCHEDULES = [
    lambda o: lr_scheduler.LambdaLR(o, [lambda step: step / 9, lambda step: 0.9**step]),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    lambda o: lr_scheduler.LinearLR(o, end_factor=0, total_iters=10),  # which rounds to below zero
    lambda o: lr_scheduler.CyclicLR(o, 1e-4, 1e-2, 3),
    lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=2),
    lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [5]),
]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_follows_the_other_schedulers(schedule):
    assert error_against_pytorch("AdamW", {}, {"lr": 3e-3}, schedule, steps=12) < 1e-4


def test_reads_a_rate_that_is_a_tensor_and_changes_in_place():
    ours, theirs = parameters(), parameters()
    rate = torch.tensor(0.0)
    optimizer, reference = fp8opt.torch.AdamW(ours, rate, state="fp32"), torch.optim.AdamW(theirs)
    for step in range(5):
        rate.fill_(2.0**-step)
        reference.param_groups[0]["lr"] = 2.0**-step
        train(ours, optimizer, 1, step)
        train(theirs, reference, 1, step)
    assert displacement_error(flat(parameters()), flat(ours), flat(theirs)) < 1e-4


def test_a_group_without_momentum_beside_one_with_it():
    assert error_against_pytorch("SGD", {"lr": 0.1}, {"momentum": 0.9}, lr_scheduler.ConstantLR) < 1e-4


def test_the_default_state_is_compact_and_close():
    weights = parameters(torch.bfloat16, shapes=[(256, 128)])
    assert fp8opt.torch.AdamW(weights).state_bytes() == 256 * (3 * 128 + 2)
    error = error_against_pytorch(
        "AdamW", {}, {}, lr_scheduler.ConstantLR, torch.bfloat16, 200, state="compact"
    )
    assert 1e-3 < error < 0.05


def test_lion_follows_its_paper():
    weights = parameters()
    optimizer = fp8opt.torch.Lion(weights, 1e-3, (0.875, 0.5), weight_decay=0.2, state="fp32")
    start = expected = flat(weights)
    momentum = torch.zeros_like(start)
    for step in range(10):  # so few that these betas keep every sum exact
        set_gradients(weights, step)
        gradient = flat(weight.grad for weight in weights)
        expected = expected - 1e-3 * ((0.875 * momentum + 0.125 * gradient).sign() + 0.2 * expected)
        momentum = 0.5 * momentum + 0.5 * gradient
        optimizer.step()
    assert displacement_error(start, flat(weights), expected) < 1e-4


def test_clips_as_pytorch_does_and_leaves_the_gradients_alone():
    ours, theirs = parameters(), parameters()
    optimizer = fp8opt.torch.SGD(ours, 0.1, max_grad_norm=0.5)
    set_gradients(ours, 0)
    set_gradients(theirs, 0)
    before = flat(weight.grad for weight in ours)
    optimizer.step()
    torch.nn.utils.clip_grad_norm_(theirs, 0.5)
    torch.optim.SGD(theirs, 0.1).step()
    assert displacement_error(flat(parameters()), flat(ours), flat(theirs)) < 1e-4
    assert optimizer.last_step().grad_norm == pytest.approx(float(before.norm()), rel=1e-6)
    assert optimizer.last_step().clip_factor == pytest.approx(0.5 / float(before.norm()), rel=1e-5)
    assert torch.equal(flat(weight.grad for weight in ours), before)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("AdamW", "amsgrad", True),
        ("AdamW", "maximize", True),
        ("Adam", "differentiable", True),
        ("SGD", "dampening", 0.1),
        ("Adagrad", "lr_decay", 0.1),
        ("Adagrad", "initial_accumulator_value", 0.1),
        ("AdamW", "lr", float("inf")),
        ("AdamW", "eps", 0),
        ("Lion", "weight_decay", float("nan")),
    ],
)
def test_refuses_an_argument_by_name_wherever_it_is_set(name, argument, value):
    kind = getattr(fp8opt.torch, name)
    weights = parameters()
    with pytest.raises(ValueError, match=argument):
        kind(weights, **{argument: value})
    optimizer = kind(weights[:2])
    with pytest.raises(ValueError, match=argument):
        optimizer.add_param_group({"params": weights[2:], argument: value})
    assert len(optimizer.param_groups) == 1
    train(weights, optimizer, 1)
    before = masters(optimizer)
    usual, optimizer.param_groups[0][argument] = optimizer.param_groups[0][argument], value
    with pytest.raises(ValueError, match=argument):
        train(weights, optimizer, 1)
    optimizer.param_groups[0][argument] = usual
    assert torch.equal(masters(optimizer), before)


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("lr", -1, fp8opt.ArgumentError),
        ("state", "tiny", fp8opt.ConfigError),
        ("max_grad_norm", -1, fp8opt.ArgumentError),
        ("loss_scale", 0, fp8opt.ConfigError),
        ("loss_scale", "auto", fp8opt.ConfigError),
        ("optim_bits", 8, TypeError),
    ],
)
def test_refuses_a_bad_option_at_once(argument, value, error):
    with pytest.raises(error, match=argument):
        fp8opt.torch.AdamW(parameters(), **{argument: value})


def test_an_option_of_the_whole_optimizer_is_refused_in_a_group():
    with pytest.raises(fp8opt.ArgumentError, match="max_grad_norm"):
        fp8opt.torch.AdamW([{"params": parameters(), "max_grad_norm": 1}])
