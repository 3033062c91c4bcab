"""Muon's products come from PyTorch, whose modes and exceptions must not reach the result."""

import contextlib
import gc
import weakref

import fp8opt
import pytest
import torch
from fp8opt.torch import Muon
from support import RELEASED, assert_same_run, learn, parameters, set_gradients, train

pytestmark = pytest.mark.usefixtures("device")

SHAPES = [(260, 400), (64, 64), (64, 64), (4100,)]


def trained(steps, **settings):
    weights = parameters(shapes=SHAPES)
    optimizer = Muon(weights, **settings)
    train(weights, optimizer, steps)
    return weights, optimizer


@contextlib.contextmanager
def rounding_operands():
    torch.set_float32_matmul_precision("medium")
    try:
        matrix = parameters(shapes=[(256, 256)])[0].detach()
        before = matrix @ matrix
        yield
        assert torch.equal(matrix @ matrix, before)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def autocast():
    return torch.autocast(torch.get_default_device().type, torch.bfloat16)


@pytest.mark.parametrize("mode", [autocast, rounding_operands, torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("fp32_products", [True, False])
def test_a_mode_around_the_first_step_changes_no_bit(mode, fp32_products):
    weights, optimizer = trained(0, fp32_products=fp32_products)
    set_gradients(weights, 0)
    with mode():
        optimizer.step()
    train(weights, optimizer, 1, 1)
    assert_same_run(optimizer, trained(2, fp32_products=fp32_products)[1])


def test_released_gradients_get_fp32_products_too():
    weights, others = parameters(shapes=SHAPES), parameters(shapes=SHAPES)
    optimizer, other = (Muon(each, fp32_products=True, **RELEASED) for each in (weights, others))
    with autocast(), rounding_operands():
        learn(weights, optimizer, 2)
    learn(others, other, 2)
    assert_same_run(optimizer, other)


def fail_in_third_product(monkeypatch, error):
    calls, addmm = [], torch.addmm

    def failing(*arguments, out, **factors):
        calls.append(None)
        if len(calls) == 3:
            out.fill_(torch.nan)
            raise error
        return addmm(*arguments, out=out, **factors)

    monkeypatch.setattr(torch, "addmm", failing)


def test_an_interrupt_comes_after_the_step(monkeypatch):
    expected = trained(2)[1]
    fail_in_third_product(monkeypatch, KeyboardInterrupt)
    weights, optimizer = trained(0)
    with pytest.raises(KeyboardInterrupt):
        train(weights, optimizer, 1)
    train(weights, optimizer, 1, 1)
    assert_same_run(optimizer, expected)


def test_after_a_failed_product_it_needs_a_load(monkeypatch):
    expected = trained(1)[1]
    weights, optimizer = trained(0)
    saved = optimizer.state_dict()
    fail_in_third_product(monkeypatch, torch.OutOfMemoryError("no workspace"))
    with pytest.raises(torch.OutOfMemoryError, match="no workspace"):
        train(weights, optimizer, 1)
    with pytest.raises(fp8opt.CheckpointError, match="middle of a step"):
        optimizer.step()
    weights.load_state_dict(parameters(shapes=SHAPES).state_dict())
    optimizer.load_state_dict(saved)
    train(weights, optimizer, 1)
    assert_same_run(optimizer, expected)


@pytest.mark.parametrize("options", [{}, RELEASED])
def test_it_goes_without_the_garbage_collector(options):
    weights, optimizer = trained(0, **options)
    learn(weights, optimizer, 1)
    gc.collect()  # PyTorch's first optimizer stays in a frame of its imports
    references = [weakref.ref(each) for each in (optimizer, optimizer._own.binding._products)]
    gc.disable()
    try:
        del optimizer
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
