"""Asks an engine what the `adapters` library was asked, and compares logits or log-probabilities."""

import functools
import math

import pytest
import torch
import transformers

from loramux.parameters import Question, TextPair
from tests.support.models import make_adapter
from tests.support.parity import TEXTS, Case, tasks_of

LONG = "once upon a time there was a cat in paris , and nothing happened here today . she met him on monday"
_OPTIONS = {
    "text-classification": {"function_to_apply": "none"},
    "token-classification": {"aggregation_strategy": "none", "ignore_labels": []},
    "question-answering": {"align_to_words": False, "max_answer_len": 512},
    "text-generation": {"max_new_tokens": 5, "ignore_eos": True},
    "fill-mask": {},
}


@functools.cache
def tokenizer_of(base):
    return transformers.AutoTokenizer.from_pretrained(base)


def items_for(task, tokenizer):
    if task == "question-answering":
        return [Question("where is the cat ?", LONG), Question("what is it", "the man bought milk")]
    if task == "fill-mask":
        return [f"where is my {tokenizer.mask_token} ?", f"{LONG} {tokenizer.mask_token}"]
    more = [TextPair("the man went", "he bought milk"), f"he {tokenizer.pad_token} bought a cat"]
    return ["where is my card ?", LONG, *(more if task == "text-classification" else [])]


def tokens_of(tokenizer, item):
    if isinstance(item, Question):
        return tokenizer(item.question, item.context)
    return tokenizer(item.text, item.text_pair) if isinstance(item, TextPair) else tokenizer(item)


class Asked:
    """An uploaded adapter, and the library's answers for it."""

    def __init__(self, engine, task, folder, answers):
        self.engine, self.tokenizer, self.task, self.answers = (
            engine,
            tokenizer_of(engine.model),
            task,
            answers,
        )
        self.digest = engine.upload(folder)
        self.report = engine.report

    def start(self, tolerance=1e-4, count=None, **options):
        """Returns the function that checks the answers."""
        items, options = items_for(self.task, self.tokenizer)[:count], _OPTIONS[self.task] | options
        calls = [self.engine.start(self.task, item, digest=self.digest, **options) for item in items]

        def check():
            for item, call, expected in zip(items, calls, self.answers[:count], strict=True):
                ours, theirs = self._numbers(item, call.result(), expected)
                assert ours and ours == pytest.approx(theirs, abs=tolerance)

        return check

    def _numbers(self, item, result, expected):
        labels = self.report.labels
        if self.task == "text-classification":
            scores = {one["label"]: one["score"] for one in result}
            return [scores[label] for label in labels], expected
        if self.task == "question-answering":
            sequences = tokens_of(self.tokenizer, item).sequence_ids()
            rows = [0, *(row for row, sequence in enumerate(sequences) if sequence == 1)]
            starts, ends = torch.tensor(expected)[:, rows].softmax(-1)[:, 1:]
            return [math.log(result[0]["score"])], [float(torch.outer(starts, ends).triu().max().log())]
        if self.task == "token-classification":
            ours = [(labels.index(one["entity"]), math.log(one["score"])) for one in result]
            expected = [expected[one["index"]] for one in result]
        elif self.task == "fill-mask":
            ours = [(one["token"], math.log(one["score"])) for one in result[0]]
        else:
            ours = [(token.id, token.logprob) for token in result[0].tokens]
            expected = expected[: max(1, len(ours))]
        return [number for pair in ours for number in pair], [number for pair in expected for number in pair]


def check_in_one_batch(engine, family, cases, folder):
    """`cases` by name, in one step with two of PEFT's LoRAs and the bare base."""
    task = tasks_of(family)[0]
    loras = [
        Case(engine, one, make_adapter(engine.model, folder / one, one))
        for one in (task, "text-classification")
    ]
    engine.make_resident(case.digest for case in (*cases.values(), *loras))
    engine.engine.take_stats()
    with engine.paused():
        checks = {name: case.start() for name, case in cases.items()}
        checks |= {
            f"neighbour {n}": one.start(TEXTS[1]) for n, one in enumerate([Case(engine, task), *loras])
        }
    for name, check in checks.items():
        print(name)  # shown if it fails
        check()
    assert max(engine.engine.take_stats().observations["batch_adapters"]) >= len(cases) + len(loras)
