"""CTranslate2 on one merged int8 T5, in the load generator's process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

from loadtests.adapters import Writers, read_json
from loadtests.hardware import physical_cores
from loadtests.merging import converted, save_merged
from loadtests.options import Options
from loadtests.systems.base import Mode, Prompt, Writer
from loadtests.systems.batched import BatchedPeer
from loadtests.systems.peft import Batcher


def convert(family: Writers, folder: Path, scratch: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(str(save_merged(family, scratch / "merged")))
    converter.convert(str(folder), quantization="int8", force=True)


class CTranslate2(BatchedPeer):
    name = "ctranslate2"

    def __init__(self, translators: dict[Mode, Any], vocabulary: list[str]) -> None:
        self.translators, self.vocabulary = translators, vocabulary
        self.ids = {token: id for id, token in enumerate(vocabulary)}

    async def writer(self, family: Writers, adapters: int) -> Writer:
        return Batcher(self._translate, None, size=None).submit

    def _translate(self, prompts: list[Prompt]) -> list[list[tuple[float, int]]]:
        """It sorts by length itself. It does not stream, which would cost it a Python call for each token."""
        new_tokens = max(prompt.new_tokens for prompt in prompts)
        results = self.translators[self.setting.mode].translate_batch(
            [[self.vocabulary[id] for id in prompt.tokens] for prompt in prompts],
            max_batch_size=self.setting.batch,
            beam_size=1,
            min_decoding_length=new_tokens,
            max_decoding_length=new_tokens,
        )
        now = perf_counter()
        return [[(now, self.ids[token]) for token in result.hypotheses[0]] for result in results]


@asynccontextmanager
async def start(options: Options, family: Writers) -> AsyncIterator[CTranslate2]:
    import ctranslate2

    name = f"{family.prefix}-ctranslate2-{version('ctranslate2')}"
    folder = converted(options.work_folder("merged") / name, partial(convert, family))
    load, cores = partial(ctranslate2.Translator, str(folder), compute_type="int8"), physical_cores()
    yield CTranslate2(
        {"latency": load(intra_threads=cores), "throughput": load(inter_threads=cores, intra_threads=1)},
        read_json(folder / "shared_vocabulary.json"),
    )
