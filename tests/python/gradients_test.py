"""Held and released gradients in one process."""

import copy
import gc
import weakref

import fp8opt.torch
import pytest
import torch
from fp8opt.torch import SGD, AdamW, from_config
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
)
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(params=[HELD, RELEASED], ids=["held", "released"])
def mode(request):
    return request.param


def are_freed(weights):
    return all(weight.grad is None for weight in weights)


def assert_as_borrowed(run, options, dtype=torch.bfloat16, kind=AdamW, **shared):
    """`run` takes weights and their optimizer."""
    optimizers = []
    for own in options, {}:
        weights = parameters(dtype)
        optimizer = kind(weights, **own, **shared)
        optimizers.append(run(weights, optimizer) or optimizer)
    assert_same_run(*optimizers)
    assert optimizers[0].last_step() == optimizers[1].last_step()


def takes(optimizer):
    return optimizer._own.gradients != "borrowed"


def assert_goes_on_taking(weights, optimizer, step):
    backward(weights, step)
    assert are_freed(weights) == takes(optimizer)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("state", STATES)
def test_they_give_the_bits_of_borrowed_ones_under_a_scheduler(mode, state):
    def run(weights, optimizer):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=8)
        for step in range(4):
            assert_goes_on_taking(weights, optimizer, step)
            schedule.step()
            weights[0].data.mul_(0.5)

    assert_as_borrowed(run, mode, state=state)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad"])
def test_each_rule_follows_pytorchs(mode, name):
    ours, theirs = parameters(), parameters()
    learn(ours, getattr(fp8opt.torch, name)(ours, 0.01, state="fp32", **mode), 3)
    learn(theirs, getattr(torch.optim, name)(theirs, 0.01), 3)
    torch.testing.assert_close(flat(ours), flat(theirs), rtol=0, atol=1e-6)


def test_held_micro_batches_add_up_and_are_clipped_whichever_parameters_they_use():
    def run(weights, optimizer):
        for batch in range(6):
            backward(list(weights)[batch % 3 : 4], batch)
            if batch % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        assert optimizer.last_step().clip_factor < 1

    assert_as_borrowed(run, HELD, torch.float32, max_grad_norm=0.5)


@pytest.mark.parametrize(
    ("dtype", "size", "error"),
    [(None, 2, 2**-10), (torch.bfloat16, 2, 2**-7), ("e4m3", 1, 2**-3), (torch.float8_e4m3fn, 1, 2**-3)],
)
def test_a_held_format_takes_its_bytes_and_errs_by_its_last_place(dtype, size, error):
    weight, gradient = torch.zeros(8192, requires_grad=True), noise((8192,), 0, 1e-7)
    optimizer = SGD([weight], 1, gradients="held", held_dtype=dtype)
    weight.backward(gradient)
    optimizer.step()
    assert error / 16 < (weight + gradient).norm() / gradient.norm() < error
    assert optimizer.gradient_bytes() == pytest.approx(size * 8192, rel=0.04)


def test_unused_parameters_and_steps_without_a_backward_pass_change_nothing(mode):
    def run(weights, optimizer):
        optimizer.step()
        learn(weights[:2], optimizer, 2)
        optimizer.step()
        assert torch.equal(flat(weights[2:]), flat(parameters(torch.bfloat16)[2:]))

    assert_as_borrowed(run, mode)


def test_gradients_that_were_set_by_hand_are_taken_by_the_step(mode):
    def run(weights, optimizer):
        set_gradients(weights, 0)
        optimizer.step()
        optimizer.zero_grad()
        backward(weights[:2], 1)
        set_gradients(weights[2:], 1)
        optimizer.step()

    assert_as_borrowed(run, mode)


def test_parameters_over_one_memory_are_updated_once_and_other_layouts_work(mode):
    def run(_, optimizer):
        first = nn.Parameter(noise((8, 6, 5, 5), 0).contiguous(memory_format=torch.channels_last))
        second = nn.Parameter(first.data)
        optimizer.add_param_group({"params": [first, second]})
        learn([first, second], optimizer, 2)
        learn([second], optimizer, 1)

    assert_as_borrowed(run, mode)


def through_checkpoints(layers, reentrant=True):
    values = noise((3, 4), 0).requires_grad_()
    for layer in layers:
        values = checkpoint(layer, values, use_reentrant=reentrant)
    values.square().sum().backward()


def layers_of(count):
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(count))


def test_a_layer_in_several_reentrant_checkpoints_is_held_but_cannot_be_released():
    def train(make_optimizer, reentrant=True):
        layers = layers_of(3)
        optimizer = make_optimizer(layers.parameters())
        through_checkpoints([layers[0], layers[1], layers[0]], reentrant)
        optimizer.step()
        return flat(layers.parameters())

    expected = train(lambda weights: torch.optim.SGD(weights, 0.5))
    assert torch.equal(train(lambda weights: SGD(weights, 0.5, **HELD)), expected)
    assert torch.equal(train(lambda weights: SGD(weights, 0.5, **RELEASED), reentrant=False), expected)
    with pytest.raises(ValueError, match=r"params\.[01] is its second .* use_reentrant=False"):
        train(lambda weights: SGD(weights, 0.5, **RELEASED))


def test_the_end_of_a_pass_is_seen_though_all_its_gradients_come_from_nested_ones():
    layers = layers_of(3)
    optimizer = SGD(layers.parameters(), **RELEASED)
    through_checkpoints(layers[:2])
    with pytest.raises(ValueError, match="second backward pass"):
        through_checkpoints(layers[2:])
    optimizer.step()
    assert torch.equal(flat(layers[2].parameters()), flat(layers_of(3)[2].parameters()))


def test_hooks_follow_groups_thaws_conversions_loads_and_copies(mode):
    def run(weights, optimizer):
        weights[4].requires_grad_(False)
        assert_goes_on_taking(weights[:4], optimizer, 0)
        weights[4].requires_grad_(True)
        added = parameters(torch.bfloat16, seed=7, shapes=[(70, 70), (3,)])
        optimizer.add_param_group({"params": added})
        weights.extend(added)
        assert_goes_on_taking(weights, optimizer, 1)
        assert_goes_on_taking(weights.half(), optimizer, 2)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        assert_goes_on_taking(weights, optimizer, 3)
        weights, optimizer = copy.deepcopy((weights, optimizer))
        assert_goes_on_taking(weights, optimizer, 4)
        return optimizer

    assert_as_borrowed(run, mode)


def test_hooks_come_back_to_parameters_that_were_swapped_or_replaced(mode):
    def run(weights, optimizer):
        learn(weights, optimizer, 1)
        torch.utils.swap_tensors(weights[0], nn.Parameter(weights[0].detach().clone()))
        weights[1] = optimizer.param_groups[0]["params"][1] = nn.Parameter(weights[1].detach().clone())
        learn(weights, optimizer, 1, first=1)
        seen = []
        weights[0].register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad))
        assert_goes_on_taking(weights, optimizer, 2)
        assert (seen[0] is None) == takes(optimizer)  # in the pass, and not at its end
        optimizer.state.pop(next(key for key in optimizer.state if all(key is not each for each in weights)))

    assert_as_borrowed(run, mode)


def test_hooks_go_with_their_optimizer(mode):
    AdamW(parameters())  # a process's first stays in a cycle of PyTorch's imports
    weights = parameters()
    optimizer = AdamW(weights, **mode)
    learn(weights, optimizer, 1)
    gone = weakref.ref(optimizer)
    del optimizer
    assert gone() is None
    backward(weights, 1)
    assert torch.equal(flat(weight.grad for weight in weights), flat(gradients(weights, 1)))


def test_a_second_optimizer_is_refused_until_the_first_has_gone(mode):
    weights = parameters()
    first, second, borrower = AdamW(weights, **mode), SGD(weights, 1, **mode), AdamW(weights)
    with pytest.raises(ValueError, match=r"params\.\d belongs to two optimizers"):
        backward(weights, 0)
    with pytest.raises(ValueError, match="params.0 belongs to two optimizers"):
        borrower.step()
    first.cycle = first
    gc.disable()
    try:
        del first
        learn(weights, second, 1)
    finally:
        gc.enable()
    expected = [start - gradient for start, gradient in zip(parameters(), gradients(weights, 0), strict=True)]
    assert torch.equal(flat(weights), flat(expected))


def test_zero_grad_discards_held_gradients():
    def run(weights, optimizer):
        backward(weights, 7, float("inf"))
        optimizer.zero_grad()
        optimizer.state_dict()
        backward(weights[:2], 0)
        optimizer.step()

    assert_as_borrowed(run, HELD)


def test_what_cannot_come_in_the_middle_of_a_step_is_named_and_loses_nothing(mode, tmp_path):
    weights, others = parameters(torch.bfloat16), parameters(torch.bfloat16)
    optimizer, other = AdamW(weights, **mode), AdamW(others)
    learn(weights, optimizer, 1)
    saved = through_a_file(optimizer.state_dict())
    optimizer.save(tmp_path)
    backward(weights, 1)
    calls = {
        "state_dict": optimizer.state_dict,
        "load_state_dict": lambda: optimizer.load_state_dict(saved),
        "consolidate_state_dict": optimizer.consolidate_state_dict,
        "save": lambda: optimizer.save(tmp_path),
        "load": lambda: optimizer.load(tmp_path),
        "add_param_group": lambda: optimizer.add_param_group({"params": parameters()}),
        "deepcopy": lambda: copy.deepcopy(optimizer),
    }
    for name, call in calls.items():
        with pytest.raises(fp8opt.ArgumentError, match=rf"\b{name}\(\) cannot come in the middle of a step"):
            call()
    weights.float()
    with pytest.raises(fp8opt.ArgumentError, match="have changed in the middle of a step"):
        optimizer.state_bytes()
    weights.bfloat16()
    optimizer.step()
    learn(others, other, 2)
    assert_same_run(optimizer, other)


def test_a_released_step_can_be_neither_repeated_nor_vetoed_nor_given_a_late_rate():
    weights, others = parameters(), parameters()
    optimizer, other = AdamW(weights, **RELEASED), AdamW(others)
    backward(weights, 0)
    with pytest.raises(ValueError, match=r"params\.\d comes from a second backward pass"):
        backward(weights, 9)
    with pytest.raises(ValueError, match=r"zero_grad\(\) cannot come in the middle of a step"):
        optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match=r"lr or another setting has changed between backward\(\) and step"):
        optimizer.step()
    optimizer.step(lambda: backward(weights, 1))
    learn(others, other, 1)
    other.param_groups[0]["lr"] = 0.5
    learn(others, other, 1, first=1)
    assert_same_run(optimizer, other)


def test_a_weight_that_moves_during_a_released_pass_is_refused():
    weights = parameters()
    optimizer = AdamW(weights, **RELEASED)

    def move_all(_):
        for weight in weights:
            weight.data = weight.data.clone()

    for each in weights:
        each.register_post_accumulate_grad_hook(move_all)
    with pytest.raises(ValueError, match="a weight that has moved"):
        backward(weights, 0)
    optimizer.step()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({**RELEASED, "max_grad_norm": 1}, "max_grad_norm cannot work when gradients are released"),
        ({"gradients": "kept"}, "gradients"),
        ({"held_dtype": "e4m3"}, "held_dtype"),
        ({"gradients": "held", "held_dtype": torch.float64}, "held_dtype"),
        ({"gradients": "held", "tensor_clipping": 2}, "tensor_clipping"),
        ({**RELEASED, "tensor_clipping": 0.5}, "tensor_clipping"),
        ({"offload": 1.5}, "offload"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        AdamW(parameters(), **options)


def test_a_grad_scaler_is_refused(mode, device):
    weights = parameters()
    optimizer, scaler = AdamW(weights, **mode), torch.amp.GradScaler(device.type)
    scaler.scale(weights[0].sum()).backward()
    with pytest.raises(ValueError, match='GradScaler cannot see .* loss_scale="dynamic"'):
        scaler.step(optimizer)
    optimizer.step()


def test_the_optimizers_own_loss_scale_works(mode):
    def run(weights, optimizer):
        for step, size in enumerate([1, 1e4, 1e4, 1]):
            grads = gradients(weights, step, size)
            optimizer.scale(
                sum((w.float() * g).sum() for w, g in zip(weights, grads, strict=True))
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert optimizer.last_step().skipped == (size > 1)
        assert optimizer.last_step().loss_scale < 2**16

    assert_as_borrowed(run, mode, torch.float16, loss_scale="dynamic")


def test_a_loss_that_was_not_scaled_is_refused_before_any_update(mode):
    weights = parameters()
    optimizer = AdamW(weights, loss_scale="dynamic", **mode)
    with pytest.raises(ValueError, match=r"optimizer.scale\(loss\)"):
        learn(weights, optimizer, 1)
    assert torch.equal(flat(weights), flat(parameters()))


def test_a_released_gradient_that_is_not_finite_leaves_only_its_parameter_alone():
    good, bad = torch.zeros(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    optimizer = SGD([("good", good), ("bad", bad)], 1, **RELEASED)
    (good.sum() + float("inf") * bad.sum()).backward()
    optimizer.step()
    assert (good.tolist(), bad.tolist(), optimizer.last_step().overflow_parameter) == (
        [-1, -1],
        [0, 0],
        "bad",
    )


@pytest.mark.parametrize("way", ["unbroken", "state dict", "checkpoint", "new group"])
def test_tensor_clipping_keeps_its_mean_through_a_resume(way, tmp_path):
    def make():
        weight = torch.zeros(4, requires_grad=True)
        return weight, SGD([weight], 1, tensor_clipping=2, **RELEASED)

    def step(size):
        weight.backward(torch.full((4,), size))
        optimizer.step()

    weight, optimizer = make()
    step(1.0)
    step(2.0)
    assert optimizer.state[weight]["mean_grad_norm"] == 3
    if way == "state dict":
        saved = through_a_file(optimizer.state_dict())
        weight, optimizer = make()
        weight.data.fill_(-3)
        optimizer.load_state_dict(saved)
    elif way == "checkpoint":
        optimizer.save(tmp_path)
        weight, optimizer = make()
        optimizer.load(tmp_path)
    elif way == "new group":
        optimizer.add_param_group({"params": parameters()})
    step(48.0)
    assert (weight.tolist(), optimizer.last_step().clip_factor) == ([-1 - 2 - 3] * 4, 6 / 96)


def test_a_run_may_change_its_mode_when_it_resumes(mode):
    def run(weights, optimizer):
        learn(weights, optimizer, 2)
        others = copy.deepcopy(weights)
        borrower = AdamW(others)
        borrower.load_state_dict(optimizer.state_dict())
        learn(others, borrower, 1, first=2)
        return borrower

    assert_as_borrowed(run, mode)


@pytest.mark.parametrize(
    "options", [{"gradients": "held", "held_dtype": "e4m3"}, {**RELEASED, "tensor_clipping": 1.01}]
)
def test_a_deepspeed_file_gives_what_the_arguments_would(options):
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.01}},
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "fp8opt": options,
    }
    weights, others = parameters(torch.bfloat16), parameters(torch.bfloat16)
    optimizer, other = from_config(weights, config), AdamW(others, offload=1, **options)
    for step in range(3):
        assert_goes_on_taking(weights, optimizer, step)
    learn(others, other, 3)
    assert torch.equal(masters(optimizer), masters(other))
