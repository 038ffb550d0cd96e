"""The id that ties a response to its lines in the log."""

import os
import re

_FIT_FOR_LOGS = re.compile("[!-~]{1,128}")


def choose_request_id(offered: str | None) -> str:
    """The caller's own, if it is short, printable ASCII without spaces; otherwise a new one."""
    return offered if offered and _FIT_FOR_LOGS.fullmatch(offered) else os.urandom(12).hex()
