"""Parameters that are written, moved, tied or oddly laid out."""

import fp8opt
import pytest
import torch
from fp8opt.torch import SGD, AdamW
from support import (
    STATES,
    TYPES,
    assert_same_run,
    displacement_error,
    flat,
    masters,
    noise,
    parameters,
    set_gradients,
    through_a_file,
    train,
)
from torch import nn

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("state", STATES)
def test_a_write_that_pytorch_does_not_count_is_not_undone(state, dtype):
    weights = parameters(dtype)
    optimizer = AdamW(weights, 1e-4, state=state)
    train(weights, optimizer, 3)
    for index, weight in enumerate(weights):
        weight.data.copy_(noise(weight.shape, index) * (noise(weight.shape, 9) > 0))
    written = flat(weights)
    train(weights, optimizer, 1, 3)
    assert ((flat(weights) - written).abs() <= 1e-3 + written.abs() * torch.finfo(dtype).eps).all()


def test_moved_weights_keep_their_masters():
    weights, others = parameters(torch.bfloat16), parameters(torch.bfloat16)
    optimizer, other = AdamW(weights), AdamW(others)
    train(weights, optimizer, 2)
    abandoned = [weight.data for weight in weights]
    before = flat(abandoned)
    for weight in weights:
        weight.data = weight.data.clone()
    train(weights, optimizer, 2, 2)
    train(others, other, 4)
    assert_same_run(optimizer, other)
    assert torch.equal(flat(abandoned), before)


def test_moments_outlast_a_change_of_type():
    weights = parameters(torch.bfloat16)
    optimizer = AdamW(weights)
    train(weights, optimizer, 2)
    moments = through_a_file(optimizer.torch_state_dict())["state"]
    weights.half()
    assert torch.equal(masters(optimizer), flat(weights))
    torch.testing.assert_close(optimizer.torch_state_dict()["state"], moments, rtol=0, atol=0)


def test_a_change_of_shape_is_refused_and_can_be_put_back():
    weights, others = parameters(), parameters()
    optimizer, other = AdamW(weights.named_parameters()), AdamW(others.named_parameters())
    train(weights, optimizer, 2)
    usual, weights[1].data = weights[1].data, torch.zeros(65, 128)
    with pytest.raises(fp8opt.ArgumentError, match=r"state of 1.*\(64, 128, 2\).*\(65, 128, 2\)"):
        optimizer.step()
    weights[1].data = usual
    train(weights, optimizer, 2, 2)
    train(others, other, 4)
    assert_same_run(optimizer, other)


def test_tied_parameters_are_updated_once_with_all_their_gradients():
    first = nn.Parameter(torch.zeros(4))
    second = nn.Parameter(first.data)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = SGD([first, second, first], 1.0, momentum=0.5)
    first.grad, second.grad = torch.full((4,), 1.0), torch.full((4,), 2.0)
    optimizer.step()
    first.grad = None
    optimizer.step()
    assert first.tolist() == second.tolist() == [-3 - (1.5 + 2)] * 4


def test_memory_that_starts_inside_an_element(device):
    if device.type != "cpu":
        pytest.skip("only a mapped file gives that")

    def unaligned(tensor):
        return (
            torch.frombuffer(bytearray(4 * tensor.numel() + 1), dtype=torch.float32, offset=1)
            .view_as(tensor)
            .copy_(tensor)
        )

    others = parameters()
    weights = [nn.Parameter(unaligned(weight.detach())) for weight in others]
    assert weights[0].data_ptr() % 4
    optimizer, other = AdamW(weights), AdamW(others)
    train(others, other, 2)
    for step in range(2):
        set_gradients(weights, step)
        weights[0].grad = unaligned(weights[0].grad)
        optimizer.step()
    assert_same_run(optimizer, other)


CONVOLUTION = [(32, 24, 3, 3), (8, 1, 3, 3)]


@pytest.mark.parametrize("grad_format", [torch.channels_last, torch.contiguous_format])
def test_channels_last_follows_pytorch(grad_format):
    weights, theirs = (
        parameters(shapes=CONVOLUTION).to(memory_format=torch.channels_last),
        parameters(shapes=CONVOLUTION),
    )
    optimizer = AdamW(weights, state="fp32")
    for step in range(3):
        set_gradients(weights, step)
        weights[0].grad = weights[0].grad.contiguous(memory_format=grad_format)
        optimizer.step()
    train(theirs, torch.optim.AdamW(theirs), 3)
    assert not weights[0].is_contiguous()
    assert displacement_error(flat(parameters(shapes=CONVOLUTION)), masters(optimizer), flat(theirs)) < 1e-4


@pytest.mark.parametrize(
    "formats",
    [(torch.channels_last, torch.contiguous_format), (torch.contiguous_format, torch.channels_last)],
)
def test_state_follows_a_change_of_memory_format(formats):
    weights = parameters(torch.bfloat16, shapes=CONVOLUTION).to(memory_format=formats[0])
    optimizer = AdamW(weights)
    train(weights, optimizer, 3)
    before, moments = masters(optimizer), optimizer.torch_state_dict()["state"][0]
    weights.to(memory_format=formats[1])
    assert torch.equal(masters(optimizer), before)
    after = optimizer.torch_state_dict()["state"][0]
    assert torch.equal(after["exp_avg_sq"], moments["exp_avg_sq"])
    assert (after["exp_avg"] - moments["exp_avg"]).norm() < 0.1 * moments["exp_avg"].norm()


def test_a_gradient_may_be_wider_than_its_weight():
    weight = torch.zeros(4, dtype=torch.bfloat16, requires_grad=True)
    if not hasattr(weight, "grad_dtype"):
        pytest.skip("this PyTorch has no grad_dtype")
    weight.grad_dtype = None
    optimizer = SGD([weight], 1.0)
    for grad in torch.ones_like(weight), torch.full((4,), 1 + 2.0**-12), torch.ones_like(weight):
        weight.grad = grad
        optimizer.step()
    assert optimizer.master(weight).tolist() == [-3 - 2.0**-12] * 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(3, dtype=torch.float64), "float64"),
        (lambda: torch.ones(3, device="meta"), "on meta"),
        (lambda: torch.ones(8)[::2], "strides"),
        (lambda: torch.tensor([1, float("nan")]), "NaN"),
    ],
)
def test_refuses_a_weight_by_name(make, message):
    with pytest.raises(fp8opt.ArgumentError, match=f"odd.*{message}"):
        AdamW([("odd", make().requires_grad_())]).step()


def test_refuses_a_sparse_gradient_and_changes_nothing():
    table = nn.Embedding(8, 4, sparse=True)
    before = flat(table.parameters())
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(fp8opt.ArgumentError, match="gradient of weight is torch.sparse_coo"):
        AdamW(table.named_parameters()).step()
    assert torch.equal(flat(table.parameters()), before)


@pytest.mark.parametrize(
    ("make", "value"),
    [
        (lambda: torch.autograd.grad(torch.sgn(x := torch.ones(4, requires_grad=True)).sum(), x)[0], 0),
        (lambda: torch._neg_view(torch.ones(4)), -1),
    ],
)
def test_a_gradient_whose_memory_does_not_hold_its_values(make, value):
    weight = torch.zeros(4, requires_grad=True)
    optimizer = SGD([weight], 1.0)
    for grad in torch.ones(4), make():
        weight.grad = grad
        optimizer.step()
    assert weight.tolist() == [-1 - value] * 4


def test_a_weight_whose_memory_is_freed_is_refused():
    weights = parameters()
    optimizer = AdamW(weights)
    set_gradients(weights, 0)
    optimizer.step()
    weights[1].untyped_storage().resize_(0)
    with pytest.raises(fp8opt.ArgumentError, match="params.1 has no memory"):
        optimizer.step()
