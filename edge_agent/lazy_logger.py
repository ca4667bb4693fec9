"""The worker process's logger. Most workers never log, so structlog is imported on first use."""

from typing import Any


def get_logger() -> Any:
    import structlog

    from mec_core.system.log_config import configure_logging

    if not structlog.is_configured():
        configure_logging()
    return structlog.get_logger()
