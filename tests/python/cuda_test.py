"""What only a GPU has: streams, graphs and waits."""

import pytest
import torch
from fp8opt import _native
from fp8opt.torch import AdamW, Muon
from support import (
    HELD,
    RELEASED,
    STATES,
    backward,
    flat,
    gradients,
    learn,
    masters,
    parameters,
    set_gradients,
    through_a_file,
    train,
)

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


def test_muon_and_a_reported_loss_do_not_wait(weights):
    optimizer, loss = Muon(weights, spike_threshold=3, tensor_norms=True), torch.full((), 2.5, device="cuda")
    feed(weights, 0)
    optimizer.step(lambda: loss)
    torch.cuda._sleep(2 * 10**9)
    busy = torch.cuda.Event()
    busy.record()
    optimizer.step(lambda: loss)
    assert not busy.query()
    assert optimizer.last_step().loss == 2.5


def test_muon_gives_the_same_bits_on_another_stream_and_in_a_graph(weights):
    others = parameters(torch.bfloat16).cuda()
    optimizer, plain = Muon(weights), Muon(others)
    for step in range(3):
        feed(others, step)
        plain.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        feed(weights, 0)
        optimizer.step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for step in 1, 2:
        feed(weights, step)
        graph.replay()
    assert torch.equal(masters(optimizer), masters(plain))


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


TAKING = {
    "held in fp32": {**HELD, "max_grad_norm": 1},
    "held in fp16": {"gradients": "held", "max_grad_norm": 1},
    "held in e4m3": {"gradients": "held", "held_dtype": "e4m3", "max_grad_norm": 1},
    "released": RELEASED,
    "released and clipped": {**RELEASED, "tensor_clipping": 1.01},
    "released and offloaded": {**RELEASED, "offload": 1},
}


def learnt_on_cpu(steps, **options):
    weights = parameters(torch.bfloat16)
    optimizer = AdamW(weights, **options)
    learn(weights, optimizer, steps)
    return masters(optimizer)


def loss_with(weights, grads):
    """Its gradients are exactly these."""
    return sum((weight * grad).sum() for weight, grad in zip(weights, grads, strict=True))


@pytest.mark.parametrize("name", TAKING)
def test_taken_gradients_give_the_cpus_bits_on_whichever_stream_is_current(weights, name):
    optimizer = AdamW(weights, **TAKING[name])
    for step in range(4):
        grads = gradients(weights, step)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # so a hook that did not wait would read too early
            loss_with(weights, grads).backward()
            assert all(weight.grad is None for weight in weights)
            for weight in weights:
                torch.full_like(weight, float("nan"))  # in the memory that the gradients had
            optimizer.step()
            seen = flat(weights)
        torch.cuda.synchronize()
        assert torch.equal(seen, flat(weights))
    assert torch.equal(masters(optimizer).cpu(), learnt_on_cpu(4, **TAKING[name]))


def test_micro_batches_and_unused_parameters_give_the_cpus_bits(weights):
    def run(own):
        optimizer = AdamW(own, **TAKING["held in e4m3"])
        for batch in range(6):
            backward(list(own)[: 4 - batch % 3], batch)
            if batch % 3 == 2:
                optimizer.step()
        return masters(optimizer).cpu()

    assert torch.equal(run(weights), run(parameters(torch.bfloat16)))


@pytest.mark.parametrize("name", ["held in fp16", "released and clipped"])
def test_taking_gradients_does_not_wait(weights, name):
    optimizer = AdamW(weights, torch.tensor(1e-3, device="cuda"), **TAKING[name])
    grads = gradients(weights, 0)

    def step():
        loss_with(weights, grads).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    torch.cuda._sleep(2 * 10**9)
    busy = torch.cuda.Event()
    busy.record()
    step()
    assert not busy.query()


def test_a_rate_on_the_gpu_that_changes_after_a_release_is_refused(weights):
    rate = torch.tensor(1e-3, device="cuda")
    optimizer = AdamW(weights, rate, **RELEASED)
    backward(weights, 0)
    rate.mul_(0.5)
    with pytest.raises(ValueError, match="lr or another setting has changed"):
        optimizer.step()


def is_in_host_memory(view):
    return _native.view_bytes(view.data_ptr(), 1, -1, view).is_pinned()


@pytest.mark.parametrize(("share", "expected"), [(0, [False] * 2), (0.01, [True, False]), (1, [True] * 2)])
def test_offload_moves_its_share_of_the_state_and_keeps_the_bits(weights, share, expected):
    optimizer = AdamW(weights, max_grad_norm=1, state="fp32", offload=share)
    learn(weights, optimizer, 3)
    assert torch.equal(masters(optimizer).cpu(), on_cpu(3, state="fp32"))
    assert [is_in_host_memory(optimizer.state[weights[i]]["exp_avg"]) for i in (0, 2)] == expected


@pytest.mark.parametrize("state", ["compact", "fp32"])
def test_offloaded_state_is_read_saved_and_loaded_as_any_other(weights, state, tmp_path):
    twins = parameters(torch.bfloat16)
    optimizer, twin = (AdamW(own, max_grad_norm=1, state=state, offload=1) for own in (weights, twins))
    learn(twins, twin, 2)
    learn(weights, optimizer, 1)
    views = optimizer.state[weights[0]]
    backward(weights, 1)
    torch.cuda._sleep(10**8)  # so a read that did not wait would see the first step's
    optimizer.step()
    seen = {key: view.clone() for key, view in views.items()}
    torch.testing.assert_close(seen, twin.state[twins[0]], rtol=0, atol=0, check_device=False)

    saved = through_a_file(optimizer.state_dict())
    optimizer.save(tmp_path / "run")
    for load in lambda new: new.load_state_dict(saved), lambda new: new.load(tmp_path / "run"):
        others = [weight.detach().clone().requires_grad_() for weight in weights]
        resumed = AdamW(others, max_grad_norm=1, state=state, offload=1)
        load(resumed)
        learn(others, resumed, 1, first=2)
        assert torch.equal(masters(resumed).cpu(), on_cpu(3, state=state))


# Last, since a failed capture can spoil the tests after it.
@pytest.mark.parametrize("name", ["held in fp16", "released and clipped"])
def test_a_graph_replays_the_backward_pass_with_its_step(weights, name):
    optimizer = AdamW(weights, **TAKING[name])
    grads = gradients(weights, 0)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        loss_with(weights, grads).backward()
        optimizer.step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss_with(weights, grads).backward()
        optimizer.step()
    for step in 1, 2:
        for grad, new in zip(grads, gradients(weights, step), strict=True):
            grad.copy_(new)
        graph.replay()
    assert torch.equal(masters(optimizer).cpu(), learnt_on_cpu(3, **TAKING[name]))
