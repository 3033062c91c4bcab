"""What only a GPU has: streams, graphs and waits."""

import pytest
import torch
from fp8opt.torch import AdamW
from support import STATES, flat, masters, parameters, set_gradients, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def on_cpu(steps, **options):
    weights = parameters(torch.bfloat16)
    optimizer = AdamW(weights, max_grad_norm=1, **options)
    train(weights, optimizer, steps)
    return masters(optimizer)


@pytest.fixture
def weights():
    return parameters(torch.bfloat16).cuda()


def feed(weights, step):
    """Into the same memory, as a graph needs."""
    twins = parameters(torch.bfloat16)
    set_gradients(twins, step)
    for weight, twin in zip(weights, twins, strict=True):
        weight.grad = twin.grad.cuda() if weight.grad is None else weight.grad.copy_(twin.grad)


@pytest.mark.parametrize("state", STATES)
def test_gives_the_cpus_bits_on_whichever_stream_is_current(weights, state):
    optimizer = AdamW(weights, max_grad_norm=1, state=state)
    for step in range(4):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            feed(weights, step)
            torch.cuda._sleep(10**7)
            for weight in weights:
                weight.grad = weight.grad.clone()  # which a step that did not wait would miss
            optimizer.step()
            seen = flat(weights)
        torch.cuda.synchronize()
        assert torch.equal(seen, flat(weights))
    assert torch.equal(masters(optimizer).cpu(), on_cpu(4, state=state))


def test_a_step_does_not_wait_even_for_a_rate_and_a_scale_on_the_gpu(weights):
    optimizer = AdamW(weights, torch.tensor(1e-3, device="cuda"), fused=True)
    feed(weights, 0)
    optimizer.grad_scale, optimizer.found_inf = torch.ones((), device="cuda"), torch.zeros((), device="cuda")
    optimizer.step()
    torch.cuda._sleep(2 * 10**9)
    busy = torch.cuda.Event()
    busy.record()
    optimizer.step()
    assert not busy.query()


def test_replays_of_a_graph_follow_the_rate(weights):
    rate = torch.tensor(1e-3, dtype=torch.float64, device="cuda")
    optimizer = AdamW(weights, rate, max_grad_norm=1)
    feed(weights, 0)
    optimizer.step()
    rate.fill_(0)  # which a graph that kept the value would use
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    rate.fill_(1e-3)
    for step in 1, 2:
        feed(weights, step)
        graph.replay()
    assert torch.equal(masters(optimizer).cpu(), on_cpu(3))


def test_the_state_follows_a_model_to_the_gpu():
    weights = parameters(torch.bfloat16)
    optimizer = AdamW(weights, max_grad_norm=1)
    train(weights, optimizer, 2)
    feed(weights.cuda(), 2)
    optimizer.step()
    assert torch.equal(masters(optimizer).cpu(), on_cpu(3))


def test_two_devices_are_refused_by_name(weights):
    with pytest.raises(ValueError, match="params.0 is on cuda:0 and params.5 on cpu"):
        AdamW([*weights, *parameters()]).step()
