"""The paths in a server's state directory."""

from dataclasses import dataclass
from pathlib import Path

from mec_core.pki.identity import OPERATOR_IDENTITY_FILENAME, Identity


@dataclass(frozen=True)
class ServerStateDirectory:
    path: Path

    @property
    def root_identity_file(self) -> Path:
        return self.path / "root.json"

    @property
    def identity_file(self) -> Path:
        return self.path / "server.json"

    @property
    def operator_identity_file(self) -> Path:
        return self.path / OPERATOR_IDENTITY_FILENAME

    @property
    def database_file(self) -> Path:
        return self.path / "mecfl.db"

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoints"

    @property
    def weight_upload_directory(self) -> Path:
        return self.path / "starts"

    def load_root_identity(self) -> Identity | None:
        """Return the root identity, which only the federation's first server has."""
        return Identity.load(self.root_identity_file) if self.root_identity_file.exists() else None

    def load_server_identity(self) -> Identity | None:
        """Return the server's identity, or None before its first start."""
        return Identity.load(self.identity_file) if self.identity_file.exists() else None
