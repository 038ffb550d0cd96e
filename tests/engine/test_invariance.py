"""On the C kernels, a row gets the same bits fresh or cached, however it is chunked, and among any neighbours."""

import random

import pytest

from loramux.engine.kernels.cpu import library
from tests.support.engines import LocalEngine
from tests.support.methods import configs
from tests.support.models import make_adapter, tiny_base

TASK = "text-generation"
SIZES = {"hidden_size": 66, "num_attention_heads": 3}  # no multiple of a vector
FAMILIES = {
    "llama": {"head_dim": 64, "num_key_value_heads": 1, "intermediate_size": 101},
    "mistral": {"num_key_value_heads": 3, "intermediate_size": 101, "sliding_window": 70},
    "gpt2": {},
}


@pytest.mark.parametrize("build", list(library.available()))
@pytest.mark.parametrize("quantization", ["int8", "none"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_logprobs_are_equal(tmp_path, family, quantization, build):
    base, draw = (
        tiny_base(family, tmp_path / "base", **SIZES | FAMILIES[family]),
        random.Random(family + quantization),
    )
    found = configs("gpt2" if family == "gpt2" else "llama", base, TASK)
    names = ("all-linear", "dora-bias", "ia3", "saved-layer", "saved-output")
    folders = [make_adapter(base, tmp_path / name, TASK, config=found[name]) for name in names]
    jobs = [
        (
            draw.randrange(len(names) + 1),
            [draw.randrange(5, 300) for _ in range(draw.randint(1, 200))],
            sampling,
        )
        for sampling in [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 1}] * 5
    ]
    answers = []
    for step_tokens, page_tokens, threads in ((4096, 16, 1), (draw.randint(20, 90), 5, 2)):
        settings = {"max_batch_tokens": step_tokens, "kv_page_tokens": page_tokens, "threads": threads}
        with LocalEngine(base, quantization=quantization, kernels=build, **settings) as engine:
            digests = [None, *map(engine.upload, folders)]

            def start(job, tenant, engine=engine, digests=digests):
                options = {
                    "max_new_tokens": 4,
                    "top_logprobs": 3,
                    "digest": digests[job[0]],
                    "tenant": tenant,
                }
                return engine.start(TASK, job[1], **options, **job[2])

            answers.append([start(job, "alone").result() for job in jobs])
            for _ in ("fresh", "cached"):
                with engine.paused():
                    calls = [start(job, "together") for job in jobs]
                answers.append([call.result() for call in calls])
    assert all(one == answers[0] for one in answers)
