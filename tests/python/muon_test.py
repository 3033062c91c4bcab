"""Muon's update and its groups, against PyTorch and against float64."""

import copy
import logging
import math
import pickle
from functools import partial

import fp8opt
import pytest
import torch
import transformers
from fp8opt.torch import AdamW, Muon, from_config
from muon_reference import QUINTIC, SIMPLE, Reference, orthogonalized
from support import (
    HELD,
    RELEASED,
    STATES,
    assert_same_run,
    displacement_error,
    flat,
    learn,
    masters,
    parameters,
    set_gradients,
    through_a_file,
    train,
)
from torch import nn

pytestmark = pytest.mark.usefixtures("device")

# Square, wide and tall; no whole number of blocks; a pair that is batched; and one that is made in strips.
MATRICES = [(64, 64), (48, 160), (160, 48), (67, 75), (64, 64), (260, 400)]
MIXED = [(67, 75), (4100,), (3, 40, 50), (33,), (128, 64)]
EXACT = {"state": "fp32", "fp32_products": True}


def errors(shapes, make, make_other, dtype=torch.float32, other_dtype=torch.float64, steps=8):
    """Of each tensor's whole displacement."""
    weights = parameters(dtype, shapes=shapes)
    start, others = (copy.deepcopy(weights).to(other_dtype) for _ in range(2))
    optimizer = make(weights)
    train(weights, optimizer, steps)
    train(others, make_other(others), steps)
    return [
        displacement_error(flat([first]), flat([optimizer.master(ours)]), flat([theirs]))
        for first, ours, theirs in zip(start, weights, others, strict=True)
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lr": 0.02, "nesterov": False, "momentum": 0.8, "weight_decay": 1.0},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3},
        {"ns_coefficients": (2, -1.5, 0.5), "ns_steps": 7, "lr": torch.tensor(0.01)},
    ],
)
def test_it_follows_pytorchs(settings):
    ours, theirs = partial(Muon, state="fp32", **settings), partial(torch.optim.Muon, **settings)
    assert max(errors(MATRICES, ours, theirs, other_dtype=torch.float32)) < 0.03


@pytest.mark.parametrize(
    ("settings", "direction"),
    [
        ({}, {}),
        ({"ns_coefficients": "quintic"}, {"coefficients": QUINTIC}),
        ({"ns_coefficients": QUINTIC[:3], "ns_steps": 4}, {"coefficients": [*QUINTIC[:3], QUINTIC[2]]}),
        ({"ns_coefficients": "deepseek_v4"}, {"coefficients": SIMPLE[:1] * 8 + [(2, -1.5, 0.5)] * 2}),
        ({"adjust_lr_fn": "spectral", "extra_scale": 0.5}, {"scale": lambda *sides: 0.5 * max(sides) ** 0.5}),
        ({"adjust_lr_fn": "unit_rms_norm"}, {"scale": lambda rows, columns: math.sqrt(rows / columns)}),
    ],
)
def test_with_fp32_products_it_follows_float64(settings, direction):
    reference = partial(Reference, lr=0.02, direction=partial(orthogonalized, **direction))
    shapes = [*MATRICES, (3, 40, 50)]
    assert max(errors(shapes, partial(Muon, lr=0.02, **EXACT, **settings), reference)) < 1e-3


def test_compact_takes_three_bytes_and_stays_close():
    ours, reference = partial(Muon, lr=0.002), partial(Reference, lr=0.002)
    assert max(errors(MATRICES, ours, reference, torch.bfloat16, steps=30)) < 0.05
    assert Muon(parameters(torch.bfloat16, shapes=[(256, 256)])).state_bytes() <= 3.03 * 256 * 256


@pytest.mark.parametrize("dimension", [0, 1])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_fused_matrix_is_split(dimension, is_first):
    def in_pieces(matrix):
        return torch.cat(
            [orthogonalized(piece) for piece in matrix.split([64, 16, 16], dimension)], dimension
        )

    def make(weights):
        others = [] if is_first else [{"params": parameters(shapes=[(8, 8)])}]
        optimizer = Muon([*others, {"params": weights, "split": [64, 16, 16]}], lr=1, **EXACT)
        optimizer.master(weights[0])
        optimizer.param_groups[-1]["lr"] = 0.02
        return optimizer

    shape = (50, 96) if dimension else (96, 50)
    assert max(errors([shape], make, partial(Reference, lr=0.02, direction=in_pieces))) < 1e-3


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_filter_is_one_matrix_in_any_memory_format(memory_format):
    def make(weights):
        return Muon(weights.to(memory_format=memory_format), lr=0.02, **EXACT)

    reference = partial(
        Reference, lr=0.02, direction=lambda mean: orthogonalized(mean.flatten(1)).view_as(mean)
    )
    assert max(errors([(24, 32, 3, 3)], make, reference)) < 1e-3


def test_what_is_left_to_adamw_follows_pytorchs_under_a_scheduler():
    ours, theirs = parameters(shapes=MIXED), parameters(torch.float64, shapes=MIXED)
    theirs.load_state_dict(ours.state_dict())
    start = copy.deepcopy(theirs)
    own = {"lr": 3e-3, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0}
    groups = [{"params": ours[:4]}, {"params": ours[4], "use_muon": False, **own}]
    optimizers = [
        Muon(groups, lr=0.02, adamw_lr=1e-3, **EXACT),
        Reference([theirs[0], theirs[2]], 0.02),
        torch.optim.AdamW([theirs[1], theirs[3]], 1e-3, (0.9, 0.95), weight_decay=0.1),
        torch.optim.AdamW([theirs[4]], **own),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7) for optimizer in optimizers]
    for step in range(6):
        set_gradients(ours, step)
        set_gradients(theirs, step)
        for each in *optimizers, *schedulers:
            each.step()
    assert [group["use_muon"] for group in optimizers[0].param_groups] == [True, False, False]
    for tensors in zip(start, ours, theirs, strict=True):
        assert displacement_error(*(flat([tensor]) for tensor in tensors)) < 1e-3


def names_under_muon(optimizer):
    return {name for group in optimizer.param_groups if group["use_muon"] for name in group["param_names"]}


@pytest.mark.parametrize("given", [lambda model: model, nn.Module.named_parameters])
def test_a_model_is_divided_and_the_log_says_how(given, caplog):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32, "tie_word_embeddings": False}
    optimizer = Muon(given(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))))
    layers = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
    assert names_under_muon(optimizer) == {f"transformer.h.0.{layer}.weight" for layer in layers}
    with caplog.at_level(logging.INFO, "fp8opt"):
        optimizer.step()
    assert any("muon takes 4 tensors" in line and "c_attn.weight" in line for line in caplog.messages)
    assert any("adamw takes 13 tensors" in line and "lm_head.weight" in line for line in caplog.messages)


def test_an_embedding_is_known_by_its_class_and_a_group_may_insist():
    model = nn.ModuleDict({"table": nn.Embedding(8, 8), "lm_head": nn.Linear(8, 8), "inner": nn.Linear(8, 8)})
    assert names_under_muon(Muon(model)) == {"inner.weight"}
    insisting = Muon([{"params": model.named_parameters(), "use_muon": True}])
    assert names_under_muon(insisting) == {"table.weight", "lm_head.weight", "inner.weight"}


def test_a_group_that_is_added_later_is_divided_too():
    weights, others = parameters(torch.bfloat16, shapes=MIXED), parameters(torch.bfloat16, shapes=MIXED)
    optimizer, other = Muon(weights[:1]), Muon(others)
    optimizer.state_bytes()
    optimizer.add_param_group({"params": weights[1:]})
    train(weights, optimizer, 1)
    train(others, other, 1)
    assert [len(group["params"]) for group in optimizer.param_groups] == [1, 2, 2]
    torch.testing.assert_close(flat(weights), flat(others), rtol=0, atol=2**-11)  # they round apart


@pytest.mark.parametrize("options", [HELD, RELEASED])
def test_held_and_released_gradients_give_the_same_bits(options):
    weights, others = parameters(torch.bfloat16, shapes=MIXED), parameters(torch.bfloat16, shapes=MIXED)
    optimizer, other = Muon(weights, **options), Muon(others)
    learn(weights, optimizer, 3)
    learn(others, other, 3)
    assert_same_run(optimizer, other)


def test_a_step_that_overflows_changes_nothing():
    weights, others = parameters(shapes=MIXED), parameters(shapes=MIXED)
    optimizer, other = Muon(weights), Muon(others)
    set_gradients(weights, 9)
    weights[1].grad[7] = math.inf
    optimizer.step()
    train(weights, optimizer, 2)
    train(others, other, 2)
    assert_same_run(optimizer, other)


def through_a_state_dict(optimizer, fresh, folder):
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))


def through_a_checkpoint(optimizer, fresh, folder):
    optimizer.save(folder / "run")
    fresh.load(folder / "run")


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("carry", [through_a_state_dict, through_a_checkpoint])
def test_it_resumes_bit_for_bit(state, carry, tmp_path):
    def make(weights, **settings):
        return Muon(
            [{"params": weights[4:], "split": (64, 64)}, {"params": weights[:4]}], **settings, state=state
        )

    weights = parameters(torch.bfloat16, shapes=MIXED)
    optimizer = make(weights, lr=0.01, momentum=0.9)
    train(weights, optimizer, 3)
    others = copy.deepcopy(weights)
    fresh = make(others)
    carry(optimizer, fresh, tmp_path)
    train(weights, optimizer, 3, 3)
    train(others, fresh, 3, 3)
    assert_same_run(optimizer, fresh)


def test_a_pickled_one_goes_on():
    weights = parameters(torch.bfloat16, shapes=MIXED)
    optimizer = Muon(weights)
    train(weights, optimizer, 2)
    others, other = pickle.loads(pickle.dumps((weights, optimizer)))
    train(weights, optimizer, 2, 2)
    train(others, other, 2, 2)
    assert_same_run(optimizer, other)


@pytest.mark.parametrize("state", ["fp32", "compact"])
def test_a_run_goes_to_and_from_pytorchs(state):
    weights, others = parameters(shapes=MATRICES), parameters(shapes=MATRICES)
    start = flat(weights)
    throughout, theirs = torch.optim.Muon(others, 0.02), torch.optim.Muon(weights, 0.02)
    train(others, throughout, 9)
    train(weights, theirs, 3)
    ours = Muon(weights, state=state)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    train(weights, ours, 3, 3)
    theirs = torch.optim.Muon(weights)
    theirs.load_state_dict(through_a_file(ours.torch_state_dict()))
    train(weights, theirs, 3, 6)
    assert displacement_error(start, flat(weights), flat(others)) < 0.03
    for weight, other in zip(weights, others, strict=True):
        expected = throughout.state[other]["momentum_buffer"]
        assert (theirs.state[weight]["momentum_buffer"] - expected).norm() < 2**-10 * expected.norm()


def test_a_state_dict_that_was_divided_otherwise_is_refused():
    weights = parameters(shapes=[(8, 8)])
    with pytest.raises(fp8opt.ArgumentError, match="use_muon of group 0"):
        Muon(weights).load_state_dict(Muon([{"params": weights, "use_muon": False}]).state_dict())


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"adjust_lr_fn": "rms"}, "adjust_lr_fn is 'rms'"),
        ({"ns_steps": 0}, "ns_steps is 0"),
        ({"ns_coefficients": (1, 2)}, "ns_coefficients is"),
        ({"ns_coefficients": "cubic"}, "polar_express"),
        ({"momentum": 1}, "momentum"),
        ({"eps": 0}, "eps"),
        ({"state": "tiny"}, "^state of group 0 is 'tiny', but"),
        ({"split": [5, 5]}, "split"),
        ({"split": [4, 4], "use_muon": False}, "only Muon"),
    ],
)
def test_bad_settings_are_refused_by_name(group, message):
    with pytest.raises(ValueError, match=message):
        Muon([{"params": parameters(shapes=[(8, 8)]), **group}]).step()


def test_what_is_no_plain_matrix_is_refused_by_name():
    with pytest.raises(fp8opt.ArgumentError, match="turned has the strides"):
        Muon([("turned", torch.ones(8, 4).t().requires_grad_())]).step()
    with pytest.raises(fp8opt.ArgumentError, match="bias is .* only matrices"):
        AdamW([{"params": [("bias", torch.ones(8, requires_grad=True))], "optimizer": "muon"}]).step()


def named(weights):
    return list(zip(["up.weight", "up.bias", "experts", "norm", "embed.weight"], weights, strict=True))


def test_deepspeeds_section_gives_what_the_arguments_would():
    params = {"muon_lr": 0.01, "adam_lr": 1e-4, "momentum": 0.9, "weight_decay": 0.1, "eps": 1e-8}
    muon = {"scaling": "match_adamw", "coefficients": "quintic"}
    groups = [{"name": "fused", "patterns": ["experts"], "split": [20]}]
    config = {"optimizer": {"type": "Muon", "params": params}, "fp8opt": {"muon": muon, "groups": groups}}
    weights, others = parameters(torch.bfloat16, shapes=MIXED), parameters(torch.bfloat16, shapes=MIXED)
    optimizer = from_config(named(weights), config, overrides={"gradient_clipping": 0.5})
    rest = named(others)
    by_hand = [{"params": [rest.pop(2)], "split": [20]}, {"params": rest}]
    settings = {"adjust_lr_fn": "match_rms_adamw", "adamw_lr": 1e-4, "max_grad_norm": 0.5}
    other = Muon(by_hand, 0.01, 0.1, 0.9, True, "quintic", **settings)
    train(weights, optimizer, 3)
    train(others, other, 3)
    assert type(optimizer) is Muon
    assert torch.equal(flat(map(optimizer.master, weights)), flat(map(other.master, others)))


def test_under_a_file_a_group_may_choose_and_the_schedule_moves_both_rates():
    schedule = {"type": "warmup_stable_decay", "warmup_steps": 4}
    config = {"optimizer": {"type": "Muon"}, "gradient_clipping": 0, "fp8opt": {"schedule": schedule}}
    weights, others = parameters(shapes=MIXED), parameters(shapes=MIXED)

    def groups(each):
        return [{"params": named(each)[:2], "use_muon": False}, {"params": named(each)[2:], "use_muon": True}]

    optimizer, other = from_config(groups(weights), config), Muon(groups(others), 0.02, 0, adamw_lr=3e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(other, lambda step: step / 4)
    for step in range(4):
        for each in other.param_groups:
            each["eps"] = each["eps"] if each["use_muon"] else 1e-10
        train(weights, optimizer, 1, step)
        train(others, other, 1, step)
        scheduler.step()
    assert names_under_muon(optimizer) == {"experts", "embed.weight"}
    assert torch.equal(masters(optimizer), masters(other))
