import random
from collections import Counter

import pytest

from loramux.engine.admission import Admission
from loramux.engine.attention.pages import PagePool
from loramux.engine.scheduler import PagedScheduler, Scheduler
from loramux.engine.sequence import Request, Sequence
from loramux.errors import Overloaded
from loramux.jobs import Job


class Simulation:
    """Plays the runner's part, and checks that each page holds the tokens that its sequence believes it does."""

    def __init__(self, scheduler):
        self.scheduler, self.limits, self.tokens, self.slots = scheduler, {}, Counter(), {}

    def add(self, tenant, ids, new=0, weight=1, digest=None):
        request = Request(Job("", tenant, "", [], None, digest, weight), print, 0)
        sequence = Sequence(request, 0, None, list(ids), ())
        self.limits[sequence] = len(ids) + new
        self.scheduler.add([sequence])
        return sequence

    def step(self):
        chunks = self.scheduler.schedule()
        for sequence, tokens in chunks:
            for position in range(sequence.computed + tokens if sequence.pages else 0):
                slot = sequence.pages[position // 4], position % 4
                content = sequence.request.owner, tuple(sequence.ids[: position + 1])
                if position >= sequence.computed:
                    self.slots[slot] = content
                assert self.slots[slot] == content
        for chunk in chunks:
            sequence = chunk.sequence
            self.tokens[sequence.request.job.tenant] += chunk.tokens
            self.scheduler.advance(chunk)
            if not sequence.remaining and len(sequence.ids) < self.limits[sequence]:
                sequence.ids.append(sum(sequence.ids) % 3)
            elif not sequence.remaining:
                self.scheduler.finish(sequence)
                del self.limits[sequence]
        return [chunk.sequence for chunk in chunks]

    def count(self, tenant):
        return sum(sequence.request.job.tenant == tenant for sequence in self.limits)


def paged(step_tokens=32, max_sequences=8, pages=64):
    return Simulation(PagedScheduler(step_tokens, max_sequences, PagePool(pages, 4)))


@pytest.mark.parametrize("seed", range(40))
def test_any_traffic_finishes_and_returns_every_page(seed):
    draw = random.Random(seed)
    simulation = paged(draw.choice([1, 7, 64]), draw.choice([1, 3, 16]), draw.choice([12, 20, 100]))
    for _ in range(60):
        tenant = draw.choice("abc")
        ids = [draw.choice([0, 0, 0, 0, 1]) for _ in range(draw.randint(1, 30))]
        simulation.add(
            tenant, ids, draw.randint(0, 18), weight=" abc".index(tenant), digest=draw.choice("xy")
        )
        if draw.random() < 0.2:
            cancelled = draw.choice(list(simulation.limits))
            simulation.scheduler.remove([cancelled])
            del simulation.limits[cancelled]
        if draw.random() < 0.05:
            simulation.scheduler.pool.forget(lambda owner: owner[1] == "x")
        for _ in range(draw.randint(0, 3)):
            simulation.step()
    for _ in range(5000):
        simulation.step()
        if not simulation.limits:
            break
    assert not simulation.limits
    assert not simulation.scheduler.busy
    assert simulation.scheduler.pool.free == simulation.scheduler.pool.size


@pytest.mark.parametrize("bound", ["encoder", "slots", "pages"])
def test_saturating_tenants_get_tokens_by_weight(bound):
    simulation = {
        "encoder": Simulation(Scheduler(64)),
        "slots": paged(pages=999),
        "pages": paged(max_sequences=99),
    }[bound]
    draw = random.Random(0)
    for _ in range(600):
        for tenant, weight, length in (("heavy", 3, 5), ("light", 1, 17)):
            while simulation.count(tenant) < 40:
                simulation.add(
                    tenant,
                    [draw.randrange(999) for _ in range(length)],
                    0 if bound == "encoder" else 12,
                    weight,
                )
        simulation.step()
    assert simulation.tokens["heavy"] / simulation.tokens["light"] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("bound", ["encoder", "slots", "pages", "prompts"])
def test_a_quiet_tenant_runs_within_two_steps_of_a_flood(bound):
    simulation = {
        "encoder": Simulation(Scheduler(64)),
        "slots": paged(pages=9999),
        "pages": paged(max_sequences=999, pages=64),
        "prompts": paged(max_sequences=999, pages=9999),
    }[bound]
    for number in range(300):
        simulation.add(
            "flood", [number] * (400 if bound == "prompts" else 10), 0 if bound == "encoder" else 100
        )
    for number in range(5):
        for _ in range(5):
            simulation.step()
        quiet = simulation.add("quiet", [number] * 6)
        assert quiet in simulation.step() + simulation.step()


def test_stored_pages_serve_only_the_same_tenant_and_digest():
    simulation = paged()
    for tenant, digest, expected in [("a", "x", 21), ("a", "x", 1), ("a", "y", 21), ("b", "x", 21)]:
        simulation.tokens.clear()
        simulation.add(tenant, range(21), digest=digest)
        simulation.step()
        assert simulation.tokens[tenant] == expected


def test_a_full_engine_refuses_only_the_tenant_beyond_its_share():
    admission, flood, quiet = Admission(100), Job("", "flood", "", [], None), Job("", "quiet", "", [], None)
    admission.enter(flood, 100)
    for _ in range(5):
        admission.enter(quiet, 10)
    for job in (flood, quiet):
        with pytest.raises(Overloaded):
            admission.enter(job, 10)
    admission.leave(flood, 100)
    admission.enter(flood, 500)  # A tenant's only request gets in.
