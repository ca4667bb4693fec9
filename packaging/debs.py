"""A Debian package: one program's environment under /usr/lib, on the system's own Python."""

import gzip
import hashlib
import os
import shutil
import subprocess
import sys
from email.utils import formatdate
from pathlib import Path

from wheels import CHECKOUT, PACKAGING_DIRECTORY, Board, Project, run_process

MAINTAINER = "{} <{}>".format(
    os.environ.get("DEBFULLNAME", "mecfl"), os.environ.get("DEBEMAIL", "mecfl@example.org")
)
COMMANDS = {"edge-agent": ["edge-agent"], "mec-server": ["mec-server", "mecfl"]}
CONFIGS = {"edge-agent": ["agent.toml", "policy.toml"], "mec-server": ["server.toml"]}
COMPLETIONS = {
    "bash": "bash-completion/completions/{}",
    "zsh": "zsh/vendor-completions/_{}",
    "fish": "fish/vendor_completions.d/{}.fish",
}
# Files needed only to compile against or test a library. `bin` has the wrong interpreter.
UNUSED_PATTERNS = (
    *("bin", "**/*.a", "**/*.exe", "joblib/test", "onnx/backend/test/data", "torch/lib/lib*test*"),
    *(f"torch/{part}" for part in ("include", "test", "bin/protoc*", "bin/*[Tt]est*")),
    *(f"{library}/**/tests" for library in ("mpmath", "networkx", "scipy", "sklearn", "sympy")),
)


def build_deb(project: Project, program: str, board: Board, root: Path, dist: Path) -> Path:
    """Build the package of `program`, staging it in the empty directory `root`."""
    version = f"{project.version}+py{board.python}"
    libraries = _install_environment(project, program, board, root / "usr/lib" / program)
    for command in COMMANDS[program]:
        _write_command(command, program, libraries, root)
    for name in CONFIGS[program]:
        _copy_file(PACKAGING_DIRECTORY / "etc" / name, root / "etc/mecfl" / name)
    _copy_file(
        CHECKOUT / f"systemd/{program}.service", root / f"lib/systemd/system/{program}.service"
    )
    _copy_file(
        CHECKOUT / f"systemd/{program}.sysusers", root / f"usr/lib/sysusers.d/{program}.conf"
    )
    if program == "edge-agent":
        unit = CHECKOUT / "systemd/edge-agent.service"
        command = ["sed", "-f", unit.with_name("template.sed"), unit]
        template = subprocess.check_output(command, text=True)
        _write_file(root / "lib/systemd/system/edge-agent@.service", template)
    _write_documents(program, version, root)
    _write_control_files(program, version, board, root)
    deb = dist / f"{program}_{version}_{board.arch}.deb"
    run_process("dpkg-deb", "--root-owner-group", "-Zzstd", "-z3", "--build", root, deb)
    return deb


def _install_environment(project: Project, program: str, board: Board, prefix: Path) -> Path:
    libraries = prefix / f"lib/python{board.python}/site-packages"
    target_options = [
        "--target",
        libraries,
        "--no-compile",
        "--no-warn-conflicts",
        "--root-user-action=ignore",
    ]
    board.run_pip("install", *target_options, *project.list_requirements(program, board))
    board.run_pip("install", *target_options, "--no-deps", "--upgrade", project.wheel)
    for path in [path for pattern in UNUSED_PATTERNS for path in libraries.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    for path in libraries.rglob("*"):
        path.chmod(0o755 if path.is_dir() or path.name == "torch_shm_manager" else 0o644)
    next(libraries.glob("mecfl-*/direct_url.json")).unlink()  # it names the builder's directory
    _write_file(prefix / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    _copy_file(PACKAGING_DIRECTORY / "warm.py", prefix / "warm.py")
    (prefix / "bin").mkdir()
    (prefix / "bin/python").symlink_to(f"../../../bin/python{board.python}")
    return libraries


def _write_command(command: str, program: str, libraries: Path, root: Path) -> None:
    module = command.replace("-", "_")
    script = f"#!/usr/lib/{program}/bin/python\nfrom {module}.cli import main\n\nmain()\n"
    _write_file(root / "usr/bin" / command, script, 0o755)
    for shell, path_template in COMPLETIONS.items():
        program_text = (
            "from typer.completion import get_completion_script as script; print(script("
            f"prog_name={command!r}, complete_var='_{module.upper()}_COMPLETE', shell={shell!r}))"
        )
        text = subprocess.check_output(
            [sys.executable, "-BSc", program_text], cwd=libraries, text=True
        )
        _write_file(root / "usr/share" / path_template.format(command), text)


def _write_documents(program: str, version: str, root: Path) -> None:
    directory = root / "usr/share/doc" / program
    for page in (CHECKOUT / "docs").glob("*.md"):
        _copy_file(page, directory / page.name)
    _write_file(directory / "copyright", _render_template("copyright", PROGRAM=program))
    entry = f"{program} ({version}) unstable; urgency=medium\n\n  * Built from mecfl's source.\n\n"
    entry += f" -- {MAINTAINER}  {formatdate(localtime=True)}\n"
    (directory / "changelog.gz").write_bytes(gzip.compress(entry.encode(), mtime=0))
    overrides = _render_template("lintian-overrides", PROGRAM=program)
    _write_file(root / "usr/share/lintian/overrides" / program, overrides)


def _write_control_files(program: str, version: str, board: Board, root: Path) -> None:
    files = sorted(path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    variables = {
        "PROGRAM": program,
        "VERSION": version,
        "ARCH": board.arch,
        "PYTHON": board.python,
        "GLIBC": board.glibc,
        "MAINTAINER": MAINTAINER,
        "SIZE": str(sum(path.stat().st_size // 1024 + 1 for path in files)),
    }
    sums = (f"{hashlib.md5(p.read_bytes()).hexdigest()}  {p.relative_to(root)}\n" for p in files)
    _write_file(root / "DEBIAN/md5sums", "".join(sums))
    _write_file(root / "DEBIAN/control", _render_template(f"{program}.control", **variables))
    _write_file(
        root / "DEBIAN/conffiles", "".join(f"/etc/mecfl/{name}\n" for name in CONFIGS[program])
    )
    for script in "postinst", "prerm", "postrm":
        _write_file(root / "DEBIAN" / script, _render_template(script, **variables), 0o755)


def _render_template(template: str, **variables: str) -> str:
    text = (PACKAGING_DIRECTORY / "debian" / template).read_text()
    for variable, value in variables.items():
        text = text.replace(f"@{variable}@", value)
    return text


def _copy_file(source: Path, target: Path) -> None:
    _write_file(target, source.read_text("utf-8"))


def _write_file(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    path.chmod(mode)
