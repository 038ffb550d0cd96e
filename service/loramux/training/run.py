"""One training run, from examples to a saved adapter."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import LengthGroupedSampler

from loramux.datafiles.examples import Example
from loramux.datafiles.rows import Notify
from loramux.datafiles.scores import Scores
from loramux.errors import Cancelled, InvalidInput, UnsupportedTask
from loramux.training.bases import has_fast_bf16, load_base, load_config, load_tokenizer
from loramux.training.methods import with_adapter
from loramux.training.objectives import OBJECTIVES, Objective
from loramux.training.objectives.base import Item
from loramux.training.output import Output
from loramux.training.rank_budget import RankBudget
from loramux.training.settings import TrainingSettings
from loramux.training.splitting import split

OnStep = Callable[[int, int, float], None]  # steps done, steps in all, the latest loss
_CHECKPOINT_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Trained:
    labels: list[str]
    training_examples: int
    held_out_examples: int
    steps: int
    trained_parameters: int
    all_parameters: int
    scores: Scores  # on the held-out examples
    scores_before: Scores  # empty when the head is new


def train(
    settings: TrainingSettings,
    examples: Sequence[Example],
    folder: Path,
    *,
    validation: Sequence[Example] | None = None,
    overwrite: bool = False,
    notify: Notify = lambda notice: None,
    on_step: OnStep = lambda done, total, loss: None,
) -> Trained:
    """Train an adapter into `folder`. SIGINT and SIGTERM save a checkpoint and raise `Cancelled`."""
    output = Output(folder, (settings, examples, validation), overwrite)
    training, held_out = (
        (examples, validation) if validation else split(examples, settings.held_out, settings.seed)
    )
    transformers.set_seed(settings.seed)

    config, tokenizer = load_config(settings.base), load_tokenizer(settings.base)
    objective = OBJECTIVES[settings.task](settings, tokenizer, config, [*training, *held_out], notify)
    base = load_base(settings.base, config, settings.task, settings.quantization)
    items = [item for example in training for item in objective.encode(example)]
    if not items:
        raise InvalidInput("The data has no text to learn from.")
    if objective.cut_rows:
        notify(
            f"{len(objective.cut_rows)} examples, from row {min(objective.cut_rows)} on, are cut to "
            f"{objective.max_length} tokens. --max-length sets this, up to the base's window."
        )
    steps = settings.steps(len(items))
    model = with_adapter(base, settings, steps)
    if settings.uses_virtual_tokens:
        _check_virtual_tokens(model, objective, items[0])
    trained_parameters, all_parameters = model.get_nb_trainable_parameters()

    supervisor = _Supervisor(output, on_step)
    callbacks = [supervisor, RankBudget(output.resume_from)] if settings.method == "adalora" else [supervisor]
    arguments = _arguments(settings, steps, output.checkpoints)
    trainer = transformers.Trainer(
        model, arguments, objective.collate, _in_order(items, settings, steps), callbacks=callbacks
    )
    trainer.remove_callback(transformers.PrinterCallback)
    before = _score(model, objective, held_out) if objective.starts_trained else {}

    output.begin()
    if output.resume_from:
        notify(f"Resuming from {output.resume_from}.")
    with supervisor.stopping_on_signals():
        trainer.train(resume_from_checkpoint=str(output.resume_from) if output.resume_from else None)
    if trainer.state.global_step < steps:
        raise Cancelled(
            f"Stopped at step {trainer.state.global_step} of {steps}. Repeat the command to resume."
        )

    scores = _score(model, objective, held_out)
    output.finish(model)
    labels = [] if objective.starts_trained else list(config.label2id)
    return Trained(
        labels, len(training), len(held_out), steps, trained_parameters, all_parameters, scores, before
    )


def _in_order(items: list[Item], settings: TrainingSettings, steps: int) -> list[Item]:
    """Every step's items: shuffled, with like lengths together for less padding.

    Trainer's own grouping draws on the global generator, so a resumed run would get another order.
    """
    size, generator = settings.chosen_batch_size(), torch.Generator().manual_seed(settings.seed)
    lengths = [len(item["input_ids"]) for item in items]
    order: list[int] = []
    while len(order) < steps * size:
        order += LengthGroupedSampler(size, lengths=lengths, generator=generator)
    return [items[index] for index in order]


def _arguments(settings: TrainingSettings, steps: int, checkpoints: Path) -> Any:
    on_cuda = torch.cuda.is_available()
    return transformers.TrainingArguments(
        output_dir=str(checkpoints),
        max_steps=steps,
        per_device_train_batch_size=settings.chosen_batch_size(),
        learning_rate=settings.chosen_learning_rate(),
        warmup_steps=steps // 16,
        optim="paged_adamw_32bit" if on_cuda and settings.quantization == "nf4" else "adamw_torch_fused",
        bf16=has_fast_bf16(),
        use_cpu=not on_cuda,
        dataloader_pin_memory=on_cuda,
        train_sampling_strategy="sequential",
        seed=settings.seed,
        remove_unused_columns=False,
        label_names=["labels"],
        save_strategy="no",
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
    )


def _score(model: Any, objective: Objective, examples: Sequence[Example]) -> Scores:
    model.eval()
    with torch.no_grad():
        return objective.score(model, examples) if examples else {}


def _check_virtual_tokens(model: Any, objective: Objective, item: Item) -> None:
    """PEFT wraps any model, and on some the virtual tokens then fail or are ignored."""
    settings = objective.settings
    refusal = UnsupportedTask(
        f"PEFT's {settings.method} fails for {settings.task} on {settings.base}. Choose another --method."
    )
    try:
        loss = model(**{key: value.to(model.device) for key, value in objective.collate([item]).items()}).loss
        gradients = torch.autograd.grad(loss, list(model.prompt_encoder.parameters()), allow_unused=True)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise refusal from error
    if all(gradient is None for gradient in gradients):
        raise refusal


class _Supervisor(transformers.TrainerCallback):
    """Reports progress, saves checkpoints by the clock, and stops between steps when asked."""

    def __init__(self, output: Output, on_step: OnStep) -> None:
        self._output, self._on_step = output, on_step
        self._saved_at = time.monotonic()
        self._stopping = False

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        def stop(*_: object) -> None:
            if self._stopping:
                raise KeyboardInterrupt
            self._stopping = True

        can_handle = threading.current_thread() is threading.main_thread()
        previous = {
            number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM) if can_handle
        }
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS
        control.should_save = (self._stopping or is_due) and state.global_step < state.max_steps
        control.should_training_stop |= self._stopping

    def on_save(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._output.checkpoint_saved(state.global_step, model)
        self._saved_at = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise InvalidInput(f"Training diverged at step {state.global_step}. Lower --learning-rate.")
            self._on_step(state.global_step, state.max_steps, logs["loss"])
