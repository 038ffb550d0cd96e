"""Tasks that predict tokens with the base's own head."""

from collections.abc import Sequence
from typing import Any

import torch
from jinja2 import TemplateError

from loramux.datafiles.examples import MASKS, Conversation, Text
from loramux.datafiles.scores import Scores
from loramux.errors import InvalidInput, UnsupportedTask
from loramux.training.objectives.base import IGNORED, Item, Objective

_MASKED_SHARE = 0.15


class MaskFilling(Objective):
    def configure(self, examples: Sequence[Text]) -> None:
        if self.tokenizer.mask_token is None:
            raise UnsupportedTask(f"{self.settings.base} has no mask token, so it cannot do fill-mask.")

    def encode(self, example: Text) -> list[Item]:
        text, hidden = example.text, None
        if example.answer is not None:
            mask = next(mask for mask in MASKS if mask in text)
            hidden = (text.index(mask), text.index(mask) + len(example.answer))
            text = text.replace(mask, example.answer)
        items = []
        for item in self._windows(text):
            low, high = hidden or (0, len(text))
            maskable = [
                at for at, (start, end) in enumerate(item["offsets"]) if max(start, low) < min(end, high)
            ]
            if maskable:
                items.append(item | {"maskable": maskable, "share": 1.0 if hidden else _MASKED_SHARE})
        return items

    def collate(self, items: list[Item]) -> dict[str, torch.Tensor]:
        # transformers' collator may mask nothing in a batch of short texts, and the loss is then NaN.
        batch = super().collate(items)
        masked = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
        for row, item in zip(masked, items, strict=True):
            positions = torch.tensor(item["maskable"])
            row[
                positions[torch.randperm(len(positions))[: max(1, round(item["share"] * len(positions)))]]
            ] = True
        batch["labels"] = batch["input_ids"].masked_fill(~masked, IGNORED)
        batch["input_ids"] = batch["input_ids"].masked_fill(masked, self.tokenizer.mask_token_id)
        return batch

    def score(self, model: Any, examples: Sequence[Text]) -> Scores:
        with torch.random.fork_rng(devices=[]):  # the same masks before and after training
            torch.default_generator.manual_seed(self.settings.seed)
            return super().score(model, examples)


class Generation(Objective):
    """Plain text is learned whole. Where there are prompts, only the answers are learned."""

    def encode(self, example: Text | Conversation) -> list[Item]:
        if isinstance(example, Conversation):
            ids, labels = self._conversation(example)
        else:
            ids = self.tokenizer(example.text, verbose=False)["input_ids"]
            ending = self._ending()
            if example.answer is None:
                ids += ending
                starts = range(0, len(ids) - 1, self.max_length - 1)
                pieces = [ids[start : start + self.max_length] for start in starts]
                return [{"input_ids": piece, "labels": piece} for piece in pieces]
            answer = (
                self.tokenizer(example.answer, add_special_tokens=False, verbose=False)["input_ids"] + ending
            )
            ids, labels = ids + answer, [IGNORED] * len(ids) + answer
        if len(ids) > self.max_length:
            self.cut_rows.add(example.row)
        return [{"input_ids": ids[-self.max_length :], "labels": labels[-self.max_length :]}]

    def _conversation(self, example: Conversation) -> tuple[list[int], list[int]]:
        text = self._render(example, len(example.messages))
        answers = []  # character ranges
        for turn, message in enumerate(example.messages):
            if turn and message["role"] == "assistant":
                before, through = self._render(example, turn, prompting=True), self._render(example, turn + 1)
                # Some templates rewrite earlier turns. Those turns are then context only.
                if text.startswith(before) and text.startswith(through):
                    answers.append((len(before), len(through.rstrip())))
        if not answers:
            raise InvalidInput(
                f"Row {example.row}: the chat template's prompt is not the start of its conversation."
            )
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        labels = [
            token if any(low < end <= high for low, high in answers) else IGNORED
            for token, (_, end) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True)
        ]
        end = max((at + 1 for at, label in enumerate(labels) if label != IGNORED), default=len(labels))
        # Where the template ends a turn with no token of its own, nothing else would teach the model to stop.
        has_ending = labels[end - 1] in self.tokenizer.added_tokens_decoder
        ending = [] if has_ending else self._ending()
        return encoding["input_ids"][:end] + ending, labels[:end] + ending

    def _ending(self) -> list[int]:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def _render(self, example: Conversation, turns: int, prompting: bool = False) -> str:
        if self.tokenizer.chat_template is None:
            raise UnsupportedTask(
                f"{self.settings.base} has no chat template. Use a chat model, or prompts and completions."
            )
        try:
            return self.tokenizer.apply_chat_template(
                example.messages[:turns], tokenize=False, add_generation_prompt=prompting
            )
        except TemplateError as error:
            raise InvalidInput(f"Row {example.row}: the chat template refuses it: {error}") from error

    def _aligned(self, model: Any, batch: Item, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return model(**batch).logits[:, -labels.shape[1] : -1], labels[:, 1:]  # past any virtual tokens


class SequenceToSequence(Objective):
    """A text that lacks one of the task's prefixes gets the first, such as "summarize: ", as it does when served."""

    def configure(self, examples: Sequence[Text]) -> None:
        by_task = getattr(self.config, "task_specific_params", None) or {}
        self._prefixes = tuple(
            own.get("prefix") or "" for name, own in by_task.items() if name.startswith(self.settings.task)
        )

    def encode(self, example: Text) -> list[Item]:
        has_prefix = not self._prefixes or example.text.startswith(self._prefixes)
        source = self._tokens(
            example.row, text=example.text if has_prefix else self._prefixes[0] + example.text
        )
        target = self._tokens(example.row, text_target=example.answer)
        return [{"input_ids": source["input_ids"], "labels": target["input_ids"]}]

    def _aligned(self, model: Any, batch: Item, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return model(**batch, labels=labels).logits[:, -labels.shape[1] :], labels
