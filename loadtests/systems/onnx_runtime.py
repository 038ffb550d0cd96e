"""ONNX Runtime on one merged BERT: its transformer optimizer, then dynamic int8 quantization."""

import os
import platform
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from loadtests.adapters import Classifiers, checkpoint, read_json
from loadtests.hardware import physical_cores
from loadtests.merging import converted
from loadtests.options import Options
from loadtests.systems.merged_bert import Inputs, MergedBert, export_onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when it is imported


def saturates() -> bool:
    """Without VNNI, x86 sums pairs of products in 16 bits, so ONNX Runtime advises 7-bit weights."""
    capabilities = torch.cpu.get_capabilities()
    has_vnni = capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")
    return platform.machine() == "x86_64" and not has_vnni


def convert(family: Classifiers, folder: Path, scratch: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    config = read_json(checkpoint(family.model) / "config.json")
    exported = str(export_onnx(family, scratch / "fp32.onnx"))
    optimized = optimize_model(exported, "bert", config["num_attention_heads"], config["hidden_size"])
    fused = optimized.get_fused_operator_statistics()
    if not fused["Attention"] == fused["BiasGelu"] == config["num_hidden_layers"]:
        raise RuntimeError(f"ONNX Runtime left layers unfused, which would slow it: {fused}.")
    optimized.save_model_to_file(str(scratch / "fused.onnx"))
    quantize_dynamic(
        scratch / "fused.onnx",
        folder / "model.onnx",
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        reduce_range=saturates(),
        weight_type=QuantType.QInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},  # fused operators have no inferred types
    )


@asynccontextmanager
async def start(options: Options, family: Classifiers) -> AsyncIterator[MergedBert]:
    import onnxruntime

    name = f"{family.prefix}-onnxruntime-{version('onnxruntime')}-{7 if saturates() else 8}-bit"
    path = converted(options.work_folder("merged") / name, partial(convert, family)) / "model.onnx"

    def open_session(threads: int) -> onnxruntime.InferenceSession:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    def run(session: onnxruntime.InferenceSession, inputs: Inputs) -> np.ndarray:
        return session.run(None, inputs)[0]

    on_all_cores, on_one_core = partial(run, open_session(physical_cores())), partial(run, open_session(1))
    with ThreadPoolExecutor(physical_cores()) as workers:
        yield MergedBert(
            "onnxruntime",
            {
                "latency": lambda batches: list(map(on_all_cores, batches)),
                "throughput": lambda batches: list(workers.map(on_one_core, batches)),
            },
        )
