"""A job's size in tokens, as far as it can be told before tokenizing."""

import json
from typing import Any

from loramux.jobs import Job
from loramux.parameters import generation_of, texts_of

_CHARACTERS_PER_TOKEN = 4


def estimate_tokens(job: Job, answer_tokens: int = 64) -> int:
    """Parameters that are processed once for each input, such as `targets`, count too."""
    parameters, generation = job.parameters, generation_of(job.parameters)
    beside = sum(len(getattr(parameters, name, None) or ()) for name in ("targets", "ignore_labels"))
    if generation and generation.json_schema:
        beside += len(json.dumps(generation.json_schema)) // _CHARACTERS_PER_TOKEN
    tokens = sum(_tokens(item) + 2 for item in job.inputs)
    if generation:
        tokens += answer_tokens * len(job.inputs)
        tokens *= generation.num_beams or generation.num_return_sequences
    return tokens * max(1, len(getattr(parameters, "candidate_labels", ()))) + beside * len(job.inputs)


def expected_tokens(job: Job) -> int:
    """With the answer as long as it may be, up to a usual one's length."""
    generation, usual = generation_of(job.parameters), 256
    limit = generation.max_new_tokens if generation else None
    return estimate_tokens(job, usual if limit is None else min(limit, usual))


def _tokens(item: Any) -> int:
    return len(item) if isinstance(item, list) else sum(map(len, texts_of(item))) // _CHARACTERS_PER_TOKEN
