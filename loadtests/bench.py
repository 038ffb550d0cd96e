"""Times workloads: warm-up, repeats, CPU accounting and checks."""

import gc
import sys
import time
from collections.abc import Awaitable, Sequence

from loadtests import workloads
from loadtests.adapters import AdapterFamily
from loadtests.materials import Materials
from loadtests.options import Options
from loadtests.results import Measurement, Results
from loadtests.stats import Run, Summary, summarize
from loadtests.systems.base import Setting, System
from loadtests.workloads import Case, Workload

FINALISTS = 3


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Bench:
    def __init__(self, options: Options, results: Results) -> None:
        self.options, self.results = options, results
        self.materials = Materials(options)

    async def ready(self, system: System, case: Case, family: AdapterFamily | None = None) -> Workload:
        """The case's workload, with each of its adapters used once."""
        workload = await workloads.prepare(system, case, self.materials, family)
        if (first_uses := summarize([await workload.use_every_adapter()])).errors:
            raise RuntimeError(f"{system.name} failed while warming up: {first_uses.first_error}")
        return workload

    async def timed(self, system: System, load: Awaitable[Run]) -> Run:
        gc.freeze()  # a full collection with transformers imported would stall the generator for 0.2 s
        server_before = system.process.cpu_seconds() if system.process else 0.0
        client_before = time.process_time()
        run = await load
        run.client_cpu_seconds = time.process_time() - client_before
        run.server_cpu_seconds = system.process.cpu_seconds() - server_before if system.process else 0.0
        gc.unfreeze()
        return run

    async def warm_up(self, workload: Workload) -> None:
        # A wave of generations lasts seconds, and the first uses have already run its code.
        if workload.case.task == "classify":
            await workload.run(self.options.warm_up)

    async def tune(self, system: System, name: str, workload: Workload) -> None:
        """Leaves the system on its fastest setting. The best few get a second, longer trial."""
        settings = system.settings(workload.case.in_flight)
        rates: dict[Setting, float] = {}
        for seconds in (self.options.seconds / 4, self.options.seconds) if len(settings) > 1 else ():
            for setting in settings:
                system.setting = setting
                await self.warm_up(workload)
                run = await self.timed(system, workload.run(seconds))
                rates[setting] = summarize([run]).requests_per_second
            settings = sorted(settings, key=rates.__getitem__, reverse=True)[:FINALISTS]
        if settings:
            system.setting = settings[0]
            workload.forget()
            trials = {str(setting): rate for setting, rate in rates.items()}
            tuning = self.results.figures.setdefault("tuning", {})
            tuning[f"{system.name}: {name}"] = {"chosen": str(system.setting), "requests/s": trials}
            say(f"  {name}: {system.setting}")

    async def measure(self, system: System, cases: dict[str, Case], repeats: int | None = None) -> None:
        """The cases take turns in each repeat, so that a machine's drift touches them alike."""
        ready = {name: await self.ready(system, case) for name, case in cases.items()}
        for name, workload in ready.items():
            await self.tune(system, name, workload)
            await self.warm_up(workload)
        runs: dict[str, list[Run]] = {name: [] for name in cases}
        allowance = 2 * self.options.repeats * self.options.seconds
        for _ in range(repeats or self.options.repeats):
            for name, workload in ready.items():
                if sum(run.seconds for run in runs[name]) > allowance:
                    continue  # one wave of a slow peer can outlast several repeats
                runs[name].append(await self.timed(system, workload.run(self.options.seconds)))
                workload.judge()
        for name, case in cases.items():
            self.record(name, system, runs[name], case)

    def record(self, name: str, system: System, runs: Sequence[Run], case: Case | None = None) -> Summary:
        summary = summarize(runs)
        self.results.measurements.append(Measurement(name, system.name, case, summary))
        tokens = summary.generated_tokens_per_second
        rate = f"{tokens:,.1f} tokens/s" if tokens else f"{summary.requests_per_second:,.1f} requests/s"
        median = f", p50 {summary.latency.p50:,.1f} ms" if summary.latency else ""
        trouble = f" {summary.outcomes}: {summary.first_error}" if summary.errors else ""
        say(f"  {name}: {rate}{median}{trouble}")
        return summary
