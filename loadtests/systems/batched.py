"""A specialist runtime in the load generator's process, whose batch size and threading are found by trial."""

from loadtests.systems.base import Setting, System


class BatchedPeer(System):
    merged = True
    setting = Setting("latency", 1)

    def settings(self, in_flight: int) -> list[Setting]:
        sizes = sorted({max(in_flight // parts, 1) for parts in (1, 2, 4, 8, 16)})
        # With one batch in all, parallel workers would leave cores idle.
        parallel = [Setting("throughput", size) for size in sizes if size < in_flight]
        return [Setting("latency", size) for size in sizes] + parallel
