"""Loss scaling, by PyTorch's GradScaler and by the optimizer."""

import fp8opt
import pytest
import torch
from fp8opt.torch import SGD, AdamW
from support import assert_same_run, flat, masters, noise, parameters, through_a_file

pytestmark = pytest.mark.usefixtures("device")


def loss_of(weights, step):
    """Its gradients are exact under any power of two that FP16 has room for."""
    return sum((weight.float() * (noise(weight.shape, step) * 16).round() / 1024).sum() for weight in weights)


def unscaled_run(dtype, steps):
    weights = parameters(dtype)
    optimizer = AdamW(weights, max_grad_norm=1)
    for step in steps:
        loss_of(weights, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize(
    ("dtype", "fused", "unscales"),
    [
        (torch.float32, None, False),
        (torch.float32, True, False),
        (torch.float32, True, True),
        (torch.float16, None, False),
    ],
)
def test_grad_scaler_unscales_and_skips(device, dtype, fused, unscales):
    weights = parameters(dtype)
    optimizer = AdamW(weights, fused=fused, max_grad_norm=1)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    for step in range(4):
        scaler.scale(loss_of(weights, step) * (float("inf") if step == 1 else 1)).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    loss_of(weights, 4).backward()
    optimizer.step()  # without the scaler, its scale is gone
    assert scaler.get_scale() == 512
    assert_same_run(optimizer, unscaled_run(dtype, [0, 2, 3, 4]))


def test_an_overflow_that_only_the_scaler_saw_skips_the_step(device):
    weights = parameters()
    optimizer = AdamW(weights, fused=True)
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(loss_of(weights, 0)).backward()
    weights[0].grad[0, 0] = float("inf")
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_value_(weights, 1)
    scaler.step(optimizer)
    assert optimizer.last_step().skip_reason == "overflow"
    assert torch.equal(flat(weights), flat(parameters()))


def test_a_gradient_that_is_not_finite_skips_the_step_without_a_scaler():
    weights = parameters()
    optimizer = AdamW(weights.named_parameters())
    loss_of(weights, 0).backward()
    weights[2].grad[7] = float("nan")
    optimizer.step()
    assert (optimizer.last_step().skipped, optimizer.last_step().overflow_parameter) == (True, "2")
    assert torch.equal(masters(optimizer), flat(parameters()))


def test_the_own_scaler_backs_off_and_resumes():
    weights = parameters(torch.float16)
    scales = []
    saved = None
    for step in range(6):
        optimizer = AdamW(weights, max_grad_norm=1, loss_scale="dynamic")
        if saved:
            optimizer.load_state_dict(saved)
        optimizer.scale(loss_of(weights, step) * (float("inf") if step in (1, 2, 4) else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scales.append(optimizer.last_step().loss_scale)
        saved = through_a_file(optimizer.state_dict())
    assert scales == [2**16, 2**16, 2**16, 2**15, 2**15, 2**14]  # the first overflow is forgiven
    assert_same_run(optimizer, unscaled_run(torch.float16, [0, 3, 5]))


def test_a_static_scale():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = SGD([weight], 1.0, loss_scale=8)
    optimizer.scale(weight.sum()).backward()
    optimizer.step()
    assert (weight.grad.tolist(), weight.tolist()) == ([8, 8], [-1, -1])


@pytest.mark.parametrize("fused", [None, True])
def test_a_loss_that_the_own_scaler_has_not_scaled_is_refused(device, fused):
    weights = parameters()
    optimizer = AdamW(weights, loss_scale="dynamic", fused=fused)
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(loss_of(weights, 0)).backward()
    with pytest.raises(fp8opt.ArgumentError, match=r"optimizer.scale\(loss\).*GradScaler"):
        scaler.step(optimizer)
