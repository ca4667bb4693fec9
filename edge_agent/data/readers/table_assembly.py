"""Builds a job's dataset from cached records, with notes on what was skipped or converted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from edge_agent.data.dataset import CHUNK_VALUE_COUNT, Dataset, DatasetSplits
from edge_agent.data.outliers import describe_outliers, sample_rows
from edge_agent.data.readers.column_plan import DROPPED, NOT_SELECTED, FeatureSelection, ParsePlan
from edge_agent.data.readers.column_types import ColumnType
from edge_agent.data.readers.issues import LocatedIssue, is_format_in_doubt
from edge_agent.data.readers.table_cache import CachedFile, TableCache
from edge_agent.data.selection import ColumnSelection
from edge_agent.data.spill_buffer import SpillBuffer
from mec_core.data.categories import UNKNOWN_CATEGORY, match_categories, normalise_category
from mec_core.data.schema import MAX_CATEGORIES, Column, TableHeader, normalise_column_name
from mec_core.errors import DataError
from mec_core.tensors.weights import Array

MAX_NOTE_COUNT = 20  # of each kind
MAX_MALFORMED_FRACTION = 0.1  # of a column's numbers; with more, their format is in doubt
# In text, unlike among numbers, "none", "unknown" and "error" are often real values.
MISSING_TEXT_MARKERS = {"na", "n/a", "#n/a", "nan", "null", "?", "unavailable"}


def raise_if_damaged(issues: Sequence[LocatedIssue], valid_count: int) -> int:
    """Return the number of damaged records, unless they put the format in doubt."""
    damage = [(path, issue) for path, issue in issues if not issue.column]
    damaged_count = sum(issue.count for _, issue in damage)
    if is_format_in_doubt(damaged_count, valid_count):
        path, issue = max(damage, key=lambda item: item[1].count)
        raise issue.to_error(
            path,
            f", and {damaged_count:,} of {damaged_count + valid_count:,} records are damaged; "
            "check the header, the delimiter and the quotation marks",
        )
    return damaged_count


class TableAssembler:
    """Keeps the feature matrix between calls, and appends to it if the data has only grown."""

    def __init__(self, origin: Path, cache: TableCache) -> None:
        self._origin, self._cache = origin, cache
        self._buffer, self._rows = SpillBuffer(), np.empty(0, np.int64)
        self._buffer_key: object = None

    def assemble(
        self,
        features: FeatureSelection,
        selection: ColumnSelection,
        paths: Mapping[int, str],
        file_errors: Sequence[DataError],
    ) -> DatasetSplits:
        """`paths` is keyed by file ID, in the order of the files' names."""
        manifest, records = self._cache.manifest, self._cache.get_records()
        assert manifest.plan
        plan, rank_by_id = manifest.plan, {file_id: rank for rank, file_id in enumerate(paths)}
        files = sorted(manifest.files, key=lambda file: rank_by_id[file.id])
        if plan.time.is_clock and all(f.first_time is not None for f in files if f.row_count):
            files.sort(key=lambda file: file.first_time or 0)
        rows = _sort_rows(records["file_id"], files, manifest.next_file_id)
        relevant_names = {"", plan.label, *features.names}
        issues = [
            (paths[file.id], issue)
            for file in files
            for issue in file.issues.issues
            if issue.column in relevant_names
        ]
        damaged_count = raise_if_damaged(issues, len(rows))
        if not len(rows):
            raise next(iter(file_errors), DataError(f"{self._origin} has no rows; add some"))
        for name in features.names:
            if all(name in file.absent_columns for file in files if file.row_count):
                raise DataError(f"{self._origin} has no column {name!r}; check the name")
        _raise_if_malformed(issues, records, rows, plan)

        record_count = len(rows)
        y, rows, encoded_labels = self._select_labels(records, rows, plan, selection)
        x, columns = self._build_features(records, rows, plan, features.names, selection)
        # A slice leaves these arrays in the mapped file, where they need not fit in memory.
        index = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
        dataset = Dataset(
            x,
            y,
            TableHeader(columns=columns, unused=features.unused),
            times=fill_times(records["time"][index], plan) if plan.time.names else None,
            times_are_seconds=plan.time.is_clock,
            groups=records["group"][index] if selection.group_by else None,
            file_ids=records["file_id"][index],
            record_keys=records["key"][index],
        )
        if encoded_labels:
            dataset.set_encoded_labels(*encoded_labels)
        unlabelled_count = record_count - len(rows)
        notes = [
            *_truncate_notes([f"skipped a file: {error}" for error in file_errors]),
            *_truncate_notes([f"{paths[f.id]}: {note}" for f in files for note in _list_notes(f)]),
            *_truncate_notes([issue.format_note(path) for path, issue in issues]),
            *(f"{self._origin}: {note}" for note in _describe_columns(dataset, selection)),
        ]
        if unlabelled_count:
            notes.append(
                f"{self._origin}: skipped {unlabelled_count:,} of the rows, whose label "
                f"{selection.label!r} is empty, missing or cut short"
            )
        return DatasetSplits(dataset, None, tuple(notes), damaged_count + unlabelled_count)

    def _select_labels(
        self, records: Array, rows: Array, plan: ParsePlan, selection: ColumnSelection
    ) -> tuple[Array, Array, tuple[list[str], Array] | None]:
        """Return the labels, the rows that are kept, and the encoding of text labels."""
        labels, encoding = records["label"][rows], None
        if plan.label_type is ColumnType.CATEGORICAL and plan.label:
            values = self._cache.manifest.vocabularies[plan.label]
            codes = np.nan_to_num(labels, nan=len(values)).astype(np.int64)
            counts = np.bincount(codes, minlength=len(values) + 1)[:-1]
            classes = selection.schema.classes if selection.schema else ()
            is_valid = _find_valid_values(values, counts, classes, selection)
            if not selection.require_consent:  # on a board, every rare label is withheld
                is_valid &= ~_find_truncated_labels(values, counts)
            if selection.require_labels:
                is_kept = np.append(is_valid, False)[codes]
                rows, codes = rows[is_kept], codes[is_kept]
            texts = np.append(np.where(is_valid, values, ""), "") if values else np.array([""])
            is_present = np.bincount(codes, minlength=len(texts)) > 0
            distinct = np.unique(texts[is_present])
            labels, encoding = (
                texts[codes],
                (distinct.tolist(), distinct.searchsorted(texts)[codes]),
            )
        elif selection.require_labels:
            is_kept = np.isfinite(labels)
            rows, labels = rows[is_kept], labels[is_kept]
        if not len(rows):
            raise DataError(f"{self._origin}: the label {selection.label!r} is empty in every row")
        return labels, rows, encoding

    def _build_features(
        self,
        records: Array,
        rows: Array,
        plan: ParsePlan,
        names: Sequence[str],
        selection: ColumnSelection,
    ) -> tuple[Array, tuple[Column, ...]]:
        index_by_name = {name: index for index, name in enumerate(plan.types)}
        indices = [index_by_name[name] for name in names]
        columns, codes_by_position = [], {}
        for position, name in enumerate(names):
            values = self._cache.manifest.vocabularies.get(name, [])
            codes = []
            if plan.types[name] is ColumnType.CATEGORICAL:
                cells = records["x"][:, indices[position]][rows]
                codes = codes_by_position[position] = _select_codes(name, values, cells, selection)
            columns.append(Column(name=name, categories=tuple(values[code] for code in codes)))

        key = self._cache.generation, indices, codes_by_position
        if key != self._buffer_key or not np.array_equal(rows[: len(self._rows)], self._rows):
            self._buffer, self._rows = SpillBuffer(), rows[:0]
        self._buffer_key, step = None, max(1, CHUNK_VALUE_COUNT // len(plan.types))
        for start in range(len(self._rows), len(rows), step):
            block = records["x"][rows[start : start + step]][:, indices]
            for position, codes in codes_by_position.items():
                block[:, position] = _convert_codes(block[:, position], codes)
            self._buffer.write(block.tobytes())
        self._buffer_key, self._rows = key, rows
        return self._buffer.to_array(np.float32).reshape(len(rows), -1), tuple(columns)


def _sort_rows(file_ids: Array, files: Sequence[CachedFile], id_count: int) -> Array:
    """Return the indices of the records of `files`, file by file."""
    rank_by_id = np.full(id_count, -1, np.int32)
    rank_by_id[[file.id for file in files]] = np.arange(len(files))
    ranks = rank_by_id[file_ids]
    rows = np.flatnonzero(ranks >= 0)
    ranks = ranks[rows]
    return rows[np.argsort(ranks, kind="stable")] if (ranks[1:] < ranks[:-1]).any() else rows


def _raise_if_malformed(
    issues: Sequence[LocatedIssue], records: Array, rows: Array, plan: ParsePlan
) -> None:
    issues_by_column = defaultdict(list)
    for path, issue in issues:
        if issue.column and issue.is_format_error:
            issues_by_column[issue.column].append((path, issue))
    for name, column_issues in issues_by_column.items():
        is_label = name == plan.label
        values = records["label"] if is_label else records["x"][:, list(plan.types).index(name)]
        count = sum(issue.count for _, issue in column_issues)
        if count > MAX_MALFORMED_FRACTION * (count + np.isfinite(values[rows]).sum()):
            path, issue = column_issues[0]
            raise issue.to_error(path)


def _find_valid_values(
    values: Sequence[str], counts: Array, schema_values: Sequence[str], selection: ColumnSelection
) -> Array:
    """Return which of `values` occur and do not mark a missing value."""
    markers = MISSING_TEXT_MARKERS.difference(map(normalise_category, schema_values))
    markers.update(map(normalise_category, selection.missing))
    is_marker = np.array([normalise_category(value) in markers for value in values], bool)
    return np.asarray((counts > 0) & ~is_marker)


def _find_truncated_labels(values: Sequence[str], counts: Array) -> Array:
    """A word that occurs once or twice, and begins a frequent label, was cut by a power loss."""
    frequent_values = [value for value, count in zip(values, counts, strict=True) if count >= 50]
    return np.array(
        [
            count <= 2 and value.isalpha() and any(f.startswith(value) for f in frequent_values)
            for value, count in zip(values, counts, strict=True)
        ],
        bool,
    )


def _select_codes(
    name: str, values: Sequence[str], cells: Array, selection: ColumnSelection
) -> list[int]:
    """Return the vocabulary codes to keep: the schema's categories, then the most frequent."""
    counts = np.bincount(cells[np.isfinite(cells)].astype(np.int64), minlength=len(values))
    schema_columns = selection.schema.columns if selection.schema else ()
    key = normalise_column_name(name)
    known = next((column.categories for column in schema_columns if column.key == key), ())
    codes = np.flatnonzero(_find_valid_values(values, counts, known, selection))
    is_unknown = np.array(match_categories(values, known), np.int64) == UNKNOWN_CATEGORY
    order = np.lexsort((-counts[codes], is_unknown[codes]))
    return sorted(codes[order[:MAX_CATEGORIES]].tolist())


def _convert_codes(cells: Array, codes: Sequence[int]) -> Array:
    """Replace each code by its index in `codes`, or by NaN."""
    mapping = np.full(max(codes, default=0) + 2, np.nan, np.float32)
    mapping[list(codes)] = np.arange(len(codes))
    return mapping[np.fmin(cells, len(mapping) - 1).astype(np.int64)]


def fill_times(times: Array, plan: ParsePlan) -> Array:
    """An unparsable time becomes the previous one. A reset of elapsed time becomes a gap."""
    if not (is_valid := np.isfinite(times)).any():
        return np.arange(len(times), dtype=float)
    if not is_valid.all():
        indices = np.where(is_valid, np.arange(len(times)), is_valid.argmax())
        times = times[np.maximum.accumulate(indices)]
    if not plan.time.is_clock and ((steps := np.diff(times)) < 0).any():
        gap = 100 * np.median(np.abs(steps))
        times = np.cumsum(np.concatenate([times[:1], np.where(steps < 0, gap, steps)]))
    return times


def _list_notes(file: CachedFile) -> list[str]:
    return file.notes + [f"column {name!r} is absent, so missing" for name in file.absent_columns]


def _truncate_notes(notes: list[str]) -> list[str]:
    omitted_count = len(notes) - MAX_NOTE_COUNT
    return notes[:MAX_NOTE_COUNT] + [f"and {omitted_count:,} more such notes"] * (omitted_count > 0)


def _describe_columns(dataset: Dataset, selection: ColumnSelection) -> list[str]:
    assert dataset.header
    sample, notes = sample_rows(dataset.x), []
    for index, column in enumerate(dataset.header.columns):
        if len(column.categories) == MAX_CATEGORIES:
            notes.append(f"column {column.name!r}: only {MAX_CATEGORIES} categories are used")
        elif not column.categories:
            notes.append(describe_outliers(column.name, sample[:, index]))
    if selection.label and dataset.y.dtype.kind == "f":
        notes.append(describe_outliers(selection.label, sample_rows(dataset.y[:, None])[:, 0]))
    return _truncate_notes(list(filter(None, notes))) + [
        f"column {name!r} is not a feature ({reason})"
        for name, reason in dataset.header.unused.items()
        if reason not in (DROPPED, NOT_SELECTED)
    ]
