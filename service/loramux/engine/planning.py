"""A job to sequences, and their results to its answer. Safe on any thread."""

import time

from loramux import tasks
from loramux.adapters.adapter import Traits
from loramux.engine import beam_layout
from loramux.engine.models.base import Base
from loramux.engine.models.families import Shape, pooled_row
from loramux.engine.sequence import Request, Sequence
from loramux.engine.text_stage import Work
from loramux.engine_settings import EngineSettings
from loramux.errors import InvalidInput, TooLarge, UnsupportedTask
from loramux.jobs import Done
from loramux.model_files.generation import overlay
from loramux.parameters import Chat, generation_of, texts_of
from loramux.tasks.budget import Budget
from loramux.tasks.inputs import check_characters
from loramux.tasks.work import Pass, TaskModel

# Up to here, planning or answering takes less than a hand-over between threads.
_QUICK_TOKENS = 256
_QUICK_ANSWER_BYTES = 128 << 10


class Planner:
    def __init__(self, base: Base, window: int, kv_pages: int, settings: EngineSettings) -> None:
        self._base, self._window, self._settings = base, window, settings
        self._kv_pages = kv_pages
        self._own_heads = base.blueprint.own_heads
        self._templates_embeddings = bool(base.pooling and base.pooling.messages)
        config = base.backbone.model.config
        has_all_heads = base.packed and base.backend.group.size == 1
        self._attention_shape = (
            (config.num_hidden_layers, config.num_attention_heads) if has_all_heads else None
        )

    def model(self, adapter: Traits | None, inputs: int = 1) -> TaskModel:
        base, settings, generation = self._base.blueprint, self._settings, self._base.generation_settings
        adapted, adapter = adapter is not None, adapter or Traits()
        if adapter.generation:
            generation = {task: overlay(own, adapter.generation) for task, own in generation.items()}
        return TaskModel(
            heads=frozenset([adapter.head]) if adapter.head else self._own_heads,
            vocabulary=adapter.vocabulary or base.vocabulary,
            window=self._window - adapter.virtual_tokens,
            embedding_rows=adapter.embedding_rows or base.backbone[base.embeddings[0]].inputs,
            labels=adapter.labels if adapter.head else base.labels,
            problem_type=adapter.problem_type if adapter.head else base.problem_type,
            max_text_characters=settings.max_text_characters,
            budget=Budget(settings.max_request_tokens, settings.max_answer_bytes, inputs),
            adapted=adapted,
            encoder_decoder=base.encoder_decoder,
            pooling=None if adapter.head else adapter.pooling or self._base.pooling,
            reranking=adapter.reranking or self._base.reranking,
            attention_shape=self._attention_shape,
            generation_settings=generation,
        )

    def is_quick(self, request: Request) -> bool:
        """An adapter may bring a slow template or large layers for its embeddings."""
        return (
            request.cost <= _QUICK_TOKENS
            and request.answer_bytes <= _QUICK_ANSWER_BYTES
            and getattr(tasks.registry().get(request.job.task), "QUICK", False)
            and not (request.adapter and (request.adapter.traits.pooling or self._templates_embeddings))
        )

    def plan(self, request: Request) -> Work[None]:
        job = request.job
        model = self.model(request.adapter.traits if request.adapter else None, len(job.inputs))
        task = tasks.registry().get(job.task)
        if task is None or not task.serves(model):
            served = ", ".join(tasks.served_by(model)) or "nothing without an adapter"
            raise UnsupportedTask(f"This model does not serve {job.task}. It serves {served}.")
        if not job.inputs:
            raise InvalidInput("There are no inputs.")
        generation, index = generation_of(job.parameters), 0
        try:
            for index, item in enumerate(job.inputs):  # noqa: B007
                lengths = map(len, texts_of(item))
                check_characters(sum(lengths) if isinstance(item, Chat) else max(lengths, default=0), model)
            for index, item in enumerate(job.inputs):
                if index:
                    yield
                plan = task.plan(item, job.parameters, model)
                # On CUDA, one id out of range would end the context for every tenant.
                if any(max(work.ids) >= model.embedding_rows for work in plan.passes):
                    raise InvalidInput("The text holds a token for which the model has no embedding.")
                # A beam search is one pass that gives all of an input's sequences.
                each = (generation.num_return_sequences if generation else 1) // (len(plan.passes) or 1) or 1
                for work in plan.passes:
                    request.sequences.append(self._sequence(request, len(request.sequences) * each, work))
                request.plans.append(plan)
        except (InvalidInput, TooLarge) as error:
            raise (type(error)(f"Input {index}: {error}") if len(job.inputs) > 1 else error) from None
        request.unfinished, request.answer_bytes = len(request.sequences), model.budget.answer_bytes

    def answer(self, request: Request) -> Work[Done]:
        sequences, results = request.sequences, []  # The request lets go of them if it ends meanwhile.
        reads = (sequence.read() for sequence in sequences)
        for index, plan in enumerate(request.plans):
            if index:
                yield
            results.append(plan.finish([next(reads) for _ in plan.passes]))
        now = time.monotonic()
        started = request.started or now
        stages = request.stages(now) if request.job.traced else ()
        timings = started - request.arrived, now - started
        return Done(
            request.job.id, results, *request.count_tokens(), *timings, request.cached_tokens, stages,
            request.step_seconds, request.cold,
        )  # fmt: skip

    def _sequence(self, request: Request, index: int, work: Pass) -> Sequence:
        adapter = request.adapter.traits if request.adapter else Traits()
        if not adapter.reads_segments:
            work.type_ids = None
        lead, preset = adapter.virtual_tokens, adapter.prefix_tokens
        sequence = Sequence(request, index, work, [0] * lead + work.ids, (), preset=preset, computed=preset)
        backbone = self._base.backbone
        if work.state:
            sequence.width, sequence.max_length = work.state.width, len(sequence.ids) + work.state.limit
        if sequence.width > 1 and self._base.packed:
            sizes = len(sequence.ids), sequence.max_length, sequence.width, self._settings.kv_page_tokens
            if beam_layout.pages_needed(*sizes) > self._kv_pages:
                raise TooLarge(
                    "The beams would not fit in the KV cache. Lower `num_beams` or `max_new_tokens`."
                )
        if work.rows is not None:
            sequence.rows = [row + lead for row in work.rows] if lead else work.rows
        elif (row := pooled_row(backbone.model.config, backbone.shape, work.ids, adapter.pad_id)) is None:
            sequence.rows, sequence.averaged = range(preset, len(sequence.ids)), True
        elif backbone.shape is Shape.ENCODER:
            sequence.rows = [preset]  # With a tuned prompt, that is its first token, as in PEFT.
        elif adapter.counts_to_last_token:
            pad_id = backbone.model.config.pad_token_id  # AdapterHub reads no pad token of the adapter's.
            sequence.rows = [(sum(id != pad_id for id in work.ids) - 1) % len(work.ids)]
        else:  # With a tuned prompt, transformers sees no ids, and takes the last row.
            sequence.rows = [lead + (len(work.ids) - 1 if lead > preset else row)]
        return sequence
