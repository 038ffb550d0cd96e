"""The Triton back end, under its interpreter, with graphs recorded as on a GPU."""

import pytest

from loramux.engine.models.packed import PackedBackbone
from tests.adapterhub.record import asked
from tests.support.devices import DEVICE
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.parity import Case
from tests.support.recording import RecordedGraphs

pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu", reason="needs Triton's interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, on the padding of a graph's rows
]
SETTINGS = {"kernels": "triton", "kv_cache_bytes": 1 << 22, "max_batch_tokens": 32, "max_sequences": 4}


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("bert/pfeiffer", "float32", 1e-4),
        pytest.param("bert/houlsby", "float16", 1e-2, marks=pytest.mark.large),
        pytest.param("llama/houlsby-no-head", "float32", 1e-4, marks=pytest.mark.large),
        pytest.param("gpt2/tied-head", "float32", 1e-4, marks=pytest.mark.large),
    ],
)
def test_a_bottleneck_runs_beside_the_graph_that_its_neighbour_replays(
    seeded_bases, tmp_path, monkeypatch, name, dtype, tolerance
):
    monkeypatch.setattr(PackedBackbone, "batch_error", lambda _: 0.0)  # The check at start is slow here.
    base = seeded_bases(name.split("/")[0])
    with RecordedGraphs() as graphs, LocalEngine(base, dtype=dtype, **SETTINGS) as engine:
        case = asked(engine, name, tmp_path)
        lora = Case(engine, case.task, make_adapter(base, tmp_path / "lora", case.task), new_tokens=2)
        engine.make_resident([case.digest, lora.digest])
        graphs.replays.clear()
        case.start(tolerance, count=1)()
        assert not graphs.replays
        engine.engine.take_stats()
        with engine.paused():
            checks = [case.start(tolerance, count=1), lora.start("the man", tolerance)]
        for check in checks:
            check()
        assert max(engine.engine.take_stats().observations["batch_adapters"]) == 2
        assert graphs.replays
