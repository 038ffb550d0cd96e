"""Starts tiny engines and sends them requests, with every launch compiled for one card and none run.

Triton compiles a kernel anew for a size of 1 or one that 16 does not divide, and refuses arguments that the
interpreter takes, such as numpy's integers. The answers are rubbish.
"""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import peft

from loramux.engine import backend
from loramux.engine.kernels.triton import TritonKernels
from loramux.engine.models.packed import PackedBackbone
from loramux.engine.transfer import StagedInputs
from loramux.errors import LoramuxError
from tests.engine.gpu.compile_kernels import compile_only
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter, tiny_base, usual_targets

FAMILIES = {
    "bert": {"hidden_size": 66, "num_attention_heads": 3, "intermediate_size": 101},
    "modernbert": {},
    "gpt2": {"hidden_size": 63, "num_attention_heads": 3},
    "qwen3": {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 70},
    "t5": {},
}


def exercise(family, folder):
    base = tiny_base(family, folder / "base", **FAMILIES[family])
    config = peft.LoraConfig(target_modules=usual_targets(base), use_dora=True, bias="all")
    regression = make_adapter(base, folder / "adapter", labels=1, config=config)
    settings = {"quantization": "int8", "dtype": "bfloat16", "kv_page_tokens": 3, "max_batch_tokens": 64}
    with LocalEngine(base, kernels="triton", **settings) as engine:
        calls = [engine.start("text-classification", "a cat", digest=engine.upload(regression))]
        if "text-generation" in engine.engine.info.tasks:
            calls.append(engine.start("text-generation", "a", max_new_tokens=2))
        for call in calls:
            try:
                call.done()
            except LoramuxError as error:
                assert "not finite" in str(error), error


def main():
    def kernels(settings, device, dtype):
        return TritonKernels(StagedInputs(device), 512, 132, lambda: lambda work: (work(), work)[1])

    compile_only().return_value = 90
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(backend, "_triton_kernels", kernels))
        stack.enter_context(mock.patch.object(PackedBackbone, "batch_error", lambda _: 0.0))
        stack.enter_context(mock.patch("loramux.engine.models.padded.relative_error", lambda *_: 0.0))
        for family in FAMILIES:
            exercise(family, Path(stack.enter_context(tempfile.TemporaryDirectory())))


if __name__ == "__main__":
    main()
