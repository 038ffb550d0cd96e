"""Encoder-decoders on the fused CPU kernels, against transformers and PEFT."""

import itertools
import random

import peft
import pytest

from loramux.engine.kernels.cpu import library
from loramux.engine.models.cohorts import PaddedBackbone
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter, tiny_base
from tests.support.reference import Reference
from tests.tasks.test_seq2seq import TEXTS, expected_ids, ids_of

pytestmark = pytest.mark.skipif(not library.available(), reason="needs the C kernels")

T5 = {"relative_attention_max_distance": 20, "d_kv": 12}  # shorter than the texts, and no share of the width
FAMILIES = {"t5": T5, "gated-t5": T5 | {"feed_forward_proj": "gated-gelu"}, "bart": {}}


@pytest.mark.parametrize(("family", "build"), [*zip(FAMILIES, itertools.cycle(library.available()))])
def test_long_texts_and_beams_on_many_pages(tmp_path, monkeypatch, family, build):
    base = tiny_base(family.removeprefix("gated-"), tmp_path / "base", **FAMILIES[family])
    dora = peft.LoraConfig(target_modules="all-linear", use_dora=True, r=3)
    folders = [None, make_adapter(base, tmp_path / "dora", "translation", 1, config=dora)]
    references = [Reference(base, "translation", folder) for folder in folders]
    chance = random.Random(family)
    jobs = [
        (at % 2, " ".join(chance.choices(TEXTS, k=chance.randint(1, 6))), beams)
        for at, beams in enumerate((1, 1, 3, 4))
    ]
    options = {"max_new_tokens": 35, "min_new_tokens": 35, "no_repeat_ngram_size": 3}
    expected = [expected_ids(references[at], text, num_beams=beams, **options) for at, text, beams in jobs]

    with LocalEngine(base, kernels=build) as engine:
        digests = [folder and engine.upload(folder) for folder in folders]
        paged, padded, begin = engine.base.backbone._paged, [], PaddedBackbone.begin
        monkeypatch.setattr(PaddedBackbone, "begin", lambda *arguments: padded.append(1) or begin(*arguments))
        # With few pages, generations that find none go on padded.
        for pages in (100, 14):
            with engine.paused():
                paged.reserve(16 * pages)
                calls = [
                    engine.start("translation", text, digest=digests[at], num_beams=beams, **options)
                    for at, text, beams in jobs
                ]
            assert [list(map(ids_of, call.result())) for call in calls] == expected
            assert bool(padded) == (pages == 14)
            with engine.paused():
                paged.release()
                assert sorted(paged._free) == list(range(pages))
