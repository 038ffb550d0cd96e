"""What runs in the next step. Integers only: tokens, KV pages and bytes of adapter memory.

Tenants share by weight. Each has a count of the tokens that it was served, divided by its weight, and the waiting
tenant with the lowest count goes next. One that was idle starts from the current count, so idle time earns no credit.

A sequence goes from `waiting` to `ready` when it is chosen and its adapter is pinned, by way of `loading` if that
is not resident. Then it is `running`.
"""

from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain

from loramux.engine import beam_layout
from loramux.engine.attention.pages import Owner, PagePool, name_pages
from loramux.engine.lora.pool import AdapterPool
from loramux.engine.sequence import NO_ADAPTER, Chunk, Sequence

# When adapter memory cannot hold an adapter of each tenant, one may get this many tokens ahead before it gives way.
_TURN_TOKENS = 64
# A quiet tenant waits for the step under way, and then for its own. So while one comes and goes beside a tenant with
# a backlog, steps are cut to this share of their tokens, and of the sequences that may run. Every step reads all the
# weights, so shorter ones would cost much of the throughput.
_SHORT_STEP = 1 / 2
_STEPS_KEPT_SHORT = 30  # after it was last seen
_MOST_QUIET = 2  # More of them fill short steps themselves, and gain nothing.


@dataclass(eq=False)
class _Tenant:
    weight: float
    served: float = 0.0
    waiting: deque[Sequence] = field(default_factory=deque)
    loading: dict[Owner, list[Sequence]] = field(default_factory=dict)
    ready: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)  # oldest first
    pinned: dict[Owner, int] = field(default_factory=dict)  # each adapter's bytes, oldest first

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.loading or self.ready or self.running)

    def pages(self) -> int:
        return sum(len(sequence.pages) for sequence in self.running)

    def has_more_than(self, tokens: int) -> bool:
        """Whether that many tokens would leave some of its work undone. A running generation counts as one."""
        for sequence in chain(self.waiting, self.ready, self.running):
            if (tokens := tokens - sequence.remaining) < 0:
                return True
        return False

    def slots(self) -> int:
        return len(self.running)

    def backlog(self) -> int:
        return sum(sequence.remaining for sequence in self.running if sequence.remaining > 1)

    def done(self) -> float:
        """As `served`, without the prompts that were charged and have not run."""
        return self.served - self.backlog() / self.weight


class Scheduler:
    """For encoders, whose sequences run whole, in one step."""

    can_skip = True  # whether a running sequence may sit out a step

    def __init__(self, step_tokens: int, adapters: AdapterPool) -> None:
        self._step_tokens, self.adapters = step_tokens, adapters
        self._max_sequences = step_tokens
        self._tenants: dict[str, _Tenant] = {}
        self._clock = 0.0
        self._short_steps = 0  # still to come
        self._quiet: set[str] = set()  # the tenants that they are for

    @property
    def busy(self) -> bool:
        return any(tenant.busy for tenant in self._tenants.values())

    @property
    def keeps_callers_waiting(self) -> bool:
        queues = (queue for tenant in self._tenants.values() for queue in (tenant.ready, tenant.waiting))
        return any(queue and not queue[0].request.job.background for queue in queues)

    def fullness(self, chunks: list[Chunk]) -> float:
        """The share of a step's room that callers' work took."""
        if self.keeps_callers_waiting:
            return 1.0
        own = [chunk.tokens for chunk in chunks if not chunk.sequence.request.job.background]
        return min(max(sum(own) / self._step_tokens, len(own) / self._max_sequences), 1.0)

    def add(self, sequences: list[Sequence]) -> None:
        job = sequences[0].request.job
        tenant = self._tenants.setdefault(job.tenant, _Tenant(job.weight))
        tenant.weight = job.weight
        if not (tenant.waiting or tenant.ready):
            tenant.served = max(tenant.served, self._clock)
        behind = []  # A caller's sequences go ahead of the same tenant's background work.
        while not job.background and tenant.waiting and tenant.waiting[-1].request.job.background:
            behind.append(tenant.waiting.pop())
        tenant.waiting.extend([*sequences, *reversed(behind)])

    def schedule(self) -> list[Chunk]:
        self._forget_idle()
        chunks: list[Chunk] = []
        budget = self._step_budget()
        for tenant in self._turns():
            tokens = tenant.ready[0].remaining
            if chunks and tokens > budget:
                break
            chunks.append(Chunk(self._start(tenant), tokens, True))
            budget -= tokens
        return chunks

    def advance(self, chunk: Chunk) -> None:
        """Called when the chunk's step is launched. The step holds the adapter's memory, so it can be unpinned."""
        sequence = chunk.sequence
        sequence.computed, sequence.launched = sequence.computed + chunk.tokens, True
        self._stop(self._tenants[sequence.request.job.tenant], sequence)
        self._unpin(sequence)

    def finish(self, sequences: list[Sequence]) -> None:
        """Some of one request's sequences need no more steps, wherever they are."""
        tenant = self._tenants.get(sequences[0].request.job.tenant)
        queued = False
        for sequence in sequences:
            if tenant and not sequence.finished:
                if sequence in tenant.running:
                    self._stop(tenant, sequence)
                else:
                    queued |= not sequence.launched
                self._unpin(sequence)
            sequence.finished = True
        if tenant and queued:
            self._take_out(tenant, lambda sequence: sequence.finished)

    def loading(self, owner: Owner) -> list[Sequence]:
        tenant = self._tenants.get(owner[0])
        return tenant.loading.get(owner, []) if tenant else []

    def loaded(self, owner: Owner) -> None:
        if self.loading(owner):
            tenant = self._tenants[owner[0]]
            tenant.ready.extend(tenant.loading.pop(owner))

    def _step_budget(self) -> int:
        short = max(int(self._step_tokens * _SHORT_STEP), 1)
        working = {name: tenant for name, tenant in self._tenants.items() if tenant.busy}
        loaded = {name for name, tenant in working.items() if tenant.has_more_than(short)}
        quiet = working.keys() - loaded
        if loaded and 0 < len(quiet) <= _MOST_QUIET:
            self._short_steps, self._quiet = _STEPS_KEPT_SHORT, quiet
        elif loaded & self._quiet or len(quiet) > _MOST_QUIET:
            self._short_steps = 0
        self._short_steps = max(self._short_steps - 1, 0)
        return short if self._short_steps else self._step_tokens

    def _turns(self, may_start: Callable[[_Tenant], bool] = lambda _: True) -> Iterator[_Tenant]:
        """In fair order, each with a sequence that is ready. One that finds no adapter memory holds up no other."""
        blocked = set()
        while waiting := [
            t for t in self._tenants.values() if (t.ready or t.waiting) and t not in blocked and may_start(t)
        ]:
            tenant = min(waiting, key=lambda tenant: tenant.served)
            if tenant.ready:
                yield tenant
            elif not self._pin_next(tenant):
                blocked.add(tenant)

    def _start(self, tenant: _Tenant) -> Sequence:
        sequence = tenant.ready.popleft()
        tenant.running.append(sequence)
        self._clock = max(self._clock, tenant.served)
        tenant.served += sequence.remaining / tenant.weight
        return sequence

    def _stop(self, tenant: _Tenant, sequence: Sequence) -> None:
        tenant.running.remove(sequence)

    def _pin_next(self, tenant: _Tenant) -> bool:
        sequence = tenant.waiting[0]
        adapter, owner = sequence.request.adapter, sequence.request.owner
        queue: deque[Sequence] | list[Sequence] = tenant.ready
        if adapter:
            if owner not in tenant.pinned and not self._make_room(tenant, adapter.nbytes):
                return False
            reservation = self.adapters.pin(owner, adapter.nbytes)
            sequence.adapter_slot, tenant.pinned[owner] = reservation.slot, adapter.nbytes
            if not reservation.loaded:
                queue = tenant.loading.setdefault(owner, [])
        queue.append(tenant.waiting.popleft())
        return True

    def _unpin(self, sequence: Sequence) -> None:
        if sequence.adapter_slot != NO_ADAPTER:
            sequence.adapter_slot, owner = NO_ADAPTER, sequence.request.owner
            self.adapters.unpin(owner)
            if not self.adapters.reservations[owner].pins:
                del self._tenants[owner[0]].pinned[owner]

    def _make_room(self, tenant: _Tenant, nbytes: int) -> bool:
        """Adapter memory is shared by weight too. It takes other tenants' newest adapters, if that frees enough.

        A tenant within its share takes from those beyond theirs, and leaves each of them one adapter. A tenant that
        has none takes even that one, once its owner is a turn ahead.
        """
        short = nbytes - self.adapters.free
        if short <= 0:
            return True
        held = {
            other: dict(other.pinned)
            for other in self._tenants.values()
            if other is not tenant and other.pinned
        }
        share = self.adapters.capacity / (tenant.weight + sum(other.weight for other in held))
        within_share = not tenant.pinned or sum(tenant.pinned.values()) + nbytes <= share * tenant.weight
        behind = (
            set()
            if tenant.pinned
            else {o for o in held if o.done() > tenant.done() + _TURN_TOKENS / o.weight}
        )

        def usage(other: _Tenant) -> float:
            return sum(held[other].values()) / other.weight

        def gives_way(other: _Tenant) -> bool:
            beyond_share = within_share and len(held[other]) > 1 and usage(other) > share
            return bool(held[other].keys() - self._committed(other)) and (beyond_share or other in behind)

        victims = []
        while short > 0:
            if (richest := max(filter(gives_way, held), key=usage, default=None)) is None:
                return False
            committed = self._committed(richest)
            owner = next(owner for owner in reversed(held[richest]) if owner not in committed)
            short -= held[richest].pop(owner)
            victims.append((richest, owner))
        for other, owner in victims:
            self._take_adapter(other, owner)
        return True

    def _committed(self, tenant: _Tenant) -> Collection[Owner]:
        """The adapters that must stay for the step that is being chosen."""
        return {sequence.request.owner for sequence in tenant.running}

    def _take_adapter(self, tenant: _Tenant, owner: Owner) -> None:
        """Unpins the adapter, and moves its sequences to the front of the waiting queue."""
        sequences = self._take_out(
            tenant, lambda s: s.adapter_slot != NO_ADAPTER and s.request.owner == owner
        )
        for sequence in sequences:
            self._unpin(sequence)
        tenant.waiting.extendleft(reversed(sequences))

    def _take_out(self, tenant: _Tenant, chosen: Callable[[Sequence], bool]) -> list[Sequence]:
        """Removes the sequences from the tenant's queues."""
        taken: list[Sequence] = []
        for queue in (tenant.ready, *tenant.loading.values(), tenant.waiting):
            sequences = list(queue)
            taken += filter(chosen, sequences)
            queue.clear()
            queue.extend(sequence for sequence in sequences if not chosen(sequence))
        tenant.loading = {owner: queue for owner, queue in tenant.loading.items() if queue}
        return taken

    def _forget_idle(self) -> None:
        """An idle tenant is kept while it has used more than the busy ones, so that pausing cannot reset its count."""
        busy = self.busy
        self._tenants = {
            name: tenant
            for name, tenant in self._tenants.items()
            if tenant.busy or (busy and tenant.served > self._clock)
        }


class PagedScheduler(Scheduler):
    """For decoders, whose sequences hold KV pages over many steps.

    Slots and pages are shared by weight too. A tenant within its share may take them from one beyond its own,
    whose newest sequence is preempted, and later resumes from whatever of its pages the prefix cache still has.
    """

    def __init__(self, step_tokens: int, adapters: AdapterPool, max_sequences: int, pool: PagePool) -> None:
        super().__init__(step_tokens, adapters)
        self._max_sequences, self.pool = max_sequences, pool

    def schedule(self) -> list[Chunk]:
        self._forget_idle()
        tenants = list(self._tenants.values())
        for tenant in tenants:
            for sequence in self._outgrown(tenant):
                self._grow(sequence)
        budget = self._step_budget()
        least = max(budget // 2 if self._short_steps else 0, 1)  # for prefill, however many decode
        most_backlog = least if self._short_steps else budget
        for tenant in self._turns(lambda tenant: tenant.backlog() < most_backlog):
            if not self._admit(tenant):
                break  # Admitting shorter prompts first would starve a long one.

        chunks: list[Chunk] = []
        prefilling = []
        most = max(int(self._max_sequences * _SHORT_STEP), 1)
        for tenant in tenants:
            decodes = [
                Chunk(s, 1, True) for s in tenant.running if len(s.ids) - s.computed == 1 and not s.unprepared
            ]
            if len(decodes) < len(tenant.running) and tenant.backlog():
                prefilling.append(tenant)
            if self._short_steps and self.can_skip and len(decodes) > most:
                decodes = _take_turns(decodes, most)
            chunks += decodes
            tenant.served += sum([chunk.sequence.width for chunk in decodes]) / tenant.weight
        return chunks + self._prefill_chunks(prefilling, max(budget - len(chunks), least))

    def advance(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        sequence.computed += chunk.tokens
        sequence.fresh = False
        if sequence.computed >= (sequence.published + 1) * self.pool.page_tokens:
            self._publish(sequence)

    def reserve(self, sequence: Sequence, tokens: int) -> int:
        """Makes room for a draft, from free pages only. Returns how many of its tokens fit."""
        while len(sequence.pages) < self.pool.pages_for(len(sequence.ids) + tokens) and self.pool.free:
            sequence.pages.append(self.pool.take())
        return min(tokens, len(sequence.pages) * self.pool.page_tokens - len(sequence.ids))

    def charge(self, sequence: Sequence, tokens: int) -> None:
        tenant = self._tenants[sequence.request.job.tenant]
        tenant.served += tokens / tenant.weight

    def _publish(self, sequence: Sequence) -> None:
        """Offers its full pages to the prefix cache. Steps run in order, so a page is written before it is shared."""
        full = min(sequence.computed, self._name_pages(sequence)) // self.pool.page_tokens
        for index in range(sequence.published, full):
            self.pool.publish(sequence.pages[index], sequence.page_names[index])
        sequence.published = full

    def _name_pages(self, sequence: Sequence) -> int:
        """Returns how many of its tokens the host has seen. Of a beam search, only the prompt is named."""
        seen = sequence.prompt_length if sequence.width > 1 else len(sequence.ids) - sequence.unseen
        name_pages(sequence.page_names, sequence.request.owner, sequence.ids, seen, self.pool.page_tokens)
        return seen

    def _stop(self, tenant: _Tenant, sequence: Sequence) -> None:
        super()._stop(tenant, sequence)
        self.pool.release(sequence.pages)
        sequence.pages = array("i")

    def _pages_needed(self, sequence: Sequence) -> int:
        length, page_tokens = len(sequence.ids), self.pool.page_tokens
        return beam_layout.pages_needed(sequence.prompt_length, length, sequence.width, page_tokens)

    def _outgrown(self, tenant: _Tenant) -> list[Sequence]:
        size = self.pool.page_tokens
        return [s for s in tenant.running if len(s.ids) * s.width > len(s.pages) * size]

    def _grow(self, sequence: Sequence) -> None:
        while sequence.pages and len(sequence.pages) < self._pages_needed(sequence):
            if self.pool.free:
                sequence.pages.append(self.pool.take())
            else:
                richest = max(self._tenants.values(), key=lambda tenant: tenant.pages() / tenant.weight)
                self._preempt(richest, richest.running[-1])

    def _admit(self, tenant: _Tenant) -> bool:
        sequence, pool = tenant.ready[0], self.pool
        if sum(t.slots() for t in self._tenants.values()) >= self._max_sequences and not self._reclaim(
            tenant, 1, _Tenant.slots, self._max_sequences
        ):
            return False
        self._name_pages(sequence)
        stored = pool.share(sequence.page_names[: sequence.reusable // pool.page_tokens])
        needed = self._pages_needed(sequence)
        while pool.free < needed - len(stored):
            if not self._reclaim(tenant, needed, _Tenant.pages, pool.size):
                pool.release(stored)
                return False
        sequence.pages = array("i", stored + [pool.take() for _ in range(needed - len(stored))])
        sequence.computed = max(len(stored) * pool.page_tokens, sequence.preset)
        sequence.published, sequence.fresh = len(stored), True
        if not sequence.index and sequence.request.started is None:
            virtual_tokens = len(sequence.ids) - len(sequence.work.ids)
            sequence.request.cached_tokens = max(sequence.computed - virtual_tokens, 0)
        self._start(tenant)
        return True

    def _reclaim(self, tenant: _Tenant, wanted: int, held: Callable[[_Tenant], int], total: int) -> bool:
        active = [other for other in self._tenants.values() if other.busy]
        share = total / sum(other.weight for other in active)  # for each unit of weight
        richest = max(active, key=lambda other: held(other) / other.weight)
        # Whatever its weight, a tenant may run one sequence, as long as that leaves the other one too.
        first = not tenant.running and len(richest.running) > 1
        deserves = first or held(tenant) + wanted <= share * tenant.weight
        if not deserves or held(richest) <= share * richest.weight or richest.running[-1].fresh:
            return False
        self._preempt(richest, richest.running[-1])
        return True

    def _preempt(self, tenant: _Tenant, sequence: Sequence) -> None:
        """The sequence keeps its adapter pinned."""
        tenant.served -= max(sequence.remaining - 1, 0) / tenant.weight  # charged at admission, and not run
        self._stop(tenant, sequence)
        tenant.ready.appendleft(sequence)

    def _committed(self, tenant: _Tenant) -> Collection[Owner]:
        return ()  # Chunks are made only once every sequence has been chosen.

    def _take_adapter(self, tenant: _Tenant, owner: Owner) -> None:
        for sequence in tenant.running[::-1]:
            if sequence.request.owner == owner:
                self._preempt(tenant, sequence)
        super()._take_adapter(tenant, owner)

    def _prefill_chunks(self, tenants: list[_Tenant], budget: int) -> list[Chunk]:
        """The budget is split by weight. Tenants that need least go first, and leave the rest to the others."""
        chunks = []
        tenants = sorted(tenants, key=lambda tenant: tenant.backlog() / tenant.weight)
        for position, tenant in enumerate(tenants):
            allowance = max(
                1, int(budget * tenant.weight / sum(other.weight for other in tenants[position:]))
            )
            for sequence in tenant.running:
                if sequence.remaining > 1 and allowance > 0:
                    tokens = min(sequence.remaining, allowance)
                    if (
                        sequence.has_forked
                    ):  # It resumes in two parts: the shared pages, then every tail whole.
                        shared = beam_layout.tail_start(sequence, self.pool.page_tokens) - sequence.computed
                        tokens = min(tokens, shared) if shared > 0 else sequence.remaining
                    chunks.append(Chunk(sequence, tokens, tokens == sequence.remaining))
                    allowance -= tokens
                    budget -= tokens
        return chunks


def _take_turns(decodes: list[Chunk], most: int) -> list[Chunk]:
    """Those that have sat out the most steps. A fresh one goes first, since it cannot be preempted until it has run."""
    decodes = sorted(decodes, key=lambda chunk: (not chunk.sequence.fresh, -chunk.sequence.sat_out))
    for place, chunk in enumerate(decodes):
        chunk.sequence.sat_out = 0 if place < most else chunk.sequence.sat_out + 1
    return decodes[:most]


class PaddedScheduler(PagedScheduler):
    """For padded families, which take a prompt whole and keep their own keys and values. Pages only count them."""

    can_skip = False  # It would leave its cohort, and be computed again.

    def _publish(self, sequence: Sequence) -> None:
        pass

    def _pages_needed(self, sequence: Sequence) -> int:
        return min(self.pool.pages_for(len(sequence.ids) * sequence.width), self.pool.size)

    def _admit(self, tenant: _Tenant) -> bool:
        backlog = sum(other.backlog() for other in self._tenants.values())
        return backlog < self._step_tokens and super()._admit(tenant)

    def _prefill_chunks(self, tenants: list[_Tenant], budget: int) -> list[Chunk]:
        return [Chunk(s, s.remaining, True) for tenant in tenants for s in tenant.running if s.remaining > 1]
