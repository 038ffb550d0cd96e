import random
from collections import Counter
from types import SimpleNamespace

import pytest

from loramux.adapters.adapter import Traits
from loramux.engine.admission import Admission
from loramux.engine.attention.pages import PagePool
from loramux.engine.lora.pool import AdapterPool
from loramux.engine.scheduler import PagedScheduler, Scheduler
from loramux.engine.sequence import Request, Sequence
from loramux.errors import Overloaded
from loramux.jobs import Job
from loramux.tasks.work import Pass


class Simulation:
    """Plays the runner's part and the loaders'. It checks that each page holds the tokens that its sequence believes it
    does, and that each sequence's adapter is resident."""

    def __init__(self, make_scheduler, adapter_bytes=1000):
        self.limits, self.tokens, self.slots = {}, Counter(), {}
        self.loads, self.stuck = [], set()
        self.adapters = AdapterPool(adapter_bytes, self.loads.append, lambda *_: None)
        self.scheduler = make_scheduler(self.adapters)

    def add(self, tenant, ids, new=0, weight=1, digest=None, nbytes=10):
        request = Request(Job("", tenant, "", [], None, digest, weight), print, 0)
        request.adapter = digest and SimpleNamespace(nbytes=nbytes, traits=Traits())
        sequence = Sequence(request, 0, Pass(list(ids), None, ()), list(ids), ())
        self.limits[sequence] = len(ids) + new
        self.scheduler.add([sequence])
        return sequence

    def finish_loads(self):
        for owner in self.loads:
            if owner not in self.stuck and (reservation := self.adapters.reservations.get(owner)):
                reservation.loaded = True
                self.scheduler.loaded(owner)
        self.loads.clear()

    def step(self):
        self.finish_loads()
        chunks = self.scheduler.schedule()
        assert (
            0 <= self.adapters.capacity - self.adapters.free <= self.adapters.used <= self.adapters.capacity
        )
        for sequence, tokens, *_ in chunks:
            if sequence.request.adapter:
                reservation = self.adapters.reservations[sequence.request.owner]
                assert reservation.loaded and reservation.pins and reservation.slot == sequence.adapter_slot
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
                self.scheduler.finish([sequence])
                del self.limits[sequence]
        return [chunk.sequence for chunk in chunks]

    def count(self, tenant):
        return sum(sequence.request.job.tenant == tenant for sequence in self.limits)


def paged(step_tokens=32, max_sequences=8, pages=64, adapter_bytes=1000):
    pool = PagePool(pages, 4)
    return Simulation(
        lambda adapters: PagedScheduler(step_tokens, adapters, max_sequences, pool), adapter_bytes
    )


def encoder(adapter_bytes=1000):
    return Simulation(lambda adapters: Scheduler(64, adapters), adapter_bytes)


@pytest.mark.parametrize("seed", range(80))
def test_any_traffic_finishes_and_returns_every_page_and_pin(seed):
    draw = random.Random(seed)
    room, decodes = draw.choice([30, 45, 1000]), seed % 4
    sizes = draw.choice([1, 7, 64]), draw.choice([1, 3, 16]), draw.choice([12, 20, 100])
    simulation = paged(*sizes, room) if decodes else encoder(room)
    for _ in range(60):
        tenant = draw.choice("abc")
        ids = [draw.choice([0, 0, 0, 0, 1]) for _ in range(draw.randint(1, 30))]
        digest, nbytes = draw.choice([("x", 10), ("y", 15), ("z", 30), (None, 0)])
        simulation.add(
            tenant, ids, draw.randint(0, 18) if decodes else 0, " abc".index(tenant), digest, nbytes
        )
        if draw.random() < 0.2:
            cancelled = draw.choice(list(simulation.limits))
            simulation.scheduler.finish([cancelled])
            del simulation.limits[cancelled]
        if decodes and draw.random() < 0.05:
            simulation.scheduler.pool.forget(lambda owner: owner[1] == "x")
        for _ in range(draw.randint(0, 3)):
            simulation.step()
    for _ in range(5000):
        simulation.step()
        if not simulation.limits:
            break
    assert not simulation.limits
    assert not simulation.scheduler.busy
    assert not decodes or simulation.scheduler.pool.free == simulation.scheduler.pool.size
    assert simulation.adapters.free == room


@pytest.mark.parametrize("bound", ["encoder", "slots", "pages"])
def test_saturating_tenants_get_tokens_by_weight(bound):
    simulation = {
        "encoder": encoder(),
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
        "encoder": encoder(),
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


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
@pytest.mark.parametrize("store", ["quick", "stuck"])
def test_a_tenant_on_thirty_adapters_leaves_another_its_share_of_room_for_four(kind, store):
    simulation = encoder(40) if kind == "encoder" else paged(64, 64, 9999, 40)
    for number in range(600):
        simulation.add("many", [number] * 10, 4000 * (kind == "decoder"), digest=f"d{number % 30}")
        simulation.stuck |= {("many", f"d{number}")} if store == "stuck" else set()
    for number in range(5):
        for _ in range(5):
            simulation.step()
        quiet = simulation.add("quiet", [number] * 6, digest="own")
        assert quiet in simulation.step() + simulation.step()  # one to load its adapter, and one to run


def test_a_load_holds_up_only_the_sequences_that_need_it():
    simulation = paged()
    simulation.stuck.add(("a", "cold"))
    cold, *others = (simulation.add("a", [1, 2], 9, digest=digest) for digest in ("cold", "warm", None))
    simulation.step()
    assert set(simulation.step()) == set(others)
    assert not cold.pages


@pytest.mark.parametrize("prompt", [5, 200])
def test_tenants_take_turns_when_there_is_room_for_one_adapter(prompt):
    simulation = paged(pages=9999, adapter_bytes=10)
    for tenant in "ab":
        simulation.add(tenant, range(prompt), 5000, digest="x")
    steps = [simulation.step() for _ in range(400)]
    assert simulation.tokens["a"] == pytest.approx(simulation.tokens["b"], abs=150)
    assert sum(not step for step in steps) < 10  # Each change of turn costs a step for the load.


def test_stored_pages_serve_only_the_same_tenant_and_digest():
    simulation = paged()
    for tenant, digest, expected in [("a", "x", 21), ("a", "x", 1), ("a", "y", 21), ("b", "x", 21)]:
        simulation.tokens.clear()
        simulation.add(tenant, range(21), digest=digest)
        while simulation.limits:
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


@pytest.mark.parametrize("paged", [False, True])
def test_steps_are_short_while_a_quiet_tenant_comes_and_goes(paged):
    def sizes(steps):
        found = []
        for _ in range(steps):
            before = simulation.tokens.total()
            simulation.step()
            found.append(simulation.tokens.total() - before)
        return found

    simulation = Simulation(
        lambda adapters: (
            PagedScheduler(64, adapters, 16, PagePool(1000, 4)) if paged else Scheduler(64, adapters)
        )
    )
    for number in range(2000):
        simulation.add("flood", [number] * 8, new=2 * paged)
    assert max(sizes(5)) > 48
    simulation.add("quiet", [1, 2, 3])
    assert max(sizes(25)) <= 32
    assert simulation.tokens["quiet"] == 3
    assert max(sizes(30)) > 48
