"""Content-addressed storage of uploaded initial weights and of deployed models."""

import hashlib
import re
import secrets
from collections.abc import Callable, Container
from pathlib import Path

from mec_core.errors import MecflError
from mec_core.export.serialisation import load_initial_tensors
from mec_core.system.state_files import write_atomically

DEPLOYED_PREFIX = "deployed-"  # marks the files that are deleted once no deployment needs them

_UPLOAD_NAME = re.compile(r"[0-9a-f]{64}\.safetensors")
_HASH_BLOCK_BYTES = 1 << 20


def is_upload_name(start_from: str) -> bool:
    """Return whether a job's `start_from` names an upload, rather than another job."""
    return bool(_UPLOAD_NAME.fullmatch(start_from))


class WeightUploadStore:
    """A directory of safetensors files, each named by the SHA-256 of its contents."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        directory.mkdir(0o700, exist_ok=True)
        for path in directory.glob(".*"):  # temporary files left by a crash
            path.unlink()

    def get_path(self, name: str) -> Path:
        if not is_upload_name(name.removeprefix(DEPLOYED_PREFIX)):
            raise MecflError(f"{name!r} is not an upload name; expected SHA256.safetensors")
        return self._directory / name

    def add(self, write_file: Callable[[Path], object], prefix: str = "") -> str:
        """Validate and store the file that `write_file` writes to a path, and return its name."""
        unverified_path = self._directory / f".{secrets.token_hex(8)}"
        try:
            with write_atomically(unverified_path) as temporary_path:
                write_file(temporary_path)
            load_initial_tensors(unverified_path)
            name = f"{prefix}{_hash_file(unverified_path)}.safetensors"
            unverified_path.replace(self._directory / name)
            return name
        finally:
            unverified_path.unlink(missing_ok=True)

    def prune_deployed_files(self, retained_names: Container[str]) -> None:
        """Delete the deployed models that are not in `retained_names`."""
        for path in self._directory.glob(f"{DEPLOYED_PREFIX}*"):
            if path.name not in retained_names:
                path.unlink(missing_ok=True)


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
