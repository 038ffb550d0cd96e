"""Every scenario, in the order that they run and are reported."""

from loadtests.scenarios import (
    accuracy,
    bandwidth,
    classification,
    costly_requests,
    fairness,
    generation,
    many_adapters,
    memory,
    mixing,
    overload,
    releases,
    routing,
    translation,
    transport,
)

SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        memory.RESIDENT_ADAPTERS,  # first on its server, while no adapter is resident
        classification.THROUGHPUT,
        many_adapters.RESIDENT,
        many_adapters.ZIPF,
        classification.LATENCY,
        classification.LONG,
        classification.OFFERED_LOAD,
        classification.PEAK_SHARE,
        generation.STREAMS,
        generation.ONE_STREAM,
        bandwidth.BANDWIDTH,
        generation.REPEATING,
        generation.LONG_PROMPTS,
        generation.SECOND_TURN,
        releases.GATE,
        releases.SHADOW,
        mixing.ONE_DORA,
        mixing.CROWDING,
        translation.TRANSLATION,
        transport.TRANSPORT,
        routing.ROUTING,
        memory.WEIGHTS,
        memory.SOAK,
        memory.GROWTH,
        fairness.FLOOD,
        costly_requests.FAIRNESS,
        fairness.SHARES,
        overload.SHARED_CORES,
        overload.APART,
        overload.GRPC,
        accuracy.ACCURACY,
    )
}
