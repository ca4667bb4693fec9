"""The report format and the host checks that both `doctor` commands use.

A check returns a description of its finding. It raises `CheckWarning` or `MecflError`, with the
cause and the remedy, for a warning or a failure.
"""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from mec_core.errors import MecflError
from mec_core.pki.certificates import get_certificate_subject, load_certificate, load_private_key
from mec_core.pki.identity import Identity
from mec_core.system.process import MAX_ERROR_LENGTH
from mec_core.validation import sanitise_text

DiagnosticCheck = Callable[[], str]

MIN_FREE_BYTES = 50 << 20
LOW_FREE_BYTES = 500 << 20
MAX_CLOCK_OFFSET_SECONDS = 120
CLOCK_REMEDY = "run `sudo timedatectl set-ntp true`, or with no internet `sudo date --set ...`"

_POWER_REMEDY = "use a stronger power supply and a shorter cable"
_COOLING_REMEDY = "add a heat sink or a fan"
# Bit masks of a Raspberry Pi's `get_throttled`. The same bits shifted left by 16 mean "since boot".
_PI_CONDITION_BY_MASK = {
    0b0001: ("under-voltage", _POWER_REMEDY),
    0b1110: ("throttled", _COOLING_REMEDY),
}


class CheckWarning(MecflError):
    """A condition that degrades operation but does not prevent it."""


def run_checks(checks: Mapping[str, DiagnosticCheck], as_json: bool) -> None:
    """Run `checks` and print their results. Exit with status 1 if any failed."""
    findings = []
    for name, check in checks.items():
        result, detail = run_check(check)
        detail = sanitise_text(detail, MAX_ERROR_LENGTH)
        findings.append({"check": name, "result": result, "detail": detail})
        if not as_json:
            print(f"{result:8}{name:13}{detail}", flush=True)
    if as_json:
        print(json.dumps({"checks": findings}, indent=2))
    if any(finding["result"] == "failed" for finding in findings):
        sys.exit(1)


def run_check(check: DiagnosticCheck) -> tuple[str, str]:
    """Return the result ("ok", "warning" or "failed") and its detail."""
    try:
        return "ok", check()
    except CheckWarning as warning:
        return "warning", str(warning)
    except MecflError as error:
        return "failed", str(error)
    except OSError as error:
        return "failed", f"{error}; check the file's owner and its disk"


def check_disk(state_directory: Path) -> str:
    """Check that `state_directory`, or its nearest existing parent, is writable and has space."""
    candidates = (state_directory, *state_directory.absolute().parents)
    directory = next(path for path in candidates if path.exists())
    free_bytes = shutil.disk_usage(directory).free
    description = f"{free_bytes >> 20:,} MiB free in {directory}"
    if free_bytes < LOW_FREE_BYTES:
        error_type = MecflError if free_bytes < MIN_FREE_BYTES else CheckWarning
        raise error_type(f"only {description}; delete some files")
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise MecflError(
            f"{directory} is not writable ({error.strerror}); check its owner, and look in "
            "`dmesg` for a failing SD card"
        ) from None
    return description


def check_throttling(sysfs: Path = Path("/sys")) -> str:
    """Check the kernel's under-voltage and thermal throttling indicators."""
    pi_values = _iter_sysfs_values(sysfs, "devices/platform/*/*/get_throttled")
    flags = sum(int(value, 16) for _, value in pi_values)
    for path, value in _iter_sysfs_values(sysfs, "class/hwmon/*/in0_lcrit_alarm"):
        flags |= value == "1" and (path.parent / "name").read_text().strip() == "rpi_volt"
    for shift, error_type, verb in (0, MecflError, "is"), (16, CheckWarning, "has at times been"):
        for mask, (condition, remedy) in _PI_CONDITION_BY_MASK.items():
            if flags >> shift & mask:
                raise error_type(f"the board {verb} {condition}; {remedy}")
    for path, value in _iter_sysfs_values(sysfs, "class/thermal/cooling_device*/cur_state"):
        device_type = (path.parent / "type").read_text().strip()
        if value != "0" and any(part in device_type for part in ("cpu", "gpu", "devfreq")):
            raise MecflError(
                f"the board is thermally throttled by {device_type}; {_COOLING_REMEDY}"
            )
    return "none reported"


def _iter_sysfs_values(sysfs: Path, pattern: str) -> Iterator[tuple[Path, str]]:
    for path in sysfs.glob(pattern):
        with suppress(OSError):  # some drivers fail the read
            yield path, path.read_text().strip()


def load_verified_identity(path: Path) -> Identity:
    """Load an identity, checking that its key matches its certificate and is private."""
    try:
        identity = Identity.load(path)
        public_key = load_private_key(identity.key).public_key()
        is_consistent = public_key == load_certificate(identity.chain).public_key()
    except (ValueError, KeyError, TypeError):
        is_consistent = False
    if not is_consistent:
        raise MecflError(f"{path} contains no certificate for its key; join again, or restore it")
    if path.stat().st_mode & 0o044 and path.parent.stat().st_mode & 0o011:
        raise MecflError(f"other users can read the key in {path}; `chmod 600` it")
    return identity


def describe_certificate(identity: Identity) -> str:
    expiry = load_certificate(identity.chain).not_valid_after_utc
    validity = "never expires" if expiry.year > 9000 else f"is valid until {expiry:%Y-%m-%d}"
    return f"the certificate of {get_certificate_subject(identity.chain).name} {validity}"


def check_clock(offset_by_server: Mapping[str, float]) -> str:
    """Check the seconds by which this host's clock is ahead of each server's."""
    now = time.strftime("%Y-%m-%d %H:%M %Z")
    if not offset_by_server:
        return f"{now}; no server to compare it with"
    for server_name, offset in offset_by_server.items():
        if abs(offset) > MAX_CLOCK_OFFSET_SECONDS:
            direction = "ahead of" if offset > 0 else "behind"
            raise CheckWarning(
                f"the local time is {now}, {_format_duration(abs(offset))} {direction} "
                f"{server_name}; on the host whose clock is wrong, {CLOCK_REMEDY}"
            )
    return f"{now}, as on {', '.join(offset_by_server)}"


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in ("days", 86_400), ("hours", 3600):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds / 60:.0f} minutes"
