"""AdaLoRA's rank budget, which Trainer neither moves nor saves."""

from pathlib import Path
from typing import Any

import torch
import transformers

_FILE = "rank_budget.pt"
_IMPORTANCE = ("ipt", "exp_avg_ipt", "exp_avg_unc")  # the allocator's running scores


class RankBudget(transformers.TrainerCallback):
    """Comes after the callback that asks for a checkpoint."""

    def __init__(self, resume_from: Path | None) -> None:
        self._resume_from = resume_from
        self._rank_pattern = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if self._resume_from:
            saved = torch.load(self._resume_from / _FILE, map_location=model.device, weights_only=True)
            model.active_peft_config.rank_pattern = saved.pop("rank_pattern")
            vars(model.base_model.rankallocator).update(saved)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        model.base_model.update_and_allocate(state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if not control.should_save:
            return
        # With a pattern, PEFT saves only the ranks in use, and the others may yet come back.
        config, allocator = model.active_peft_config, model.base_model.rankallocator
        self._rank_pattern, config.rank_pattern = config.rank_pattern, None
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        folder.mkdir(exist_ok=True)
        scores = {name: getattr(allocator, name) for name in _IMPORTANCE}
        torch.save(scores | {"rank_pattern": self._rank_pattern}, folder / _FILE)

    def on_save(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        model.active_peft_config.rank_pattern = self._rank_pattern
