"""Changes to an adapter: its versions, and the rule that shares traffic among them."""

import time
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from loramux.config import TenantDefaults
from loramux.errors import InvalidInput, NotFound, QuotaFull, StaleRevision, VersionInUse
from loramux.jobs import AdapterReport, BaseInfo
from loramux.store import blob_lifecycle, rows, schema
from loramux.store.records import Adapter, Version
from loramux.store.transaction import Transaction

MAX_RULES = 32  # how far back `rollback` can go


@dataclass(frozen=True, slots=True)
class Candidate:
    """An upload that has passed its trial load, and whose blob is stored."""

    blob_id: str
    digest: str
    size_bytes: int
    report: AdapterReport
    info: BaseInfo  # of the replica that loaded it
    sources: dict[str, float] = field(default_factory=dict)  # of a blend


@dataclass(frozen=True, slots=True)
class Added:
    version: Version
    created: bool
    held_back: bool  # traffic was left as it is, because it is split or the upload only mended a version


class AdapterEditor:
    """Changes one adapter within a transaction. An adapter exists while it has versions."""

    def __init__(
        self, transaction: Transaction, tenant_id: str, name: str, if_match: int | None = None
    ) -> None:
        self._transaction = transaction
        self._execute = transaction.connection.execute
        self._tenant = transaction.tenant_row(tenant_id)
        self._name = name
        self._own = {"tenant_id": tenant_id, "name": name}
        self._row = self._execute(schema.adapters.select().filter_by(**self._own)).first()
        self._versions = self._read_versions()
        self._rules = [rows.rule(rule) for rule in self._row.rules] if self._row else []
        if if_match is not None and self._versions and self._row and self._row.revision != if_match:
            raise StaleRevision(
                f"`{name}` has changed: it is at revision {self._row.revision}, not {if_match}. "
                "Read it again before changing it."
            )

    def add(
        self,
        base: str,
        candidate: Candidate,
        activate: bool | None,
        defaults: TenantDefaults,
        mends: bool = False,
    ) -> Added:
        """`mends` says that these files were missing from the blob store."""
        blob_lifecycle.claim(self._transaction, candidate.blob_id, candidate.digest)
        content = (base, candidate.info.fingerprint, candidate.digest)
        same = [
            row for row in self._versions.values() if (row.base, row.base_fingerprint, row.digest) == content
        ]
        values: dict[str, Any] = {}
        if same:
            # Keep the new copy rather than the old, so that uploading again mends a damaged blob.
            number = same[0].version
            self._transaction.retire_blobs([same[0].blob_id])
            mend = schema.versions.update().filter_by(**self._own, version=number)
            self._execute(mend.values(blob_id=candidate.blob_id))
        else:
            self._check_quotas(candidate.size_bytes, defaults)
            number = values["last_version"] = (self._row.last_version if self._row else 0) + 1
            self._insert_version(number, base, candidate)
            if not self._versions:
                values["created_at"] = time.time()

        held_back = activate is None and (len(self._traffic) > 1 or (mends and bool(same)))
        moved = activate is not False and not held_back and self._push({number: 100})
        if moved or not same:
            action, origin = (
                ("blend", {"sources": candidate.sources}) if candidate.sources else ("upload", {})
            )
            self._save(action, {"version": number, "digest": candidate.digest, **origin}, **values)
        return Added(rows.version(self._read_versions()[number]), not same, held_back)

    def set_traffic(self, weights: dict[int, int]) -> Adapter:
        self._require(*weights)
        if self._push({number: weight for number, weight in sorted(weights.items()) if weight}):
            self._save("set_traffic", {})
        return self._read()

    def rollback(self) -> Adapter:
        self._require()
        if len(self._rules) < 2:
            raise InvalidInput(f"`{self._name}` has no earlier traffic rule to roll back to.")
        if gone := self._rules[-2].keys() - self._versions.keys():
            raise InvalidInput(
                f"The earlier traffic rule of `{self._name}` names version {min(gone)}, which has been "
                "deleted. Set the traffic instead."
            )
        self._rules.pop()
        self._save("rollback", {})
        return self._read()

    def delete_version(self, number: int) -> None:
        self._require(number)
        if number in self._traffic:
            raise VersionInUse(
                f"`{self._name}@{number}` has {self._traffic[number]}% of the traffic. "
                "Move its traffic first, or delete the whole adapter."
            )
        self._transaction.retire_blobs([self._versions[number].blob_id])
        self._execute(schema.versions.delete().filter_by(**self._own, version=number))
        self._save("delete_version", {"version": number})

    def delete(self) -> None:
        self._require()
        self._transaction.retire_blobs(sa.select(schema.versions.c.blob_id).filter_by(**self._own))
        self._execute(schema.versions.delete().filter_by(**self._own))
        self._rules = []
        self._save("delete_adapter", {"versions": sorted(self._versions)})

    @property
    def _traffic(self) -> dict[int, int]:
        return self._rules[-1] if self._rules else {}

    def _push(self, rule: dict[int, int]) -> bool:
        """Make this the current rule, and say whether that changed anything."""
        if rule == self._traffic:
            return False
        self._rules = [*self._rules, rule][-MAX_RULES:]
        return True

    def _require(self, *numbers: int) -> None:
        if not self._versions:
            raise NotFound(f"There is no adapter `{self._name}`.")
        for number in numbers:
            if number not in self._versions:
                raise NotFound(f"`{self._name}` has no version {number}.")

    def _check_quotas(self, size_bytes: int, defaults: TenantDefaults) -> None:
        table = schema.versions
        usage = sa.select(sa.func.count(table.c.name.distinct()), sa.func.sum(table.c.size_bytes))
        limits = defaults.model_dump() | {
            name: value for name, value in self._tenant.limits.items() if value is not None
        }
        max_adapters, max_bytes = limits["max_adapters"], limits["max_storage_bytes"]
        if max_adapters is None and max_bytes is None:
            return
        count, stored = self._execute(usage.where(table.c.tenant_id == self._tenant.id)).one()
        if max_adapters is not None and not self._versions and count >= max_adapters:
            raise QuotaFull(
                f"The tenant has {count} adapters, and `max_adapters` is {max_adapters}. Delete one first."
            )
        if max_bytes is not None and (stored or 0) + size_bytes > max_bytes:
            raise QuotaFull(
                f"The tenant stores {stored or 0} bytes, this version needs {size_bytes}, and "
                f"`max_storage_bytes` is {max_bytes}. Delete a version first."
            )

    def _insert_version(self, number: int, base: str, candidate: Candidate) -> None:
        version = {
            "version": number,
            "base": base,
            "base_model": candidate.info.model,
            "base_fingerprint": candidate.info.fingerprint,
            "digest": candidate.digest,
            "size_bytes": candidate.size_bytes,
            "blob_id": candidate.blob_id,
            "method": candidate.report.method,
            "tasks": candidate.report.tasks,
            "labels": candidate.report.labels,
            "notices": candidate.report.notices,
            "created_at": time.time(),
            "max_model_len": candidate.report.max_model_len,
            "sources": candidate.sources,
        }
        self._execute(schema.versions.insert(), self._own | version)

    def _save(self, action: str, detail: dict[str, Any], **values: Any) -> None:
        revision = self._transaction.record(
            self._tenant.id, action, self._name, **detail, traffic=self._traffic
        )
        values |= {"rules": self._rules, "revision": revision, "stamp": self._transaction.revision}
        if self._row is None:
            self._execute(schema.adapters.insert(), self._own | values)
        else:
            self._execute(schema.adapters.update().filter_by(**self._own).values(values))

    def _read_versions(self) -> dict[int, sa.Row]:
        return {row.version: row for row in self._execute(schema.versions.select().filter_by(**self._own))}

    def _read(self) -> Adapter:
        row = self._execute(schema.adapters.select().filter_by(**self._own)).one()
        return rows.adapter(row, self._versions.values())
