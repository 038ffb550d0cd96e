"""Runs the server on this machine: checks what it can, starts Ray in a child, and relays its logs."""

import contextlib
import json
import multiprocessing
import os
import queue
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

from loramux import logs
from loramux.config import LISTENER_VARIABLES, Config
from loramux.errors import LoramuxError, StartupError
from loramux.logs import LOG_PIPE_VARIABLE, lifecycle
from loramux.serving import DEFAULT_ENGINE, private_ray
from loramux.serving.sockets import check_listeners

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RELOADED = ("bases", "quantization", "examples")
_SHUTDOWN_SECONDS = 30  # beyond the drain

# Hears how the start is going: an event's name and its fields. The last is "ready".
Progress = Callable[[str, dict[str, Any]], None]


class _Stopped(BaseException):
    """A signal came while there was nothing to drain, or came twice."""


def run(config: Config, read_config: Callable[[], Config], engine: str, progress: Progress) -> None:
    """Serve until a signal comes, then drain. Raises `StartupError`. No process is left, however it ends."""
    check_listeners(config)
    logs.configure("info")
    reloads = _catch_hangups()
    with contextlib.suppress(_Stopped), _Child() as child:
        _on_stop_signal(_stop_now)
        progress("starting", {})
        child.deploy(_prepare(config, engine, progress), engine)  # Ray starts meanwhile.
        _follow_start(child, progress)
        arguments = reloads, config, read_config, engine, child
        threading.Thread(target=_reload, args=arguments, daemon=True).start()
        _on_stop_signal(lambda: child.stop(config.drain_seconds + _SHUTDOWN_SECONDS))
        for line in child.lines():
            _relay(line)
        if child.stop_by is None:
            child.fail("Ray stopped unexpectedly.")


def _catch_hangups() -> "queue.SimpleQueue[None]":
    """SIGHUP asks for a reload, unless it means that the terminal has closed."""
    reloads: queue.SimpleQueue[None] = queue.SimpleQueue()
    terminals = [stream for stream in range(3) if os.isatty(stream)]

    def on_hangup(*_: object) -> None:
        if all(map(os.isatty, terminals)):
            reloads.put(None)
        else:
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGHUP, on_hangup)
    return reloads


def _reload(
    asked: "queue.SimpleQueue[None]",
    first: Config,
    read_config: Callable[[], Config],
    engine: str,
    child: "_Child",
) -> None:
    while True:
        asked.get()
        try:
            config = read_config()
            if fixed := [
                f"`{name}`"
                for name, value in config
                if name not in _RELOADED and value != getattr(first, name)
            ]:
                raise StartupError(f"A reload changes only the bases. Restart to change {', '.join(fixed)}.")
            child.deploy(_prepare(config, engine, lambda event, fields: None), engine)
        except LoramuxError as error:
            lifecycle.error("reload_failed", extra={"reason": str(error)})
        except Exception:
            lifecycle.exception("reload_failed")


def _prepare(config: Config, engine: str, progress: Progress) -> Config:
    """Open the store and fetch the bases here, where a failure is quick and a download shows its progress."""
    from loramux.engine.models.checkpoint import locate
    from loramux.serving.pinning import pinned_revision
    from loramux.store.adapter_store import open_adapter_store
    from loramux.store.catalog import open_catalog

    open_adapter_store(config).close()
    open_catalog(config).close()
    bases = {}
    for name, base in config.bases.items():
        progress("fetching", {"base": name, "model": base.model})
        try:
            revision = pinned_revision(config, name)
            if engine == DEFAULT_ENGINE:
                locate(base.model, revision)
        except StartupError as error:
            raise StartupError(f"Base `{name}`: {error}") from None
        bases[name] = base.model_copy(update={"revision": revision})
    progress("loading", {})
    return config.model_copy(update={"bases": bases})


def _follow_start(child: "_Child", progress: Progress) -> None:
    for line in child.lines():
        try:
            record = json.loads(line)
        except ValueError:  # Two very long lines were written at once.
            record = {}
        if record.get("logger") != lifecycle.name:
            if record.get("level") != "info":
                _relay(line)
        elif record["event"] == "start_failed":
            if "stack" in record:
                child.fail(record["reason"])
            raise StartupError(record["reason"])
        else:
            progress(record["event"], record)
            if record["event"] == "ready":
                return
    child.fail("Ray could not start.")


def _relay(line: bytes) -> None:
    with contextlib.suppress(OSError):  # A closed terminal is no reason to stop serving.
        sys.stderr.buffer.write(line + b"\n")
        sys.stderr.buffer.flush()


def _stop_now() -> NoReturn:
    raise _Stopped


def _on_stop_signal(action: Callable[[], None]) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: action())


class _Child:
    """The driver, and every process that it starts."""

    def __init__(self) -> None:
        self.stop_by: float | None = None
        self._keep_folder = False
        self._folder = private_ray.make_folder()
        os.mkfifo(self._folder / "log")
        self._pipe = os.open(
            self._folder / "log", os.O_RDWR
        )  # Also for writing, so that it never reads as ended.
        self._unread = b""
        # Settings are already merged, and must not be read again from variables that flags have beaten.
        variables = {
            name: value
            for name, value in private_ray.environment(self._folder).items()
            if name not in LISTENER_VARIABLES
        }
        reader, self._settings = multiprocessing.Pipe(duplex=False)
        with reader, (self._folder / "driver.log").open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "loramux.serving.driver"],
                env=variables | {LOG_PIPE_VARIABLE: str(self._folder / "log")},
                stdin=reader.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self) -> "_Child":
        return self

    def __exit__(self, *_: object) -> None:
        _on_stop_signal(lambda: None)
        give_up_at = time.monotonic() + 10
        while (left := _session_members(self._process.pid)) and time.monotonic() < give_up_at:
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.02)
        self._process.wait()
        os.close(self._pipe)
        if not self._keep_folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def deploy(self, config: Config, engine: str) -> None:
        # Only Ray's own processes need the private home. Replicas need the user's caches and credentials.
        with contextlib.suppress(OSError):  # The driver has ended, and `lines` will too.
            self._settings.send((config, engine, {"HOME": str(Path.home())}))

    def stop(self, seconds: float) -> None:
        if self.stop_by is not None:
            # `timeout` and `make` repeat a signal that the whole group has just had. A repeat is ignored.
            if self.stop_by - time.monotonic() < seconds - 1:
                raise _Stopped
            return
        self.stop_by = time.monotonic() + seconds
        self._settings.close()

    def fail(self, reason: str) -> NoReturn:
        self._keep_folder = True
        raise StartupError(f"{reason} (Logs are in {self._folder}.)")

    def lines(self) -> Iterator[bytes]:
        """Log lines, until the driver has ended or its time to stop has passed."""
        while self.stop_by is None or time.monotonic() < self.stop_by:
            line, whole, rest = self._unread.partition(b"\n")
            if whole:
                self._unread = rest
                yield line
            elif select.select([self._pipe], [], [], 0.25)[0]:
                self._unread += os.read(self._pipe, 1 << 16)
            elif self._process.poll() is not None:
                return


def _session_members(session: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members
