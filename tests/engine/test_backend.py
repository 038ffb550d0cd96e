"""What a base is given on each kind of machine. A card's own answers are faked; everything else runs."""

import pytest
import torch

from loramux.engine import backend, resources, sizing
from loramux.engine import engine as engine_module
from loramux.engine.lora.spill import Spill
from loramux.engine.lora.table import FlatAdapter
from loramux.engine.model_runner import ModelRunner
from loramux.engine.models import readout
from loramux.engine.models.heads import HeadModel
from loramux.engine.transfer import SideStream
from loramux.engine_settings import EngineSettings
from loramux.errors import StartupError
from tests.support.engines import LocalEngine, wait_until
from tests.support.models import make_adapter
from tests.support.parity import TEXTS, Case, check_together

GIB = 1 << 30
T4, A100 = (7, 5), (8, 0)


@pytest.mark.parametrize(
    ("family", "card", "expected"),
    [
        ("llama", None, torch.float32),
        ("llama", T4, torch.float16),
        ("t5", A100, torch.bfloat16),
        *((family, T4, torch.float32) for family in ("t5", "mt5", "gemma", "gemma2", "gemma3_text")),
    ],
)
def test_auto_never_picks_a_type_in_which_the_family_overflows(family, card, expected):
    assert backend.choose_dtype("auto", family, card) is expected


@pytest.mark.parametrize(
    ("dtype", "family", "card", "cause"),
    [("float16", "t5", A100, "overflows"), ("bfloat16", "bert", T4, "Ampere")],
)
def test_a_type_that_cannot_work_is_refused(dtype, family, card, cause):
    with pytest.raises(StartupError, match=cause):
        backend.choose_dtype(dtype, family, card)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kernels": "avx2", "dtype": "bfloat16"}, "`dtype` is not float32"),
        ({"kernels": "triton", "dtype": "bfloat16"}, "float32 or float16"),
    ],
)
def test_kernels_that_cannot_run_are_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        backend.choose_backend(EngineSettings(model="", device="cpu", **settings), "bert")


def test_the_triton_kernels_on_a_cpu_need_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(StartupError, match="TRITON_INTERPRET=1"):
        backend.choose_backend(EngineSettings(model="", device="cpu", kernels="triton"), "bert")


@pytest.mark.parametrize(
    ("device", "cuda_build", "card", "hidden", "cause"),
    [
        ("cuda", False, False, False, "built without CUDA"),
        ("cuda", True, False, False, "driver is too old"),
        ("auto", True, True, False, "driver is too old"),
        ("auto", True, True, True, None),
        ("auto", True, False, False, None),
        ("auto", False, True, False, None),
        ("cpu", True, True, False, None),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_start(
    tmp_path, monkeypatch, device, cuda_build, card, hidden, cause
):
    def current_device():
        raise RuntimeError("The NVIDIA driver is too old.")

    monkeypatch.setattr(torch.version, "cuda", "13.0" if cuda_build else None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    monkeypatch.setattr(backend, "_CARD_FILES", str(tmp_path if card else tmp_path / "absent"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if hidden else "0")
    settings = EngineSettings(model="", device=device)
    if cause:
        with pytest.raises(StartupError, match=f"cannot use it: .*{cause}.*set `device` to cpu"):
            backend.choose_backend(settings, "bert")
    else:
        assert not backend.choose_backend(settings, "bert").on_gpu


@pytest.mark.parametrize(
    ("billions", "gib", "int8_is_faster", "expected"),
    [
        (0.1, 72, False, "none"),
        (0.1, 72, True, "none"),
        (1.2, 72, True, "int8"),
        (7, 72, False, "none"),
        (7, 20, False, "int8"),
        (32, 20, True, "nf4"),
    ],
)
def test_auto_quantization_on_a_card(billions, gib, int8_is_faster, expected):
    sizes = {form: billions * 1e9 * each for form, each in {"none": 2, "int8": 1.1, "nf4": 0.52}.items()}
    assert resources.best_on_gpu(sizes, gib * GIB, int8_is_faster) == expected


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_on_a_card_the_kv_cache_gets_what_the_largest_step_leaves(bases, monkeypatch, family):
    with LocalEngine(bases(family)) as engine:
        base, ran, run = engine.base, [], ModelRunner.run
    mib = 1 << 20
    fakes = {
        "mem_get_info": (60 * mib, 80 * mib),
        "memory_reserved": 16 * mib,
        "max_memory_reserved": 19 * mib,
    }
    for name in ("reset_peak_memory_stats", "synchronize", *fakes):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: fakes.get(name))
    monkeypatch.setattr(backend.Backend, "on_gpu", True)
    monkeypatch.setattr(ModelRunner, "run", lambda runner, batch: ran.append(batch) or run(runner, batch))
    settings = EngineSettings(
        model="", gpu_memory_fraction=0.5, max_batch_tokens=700, adapter_cache_bytes=mib
    )
    limits = sizing.choose_limits(base, settings)

    (batch,) = ran
    assert (len(batch.token_ids), len(batch.sampling[0].rows)) == (700, 256)
    assert sum(len(read.next_ids) for read in batch.reads) == 700
    token_bytes = {"llama": 512, "gemma2": 2 * 512, "t5": 2 * 1024}[family]  # A padded family's count twice.
    tokens = (40 - 16 - 3 - 1) * mib // token_bytes
    assert (limits.kv_pages * 16, limits.sequences) == (tokens, tokens // 512)


def test_adapters_wait_in_host_memory_and_then_on_disk_when_the_device_is_apart(bases, tmp_path, monkeypatch):
    def apart(stream, device):
        stream.copies, stream._stream = True, None
        stream.upload = lambda adapter: FlatAdapter(adapter.spec, adapter.buffer.clone())

    monkeypatch.setattr(SideStream, "__init__", apart)
    monkeypatch.setattr(engine_module, "Spill", lambda _, disk, pinned: Spill(2 * 8192, disk, pinned))
    with LocalEngine(bases("llama"), adapter_cache_bytes=8192) as engine:
        task = "text-generation"
        cases = [Case(engine, task, make_adapter(engine.model, tmp_path / str(n), task, n)) for n in range(4)]
        for case in cases * 2:
            case.start(TEXTS[1])()
        spill = engine.engine._spill
        wait_until(lambda: len(spill._memory) == 2)
        assert (len(engine.fetched), engine.engine.take_stats().adapters_resident) == (4, 1)
        engine.engine.forget("a", None)
        wait_until(lambda: not (spill._memory or spill._records))


def test_a_prompt_is_scored_in_slices(engines, monkeypatch):
    engine, options = engines("llama"), {"max_new_tokens": 1, "prompt_logprobs": True, "top_logprobs": 2}

    def scored():
        with engine.paused():
            calls = [engine.start("text-generation", text, **options) for text in TEXTS]
        return [call.result() for call in calls]

    whole, rows, call = scored(), [], HeadModel.__call__
    monkeypatch.setattr(readout, "MAX_LOGITS", 7 * engine.base.heads["text-generation"].outputs(None))
    monkeypatch.setattr(HeadModel, "__call__", lambda shell, x: rows.append(len(x)) or call(shell, x))
    assert scored() == whole
    assert max(rows) == 7


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("family", ["bert", "distilbert", "llama", "gpt2", "t5", "deberta-v2", "gemma2"])
def test_16_bit_compute_stays_close(bases, tmp_path, family, quantization):
    with LocalEngine(bases(family), quantization=quantization, dtype="bfloat16") as engine:
        folders = [make_adapter(engine.model, tmp_path / str(seed), seed=seed) for seed in range(2)]
        cases = [Case(engine, "text-classification", folder) for folder in folders]
        check_together(engine, cases, TEXTS[:2], tolerance=0.05)
