"""Blank Debian hosts under real systemd, each in a namespace of the tests' own network."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from support.datasets import make_blobs
from support.namespaces import run_process
from support.wait import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mecfl-tests")
DEBIAN_PACKAGES = "systemd,systemd-sysv,dbus,python3,iproute2,openssh-server,sudo,acl"
PATH_ASSIGNMENT = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def build_debian_root(suite="bookworm", arch="amd64"):
    """Return a cached root file system. For a foreign `arch` it holds only an unpacked Python."""
    root = CACHE_DIRECTORY / f"{suite}-{arch}"
    if not root.exists():
        shutil.rmtree(partial_root := root.with_suffix(".partial"), ignore_errors=True)
        partial_root.mkdir(parents=True)
        is_foreign = arch != "amd64"
        options = (
            ["--foreign", "--include=python3,libstdc++6"]
            if is_foreign
            else [f"--include={DEBIAN_PACKAGES}"]
        )
        run_process(
            "debootstrap", "--variant=minbase", f"--arch={arch}", *options, suite, partial_root
        )
        for deb in partial_root.glob("var/cache/apt/archives/*.deb"):
            if is_foreign:
                unpack = 'dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink -C "$1"'
                run_process("sh", "-c", unpack, deb, partial_root)
            deb.unlink()
        partial_root.rename(root)
    return root


@cache
def _get_build_directory():
    return TemporaryDirectory(prefix="mecfl-dist-")


def build_artifact(target):
    """Build a package or bundle once per test run, or take it from the directory MECFL_DIST."""
    dist = Path(os.environ.get("MECFL_DIST") or _get_build_directory().name)
    program, _, arch = target.partition(":")
    pattern = f"{program}_*_{arch}.deb" if arch else f"edge-agent_*_{target}.tar"
    if not any(dist.glob(pattern)):
        run_process(sys.executable, REPOSITORY_ROOT / "packaging/build.py", "--dist", dist, target)
    return next(dist.glob(pattern))


def make_csv_text(seed, row_count=200):
    dataset = make_blobs(seed, row_count)
    header = ",".join(f"x{n}" for n in range(dataset.x.shape[1]))
    lines = (f"{','.join(map(str, x))},c{y}" for x, y in zip(dataset.x, dataset.y, strict=True))
    return "\n".join([f"{header},kind", *lines, ""])


class Container:
    """`files` appear in /mnt, read-only. The user `pi` has a private home, and may use sudo."""

    def __init__(self, network, name, files=(), suite="bookworm"):
        self.host, self._files = network.add_host(name), files
        self.address = f"10.77.0.{self.host.number}"
        directory, on_exit = network.testbed.directory / name, network.testbed.on_exit
        self.root, self._log = directory / "root", directory / "console"
        for part in "root", "upper", "work":
            (directory / part).mkdir(parents=True)
        on_exit(lambda: shutil.rmtree(directory / "upper"))
        base = build_debian_root(suite)
        layers = f"lowerdir={base},upperdir={directory}/upper,workdir={directory}/work,volatile"
        run_process("mount", "-t", "overlay", "overlay", "-o", layers, self.root)
        on_exit(lambda: run_process("umount", self.root))
        self.write_file("/etc/hostname", name)
        self.write_file("/etc/hosts", f"127.0.0.1 localhost {name}\n")
        self.write_file("/etc/sudoers.d/pi", "pi ALL=NOPASSWD: ALL\n", 0o440)
        self._cgroups = [parent / self.host.namespace for parent in _list_cgroups()]
        on_exit(self._terminate)
        self._nspawn = None
        self._start_container()
        self.run("useradd --create-home --password '*' pi && chmod 700 /home/pi")

    def _start_container(self):
        # Without a service manager on the host, each container needs a cgroup made for it.
        for group in self._cgroups:
            group.mkdir(exist_ok=True)
        enter = "".join(f"echo $$ >{group}/cgroup.procs; " for group in self._cgroups)
        command = [
            *(
                "systemd-nspawn",
                "--boot",
                f"--directory={self.root}",
                f"--machine={self.host.name}",
            ),
            *("--register=no", "--keep-unit", "--link-journal=no", "--console=pipe"),
            *("--resolv-conf=off", f"--network-namespace-path=/run/netns/{self.host.namespace}"),
            *(f"--bind-ro={file}:/mnt/{file.name}" for file in self._files),
        ]
        with self._log.open("a") as log:
            self._nspawn = psutil.Popen(
                ["sh", "-c", f'{enter}exec "$@"', "-", *command],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip

        def find_init_process():
            assert self._nspawn.poll() is None, self._log.read_text()
            with suppress(psutil.Error):
                return next((c for c in self._nspawn.children() if c.name() == "systemd"), None)

        self._init = wait_until(find_init_process)
        state = "systemctl is-system-running --wait"
        wait_until(lambda: self.run_unchecked(state).stdout.strip() in ("running", "degraded"))

    def reboot(self):
        self._init.send_signal(signal.SIGINT)  # systemd treats SIGINT as Ctrl-Alt-Del
        self._nspawn.wait(120)
        self._start_container()

    def _terminate(self):
        if self._nspawn is not None and self._nspawn.poll() is None:
            for child in self._nspawn.children():
                child.kill()
            self._nspawn.wait()
        for group in self._cgroups:
            for directory, _, _ in os.walk(group, topdown=False):
                Path(directory).rmdir()

    def run_unchecked(self, script, stdin=""):
        prefix = [
            "nsenter",
            "--all",
            f"--target={self._init.pid}",
            "env",
            "-i",
            PATH_ASSIGNMENT,
            "LANG=C.UTF-8",
        ]
        command = [*prefix, "sh", "-ec", script]
        return subprocess.run(command, input=stdin, capture_output=True, text=True)

    def run(self, script, stdin=""):
        result = self.run_unchecked(script, stdin)
        assert result.returncode == 0, (
            f"{script}\n{result.stdout}{result.stderr}{self.read_journal()}"
        )
        return result.stdout.strip()

    def write_file(self, path, text, mode=0o644):
        (file := self.root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)

    def read_journal(self, options="-n 20"):
        return self.run_unchecked(f"journalctl -o cat {options}").stdout

    def get_unit_property(self, name, key):
        return self.run(f"systemctl show --value -p {key} {name}")

    def get_status(self):
        result = self.run_unchecked("mecfl status --json")
        return json.loads(result.stdout) if result.returncode == 0 else {"jobs": [], "devices": []}

    def get_online_devices(self):
        return {device["name"] for device in self.get_status()["devices"] if device["online"]}

    def submit_job(self, name, rounds, options="", keys=""):
        self.write_file(
            "/job.toml", f'name = "{name}"\nmodel = "mlp:16"\nrounds = {rounds}\n{keys}'
        )
        self.run(f"mecfl submit /job.toml {options}")

    def run_doctor(self, program):
        checks = json.loads(self.run_unchecked(f"{program} doctor --json").stdout)["checks"]
        return {check["check"]: f"{check['result']}: {check['detail']}" for check in checks}


def _list_cgroups():
    """Return this process's cgroup directories in systemd's hierarchies (cgroup v1 or v2)."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    path_by_controller = dict(line.split(":", 2)[1:] for line in lines)
    mounts = (
        {"name=systemd": "systemd", "": "unified"}
        if "name=systemd" in path_by_controller
        else {"": ""}
    )
    groups = (
        Path("/sys/fs/cgroup", mount, path_by_controller.get(key, "/")[1:])
        for key, mount in mounts.items()
    )
    return [group for group in groups if group.is_dir()]
