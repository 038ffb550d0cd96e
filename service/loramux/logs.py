"""Logs as one JSON object a line. They never hold a key or a caller's text.

A record's message is an event's name, and its `extra` gives the fields. An exception is logged by its type
and stack and without its message, which may quote the input that caused it.
"""

import json
import logging
import os
import sys
import time
import traceback
from collections import defaultdict
from datetime import UTC, datetime

# Ray keeps its workers' output in files. The launcher names a pipe here, and copies that to its own stderr.
LOG_PIPE_VARIABLE = "LORAMUX_LOG_PIPE"

# Starting and stopping. Never filtered out by level, because the launcher follows it.
lifecycle = logging.getLogger("loramux.lifecycle")

_MAX_REPEATS_PER_SECOND = 20
_MAX_FRAMES = 12
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName", "color_message"}
_RAY_CONTEXT = {"job_id", "worker_id", "node_id", "actor_id", "task_id", "timestamp_ns", "_ray_timestamp_ns"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            # Other libraries put what they were handling in a message's arguments.
            "event": record.getMessage() if record.name.startswith("loramux") else str(record.msg),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD | _RAY_CONTEXT},
        }
        if record.exc_info and record.exc_info[0]:
            frames = traceback.extract_tb(record.exc_info[2])[-_MAX_FRAMES:]
            line["exception"] = record.exc_info[0].__name__
            line["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        return json.dumps(line, default=repr, separators=(",", ":"))


class Repeats:
    """Keeps a flood of one warning from filling the disk. The next line says how many were skipped."""

    def __init__(self) -> None:
        self._second = self._written = self._skipped = 0

    def allow(self, skipped: int = 0) -> dict[str, int] | None:
        """The fields to add to the line, or None to skip it. `skipped` are those that it already stands for."""
        if self._second != (second := int(time.monotonic())):
            self._second, self._written = second, 0
        if self._written == _MAX_REPEATS_PER_SECOND:
            self._skipped += skipped + 1
            return None
        self._written += 1
        skipped, self._skipped = skipped + self._skipped, 0
        return {"skipped": skipped} if skipped else {}


class RepeatLimit(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._repeats: defaultdict[tuple[str, int], Repeats] = defaultdict(Repeats)  # by place in the code

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        fields = self._repeats[record.pathname, record.lineno].allow(getattr(record, "skipped", 0))
        vars(record).update(fields or {})
        return fields is not None


def configure(level: str) -> None:
    """Send this process's logs, and those of its HTTP and gRPC servers, to the one destination."""
    pipe = os.environ.get(LOG_PIPE_VARIABLE)
    handler = logging.FileHandler(pipe) if pipe else logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    handler.addFilter(RepeatLimit())
    for name, least in (("loramux", level.upper()), ("uvicorn", "ERROR"), ("grpc", "ERROR")):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(least)
        logger.propagate = False
    lifecycle.setLevel(logging.INFO)
