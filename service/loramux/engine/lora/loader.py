"""Adapters from files: the trial load at upload, and the load that serves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from loramux import tasks
from loramux.adapters.adapter import Adapter
from loramux.adapters.blend.write import write_blend
from loramux.adapters.load import load_adapter
from loramux.adapters.save import save_adapter
from loramux.adapters.tokenizer import try_template
from loramux.engine.attention.pages import Owner
from loramux.engine.lora.table import FlatAdapter, flatten
from loramux.engine.models.base import Base
from loramux.engine.parallel.group import Group
from loramux.engine.parallel.shards import shard_adapter
from loramux.engine.planning import Planner
from loramux.errors import InvalidAdapter
from loramux.jobs import AdapterReport

# Given a tenant and a digest, yields a temporary folder of that adapter's files.
Fetch = Callable[[str, str], AbstractContextManager[Path]]


class AdapterLoader:
    def __init__(self, base: Base, planner: Planner, fetch: Fetch, max_rank: int, max_bytes: int) -> None:
        self._base, self._planner, self._fetch = base, planner, fetch
        self._max_rank, self._max_bytes = max_rank, max_bytes

    def load(self, owner: Owner) -> FlatAdapter:
        """Into host memory."""
        tenant, digest = owner
        assert digest is not None
        with self._fetch(tenant, digest) as folder:
            adapter = load_adapter(folder, self._base.blueprint, self._max_rank).adapter
            return self._flatten(adapter, pinned=self._base.backend.on_gpu)

    def admit(
        self, source: Path, destination: Path, task: str | None, labels: Sequence[str] | None
    ) -> AdapterReport:
        loaded = load_adapter(source, self._base.blueprint, self._max_rank, task, labels)
        traits = self._flatten(loaded.adapter, pinned=False).spec.traits
        model = self._planner.model(traits)
        served = tasks.served_by(model)
        if task and task not in served:
            raise InvalidAdapter(
                f"`task` is {task[:80]!r}, but the adapter serves {', '.join(served) or 'no task'}."
            )
        if not served:
            raise InvalidAdapter(f"The adapter has no head, and neither has {self._base.blueprint.name}.")
        if traits.vocabulary:
            try_template(traits.vocabulary)
        save_adapter(loaded, source, destination)
        longest = model.embedding_window or model.window
        return AdapterReport(loaded.method, served, traits.labels, tuple(loaded.notices), longest)

    def blend(self, sources: Mapping[str, tuple[Path, float]], destination: Path) -> list[str]:
        return write_blend(sources, self._base.blueprint, self._max_rank, destination)

    def _flatten(self, adapter: Adapter, pinned: bool) -> FlatAdapter:
        """For a split base, the buffer has every worker's shard, end to end."""
        rows, backend = self._base.backbone.context.table_rows, self._base.backend
        if (workers := backend.group.size) == 1:
            flat = flatten(adapter, rows, backend.dtype, pinned)
        else:
            shards = [shard_adapter(adapter, Group(rank, workers)) for rank in range(workers)]
            flats = [flatten(shard, rows, backend.dtype, pinned=False) for shard in shards]
            buffer = torch.empty(workers * flats[0].spec.nbytes, dtype=torch.uint8, pin_memory=pinned)
            flat = FlatAdapter(flats[0].spec, torch.cat([one.buffer for one in flats], out=buffer))
        if (needed := flat.spec.nbytes) > self._max_bytes:
            raise InvalidAdapter(
                f"The adapter needs {needed} bytes of memory, and this base's adapter cache holds {self._max_bytes}."
            )
        return flat
