"""The Trainer, Accelerate, Lightning, LoRA and torch.compile, on a small GPT-2."""

import pytest
import torch
from fp8opt.torch import AdamW, Muon
from support import HELD, RELEASED, assert_same_run, displacement_error, flat

transformers = pytest.importorskip("transformers")

STEPS = 8
TOKENS = torch.randint(100, (16, 16), generator=torch.Generator().manual_seed(0))


def gpt(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2}
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).to(dtype)


def close_to_pytorch(train, make_model=gpt):
    """`train` takes a model, an optimizer's class and its arguments. A key's bias has only rounding noise
    for a gradient, which a smaller eps would turn into whole steps.
    """
    ours, theirs = make_model(), make_model()
    start = flat(ours.parameters())
    train(ours, AdamW, {"lr": 1e-3, "eps": 1e-5, "state": "fp32"})
    train(theirs, torch.optim.AdamW, {"lr": 1e-3, "eps": 1e-5})
    return displacement_error(start, flat(ours.parameters()).cpu(), flat(theirs.parameters()).cpu()) < 1e-3


def with_trainer(folder, model, kind, arguments, resume=None, callback_for=None, **changes):
    settings = transformers.TrainingArguments(
        folder,
        **{"gradient_accumulation_steps": 2, **changes},
        max_steps=STEPS,
        save_steps=STEPS // 2,
        warmup_steps=2,
        weight_decay=0.1,
        per_device_train_batch_size=2,
        use_cpu=not torch.cuda.is_available(),
        ddp_backend="gloo" if torch.distributed.is_initialized() else None,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(
        model, settings, train_dataset=data, optimizer_cls_and_kwargs=(kind, arguments)
    )
    if callback_for:
        trainer.add_callback(callback_for(trainer.create_optimizer()))
    trainer.train(resume_from_checkpoint=resume)
    return flat(model.parameters())


def test_the_trainer_trains_as_with_pytorchs(tmp_path):
    assert close_to_pytorch(lambda *given: with_trainer(tmp_path, *given))


@pytest.mark.parametrize(
    ("options", "micro_batches"),
    [({**HELD, "max_grad_norm": 0.5}, 2), (RELEASED, 1)],
    ids=["held", "released"],
)
def test_the_trainer_gives_the_bits_of_borrowed_gradients_and_resumes(tmp_path, options, micro_batches):
    def train(name, arguments, resume=None):
        changes = {"max_grad_norm": 0, "gradient_accumulation_steps": micro_batches}
        return with_trainer(tmp_path / name, gpt(), AdamW, arguments, resume, **changes)

    borrowed = train("borrowed", {"max_grad_norm": options.get("max_grad_norm")})
    assert torch.equal(train("taken", options), borrowed)
    assert torch.equal(train("resumed", options, str(tmp_path / f"taken/checkpoint-{STEPS // 2}")), borrowed)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("options", [HELD, RELEASED], ids=["held", "released"])
def test_tied_weights_and_checkpointing_give_the_bits_of_borrowed_gradients(options, reentrant):
    def train(arguments):
        model = gpt(torch.bfloat16)
        assert model.lm_head.weight is model.transformer.wte.weight
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return plain_loop(model.train(), AdamW, arguments)

    assert_same_run(train(options), train({}))


def with_lora(dtype=torch.float32):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        gpt(dtype), peft.LoraConfig(r=32, target_modules=["c_attn"], fan_in_fan_out=True)
    )


@pytest.mark.parametrize("make_model", [gpt, with_lora])
def test_the_trainer_resumes_bit_for_bit(tmp_path, make_model):
    unbroken = with_trainer(tmp_path, make_model(torch.bfloat16), AdamW, {"lr": 1e-3})
    halfway = str(tmp_path / f"checkpoint-{STEPS // 2}")
    resumed = with_trainer(tmp_path / "again", make_model(torch.bfloat16), AdamW, {"lr": 1e-3}, halfway)
    assert torch.equal(resumed, unbroken)
    assert not torch.equal(resumed.cpu(), flat(make_model(torch.bfloat16).parameters()))


def test_the_trainer_resumes_muon_and_the_groups_that_it_has_divided(tmp_path):
    unbroken = with_trainer(tmp_path, gpt(torch.bfloat16), Muon, {"lr": 0.02, "adamw_lr": 1e-3})
    halfway = str(tmp_path / f"checkpoint-{STEPS // 2}")
    resumed = with_trainer(
        tmp_path / "again", gpt(torch.bfloat16), Muon, {"lr": 0.02, "adamw_lr": 1e-3}, halfway
    )
    assert torch.equal(resumed, unbroken)
    assert not torch.equal(resumed.cpu(), flat(gpt(torch.bfloat16).parameters()))


def plain_loop(model, kind, arguments):
    optimizer = kind(model.parameters(), **arguments)
    for batch in TOKENS.split(2):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        model.zero_grad()
    return optimizer


def test_lora_keeps_state_for_its_adapters_alone():
    assert close_to_pytorch(plain_loop, with_lora)
    assert plain_loop(with_lora(), AdamW, {"state": "fp32"}).state_bytes() == 8 * 32 * (64 + 192)


def test_a_compiled_model_and_a_compiled_step():
    def train(model, kind, arguments):
        optimizer = kind(model.parameters(), **arguments)
        compiled = torch.compile(model, backend="aot_eager")
        step = torch.compile(optimizer.step, backend="aot_eager") if kind is AdamW else optimizer.step
        for batch in TOKENS.split(4):
            compiled(batch, labels=batch).loss.backward()
            step()
            optimizer.zero_grad()

    assert close_to_pytorch(train)


def test_accelerate_trains_and_resumes(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def train(model, kind, arguments, resumes=False):
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, kind(model.parameters(), **arguments))
        if resumes:
            accelerator.load_state(tmp_path)
        for index, batch in list(enumerate(TOKENS.to(accelerator.device).split(2)))[4 * resumes :]:
            if index == 4 and not resumes:
                accelerator.save_state(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(model(batch, labels=batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        return flat(model.parameters())

    assert close_to_pytorch(train)
    assert torch.equal(
        train(gpt(torch.bfloat16), AdamW, {}), train(gpt(torch.bfloat16), AdamW, {}, resumes=True)
    )


def test_lightning_trains_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, model, make_optimizer):
            super().__init__()
            self.model, self.make_optimizer = model, make_optimizer

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def on_train_epoch_end(self):
            wrapper = self.optimizers()
            if isinstance(wrapper, AdamW):
                assert wrapper.last_step().step == self.global_step

        def configure_optimizers(self):
            return self.make_optimizer(self.parameters())

    def train(model, kind, arguments, epochs=2, resume=None, precision="32-true", clip=1):
        trainer = lightning.Trainer(
            max_epochs=epochs,
            devices=1,
            precision=precision,
            gradient_clip_val=clip,
            logger=False,
            enable_checkpointing=False,
        )
        module = Module(model, lambda weights: kind(weights, **arguments))
        trainer.fit(module, torch.utils.data.DataLoader(TOKENS, 4), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return flat(model.parameters())

    assert close_to_pytorch(train)
    train(gpt(), AdamW, {}, epochs=1, precision="bf16-true")
    resumed = train(gpt(), AdamW, {}, resume=tmp_path / "1.ckpt", precision="bf16-true")
    assert torch.equal(resumed, train(gpt(), AdamW, {}, precision="bf16-true"))
    borrowed = train(gpt(), AdamW, {}, clip=None)
    assert all(torch.equal(train(gpt(), AdamW, each, clip=None), borrowed) for each in (HELD, RELEASED))
