"""A job to sequences, and their results to its answer. Safe on any thread."""

import time

from loramux import tasks
from loramux.adapters.adapter import Traits
from loramux.engine.models.base import Base
from loramux.engine.models.families import Shape, pooled_row
from loramux.engine.sequence import Request, Sequence
from loramux.errors import InvalidInput, TooLarge, UnsupportedTask
from loramux.jobs import Done
from loramux.parameters import generation_of
from loramux.tasks.work import Model, Pass


class Planner:
    def __init__(self, base: Base, window: int, max_text_characters: int) -> None:
        self._base, self._window, self._max_text_characters = base, window, max_text_characters
        self._own_heads = base.blueprint.own_heads
        config = base.backbone.model.config
        self._attention_shape = (
            (config.num_hidden_layers, config.num_attention_heads) if base.packed else None
        )

    def model(self, adapter: Traits | None) -> Model:
        base = self._base.blueprint
        adapted, adapter = adapter is not None, adapter or Traits()
        return Model(
            heads=frozenset([adapter.head]) if adapter.head else self._own_heads,
            vocabulary=adapter.vocabulary or base.vocabulary,
            window=self._window - adapter.virtual_tokens,
            embedding_rows=adapter.embedding_rows or base.backbone[base.embeddings[0]].inputs,
            labels=adapter.labels if adapter.head else base.labels,
            problem_type=adapter.problem_type if adapter.head else base.problem_type,
            max_text_characters=self._max_text_characters,
            adapted=adapted,
            pooling=None if adapter.head else self._base.pooling,
            attention_shape=self._attention_shape,
            generation_settings=self._base.generation_settings,
        )

    def plan(self, request: Request) -> None:
        job, model = request.job, self.model(request.adapter.traits if request.adapter else None)
        task = tasks.registry().get(job.task)
        if task is None or not task.serves(model):
            served = ", ".join(tasks.served_by(model)) or "nothing without an adapter"
            raise UnsupportedTask(f"This model does not serve {job.task}. It serves {served}.")
        if not job.inputs:
            raise InvalidInput("There are no inputs.")
        for index, item in enumerate(job.inputs):
            try:
                plan = task.plan(item, job.parameters, model)
                # On CUDA, one id out of range would end the context for every tenant.
                if any(max(work.ids) >= model.embedding_rows for work in plan.passes):
                    raise InvalidInput("The text holds a token for which the model has no embedding.")
            except (InvalidInput, TooLarge) as error:
                raise (type(error)(f"Input {index}: {error}") if len(job.inputs) > 1 else error) from None
            request.plans.append(plan)
        passes = [work for plan in request.plans for work in plan.passes]
        # A beam search is one pass that gives all of an input's sequences.
        generation = generation_of(job.parameters)
        each = (generation.num_return_sequences if generation else 1) // len(request.plans[0].passes) or 1
        request.sequences = [self._sequence(request, at * each, work) for at, work in enumerate(passes)]
        request.unfinished = len(passes)

    def answer(self, request: Request) -> Done:
        reads = (sequence.read() for sequence in request.sequences)
        results = [plan.finish([next(reads) for _ in plan.passes]) for plan in request.plans]
        prompt_tokens = sum(p.prompt_tokens or sum(len(work.ids) for work in p.passes) for p in request.plans)
        generated = sum(s.work.writer.generated for s in request.sequences if s.work.writer)
        now = time.monotonic()
        started = request.started or now
        return Done(
            request.job.id, results, prompt_tokens, generated, started - request.arrived, now - started
        )

    def _sequence(self, request: Request, index: int, work: Pass) -> Sequence:
        adapter = request.adapter.traits if request.adapter else Traits()
        if not adapter.reads_segments:
            work.type_ids = None
        lead, preset = adapter.virtual_tokens, adapter.prefix_tokens
        sequence = Sequence(request, index, work, [0] * lead + work.ids, (), preset=preset, computed=preset)
        backbone = self._base.backbone
        if work.writer:
            sequence.width, sequence.max_length = work.writer.width, len(sequence.ids) + work.writer.limit
        if work.rows is not None:
            sequence.rows = [row + lead for row in work.rows] if lead else work.rows
        elif (row := pooled_row(backbone.model.config, backbone.shape, work.ids)) is None:
            sequence.rows, sequence.averaged = range(preset, len(sequence.ids)), True
        elif backbone.shape is Shape.ENCODER:
            sequence.rows = [preset]  # With a tuned prompt, that is its first token, as in PEFT.
        else:  # With a tuned prompt, transformers sees no ids, and takes the last row.
            sequence.rows = [lead + (len(work.ids) - 1 if lead > preset else row)]
        return sequence
