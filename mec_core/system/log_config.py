"""Logging to standard error: plain text on a terminal and in the journal, otherwise JSON lines."""

import json
import os
import re
import sys
from contextlib import suppress

import structlog
from structlog.typing import EventDict, Processor

_SYSLOG_PRIORITY_BY_LEVEL = {"error": 3, "warning": 4}
_SYSLOG_INFO_PRIORITY = 6
_UNQUOTED_VALUE = re.compile(r"[\w.:/@*\[\]-]+")


class _BestEffortLogger(structlog.WriteLogger):
    """Ignores write errors, so that logging to a full disk does not stop the program."""

    def msg(self, message: str) -> None:
        with suppress(OSError):
            super().msg(message)

    info = warning = error = exception = msg


def _is_stderr_journal() -> bool:
    """Compare JOURNAL_STREAM with standard error, since child processes inherit the variable."""
    if not (journal_stream := os.environ.get("JOURNAL_STREAM")):
        return False
    stderr_stat = os.fstat(sys.stderr.fileno())
    return journal_stream == f"{stderr_stat.st_dev}:{stderr_stat.st_ino}"


def _render_for_journal(_logger: object, _method_name: str, event: EventDict) -> str:
    """Prefix each line with its syslog priority. The journal adds the timestamp."""
    priority = _SYSLOG_PRIORITY_BY_LEVEL.get(event.pop("level"), _SYSLOG_INFO_PRIORITY)
    traceback = event.pop("exception", "")
    fields = [event.pop("event")]
    for key, value in event.items():
        if value not in (None, "", [], {}):
            text = str(value)
            if not _UNQUOTED_VALUE.fullmatch(text):
                text = json.dumps(text, ensure_ascii=False)
            fields.append(f"{key}={text}")
    return "\n".join(f"<{priority}>{line}" for line in [" ".join(fields), *traceback.splitlines()])


def configure_logging() -> None:
    renderers: list[Processor]
    if sys.stderr.isatty():
        console = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        renderers = [structlog.processors.TimeStamper("%H:%M:%S", utc=False), console]
    elif _is_stderr_journal():
        renderers = [structlog.processors.format_exc_info, _render_for_journal]
    else:
        renderers = [
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    structlog.configure(
        processors=[structlog.processors.add_log_level, *renderers],
        logger_factory=lambda *_: _BestEffortLogger(sys.stderr),
        cache_logger_on_first_use=True,
    )
