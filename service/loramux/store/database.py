"""Connections, transactions and migrations, alike on SQLite and PostgreSQL."""

import contextlib
import fcntl
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from loramux.errors import StartupError, Unavailable
from loramux.store.schema import SCHEMA_VERSION

log = logging.getLogger(__name__)

_MIGRATION_LOCK = 0x6C6F72616D7578  # any number, as long as every release uses the same
_WAIT_SECONDS = 5


class Database:
    """Safe to share between threads. Any failure to reach or write it is raised as `Unavailable`."""

    def __init__(self, url: str, read_only: bool = False) -> None:
        """Connect and bring the schema up to date, or with `read_only` only look at it. Raises `StartupError`."""
        self._url = _parse(url)
        self._sqlite = self._url.get_backend_name() == "sqlite"
        self._engine = _sqlite_engine(self._url, read_only) if self._sqlite else _postgres_engine(self._url)
        self.exists = True  # It has the catalog's tables.
        try:
            if read_only:
                self.exists = self._inspect()
            else:
                self._migrate()
        except (SQLAlchemyError, OSError) as error:
            self.close()
            raise StartupError(f"Cannot open the database {self._shown_url}: {_reason(error)}") from None
        except StartupError:
            self.close()
            raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A transaction in which every query sees the same moment."""
        with _as_unavailable(), self._engine.connect() as connection:
            connection.exec_driver_sql(
                "BEGIN" if self._sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            )
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction that is on disk when the block ends."""
        with _as_unavailable(), self._engine.begin() as connection:
            if self._sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    @property
    def _shown_url(self) -> str:
        return self._url.set(query={}).render_as_string(hide_password=True)

    def _migrate(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._sqlite:
                # Changing the journal mode ignores SQLite's busy timeout, so processes queue on a lock file.
                path = Path(self._url.database or "")
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context(open(f"{path}.lock", "w")), fcntl.LOCK_EX)
            connection = stack.enter_context(self._engine.connect())
            if not self._sqlite:
                connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            found = self._known_schema(connection)
            if self._sqlite:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            if found != SCHEMA_VERSION:
                _upgrade(connection)
            connection.commit()

    def _inspect(self) -> bool:
        if self._sqlite and not Path(self._url.database or "").exists():
            return False
        with self._engine.connect() as connection:
            if self._sqlite and (fault := connection.scalar(sa.text("PRAGMA integrity_check(1)"))) != "ok":
                raise StartupError(f"The database {self._shown_url} is damaged: {' '.join(fault.split())}")
            return self._known_schema(connection) is not None

    def _known_schema(self, connection: sa.Connection) -> str | None:
        found = _schema_version(connection)
        if found is not None and found > SCHEMA_VERSION:
            raise StartupError(
                f"The database {self._shown_url} has schema {found}, from a newer loramux, and this one "
                f"knows up to {SCHEMA_VERSION}. It is untouched. Upgrade loramux, or restore a backup."
            )
        return found


def _parse(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise StartupError("`store.database` must look like postgresql://USER@HOST/NAME or sqlite:///PATH.")


def _sqlite_engine(url: sa.URL, read_only: bool) -> sa.Engine:
    if read_only:
        path = Path(url.database or "").absolute()
        # Even a reader makes a log and its index beside the file, unless told that nobody is writing.
        mode = {"mode": "ro"} if Path(f"{path}-wal").exists() else {"immutable": "1"}
        url = url.set(database=path.as_uri(), query={"uri": "true", **mode})
    # With no isolation level the driver opens no transactions, which leaves the kind of BEGIN to us.
    arguments = {"timeout": _WAIT_SECONDS, "isolation_level": None}
    engine = sa.create_engine(url, connect_args=arguments, hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _postgres_engine(url: sa.URL) -> sa.Engine:
    # A gateway that freezes in a transaction holds the catalog's lock, so the server ends idle transactions.
    defaults = {
        "connect_timeout": _WAIT_SECONDS,
        "tcp_user_timeout": _WAIT_SECONDS * 1000,
        "keepalives_idle": _WAIT_SECONDS,
        "keepalives_interval": 1,
        "options": "-c statement_timeout=30s -c idle_in_transaction_session_timeout=30s",
    }
    arguments = {name: value for name, value in defaults.items() if name not in url.query}
    try:
        return sa.create_engine(url, connect_args=arguments, pool_pre_ping=True, hide_parameters=True)
    except ImportError:
        raise StartupError("PostgreSQL needs an extra: pip install 'loramux[postgres]'.") from None


def _schema_version(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(sa.text("SELECT version_num FROM alembic_version"))


def _upgrade(connection: sa.Connection) -> None:
    from alembic import command, config  # Slow to import, and most starts have nothing to migrate.

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "loramux.store:migrations")
    command.upgrade(settings, SCHEMA_VERSION)


def _reason(error: Exception) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except (sa.exc.IntegrityError, sa.exc.DataError):
        raise  # A bug in the query, so a retry would not help.
    except (DBAPIError, sa.exc.TimeoutError) as error:
        log.warning("database_failed", extra={"reason": _reason(error)})
        raise Unavailable(
            "The catalog's database cannot be reached or written. Try again shortly."
        ) from error
