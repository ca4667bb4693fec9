"""The data options of `join` and `configure`: merging, checking, and what they disclose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edge_agent.data.dataset import Dataset, DatasetSplits
from edge_agent.data.permissions import check_read_permissions
from edge_agent.data.readers.column_plan import NO_CONSENT
from edge_agent.data.readers.registry import read_dataset
from edge_agent.data.selection import ColumnSelection
from edge_agent.state_directory import AgentSettings
from mec_core.data.schema import MAX_CLASSES, normalise_column_name
from mec_core.errors import ConfigError, DataError


@dataclass(frozen=True)
class DataOptions:
    """None, or an empty `drop` or `restore`, keeps the stored value."""

    data: Path | None = None
    label: str | None = None
    drop: Sequence[str] = ()
    restore: Sequence[str] = ()
    categorical: Sequence[str] | None = None
    missing: Sequence[str] | None = None
    column_names: Sequence[str] | None = None

    def apply_to(self, settings: AgentSettings) -> AgentSettings:
        """A dropped column stays dropped until `restore` names it. An empty value clears a list."""
        name_by_key = {normalise_column_name(name): name for name in (*settings.drop, *self.drop)}
        for name in self.restore:
            if name_by_key.pop(normalise_column_name(name), None) is None:
                raise ConfigError(f"the column {name!r} is not dropped; check --restore")

        def choose_values(values: Sequence[str] | None, stored: Sequence[str]) -> tuple[str, ...]:
            return tuple(stored if values is None else filter(None, values))

        return replace(
            settings,
            data=str(self.data.absolute()) if self.data else settings.data,
            label=settings.label if self.label is None else self.label or None,
            drop=tuple(name_by_key.values()),
            categorical=choose_values(self.categorical, settings.categorical),
            missing=choose_values(self.missing, settings.missing),
            column_names=choose_values(self.column_names, settings.column_names),
        )


NO_OPTIONS = DataOptions()


def read_configured_data(settings: AgentSettings, options: DataOptions) -> DatasetSplits:
    """Read all of the data as `settings` specify, and check the names that `options` give."""
    check_read_permissions(path := Path(settings.data))
    selection = replace(
        ColumnSelection.from_settings(settings), require_labels=settings.label is not None
    )
    splits = read_dataset(path, selection)
    header = splits.train.header
    keys = [*header.column_indices, *map(normalise_column_name, header.unused)] if header else []
    if settings.label:
        keys.append(normalise_column_name(settings.label))
        if keys[-1] in map(normalise_column_name, settings.drop):
            raise ConfigError(f"--label {settings.label!r} is a dropped column; choose one of them")
    for option, names in (("--drop", options.drop), ("--categorical", options.categorical or ())):
        if unknown := [n for n in names if n and normalise_column_name(n) not in keys]:
            raise ConfigError(f"{path} has no column {unknown[0]!r}; check {option}")
    return splits


def describe_disclosure(dataset: Dataset, settings: AgentSettings) -> Iterator[str]:
    """Yield lines that tell the owner what a job can learn of the data, besides model updates."""
    header, threshold = dataset.header, dataset.min_shared_count or 1
    yield "Besides model updates and scores, this leaves the board:"
    if header:
        yield "  the number of rows, the columns' names, and statistics of each numeric column"
    else:
        yield "  the number and shape of the examples, and statistics of each channel"
    if header and settings.label is None:
        yield "  no labels: without --label, the device can only forecast or detect anomalies"
    else:
        yield f"  {_describe_labels(dataset)}"
    for column in header.columns if header else ():
        if column.categories:
            values = _format_values(list(dataset.count_shareable_values(column.key)))
            yield f"  the values of {column.name!r}: {values}"
    if threshold > 1:
        yield f"A label or a category in fewer than {threshold} rows stays on the board."
    unused = sorted(header.unused.items()) if header else ()
    if names := [name for name, reason in unused if reason in (NO_CONSENT, "free text")]:
        yield (
            f"These text columns are not used, and stay on the board: {_format_values(names)}. "
            "To use one and share its values, run `edge-agent configure --categorical COLUMN`."
        )


def _describe_labels(dataset: Dataset) -> str:
    try:
        return f"the labels: {_format_values(list(dataset.count_shareable_values(None)))}"
    except DataError:  # fractions, or more than MAX_CLASSES values
        if dataset.y.dtype.kind in "biuf":
            return "statistics of the numeric label"
        raise DataError(f"there are over {MAX_CLASSES} distinct labels; check --label") from None


def _format_values(values: Sequence[str]) -> str:
    return ", ".join(map(repr, values)) or "none yet"
