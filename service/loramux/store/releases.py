"""Changes to an adapter: its versions, and the rule that shares traffic among them."""

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from loramux.config import TenantDefaults
from loramux.errors import InvalidInput, NotFound, QuotaFull, StaleRevision, VersionInUse
from loramux.jobs import AdapterReport, BaseInfo
from loramux.store import blob_lifecycle, rows, schema, traffic_rules
from loramux.store.records import Adapter, Evaluation, Guard, Shadow, Version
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
class Uploaded:
    version: Version  # its notices include any about this upload's traffic
    created: bool  # False when the adapter already had a version with this content
    traffic: dict[int, int]


class AdapterEditor:
    """Changes one adapter within a transaction. An adapter exists while it has versions."""

    def __init__(
        self, transaction: Transaction, tenant_id: str, name: str, if_match: int | None = None
    ) -> None:
        self._transaction = transaction
        self._execute = transaction.connection.execute
        self._tenant = transaction.tenant_row(tenant_id)
        self._name, self._if_match = name, if_match
        self._own = {"tenant_id": tenant_id, "name": name}
        self._row = self._execute(schema.adapters.select().filter_by(**self._own)).first()
        self._version_rows = {row.version: row for row in self._read_versions()}
        found = rows.adapter(self._row, self._version_rows.values()) if self._row else None
        self._versions = found.versions if found else {}
        self._rules = [rows.rule(rule) for rule in self._row.rules] if self._row else []
        self._shadow, self._guard = (found.shadow, found.guard) if found else (None, None)
        self._gate = found.gate if found else None
        if found and self._versions:
            check_revision(name, found, if_match)

    def add(
        self,
        base: str,
        candidate: Candidate,
        activate: bool | None,
        defaults: TenantDefaults,
        mends: bool = False,
    ) -> Uploaded:
        """`mends` says that these files were missing from the blob store."""
        if not self._versions:
            check_revision(self._name, None, self._if_match)
        blob_lifecycle.claim(self._transaction, candidate.blob_id, candidate.digest)
        content = (base, candidate.info.fingerprint, candidate.digest)
        same = [
            row
            for row in self._version_rows.values()
            if (row.base, row.base_fingerprint, row.digest) == content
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
            if not self._versions:
                values["created_at"] = time.time()
            self._insert_version(number, base, candidate)

        before, notice, scoring = self._traffic, None, False
        if same and mends and activate is None:
            notice = traffic_rules.held_back("This mended a missing version")
        elif self._gate and number not in before:
            scoring, notice = True, "It is being scored on the gate, and has no traffic meanwhile."
            self._start_scoring(number, activate, time.time())
        else:
            notice = self._release(number, activate)
            self._keep_scored_versions_off(before)
        if scoring or self._traffic != before or not same:
            action, origin = (
                ("blend", {"sources": candidate.sources}) if candidate.sources else ("upload", {})
            )
            self._save(action, {"version": number, "digest": candidate.digest, **origin}, **values)
        version = self._versions[number]
        notices = (*version.notices, notice) if notice else version.notices
        return Uploaded(dataclasses.replace(version, notices=notices), not same, self._traffic)

    def set_traffic(
        self,
        weights: dict[int, int] | None,
        shadow: Shadow | None = None,
        guard: Guard | None = None,
        force: bool = False,
    ) -> Adapter:
        """Replaces the weights, the shadow and the guard. `weights` of None stay as they are."""
        weights = self._traffic if weights is None else weights
        self._require(*weights, *([shadow.version] if shadow else ()))
        rule = {number: weight for number, weight in sorted(weights.items()) if weight}
        if not force:
            traffic_rules.check_change(self._versions, self._traffic, rule)
        if shadow and set(rule) <= {shadow.version}:
            raise InvalidInput(
                f"`{self._name}@{shadow.version}` can be a shadow only while another has traffic."
            )
        before = self._traffic, self._shadow, self._guard
        self._push(rule)
        self._keep_scored_versions_off(before[0])
        if guard:
            guard = traffic_rules.aim_guard(guard, self._rules, self._versions)
            # The same guard on the same weights keeps its counts.
            if self._guard is None or self._guard != dataclasses.replace(guard, id=self._guard.id):
                self._guard = dataclasses.replace(guard, id=self._transaction.revision)
        else:
            self._guard = None
        self._shadow = shadow
        if before != (self._traffic, self._shadow, self._guard):
            detail = {"shadow": _stored(shadow), "guard": _stored(guard), "forced": force}
            if guard:
                del detail["guard"]["id"]  # The catalog's revision would reveal other tenants' activity.
            self._save("set_traffic", {name: value for name, value in detail.items() if value})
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
        before = self._rules.pop()
        self._end_watching()
        self._keep_scored_versions_off(before)
        self._save("rollback", {})
        return self._read()

    def trip_guard(self, guard_id: int, reason: str, measured: dict[str, float]) -> bool:
        """Take the canary out of the traffic. False if that guard is gone, as when another gateway was first."""
        guard, before = self._guard, self._traffic
        if guard is None or guard.id != guard_id:
            return False
        while guard.version in self._traffic:  # So that a further rollback does not bring it back.
            self._rules.pop()
        self._push(guard.restores)
        self._end_watching()
        self._keep_scored_versions_off(before)
        self._save("rollback", {"version": guard.version, "reason": reason, "measured": measured})
        return True

    def delete_version(self, number: int) -> None:
        self._require(number)
        model = f"`{self._name}@{number}`"
        if number in self._traffic:
            raise VersionInUse(
                f"{model} has {self._traffic[number]}% of the traffic. "
                "Move its traffic first, or delete the whole adapter."
            )
        if self._shadow and number == self._shadow.version:
            raise VersionInUse(f"{model} is the shadow. Set the traffic without it first.")
        if self._guard and number in self._guard.restores:
            raise VersionInUse(
                f"The guard would roll back to {model}. Set the traffic without a guard first."
            )
        self._transaction.retire_blobs([self._version_rows[number].blob_id])
        self._execute(schema.versions.delete().filter_by(**self._own, version=number))
        if len(self._versions) == 1:
            self._erase_gate()
        self._save("delete_version", {"version": number})

    def delete(self) -> None:
        self._require()
        self._transaction.retire_blobs(sa.select(schema.versions.c.blob_id).filter_by(**self._own))
        self._execute(schema.versions.delete().filter_by(**self._own))
        self._rules, self._shadow, self._guard = [], None, None
        self._erase_gate()
        self._save("delete_adapter", {"versions": sorted(self._versions)})

    @property
    def _traffic(self) -> dict[int, int]:
        return self._rules[-1] if self._rules else {}

    def _release(self, number: int, activate: bool | None) -> str | None:
        """Give an uploaded version all the traffic, or say why it gets none."""
        if activate is None and self._traffic != {number: 100}:
            version = self._versions[number]
            cause = traffic_rules.objection(version, self._versions, self._traffic)
            if cause is None and self._was_rolled_back(version):
                cause = f"`{self._name}@{number}` was rolled back"
            if cause:
                return traffic_rules.held_back(cause)
        if activate is not False:
            self._push({number: 100})
        return None

    def _was_rolled_back(self, version: Version) -> bool:
        """Whether a rollback is what last took its traffic away."""
        history = schema.history.c
        lines = sa.select(history.action, history.detail).filter_by(
            tenant_id=self._tenant.id, adapter=self._name
        )
        since_upload = lines.where(history.at >= version.created_at.timestamp()).order_by(history.id.desc())
        later = None
        for action, detail in self._execute(since_upload).all():
            if str(version.version) in detail["traffic"]:
                return later == "rollback"
            later = action
        return False

    def _push(self, rule: dict[int, int]) -> None:
        if rule != self._traffic:
            self._rules = [*self._rules, rule][-MAX_RULES:]
            self._end_watching()

    def _end_watching(self) -> None:
        """New weights end the guard. They end the shadow if it no longer has another version to follow."""
        self._guard = None
        if self._shadow and set(self._traffic) <= {self._shadow.version}:
            self._shadow = None

    def _start_scoring(self, number: int, activate: bool | None, started_at: float) -> None:
        assert self._gate is not None
        gate = self._gate
        self._set_evaluation(
            number, Evaluation("running", gate.metric, gate.example_count, started_at, activate)
        )

    def _keep_scored_versions_off(self, before: dict[int, int]) -> None:
        """If the traffic has just moved, an earlier upload that later passes its gate must not undo that."""
        for number, version in self._versions.items() if self._traffic != before else ():
            if version.evaluation and version.evaluation.state == "running":
                reason = "The traffic was changed while it was being scored, and was left as it is."
                self._set_evaluation(
                    number, dataclasses.replace(version.evaluation, activate=False, reason=reason)
                )

    def _set_evaluation(self, number: int, evaluation: Evaluation | None) -> None:
        self._versions[number] = dataclasses.replace(self._versions[number], evaluation=evaluation)
        update = schema.versions.update().filter_by(**self._own, version=number)
        self._execute(update.values(evaluation=_stored(evaluation)))

    def _erase_gate(self) -> None:
        self._gate = None
        self._execute(schema.gates.delete().filter_by(**self._own))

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
        inserted = self._execute(schema.versions.insert().returning(schema.versions), self._own | version)
        self._versions[number] = rows.version(inserted.one())

    def _save(self, action: str, detail: dict[str, Any], **values: Any) -> None:
        revision = self._transaction.record(
            self._tenant.id, action, self._name, **detail, traffic=self._traffic
        )
        values |= {"rules": self._rules, "revision": revision, "stamp": self._transaction.revision}
        values |= {
            "shadow": _stored(self._shadow),
            "guard": _stored(self._guard),
            "gate": _stored(self._gate),
        }
        if self._row is None:
            self._execute(schema.adapters.insert(), self._own | values)
        else:
            self._execute(schema.adapters.update().filter_by(**self._own).values(values))

    def _read_versions(self) -> sa.Result:
        return self._execute(schema.versions.select().filter_by(**self._own))

    def _read(self) -> Adapter:
        row = self._execute(schema.adapters.select().filter_by(**self._own)).one()
        return rows.adapter(row, self._read_versions())


def check_revision(name: str, adapter: Adapter | None, if_match: int | None) -> None:
    """An adapter that does not exist is at revision 0."""
    revision = adapter.revision if adapter else 0
    if if_match not in (None, revision):
        raise StaleRevision(
            f"`{name}` has changed: it is at revision {revision}, not {if_match}. Read it again before changing it."
        )


def _stored(record: Any) -> Any:
    return record and dataclasses.asdict(record)
