"""Adapters from files: the trial load at upload, and the load that serves."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from loramux import tasks
from loramux.adapters.adapter import Adapter
from loramux.adapters.load import load_adapter
from loramux.adapters.save import save_adapter
from loramux.adapters.tokenizer import try_template
from loramux.engine.base import Base
from loramux.engine.pages import Owner
from loramux.engine.planning import Planner
from loramux.errors import InvalidAdapter
from loramux.jobs import AdapterReport

# Given a tenant and a digest, lends a folder of that adapter's files.
Fetch = Callable[[str, str], AbstractContextManager[Path]]


class Library:
    def __init__(self, base: Base, planner: Planner, fetch: Fetch, max_rank: int, max_bytes: int) -> None:
        self._base, self._planner, self._fetch = base, planner, fetch
        self._max_rank, self._max_bytes = max_rank, max_bytes

    def load(self, owner: Owner) -> Adapter:
        tenant, digest = owner
        assert digest is not None
        with self._fetch(tenant, digest) as folder:
            adapter = load_adapter(folder, self._base.blueprint, self._max_rank).adapter
        self._check_fits(adapter)
        backend = self._base.backend
        return adapter.converted(lambda tensor: tensor.to(backend.device, backend.dtype))

    def admit(
        self, source: Path, destination: Path, task: str | None, labels: Sequence[str] | None
    ) -> AdapterReport:
        loaded = load_adapter(source, self._base.blueprint, self._max_rank, task, labels)
        adapter = loaded.adapter
        self._check_fits(adapter)
        served = tasks.served_by(self._planner.model(adapter))
        if task and task not in served:
            raise InvalidAdapter(
                f"`task` is {task[:80]!r}, but the adapter serves {', '.join(served) or 'no task'}."
            )
        if not served:
            raise InvalidAdapter(f"The adapter has no head, and neither has {self._base.blueprint.name}.")
        if adapter.vocabulary:
            try_template(adapter.vocabulary)
        save_adapter(loaded, source, destination)
        return AdapterReport(loaded.method, served, adapter.labels, tuple(loaded.notices))

    def _check_fits(self, adapter: Adapter) -> None:
        needed = adapter.nbytes * self._base.backend.dtype.itemsize // 4
        if needed > self._max_bytes:
            raise InvalidAdapter(
                f"The adapter needs {needed} bytes of memory, and this base's adapter cache holds {self._max_bytes}."
            )
