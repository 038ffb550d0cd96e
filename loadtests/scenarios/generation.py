"""Generation against the peers, and the prefix cache."""

from dataclasses import replace
from functools import partial

import numpy as np

from loadtests import arrivals
from loadtests.bench import Bench
from loadtests.results import LORAMUX, Results, Row, Target, compare, spoiled_by
from loadtests.scenarios.base import PEFT_PEERS, Scenario
from loadtests.stats import Run, Sample
from loadtests.systems.base import System
from loadtests.systems.loramux import Tenant
from loadtests.workloads import Case

PEERS = (*PEFT_PEERS, "llama.cpp")
MERGED = "llama.cpp-merged"
LEAST_REPEATED_SHARE = 0.5
CHAT_TOKENS = 1000
REPLY_TOKENS = 16


async def measure_streams(bench: Bench, system: System) -> None:
    await bench.measure(system, {"generate": Case(task="generate", adapters=16, in_flight=16)})
    if system.name == LORAMUX and (saturated := bench.results.find("generate")):
        case = Case(task="generate", adapters=16, in_flight=0, rate=saturated.requests_per_second / 2)
        await bench.measure(system, {"generate/poisson": case}, repeats=1)


async def measure_one_stream(bench: Bench, system: System) -> None:
    await bench.measure(system, {"generate-one": Case(task="generate", adapters=1, in_flight=1)})


async def measure_long_prompts(bench: Bench, system: System) -> None:
    case = Case(task="generate", adapters=16, length="long", in_flight=4)
    await bench.measure(system, {"generate-long": case}, repeats=1)


async def measure_repeating(bench: Bench, system: System) -> None:
    case = Case(task="edit", adapters=1, in_flight=1, new_tokens=96)
    await bench.measure(system, {"generate-repeat": case})


def rows_against_peers(
    name: str, work: str, multiples: dict[str, float | None], results: Results
) -> list[Row]:
    return [
        compare(
            work,
            f"{times}× {peer}" if times else f"against {peer}",
            Target("at least", times) if times else None,
            "tokens/s",
            results.find(name),
            results.find(name, peer),
        )
        for peer, times in multiples.items()
    ]


def repeating_rows(results: Results) -> list[Row]:
    work = "One stream that corrects a passage of 128 tokens, 96 out"
    [row] = rows_against_peers("generate-repeat", work, {MERGED: 2}, results)
    share = ours.repeated_share if (ours := results.find("generate-repeat")) else 0.0
    void = "" if share > LEAST_REPEATED_SHARE else "the answers do not mostly repeat their prompts"
    return [
        replace(row, measured=f"{row.measured}; {share:.0%} repeats the prompt", spoiled=row.spoiled or void)
    ]


async def chat(tenant: Tenant, model: str, messages: list[dict[str, str]]) -> tuple[Run, str]:
    pieces = []

    async def send(sample: Sample) -> None:
        body = {"model": model, "messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
        response = await tenant.post("/v1/chat/completions", body | {"stream": True, "ignore_eos": True})
        for time, event in response.events():
            if event["choices"] and (piece := event["choices"][0]["delta"].get("content")):
                sample.token_times.append(time)
                pieces.append(piece)
        if not pieces:
            sample.outcome, sample.error = "wrong", "The reply was empty."

    run = await arrivals.closed_loop(send, in_flight=1, seconds=1, requests=1)
    return run, "".join(pieces)


async def measure_second_turn(bench: Bench, tenant: Tenant) -> None:
    """The same second turn, from the tenant that had the first and from one that did not."""
    writers, stranger = bench.materials.writers, tenant.server.tenant("stranger")
    model = writers.name(0)
    for caller in (tenant, stranger):
        caller.upload_family(writers, 1)
        await chat(caller, model, [{"role": "user", "content": "Hello."}])
    generator = np.random.default_rng(0)
    cached, uncached, same_replies = [], [], 0
    for _ in range(bench.options.repeats):
        messages = [{"role": "user", "content": bench.materials.passage(CHAT_TOKENS, generator)}]
        _, reply = await chat(tenant, model, messages)
        messages += [
            {"role": "assistant", "content": reply},
            {"role": "user", "content": "Which is most urgent?"},
        ]
        cached_run, cached_reply = await chat(tenant, model, messages)
        uncached_run, uncached_reply = await chat(stranger, model, messages)
        cached.append(cached_run)
        uncached.append(uncached_run)
        same_replies += cached_reply == uncached_reply
    bench.record("second-turn/cached", tenant, cached)
    bench.record("second-turn/uncached", tenant, uncached)
    bench.results.figures["second-turn"] = {"same_replies": same_replies, "chats": len(cached)}


def second_turn_rows(results: Results) -> list[Row]:
    figures = results.figures["second-turn"]
    summaries = results.find("second-turn/cached"), results.find("second-turn/uncached")
    cached, uncached = (summary and summary.time_to_first_token for summary in summaries)
    measured, ratio = "", None
    if cached and uncached:
        ratio = uncached.p50 / cached.p50
        measured = (
            f"{cached.p50:,.0f} against {uncached.p50:,.0f} ms; "
            f"{figures['same_replies']} of {figures['chats']} replies the same"
        )
    work, target = f"Second turn of a {CHAT_TOKENS:,}-token chat", "first token 5× sooner than uncached"
    return [Row(work, target, measured, ratio, Target("at least", 5), spoiled=spoiled_by(*summaries))]


STREAMS = Scenario(
    name="generate",
    about="16 streams on 16 adapters, then Poisson arrivals at half that rate",
    measure=measure_streams,
    rows=partial(
        rows_against_peers,
        "generate",
        "16 streams, 16 adapters, 32 tokens in, 64 out",
        {"peft": 3, "peft-tuned": 3, "llama.cpp": 2, MERGED: 1.5},
    ),
    bases=("decoder",),
    peers=(*PEERS, MERGED),
)
ONE_STREAM = Scenario(
    name="generate-one",
    about="one stream",
    measure=measure_one_stream,
    rows=partial(
        rows_against_peers,
        "generate-one",
        "One stream, 32 tokens in, 64 out",
        {"peft": 2, "peft-tuned": 2, "llama.cpp": None, MERGED: 1.1},
    ),
    bases=("decoder",),
    peers=(*PEERS, MERGED),
)
REPEATING = Scenario(
    name="generate-repeat",
    about="one stream whose answer mostly repeats its prompt",
    measure=measure_repeating,
    rows=repeating_rows,
    bases=("decoder",),
    peers=(MERGED,),
)
LONG_PROMPTS = Scenario(
    name="generate-long",
    about="prompts of 100 to 500 tokens",
    measure=measure_long_prompts,
    rows=partial(
        rows_against_peers, "generate-long", "4 streams, 100 to 500 tokens in, 64 out", dict.fromkeys(PEERS)
    ),
    bases=("decoder",),
    peers=PEERS,
)
SECOND_TURN = Scenario(
    name="second-turn",
    about="the prefix cache, on a 1,000-token chat",
    measure=measure_second_turn,
    rows=second_turn_rows,
    bases=("decoder",),
)
