"""The files in an agent's state directory."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from mec_core.errors import ConfigError
from mec_core.system.state_files import (
    CONFIG_DIRECTORY,
    get_service_state_directory,
    read_state_file,
    write_state_file,
)

SETTINGS_FORMAT_VERSION = 1


@dataclass(frozen=True)
class AgentSettings:
    """The options given to `edge-agent join`. The field names are the keys of settings.json."""

    name: str
    data: str
    label: str | None = None
    servers: Sequence[str] = ()
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    missing: Sequence[str] = ()
    column_names: Sequence[str] = ()


@dataclass(frozen=True)
class AgentStateDirectory:
    path: Path

    @property
    def identity_path(self) -> Path:
        return self.path / "identity.json"

    @property
    def settings_path(self) -> Path:
        return self.path / "settings.json"

    @property
    def personal_model_path(self) -> Path:
        return self.path / "personal.safetensors"

    @property
    def policy_path(self) -> Path:
        """The service uses the policy in /etc, unless its state directory has one."""
        local_path = self.path / "policy.toml"
        service_path = str(get_service_state_directory("edge-agent"))
        if str(self.path).partition("@")[0] == service_path and not local_path.exists():
            return CONFIG_DIRECTORY / local_path.name
        return local_path

    @property
    def ledger_path(self) -> Path:
        return self.path / "ledger.json"

    @property
    def graph_cache_path(self) -> Path:
        return self.path / "graph.cache"

    @property
    def backbone_directory(self) -> Path:
        return self.path / "backbones"

    @property
    def data_cache_directory(self) -> Path:
        return self.path / "cache"

    @property
    def split_directory(self) -> Path:
        """Unlike the cache, it cannot be rebuilt: it records which examples are held out."""
        return self.path / "splits"

    def load_skipped_count(self) -> int:
        """Return the number of records that the worker's last read skipped, or 0 if unknown."""
        with suppress(OSError, ValueError):
            return max(0, int((self.path / "skipped_count").read_text()))
        return 0

    def save_skipped_count(self, skipped_count: int) -> None:
        if skipped_count != self.load_skipped_count():
            (self.path / "skipped_count").write_text(str(skipped_count))

    def load_settings(self) -> AgentSettings:
        if not self.settings_path.exists():
            raise ConfigError(
                f"no device is enrolled in {self.path}; run `edge-agent join TOKEN --data PATH`"
            )
        return AgentSettings(**read_state_file(self.settings_path, SETTINGS_FORMAT_VERSION))

    def save_settings(self, settings: AgentSettings) -> None:
        write_state_file(self.settings_path, SETTINGS_FORMAT_VERSION, asdict(settings))
