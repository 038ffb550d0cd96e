"""Python's cycle collector, tuned for a process that has finished starting."""

import gc


def collect_rarely() -> None:
    """Requests make many short-lived objects and few cycles. With transformers imported, one pass over all that the
    process has loaded would stall it for 0.2 s."""
    gc.freeze()
    gc.set_threshold(20_000)
