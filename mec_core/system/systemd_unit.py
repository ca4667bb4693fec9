"""Controlling a program's systemd unit, for commands that run under sudo."""

import json
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mec_core.errors import MecflError
from mec_core.system.state_files import get_service_state_directory

# The directives that define a service's sandbox. systemd 237 (JetPack 4) supports all of them.
_SANDBOX_DIRECTIVE = re.compile(
    r"^\s*(User|Group|SupplementaryGroups|UMask|StateDirectory(?:Mode)?|Environment(?:File)?"
    r"|Protect(?:Home|System)|Private(?:Tmp|Devices|Users|Network)|Device(?:Allow|Policy)"
    r"|(?:ReadOnly|ReadWrite|Inaccessible|Bind|BindReadOnly)Paths|CapabilityBoundingSet"
    r"|NoNewPrivileges|RestrictAddressFamilies|SystemCall(?:Filter|ErrorNumber))[ \t]*=(.*)$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class SystemdUnit:
    name: str  # PROGRAM, or PROGRAM@INSTANCE

    @property
    def state_directory(self) -> Path:
        return get_service_state_directory(self.name)

    def is_installed(self) -> bool:
        is_systemd_running = Path("/run/systemd/system").is_dir()
        return is_systemd_running and self._get_property("LoadState") == "loaded"

    def require_root(self) -> None:
        if os.geteuid() != 0:
            raise MecflError(
                f"{self.name} is a system service; run this with sudo, or name another --state"
            )

    def run_in_sandbox(self, package: str, arguments: Sequence[object]) -> None:
        """Run `python -m package` as the service user in the unit's sandbox, and exit if it fails.

        `arguments` are passed on standard input, so systemd neither logs nor expands them.
        """
        self.require_root()
        unit_text = self._run_systemctl("cat").replace("\\\n", " ")
        unit_text = unit_text.replace("%i", self.name.partition("@")[2])  # a template's instance
        directives = _SANDBOX_DIRECTIVE.findall(unit_text)
        properties = [f"--property={key}={value.strip()}" for key, value in directives]
        options = ["--quiet", "--pipe", "--wait", "--collect", f"--description={self.name} command"]
        command = ["systemd-run", *options, *properties, sys.executable, "-m", __name__, package]
        arguments_json = json.dumps(list(map(str, arguments)))
        if exit_status := subprocess.run(command, input=arguments_json, text=True).returncode:
            sys.exit(exit_status)

    def stop(self) -> None:
        self._run_systemctl("stop")

    def start(self) -> None:
        """Enable and restart the unit. Returns after the daemon has signalled readiness."""
        self._run_systemctl("enable")
        self._run_systemctl("restart")

    def get_checks(self, state_directory: Path) -> dict[str, Callable[[], str]]:
        """Return the unit's `doctor` check if `state_directory` is the installed service's."""
        is_service = state_directory == self.state_directory and self.is_installed()
        return {"service": self._check_service} if is_service else {}

    def _check_service(self) -> str:
        if (active_state := self._get_property("ActiveState")) != "active":
            raise MecflError(
                f"the service is {active_state}; run `sudo systemctl enable --now {self.name}`, "
                f"and if that fails, read `journalctl -u {self.name}`"
            )
        if self._get_property("UnitFileState") == "disabled":
            raise MecflError(
                f"the service will not start at boot; run `sudo systemctl enable {self.name}`"
            )
        return f"running: {self._get_property('StatusText')}"

    def _get_property(self, key: str) -> str:
        return self._run_systemctl("show", "--value", f"--property={key}").strip()

    def _run_systemctl(self, *arguments: str) -> str:
        command = ["systemctl", *arguments, self.name]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.partition("\n")[0].rstrip(".")
            raise MecflError(f"{cause}; read `journalctl -u {self.name}`")
        return result.stdout


if __name__ == "__main__":  # the part of `run_in_sandbox` that runs inside the sandbox
    package_name = sys.argv[1]
    sys.argv[1:] = json.load(sys.stdin)
    runpy.run_module(package_name, run_name="__main__")
