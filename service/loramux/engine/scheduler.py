"""What runs in the next step. Integers only: choosing touches no tensor.

Tenants share by weight. Each has a count of the tokens that it was served, divided by its weight, and the waiting
tenant with the lowest count goes next. One that was idle starts from the current count, so it saves nothing up.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from loramux.engine.pages import PagePool, name_pages
from loramux.engine.sequence import Chunk, Sequence


@dataclass(eq=False)
class _Tenant:
    weight: float
    served: float = 0.0
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)  # oldest first

    def pages(self) -> int:
        return sum(len(sequence.pages) for sequence in self.running)

    def slots(self) -> int:
        return len(self.running)

    def backlog(self) -> int:
        return sum(sequence.remaining for sequence in self.running if sequence.remaining > 1)


class Scheduler:
    """For encoders, whose sequences run whole, in one step."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._tenants: dict[str, _Tenant] = {}
        self._clock = 0.0

    @property
    def busy(self) -> bool:
        return any(tenant.waiting or tenant.running for tenant in self._tenants.values())

    def add(self, sequences: list[Sequence]) -> None:
        job = sequences[0].request.job
        tenant = self._tenants.setdefault(job.tenant, _Tenant(job.weight))
        tenant.weight = job.weight
        if not tenant.waiting:
            tenant.served = max(tenant.served, self._clock)
        tenant.waiting.extend(sequences)

    def remove(self, sequences: list[Sequence]) -> None:
        """Drops one request's sequences, whether they wait, run or are done."""
        if tenant := self._tenants.get(sequences[0].request.job.tenant):
            dropped = set(sequences)
            tenant.waiting = deque(sequence for sequence in tenant.waiting if sequence not in dropped)

    def schedule(self) -> list[Chunk]:
        self._forget_idle()
        chunks: list[Chunk] = []
        budget = self._step_tokens
        while tenant := self._next(self._tenants.values()):
            tokens = tenant.waiting[0].remaining
            if chunks and tokens > budget:
                break
            chunks.append(Chunk(self._start(tenant), tokens))
            budget -= tokens
        return chunks

    def advance(self, chunk: Chunk) -> None:
        chunk.sequence.computed += chunk.tokens

    def finish(self, sequence: Sequence) -> None:
        """The sequence needs no more steps."""

    def _next(self, tenants: Iterable[_Tenant]) -> _Tenant | None:
        return min(
            (tenant for tenant in tenants if tenant.waiting), key=lambda tenant: tenant.served, default=None
        )

    def _start(self, tenant: _Tenant) -> Sequence:
        sequence = tenant.waiting.popleft()
        self._clock = max(self._clock, tenant.served)
        tenant.served += sequence.remaining / tenant.weight
        return sequence

    def _forget_idle(self) -> None:
        """An idle tenant is kept while it is ahead of others that work, or pausing would clear its debt."""
        busy = self.busy
        self._tenants = {
            name: tenant
            for name, tenant in self._tenants.items()
            if tenant.waiting or tenant.running or (busy and tenant.served > self._clock)
        }


class PagedScheduler(Scheduler):
    """For decoders, whose sequences hold KV pages over many steps.

    Slots and pages are shared by weight too. A tenant within its share may take them from one beyond its own,
    whose newest sequence then waits, and later resumes from whatever of its pages are still stored.
    """

    def __init__(self, step_tokens: int, max_sequences: int, pool: PagePool) -> None:
        super().__init__(step_tokens)
        self._max_sequences, self.pool = max_sequences, pool

    def remove(self, sequences: list[Sequence]) -> None:
        super().remove(sequences)
        for sequence in sequences:
            self.finish(sequence)

    def schedule(self) -> list[Chunk]:
        self._forget_idle()
        tenants = list(self._tenants.values())
        for tenant in tenants:
            for sequence in list(tenant.running):
                self._grow(sequence)
        while chosen := self._next(t for t in tenants if t.waiting and t.backlog() < self._step_tokens):
            if not self._admit(chosen):
                break  # Letting others pass would starve a long prompt.

        chunks = []
        for tenant in tenants:
            decoding = [sequence for sequence in tenant.running if sequence.remaining == 1]
            chunks += [Chunk(sequence, 1) for sequence in decoding]
            tenant.served += len(decoding) / tenant.weight
        return chunks + self._prompt_chunks(tenants, max(self._step_tokens - len(chunks), 1))

    def advance(self, chunk: Chunk) -> None:
        sequence, size = chunk.sequence, self.pool.page_tokens
        first = sequence.computed // size
        sequence.computed += chunk.tokens
        sequence.fresh = False
        if sequence.computed // size > first:
            name_pages(sequence.page_names, sequence.request.owner, sequence.ids, size)
            for index in range(first if first * size > sequence.preset else 0, sequence.computed // size):
                self.pool.publish(sequence.pages[index], sequence.page_names[index])

    def finish(self, sequence: Sequence) -> None:
        if sequence.pages:
            self._tenants[sequence.request.job.tenant].running.remove(sequence)
            self.pool.release(sequence.pages)
            sequence.pages = []

    def _pages_needed(self, sequence: Sequence) -> int:
        return self.pool.pages_for(len(sequence.ids))

    def _grow(self, sequence: Sequence) -> None:
        while sequence.pages and len(sequence.pages) < self._pages_needed(sequence):
            if self.pool.free:
                sequence.pages.append(self.pool.take())
            else:
                self._preempt(max(self._tenants.values(), key=lambda tenant: tenant.pages() / tenant.weight))

    def _admit(self, tenant: _Tenant) -> bool:
        sequence, pool = tenant.waiting[0], self.pool
        if sum(t.slots() for t in self._tenants.values()) >= self._max_sequences and not self._reclaim(
            tenant, 1, _Tenant.slots, self._max_sequences
        ):
            return False
        name_pages(sequence.page_names, sequence.request.owner, sequence.ids, pool.page_tokens)
        stored = pool.share(sequence.page_names[: sequence.reusable // pool.page_tokens])
        needed = self._pages_needed(sequence)
        while pool.free < needed - len(stored):
            if not self._reclaim(tenant, needed, _Tenant.pages, pool.size):
                pool.release(stored)
                return False
        sequence.pages = stored + [pool.take() for _ in range(needed - len(stored))]
        sequence.computed = max(len(stored) * pool.page_tokens, sequence.preset)
        sequence.fresh = True
        tenant.running.append(self._start(tenant))
        return True

    def _reclaim(self, tenant: _Tenant, wanted: int, held: Callable[[_Tenant], int], total: int) -> bool:
        active = [other for other in self._tenants.values() if other.waiting or other.running]
        share = total / sum(other.weight for other in active)  # for each unit of weight
        richest = max(active, key=lambda other: held(other) / other.weight)
        # Whatever its weight, a tenant may run one sequence, as long as that leaves the other one too.
        first = not tenant.running and len(richest.running) > 1
        deserves = first or held(tenant) + wanted <= share * tenant.weight
        if not deserves or held(richest) <= share * richest.weight or richest.running[-1].fresh:
            return False
        self._preempt(richest)
        return True

    def _preempt(self, tenant: _Tenant) -> None:
        sequence = tenant.running[-1]
        tenant.served -= (sequence.remaining - 1) / tenant.weight  # charged at admission, and not run
        self.finish(sequence)
        tenant.waiting.appendleft(sequence)

    def _prompt_chunks(self, tenants: list[_Tenant], budget: int) -> list[Chunk]:
        """The budget is split by weight. Tenants that need least go first, and leave the rest to the others."""
        chunks = []
        reading = sorted(
            (tenant for tenant in tenants if tenant.backlog()), key=lambda t: t.backlog() / t.weight
        )
        for position, tenant in enumerate(reading):
            allowance = max(
                1, int(budget * tenant.weight / sum(other.weight for other in reading[position:]))
            )
            for sequence in tenant.running:
                if sequence.remaining > 1 and allowance:
                    chunks.append(Chunk(sequence, min(sequence.remaining, allowance)))
                    allowance -= chunks[-1].tokens
                    budget -= chunks[-1].tokens
        return chunks


class PaddedScheduler(PagedScheduler):
    """For padded trunks, which take a prompt whole and keep their own keys and values. Pages only count them."""

    def advance(self, chunk: Chunk) -> None:
        chunk.sequence.computed += chunk.tokens
        chunk.sequence.fresh = False

    def _pages_needed(self, sequence: Sequence) -> int:
        return min(self.pool.pages_for(len(sequence.ids) * sequence.width), self.pool.size)

    def _admit(self, tenant: _Tenant) -> bool:
        backlog = sum(other.backlog() for other in self._tenants.values())
        return backlog < self._step_tokens and super()._admit(tenant)

    def _prompt_chunks(self, tenants: list[_Tenant], budget: int) -> list[Chunk]:
        return [Chunk(s, s.remaining) for tenant in tenants for s in tenant.running if s.remaining > 1]
