"""Lets Hugging Face's Trainer save an optimizer whose state is sharded with `process_group`.

Only the first rank calls `state_dict()` there, so all have to gather the state before it does:

    Trainer(..., optimizers=(optimizer, None), callbacks=[Consolidate(optimizer)])
"""

from typing import Any

from transformers import TrainerCallback


class Consolidate(TrainerCallback):
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            self.optimizer.consolidate_state_dict()

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.save_strategy == "best":
            self.optimizer.consolidate_state_dict()
