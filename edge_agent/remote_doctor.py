"""The board's checks as `mecfl doctor DEVICE` reports them, without any value from its data.

Usage: python -m edge_agent.remote_doctor STATE_DIRECTORY [SERVER_ADDRESS ...]
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from edge_agent.doctor import build_checks
from edge_agent.state_directory import AgentStateDirectory
from mec_core.diagnostics import DiagnosticCheck, run_check

# The checks that never read the data. Any other check's detail can quote a cell, a file name or an
# example count, so only its result leaves the board.
SHAREABLE_CHECKS = frozenset(
    {
        "certificate",
        "clock",
        "disk",
        "multicast",
        "onnxruntime",
        "policy",
        "server",
        "throttling",
        "torch",
    }
)
WITHHELD_DETAIL = "the detail stays on the board; run `edge-agent doctor` there"


def run_redacted_checks(checks: Mapping[str, DiagnosticCheck]) -> list[dict[str, str]]:
    """Return the name, result and detail of each check, as far as they may leave the board."""
    findings = []
    for name, check in checks.items():
        try:
            result, detail = run_check(check)
        except Exception:  # an unexpected error's message can quote the data too
            result, detail = "failed", WITHHELD_DETAIL
        if name not in SHAREABLE_CHECKS:
            detail = "no problem found" if result == "ok" else WITHHELD_DETAIL
        findings.append({"check": name, "result": result, "detail": detail})
    return findings


def main() -> None:
    checks = build_checks(AgentStateDirectory(Path(sys.argv[1])), sys.argv[2:])
    findings = run_redacted_checks(checks)
    print(f"\n{json.dumps(findings)}")  # the caller sends only this last line


if __name__ == "__main__":
    main()
