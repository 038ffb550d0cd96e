"""Classification against the peers: saturated, one at a time, on long texts and under Poisson arrivals."""

from loadtests.adapters import BERT, checkpoint, read_json
from loadtests.bench import Bench
from loadtests.results import LORAMUX, Figure, Results, Row, Target, against_fastest, compare, spoiled_by
from loadtests.scenarios.base import BERT_PEERS, PEFT_PEERS, Scenario
from loadtests.systems.base import System
from loadtests.workloads import Case

USUAL = "classify/rest"
PEERS = (*PEFT_PEERS, "ray-serve")
LOAD_SHARES = (0.25, 0.5, 0.75, 0.9)  # of each system's own closed-loop rate


async def capacity(bench: Bench, system: System) -> float:
    """Requests a second of the usual case, measured now unless this run already has."""
    if bench.results.find(USUAL, system.name) is None:
        await bench.measure(system, {USUAL: Case()})
    summary = bench.results.find(USUAL, system.name)
    assert summary
    return summary.requests_per_second


def against_merged(
    results: Results, work: str, times: float, figure: Figure, ours: str, theirs: str = ""
) -> Row:
    peers = [(peer, results.find(theirs or ours, peer)) for peer in BERT_PEERS]
    return against_fastest(work, times, figure, results.find(ours), peers)


async def measure_throughput(bench: Bench, system: System) -> None:
    grpc = {"classify/grpc": Case(protocol="grpc")} if system.name == LORAMUX else {}
    await bench.measure(system, {USUAL: Case()} | grpc)


def throughput_rows(results: Results) -> list[Row]:
    rows = []
    for protocol in ("REST", "gRPC"):
        work, name = f"Banking77, 32 adapters, 64 in flight, {protocol}", f"classify/{protocol.lower()}"
        for peer, times in zip(PEERS, (3, 3, 6), strict=True):
            sides = results.find(name), results.find(USUAL, peer)
            rows.append(compare(work, f"{times}× {peer}", Target("at least", times), "requests/s", *sides))
        rows.append(against_merged(results, work, 2.5, "requests/s", name, USUAL))
    return rows


async def measure_latency(bench: Bench, system: System) -> None:
    await bench.measure(system, {"classify-one": Case(adapters=1, in_flight=1)})


def latency_rows(results: Results) -> list[Row]:
    work, name = "One classification at a time, median", "classify-one"
    rows = [
        compare(
            work,
            f"at most 0.7× {peer}",
            Target("at most", 0.7),
            "ms",
            results.find(name),
            results.find(name, peer),
        )
        for peer in PEFT_PEERS
    ]
    return [*rows, against_merged(results, work, 1.25, "ms", name)]


async def measure_long(bench: Bench, system: System) -> None:
    await bench.measure(system, {"classify-long": Case(length="long", in_flight=8)})


def long_rows(results: Results) -> list[Row]:
    work, name = "Texts of 100 to 500 tokens, 32 adapters, 8 in flight", "classify-long"
    rows = [
        compare(work, f"against {peer}", None, "requests/s", results.find(name), results.find(name, peer))
        for peer in PEERS
    ]
    return [*rows, against_merged(results, work, 1.6, "requests/s", name)]


async def measure_offered_load(bench: Bench, system: System) -> None:
    rate = await capacity(bench, system)
    for share in LOAD_SHARES:
        case = Case(rate=share * rate)
        workload = await bench.ready(system, case)
        run = await bench.timed(system, workload.run(bench.options.seconds))
        bench.record(f"offered-load/{share:.0%}", system, [run], case)


def offered_load_rows(results: Results) -> list[Row]:
    busy, calm = (results.find(f"offered-load/{share:.0%}") for share in (LOAD_SHARES[-1], LOAD_SHARES[0]))
    work = f"Poisson arrivals at {LOAD_SHARES[-1]:.0%} of capacity, median"
    return [compare(work, f"against {LOAD_SHARES[0]:.0%} of capacity", None, "ms", busy, calm)]


async def measure_peak_share(bench: Bench, system: System) -> None:
    await capacity(bench, system)


def peak_share_rows(results: Results) -> list[Row]:
    if (usual := results.find(USUAL)) is None:
        return []
    config = read_json(checkpoint(BERT) / "config.json")
    width = config["hidden_size"]
    weights = config["num_hidden_layers"] * (4 * width * width + 2 * width * config["intermediate_size"])
    reached = 2 * weights * usual.prompt_tokens_per_second
    return [
        Row(
            "The base's matrix products in Banking77 over REST",
            f"against the {kind} matmul peak",
            f"{reached / 1e9:,.0f} against {peak / 1e9:,.0f} GOP/s",
            reached / peak,
            ratio_format="{:.0%}",
            spoiled=spoiled_by(usual),
        )
        for kind, peak in results.figures["matmul-peak"].items()
    ]


THROUGHPUT = Scenario(
    name="classify",
    about="32 adapters, 64 in flight, over REST and gRPC",
    measure=measure_throughput,
    rows=throughput_rows,
    peers=(*PEERS, *BERT_PEERS),
)
LATENCY = Scenario(
    name="classify-one",
    about="one classification at a time",
    measure=measure_latency,
    rows=latency_rows,
    peers=(*PEFT_PEERS, *BERT_PEERS),
)
LONG = Scenario(
    name="classify-long",
    about="texts of 100 to 500 tokens",
    measure=measure_long,
    rows=long_rows,
    peers=(*PEERS, *BERT_PEERS),
)
OFFERED_LOAD = Scenario(
    name="offered-load",
    about="latency under Poisson arrivals",
    measure=measure_offered_load,
    rows=offered_load_rows,
    peers=("peft-tuned", "ray-serve"),
)
PEAK_SHARE = Scenario(
    name="matmul-peak",
    about="the share of the machine's matmul peak that classification reaches",
    measure=measure_peak_share,
    rows=peak_share_rows,
)
