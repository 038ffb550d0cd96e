"""Every job ends exactly once, and one job's trouble is its own."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from loramux import errors
from loramux.engine import resources, step_loop
from loramux.engine.model_runner import ModelRunner
from tests.support.engines import LocalEngine, wait_until
from tests.support.models import make_adapter
from tests.support.parity import TEXTS, Case, check_together

LONG = {"max_new_tokens": 4000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def adapters(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [make_adapter(bases("llama"), folder / str(seed), "text-generation", seed) for seed in range(5)]


ROOM_FOR_TWO = 16_000  # Each of the adapters above takes 7,872 bytes.


def test_cancelling_frees_the_pages(engines):
    engine = engines("llama")
    call = engine.start("text-generation", "hello", num_return_sequences=2, **LONG)
    call.next_event()
    assert engine.engine.take_stats().kv_cache_usage_ratio > 0
    engine.engine.cancel(call.job.id)
    with pytest.raises(errors.Cancelled):
        call.done()
    stats = engine.engine.take_stats()
    assert (stats.kv_cache_usage_ratio, stats.requests_running, call.events.qsize()) == (0, 0, 0)


def test_deadlines_end_waiting_and_running_jobs_and_nothing_else(engines):
    engine = engines("llama")
    calls = [engine.start("text-generation", "hello", timeout=0.01, **LONG) for _ in range(100)]
    patient = Case(engine, "text-generation").start(TEXTS[0])
    for call in calls:
        with pytest.raises(errors.DeadlineExceeded):
            call.done()
    patient()
    assert engine.engine.take_stats().kv_cache_usage_ratio == 0


@pytest.mark.parametrize("spill_bytes", [0, 20_000, 1 << 20])
def test_five_adapters_share_room_for_two_under_steady_traffic_on_one(bases, adapters, spill_bytes):
    with LocalEngine(
        bases("llama"), adapter_cache_bytes=ROOM_FOR_TWO, adapter_spill_bytes=spill_bytes
    ) as engine:
        cases = [Case(engine, "text-generation", adapter) for adapter in adapters]
        stop = threading.Event()

        def steady():
            while not stop.is_set():
                engine.ask("text-generation", "hello", digest=cases[0].digest, max_new_tokens=5)
                assert engine.engine.take_stats().adapter_bytes <= ROOM_FOR_TWO

        with ThreadPoolExecutor(3) as pool:
            users = [pool.submit(steady) for _ in range(3)]
            try:
                for _ in range(3):
                    for check in [case.start(TEXTS[0]) for case in cases]:
                        check()
            finally:
                stop.set()
        assert [user.result() for user in users] == [None] * 3
        assert engine.engine.take_stats().adapters_resident == 2
        if spill_bytes == 1 << 20:
            assert len(engine.fetched) < 10  # of at least 11 loads: the rest came back from local disk


def test_a_slow_or_failed_load_holds_up_nobody_else(bases, adapters):
    gate = threading.Event()

    class SlowStore(LocalEngine):
        @contextlib.contextmanager
        def fetch(self, tenant, digest):
            if digest == "slow":
                gate.wait(60)
                raise errors.Unavailable("The store is down.")
            yield self.stored(digest)

    with SlowStore(bases("llama")) as engine:
        slow, hurried = (
            engine.start("text-generation", "hi", digest="slow", timeout=t) for t in (None, 0.05)
        )
        Case(engine, "text-generation", adapters[0]).check()
        with pytest.raises(errors.DeadlineExceeded):
            hurried.done()
        gate.set()
        with pytest.raises(errors.Unavailable, match="store is down"):
            slow.done()


def test_a_stream_survives_its_adapter_being_deleted_and_crowded(bases, adapters):
    with LocalEngine(bases("llama"), adapter_cache_bytes=ROOM_FOR_TWO) as engine:
        cases = [Case(engine, "text-generation", adapter) for adapter in adapters]
        options = {"digest": cases[0].digest, "max_new_tokens": 300, "ignore_eos": True}
        undisturbed = engine.ask("text-generation", "hello", **options)[0].text
        stream = engine.start("text-generation", "hello", stream=True, **options)
        stream.next_event()
        engine.engine.forget("a", cases[0].digest)
        shutil.rmtree(engine.stored(cases[0].digest))
        for check in [case.start(TEXTS[1]) for case in cases[1:]]:
            check()
        assert stream.result()[0].text == undisturbed == "".join(delta.token.text for delta in stream.deltas)
        with pytest.raises(errors.InvalidAdapter):  # Neither memory nor the spill file still has it.
            engine.ask("text-generation", "hello", **options)
        engine.engine.forget("a", None)
        wait_until(lambda: engine.engine.take_stats().adapter_bytes == 0)


@pytest.mark.parametrize("spill_bytes", [0, 1 << 20])
def test_long_generations_on_thirty_adapters_give_way_to_another_tenant_and_then_go_on(
    bases, adapters, spill_bytes
):
    with LocalEngine(
        bases("llama"), adapter_cache_bytes=2 * ROOM_FOR_TWO, adapter_spill_bytes=spill_bytes
    ) as engine:
        digests = [engine.upload(adapters[n % 4]) for n in range(30)]
        quiet = Case(engine, "text-generation", adapters[4], tenant="b")
        engine.make_resident(digests[:4])
        with engine.paused():
            calls = [
                engine.start("text-generation", "hello", digest=digest, **LONG) for digest in digests[:4]
            ]
        for call in calls:
            call.next_event()
        calls += [engine.start("text-generation", "hello", digest=digest, **LONG) for digest in digests[4:]]
        finish = quiet.start(TEXTS[0])
        wait_until(
            lambda: not any(request.job.tenant == "b" for request in list(engine.engine._requests.values()))
        )
        assert engine.engine.take_stats().adapter_bytes <= 2 * ROOM_FOR_TWO
        seen = [call.events.qsize() for call in calls[:4]]
        assert max(seen) < 3000  # None of them had to end first.
        for call, count in zip(calls, seen, strict=False):  # One was preempted, and its adapter evicted.
            while len(call.deltas) < count + 5:
                call.next_event()
        for call in calls:
            engine.engine.cancel(call.job.id)
        finish()
        for call in calls[:4]:
            options = {"digest": call.job.digest, "max_new_tokens": len(call.deltas), "ignore_eos": True}
            undisturbed = engine.ask("text-generation", "hello", tenant="c", **options)[0].tokens
            assert [(d.token.id, d.token.logprob) for d in call.deltas] == [
                (t.id, t.logprob) for t in undisturbed
            ]


def test_one_tenants_stuck_loads_leave_a_loader_for_another(bases, adapters):
    gate = threading.Event()

    class SlowStore(LocalEngine):
        @contextlib.contextmanager
        def fetch(self, tenant, digest):
            gate.wait(60 if tenant == "stuck" else 0)
            yield self.stored(digest)

    with SlowStore(bases("llama")) as engine:
        digests = [engine.upload(adapters[0]) for _ in range(9)]
        stuck = [
            engine.start("text-generation", "hi", digest=d, tenant="stuck", max_new_tokens=1) for d in digests
        ]
        Case(engine, "text-generation", adapters[1]).start(TEXTS[1])()
        assert not any(call.events.qsize() for call in stuck)
        gate.set()
        assert all(call.result() for call in stuck)


def test_an_evicted_adapter_that_cannot_be_loaded_again_fails_only_its_own_requests(bases, adapters):
    with LocalEngine(bases("llama"), adapter_cache_bytes=ROOM_FOR_TWO // 2, adapter_spill_bytes=0) as engine:
        lost, kept = (Case(engine, "text-generation", adapter) for adapter in adapters[:2])
        with engine.paused():  # Both are read to be planned, and only one stays.
            check = kept.start(TEXTS[1])
            call = engine.start("text-generation", "hi", digest=lost.digest, num_return_sequences=2)
            wait_until(
                lambda: (
                    len(engine.fetched) == 2 and all(r.sequences for r in engine.engine._requests.values())
                )
            )
            engine.engine._post(engine.engine._cache.pool.reserve, ("a", "filler"), ROOM_FOR_TWO // 2)
            engine.engine._post(wait_until, lambda: not engine.engine._spill._memory)
            shutil.rmtree(engine.stored(lost.digest))
        with pytest.raises(errors.InvalidAdapter):
            call.done()
        check()
        assert engine.engine._cache.pool.free == ROOM_FOR_TWO // 2


def test_a_cancelled_job_makes_room_before_the_step_ends(engines):
    engine = engines("llama", max_queued_tokens=100)  # room for one generation
    with engine.paused():
        dead = engine.start("text-generation", "hello", max_new_tokens=2)
        for _ in range(2):
            engine.engine.cancel(dead.job.id)
        live, extra = (engine.start("text-generation", "hello", max_new_tokens=2) for _ in range(2))
    with pytest.raises(errors.Cancelled):
        dead.done()
    with pytest.raises(errors.Overloaded):
        extra.done()
    assert live.result() == engine.ask("text-generation", "hello", max_new_tokens=2)


def test_a_repeated_prompt_is_run_once_for_each_tenant(engines):
    engine, prompt = engines("llama", max_batch_tokens=512), list(range(10, 210))
    texts, computed = set(), []
    for tenant in ("first", "first", "second"):
        engine.engine.take_stats()
        texts.add(engine.ask("text-generation", prompt, tenant=tenant, max_new_tokens=5)[0].text)
        computed.append(engine.engine.take_stats().observations["batch_tokens"][0])
    assert computed == [200, 8, 200]
    assert len(texts) == 1


def test_bad_inputs_fail_alone(engines):
    engine = engines("bert")
    bad = {
        "": "empty",
        " \n": "empty",
        None: "null",
        "a \ud800 [MASK]": "surrogate",
        "the " * 600 + "[MASK]": "603 tokens.*512",
    }
    with engine.paused():
        calls = [(engine.start("fill-mask", "a [MASK]", text), cause) for text, cause in bad.items()]
        good = Case(engine, "fill-mask").start(TEXTS[0])
    for call, cause in calls:
        with pytest.raises(errors.InvalidInput, match=f"Input 1: .*{cause}"):
            call.done()
    good()
    with pytest.raises(errors.UnsupportedTask, match="fill-mask"):
        engine.ask("text-classification", "hello")


@pytest.mark.parametrize(
    ("raised", "expected"),
    [(torch.OutOfMemoryError(), errors.Overloaded), (ValueError(), errors.LoramuxError)],
)
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_failed_step_fails_only_the_job_that_caused_it(engines, monkeypatch, family, raised, expected):
    engine, run, build, built = engines(family), ModelRunner.run, step_loop.build_batch, []

    def fail_late(self, batch):
        running = run(self, batch)
        if len(built[-1]) > 2 or any(chunk.sequence.request.job.tenant == "cause" for chunk in built[-1]):
            raise raised
        return running

    monkeypatch.setattr(
        step_loop, "build_batch", lambda chunks, form: built.append(chunks) or build(chunks, form)
    )
    monkeypatch.setattr(ModelRunner, "run", fail_late)
    case = Case(engine, "text-generation")
    with engine.paused():
        checks = [case.start(text) for text in TEXTS]
        cause = engine.start("text-generation", "hello", tenant="cause")
    with pytest.raises(expected):
        cause.done()
    for check in checks:
        check()


@pytest.mark.parametrize("build", ["auto", "torch"])
def test_an_adapter_that_overflows_fails_alone(engines, tmp_path, build):
    engine = engines("llama", kernels=build)
    folder = make_adapter(engine.model, tmp_path / "wild", "text-generation")
    file = folder / "adapter_model.safetensors"
    save_file({name: tensor * 1e30 for name, tensor in load_file(file).items()}, file)
    neighbour = Case(
        engine, "text-generation", make_adapter(engine.model, tmp_path / "tame", "text-generation")
    )
    digest = engine.upload(folder)
    with engine.paused():
        wild, check = engine.start("text-generation", TEXTS[2], digest=digest), neighbour.start(TEXTS[1])
    with pytest.raises(errors.InvalidAdapter, match="adapter's weights overflow"):
        wild.done()
    check()
    check_together(engine, [neighbour])  # on the pages that held NaN


@pytest.mark.parametrize("trouble", ["dies", "stalls"])
def test_when_the_loop_fails_callers_and_health_say_so(bases, monkeypatch, trouble):
    gate = threading.Event()

    def broken(self, batch):
        if trouble == "stalls":
            gate.wait(60)
        raise torch.AcceleratorError("the device is lost")

    with LocalEngine(bases("bert"), stall_seconds=0.2) as engine:
        monkeypatch.setattr(ModelRunner, "run", broken)
        calls = [engine.start("fill-mask", "a [MASK]") for _ in range(3)]

        def unhealthy():
            with contextlib.suppress(errors.Unavailable):
                return engine.engine.check_health()
            return True

        wait_until(unhealthy)
        for call in [*calls, engine.start("fill-mask", "a [MASK]")]:
            with pytest.raises(errors.Unavailable):
                call.done()
        gate.set()


def test_start_up_failures_are_one_clear_line(bases, tmp_path, monkeypatch):
    damaged = shutil.copytree(bases("bert"), tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"nonsense")
    mute = shutil.copytree(bases("bert"), tmp_path / "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    causes = {tmp_path / "absent": "does not exist", tmp_path: "not a transformers checkpoint"}
    for model, cause in (causes | {damaged: "could not be loaded", mute: "tokenizer"}).items():
        with pytest.raises(errors.StartupError, match=cause) as caught:
            LocalEngine(model)
        assert "\n" not in str(caught.value)
    monkeypatch.setattr(resources, "_container_room", lambda: 1000)
    with pytest.raises(errors.StartupError, match="Too little memory"):
        LocalEngine(bases("bert"))


def test_the_fingerprint_follows_the_weights_alone(engines, tmp_path):
    usual = engines("bert").engine.info.fingerprint
    with LocalEngine(shutil.copytree(engines("bert").model, tmp_path / "copy"), quantization="int8") as copy:
        assert copy.engine.info.fingerprint == usual != engines("roberta").engine.info.fingerprint
