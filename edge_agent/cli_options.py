"""The options that the commands of `edge-agent` share, and their resolution."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edge_agent.state_directory import AgentStateDirectory
from mec_core.errors import ConfigError
from mec_core.system.state_files import get_default_state_directory
from mec_core.system.systemd_unit import SystemdUnit

if TYPE_CHECKING:
    from edge_agent.data.selection import ColumnSelection

DEFAULT_STATE_PATH = get_default_state_directory("edge-agent")


class ServedModel(str, Enum):
    PERSONAL = "personal"
    GLOBAL = "global"


ModelOption = Annotated[
    ServedModel, typer.Option(help="The model as adapted to this device's data, or unadapted.")
]
StateOption = Annotated[
    Path | None,
    typer.Option(
        envvar="EDGE_AGENT_STATE",
        show_default=str(DEFAULT_STATE_PATH),
        help="The directory that stores the agent's key, settings and model.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ServersOption = Annotated[
    list[str] | None,
    typer.Option(
        "--server", envvar="EDGE_AGENT_SERVER", help="A server's HOST[:PORT], to try first."
    ),
]
LabelOption = Annotated[str | None, typer.Option(help="The column to predict, in a table.")]
DropOption = Annotated[
    list[str] | None, typer.Option(help="A column that no job may read. Adds to earlier ones.")
]
CategoricalOption = Annotated[
    list[str] | None,
    typer.Option(help="A column of categories, whose values may be shared with the fleet."),
]
MissingOption = Annotated[
    list[str] | None, typer.Option(help="A code for a missing value, as in --missing=-200.")
]
ColumnNamesOption = Annotated[
    str | None, typer.Option(help="A,B,...: the columns of files that have no header.")
]
DATA_OPTION = typer.Option(readable=False, help="This device's data: a file or a directory.")


@dataclass
class _Invocation:
    instance: str = ""  # set by the global option, before a command runs

    @property
    def unit(self) -> SystemdUnit:
        return SystemdUnit(f"edge-agent@{self.instance}" if self.instance else "edge-agent")

    def is_for_service(self, state: Path | None) -> bool:
        """Whether the command applies to an installed service, and not to a plain directory."""
        if self.instance and state is not None:
            raise ConfigError("--instance selects the state directory; remove --state")
        if self.instance and not self.unit.is_installed():
            raise ConfigError("--instance requires the edge-agent@ service; install the package")
        return state is None and self.unit.is_installed()


invocation = _Invocation()


def get_single_path(paths: list[Path] | None) -> Path | None:
    if paths and len(paths) > 1:
        raise ConfigError(
            f"--data is given {len(paths)} times, and a device has one data set; "
            "give a directory that contains all of it, or symbolic links to it"
        )
    return paths[0].absolute() if paths else None


def format_data_options(data_path: Path | None, **options: list[str] | str | None) -> list[str]:
    """Return the command line for the same command inside the service's sandbox."""
    from edge_agent.data.permissions import reject_temporary_path

    if data_path:
        reject_temporary_path(data_path)
    arguments = [
        f"--state={invocation.unit.state_directory}",
        *([f"--data={data_path}"] if data_path else []),
    ]
    for name, given in options.items():
        values = [given] if isinstance(given, str) else given or []
        arguments += [f"--{name.replace('_', '-')}={value}" for value in values]
    return arguments


def load_selection(state_directory: AgentStateDirectory) -> "ColumnSelection":
    from edge_agent.data.selection import ColumnSelection

    if not state_directory.settings_path.exists():  # a model may be copied to any directory
        return ColumnSelection()
    return ColumnSelection.from_settings(state_directory.load_settings())


def split_names(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]


def resolve_state_directory(state: Path | None) -> AgentStateDirectory:
    """A user who has no state directory means the service's, which requires sudo."""
    if invocation.is_for_service(state) and (
        invocation.instance or not DEFAULT_STATE_PATH.exists()
    ):
        invocation.unit.require_root()
        return AgentStateDirectory(invocation.unit.state_directory)
    return AgentStateDirectory((state or DEFAULT_STATE_PATH).absolute())
