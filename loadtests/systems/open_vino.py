"""OpenVINO on one merged BERT, quantized to int8 after training by NNCF."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from loadtests.materials import SHORT_TEXTS, Materials
from loadtests.merging import converted
from loadtests.options import Options
from loadtests.peft_models import load_tokenizer
from loadtests.systems.merged_bert import Inputs, MergedBert, export_onnx, padded

os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}  # Otherwise importing them reports it.

CALIBRATION_TEXTS = 300  # NNCF's default
JOINED_EVERY, JOINED_QUESTIONS = 20, 20  # so that long texts are among them


def calibration(materials: Materials) -> list[Inputs]:
    """From questions that the short loads do not send."""
    spare = materials.texts[SHORT_TEXTS:]
    texts = [
        spare[at] if at % JOINED_EVERY else " ".join(spare[at : at + JOINED_QUESTIONS])
        for at in range(CALIBRATION_TEXTS)
    ]
    encoded = load_tokenizer(materials.classifiers.model)(texts, truncation=True).input_ids
    return [padded([ids]) for ids in encoded]


def convert(materials: Materials, folder: Path, scratch: Path) -> None:
    import nncf
    import openvino

    model = openvino.convert_model(export_onnx(materials.classifiers, scratch / "fp32.onnx"))
    dataset = nncf.Dataset(calibration(materials))
    quantized = nncf.quantize(model, dataset, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantized, folder / "model.xml", compress_to_fp16=False)


@asynccontextmanager
async def start(options: Options, materials: Materials) -> AsyncIterator[MergedBert]:
    import openvino

    name = f"{materials.classifiers.prefix}-openvino-{version('openvino')}"
    path = converted(options.work_folder("merged") / name, partial(convert, materials)) / "model.xml"
    core = openvino.Core()
    request = core.compile_model(path, "CPU", {"PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
    # It makes as many requests as the hint has streams for.
    queue = openvino.AsyncInferQueue(core.compile_model(path, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))
    queue.set_callback(lambda done, logits: logits.append(done.get_output_tensor().data.copy()))

    def in_turn(batches: list[Inputs]) -> list[np.ndarray]:
        return [request.infer(inputs, share_inputs=True)[0] for inputs in batches]

    def in_parallel(batches: list[Inputs]) -> list[np.ndarray]:
        outputs: list[list[np.ndarray]] = [[] for _ in batches]
        for inputs, output in zip(batches, outputs, strict=True):
            queue.start_async(inputs, output, share_inputs=True)
        queue.wait_all()
        return [logits for (logits,) in outputs]

    yield MergedBert("openvino", {"latency": in_turn, "throughput": in_parallel})
