"""Which columns to read, and how to interpret them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from edge_agent.state_directory import AgentSettings
from mec_core.data.schema import Schema, normalise_column_name
from mec_core.errors import DataError
from mec_core.job.config import Job
from mec_core.tasks.registry import get_task
from mec_core.tensors.weights import Array


@dataclass(frozen=True)
class ColumnSelection:
    """Set by the device's owner, then restricted by a job, then fixed by the job's schema."""

    label: str | None = None
    drop: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()  # if not empty, the only features
    categorical: tuple[str, ...] = ()
    image_size: int | None = None
    schema: Schema | None = None  # if set, it replaces type and shape inference
    missing: tuple[str, ...] = ()  # codes that mark a missing value
    column_names: tuple[str, ...] = ()  # for files without a header
    group_by: str | None = None  # a column that separates recordings
    require_labels: bool = True  # if false, rows without a label are kept
    # True on a board: only the owner's `categorical` columns are read as text.
    require_consent: bool = False
    # If set, it computes an image file's feature vector, which replaces the pixels.
    encode_image: Callable[[Path], Array] | None = None

    @classmethod
    def from_settings(cls, settings: AgentSettings) -> "ColumnSelection":
        """Return the selection that a board's owner has stored."""
        return cls(
            settings.label,
            drop=tuple(settings.drop),
            categorical=tuple(settings.categorical),
            missing=tuple(settings.missing),
            column_names=tuple(settings.column_names),
            require_consent=True,
        )

    @property
    def required_columns(self) -> list[str]:
        """The names of the columns that a table must have."""
        feature_names = [c.name for c in self.schema.columns] if self.schema else self.columns
        label = self.label if self.require_labels else None
        return [*filter(None, [label, self.group_by]), *feature_names]

    def restrict_to_job(self, job: Job) -> "ColumnSelection":
        """Apply the data keys of `job`. A column that the owner dropped stays dropped."""
        for name in job.categorical:
            self.check_consent(name)
        return replace(
            self,
            drop=self.drop + job.drop,
            columns=job.columns,
            categorical=self.categorical + job.categorical,
            image_size=job.image_size,
            group_by=job.group_by,
            require_labels=get_task(job.task).requires_labels,
        )

    def check_consent(self, column_name: str) -> None:
        """Raise `DataError` unless the values of `column_name` may be used as categories."""
        allowed_keys = map(normalise_column_name, self.categorical)
        if self.require_consent and normalise_column_name(column_name) not in allowed_keys:
            raise DataError(
                f"the owner has not allowed the values of column {column_name!r} to be shared; "
                "run `edge-agent configure --categorical COLUMN` on the board, or drop the column"
            )
