import asyncio
import contextlib
import time
from collections import Counter

import numpy as np
import pytest
import uvloop

from loadtests import arrivals
from loadtests.http_client import LOOPBACK, HttpClient, encode_post
from loadtests.stats import Run, Sample


def test_poisson_gaps_are_exponential() -> None:
    gaps = np.diff(arrivals.poisson_times(rate=200, seconds=100, seed=1))
    assert gaps.mean() == pytest.approx(1 / 200, rel=0.03)
    assert gaps.std() == pytest.approx(1 / 200, rel=0.03)


def test_popularity() -> None:
    zipf = Counter(arrivals.choose_adapters(100_000, 100, "zipf", seed=1))
    assert zipf[0] / zipf[9] == pytest.approx(10, rel=0.1)
    uniform = Counter(arrivals.choose_adapters(100_000, 100, "uniform", seed=1))
    assert len(uniform) == 100 and max(uniform.values()) < 1.3 * min(uniform.values())


def test_a_closed_loop_keeps_its_number_in_flight_and_stops_at_its_count() -> None:
    in_flight, seen = 0, []

    async def send(_: Sample) -> None:
        nonlocal in_flight
        in_flight += 1
        seen.append(in_flight)
        await asyncio.sleep(0)
        in_flight -= 1

    run = asyncio.run(arrivals.closed_loop(send, in_flight=4, seconds=60, requests=50))
    assert len(run.answered) == 50
    assert set(seen[3:]) == {4}


def test_waves_are_whole_and_stop_in_time() -> None:
    run = asyncio.run(arrivals.waves(lambda _: asyncio.sleep(0.02), in_flight=3, seconds=0.1))
    assert set(Counter(sample.due for sample in run.samples).values()) == {3}
    assert len(run.samples) <= 3 * 6


def test_a_stalled_sender_hides_no_waiting() -> None:
    stalls = [0.2]

    async def send(_: Sample) -> None:
        time.sleep(stalls.pop() if stalls else 0)

    run = asyncio.run(arrivals.open_loop(send, [0.0, 0.1]))
    late = run.samples[1]
    assert late.due - run.started == pytest.approx(0.1)
    assert late.finished - late.due >= 0.1


def test_an_open_loop_does_not_wait_for_answers() -> None:
    async def main() -> int:
        barrier = asyncio.Barrier(3)

        async def send(_: Sample) -> None:
            await asyncio.wait_for(barrier.wait(), 5)

        return len((await arrivals.open_loop(send, [0.0, 0.01, 0.02])).answered)

    assert asyncio.run(main()) == 3


@pytest.mark.parametrize("lead", [0.0, 0.5])
def test_a_request_that_is_made_ready_early_leaves_when_it_is_due(lead: float) -> None:
    times, arrived = [0.0, 0.05, 0.1, 0.6, 0.7], []

    async def answer(reader, writer) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            while await reader.readuntil(b"{}"):
                arrived.append(time.perf_counter())
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")

    async def main() -> Run:
        async with await asyncio.start_server(answer, LOOPBACK, 0) as server:
            with contextlib.closing(HttpClient(server.sockets[0].getsockname()[1])) as client:
                return await arrivals.open_loop(lambda _: client.send(encode_post("/", {}, {})), times, lead)

    run = uvloop.run(main())
    assert len(run.answered) == len(times)
    for sample, arrival in zip(run.samples, arrived, strict=True):
        assert arrival > sample.due - arrivals.TICK_SECONDS


def test_refusals_failures_and_silence_are_told_apart(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(arrivals, "PATIENCE_SECONDS", 0.05)
    errors = [ConnectionError("gone"), arrivals.Refused("429")]

    async def send(_: Sample) -> None:
        if errors:
            raise errors.pop()
        await asyncio.sleep(60)

    run = asyncio.run(arrivals.open_loop(send, [0.0, 0.0, 0.0]))
    assert [(sample.outcome, sample.error) for sample in run.samples] == [
        ("refused", "429"),
        ("failed", "ConnectionError: gone"),
        ("failed", "No answer in time."),
    ]
