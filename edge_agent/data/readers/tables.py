"""Reads a set of table files as one dataset. A later call parses only the new records."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edge_agent.data.dataset import DatasetSplits
from edge_agent.data.readers.column_plan import (
    FeatureSelection,
    ParsePlan,
    TableProfile,
    select_features,
)
from edge_agent.data.readers.column_types import ColumnType, is_mostly_numeric
from edge_agent.data.readers.directory_scan import ScannedFile
from edge_agent.data.readers.issues import IssueLog
from edge_agent.data.readers.raw_table import ReadPosition, validate_table_size
from edge_agent.data.readers.record_parser import RecordParser
from edge_agent.data.readers.table_assembly import TableAssembler, raise_if_damaged
from edge_agent.data.readers.table_cache import CachedFile, TableCache
from edge_agent.data.readers.table_file import (
    TableFile,
    make_column_error,
    open_table_file,
    require_columns,
)
from edge_agent.data.readers.text_file import ContentChangedError
from edge_agent.data.selection import ColumnSelection
from mec_core.data.schema import normalise_column_name
from mec_core.errors import DataError

SAMPLE_ROW_COUNT = 2000  # rows from which the columns' types are inferred
MIN_COPY_LENGTH = 1000  # two files with fewer equal characters may be equal by chance


class TableReader:
    def __init__(self, origin: Path, cache_directory: Path | None = None) -> None:
        self._origin, self._cache = origin, TableCache(cache_directory)
        self._assembler = TableAssembler(origin, self._cache)
        self._profile: TableProfile | None = None
        self._profile_key: object = None

    def read(self, files: Sequence[ScannedFile], selection: ColumnSelection) -> DatasetSplits:
        """`files` are in the order of their names, the oldest first."""
        try:
            features, paths, errors = self._update_cache(files, selection)
            if self._update_types(features.plan):
                features, paths, errors = self._update_cache(files, selection)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # a write may be partial, on a full disk
                self._cache.reset(None)
            raise
        self._cache.compact()
        self._cache.save()
        return self._assembler.assemble(features, selection, paths, errors)

    def _update_cache(
        self, files: Sequence[ScannedFile], selection: ColumnSelection
    ) -> tuple[FeatureSelection, dict[int, str], list[DataError]]:
        """Return the features, the path of each cached file by ID, and the unreadable files."""
        profile = self._get_profile(files, selection)
        features = select_features(
            self._origin, profile, selection, self._cache.manifest.revised_types
        )
        cached_plan = self._cache.manifest.plan
        if cached_plan is None or not features.plan.is_subset_of(cached_plan):
            self._cache.reset(features.plan)
        manifest = self._cache.manifest
        entry_by_version = {
            version: entry for entry in manifest.files for version in entry.versions
        }
        entries_by_identity = defaultdict(list)
        for entry in manifest.files:
            entries_by_identity[entry.identity].append(entry)
        paths, errors = dict[int, str](), list[DataError]()
        versions = defaultdict(list)
        for file in files:
            try:
                entry = entry_by_version.get(file.version) or self._read_file(
                    file, selection, entries_by_identity, paths
                )
            except DataError as error:
                errors.append(error)
                continue
            if (
                file.version not in entry_by_version
                and Path(file.path).stat().st_ino != file.version[0]
            ):
                raise FileNotFoundError(file.path)  # it was rotated while it was read
            if entry.id in paths:
                errors.append(DataError(f"{file.path} is a copy of {paths[entry.id]}"))
            paths.setdefault(entry.id, file.path)
            versions[entry.id].append(file.version)
        manifest.files = [entry for entry in manifest.files if entry.id in paths]
        for entry in manifest.files:
            entry.versions = versions[entry.id]
        return features, paths, errors

    def _open_file(self, file: ScannedFile, selection: ColumnSelection) -> TableFile:
        manifest = self._cache.manifest
        try:
            table = open_table_file(Path(file.path), selection, manifest.layout)
        except PermissionError:
            raise DataError(f"{file.path} cannot be read; run `edge-agent doctor`") from None
        if selection.require_labels and selection.label is None:
            problem = "is a table; name the column to predict with --label"
            raise make_column_error(file.path, table.names, problem)
        label = selection.label if selection.require_labels else None
        require_columns(file.path, table.names, list(filter(None, [label, selection.group_by])))
        if table.layout and table.layout.header_lines and not selection.column_names:
            manifest.layout = table.layout
        return table

    def _get_profile(
        self, files: Sequence[ScannedFile], selection: ColumnSelection
    ) -> TableProfile:
        """Infer the types once, and again when a log that had only begun has doubled."""
        key = selection.label, selection.column_names, selection.missing
        profile, row_count = self._profile, sum(f.row_count for f in self._cache.manifest.files)
        is_sufficient = profile and (
            profile.row_count >= SAMPLE_ROW_COUNT or row_count < 2 * profile.row_count
        )
        if profile and is_sufficient and key == self._profile_key:
            return profile
        previous_layout = self._cache.manifest.layout
        sample, errors = self._read_sample(files, selection)
        if errors and self._cache.manifest.layout != previous_layout:
            sample, errors = self._read_sample(files, selection)  # older files may lack the header
        if not sample:
            raise errors[0]
        self._profile, self._profile_key = TableProfile.from_sample(sample, selection.label), key
        return self._profile

    def _read_sample(
        self, files: Sequence[ScannedFile], selection: ColumnSelection
    ) -> tuple[dict[str, list[str]], list[DataError]]:
        """Return the first rows by column. The first file that has rows determines the columns."""
        sample, errors, row_count = dict[str, list[str]](), list[DataError](), 0
        missing = {code.strip() for code in selection.missing}
        for file in files:
            try:
                table, issues = self._open_file(file, selection), IssueLog()
                index_by_key = {normalise_column_name(n): i for i, n in enumerate(table.names)}
                for batch in table.iter_batches(ReadPosition(), issues):
                    sample = sample or {name: [] for name in table.names}
                    for name, cells in sample.items():
                        if (index := index_by_key.get(normalise_column_name(name))) is not None:
                            new_cells = batch.columns[index][: SAMPLE_ROW_COUNT - row_count]
                            cells += ("" if cell in missing else cell for cell in new_cells)
                    if (row_count := row_count + len(batch.records)) >= SAMPLE_ROW_COUNT:
                        return sample, errors
                if not sample:
                    raise_if_damaged([(file.path, issue) for issue in issues.issues], 0)
                    notes = "".join(f" ({note})" for note in table.notes[-1:] if "waits" in note)
                    raise DataError(f"{file.path} has a header and no rows{notes}; add some")
            except DataError as error:
                errors.append(error)
        return sample, errors

    def _read_file(
        self,
        file: ScannedFile,
        selection: ColumnSelection,
        entries_by_identity: dict[str, list[CachedFile]],
        paths: dict[int, str],
    ) -> CachedFile:
        """Continue the cached file with which this one begins, or else add a new one."""
        table, manifest = self._open_file(file, selection), self._cache.manifest
        candidates = entries_by_identity[table.identity]
        for entry in sorted(candidates, key=lambda entry: -entry.position.length):
            if entry.id in paths and entry.position.length < MIN_COPY_LENGTH:
                continue
            try:
                self._append_records(file, table, entry)
            except ContentChangedError:
                continue
            return entry
        entry = CachedFile(id=manifest.next_file_id, identity=table.identity)
        manifest.next_file_id += 1
        self._append_records(file, table, entry)
        manifest.files.append(entry)
        candidates.append(entry)
        return entry

    def _append_records(self, file: ScannedFile, table: TableFile, entry: CachedFile) -> None:
        manifest = self._cache.manifest
        assert manifest.plan
        plan = manifest.plan
        parser = RecordParser(
            plan, manifest.vocabularies, table.names, table.default_decimal_mark, entry.issues
        )
        parser.decimal_mark, entry.absent_columns = entry.decimal_mark, parser.list_absent_columns()
        if 2 * len(entry.absent_columns) > len(plan.types):
            require_columns(file.path, table.names, entry.absent_columns)
        other_row_count = sum(other.row_count for other in manifest.files if other is not entry)
        for batch in table.iter_batches(entry.position, entry.issues):
            row_count = entry.row_count + len(batch.records)
            validate_table_size(file.path, other_row_count + row_count, len(plan.types))
            records = parser.parse(batch)
            records["file_id"] = entry.id
            if entry.first_time is None and len(
                times := records["time"][np.isfinite(records["time"])]
            ):
                entry.first_time = float(np.median(times[:5]))
            self._cache.append(records)
            entry.row_count, entry.position = row_count, table.position.model_copy()
            entry.decimal_mark = parser.decimal_mark
        entry.position, entry.notes = table.position.model_copy(), table.notes

    def _update_types(self, plan: ParsePlan) -> bool:
        """Correct the inferred types that the rows after the sample disprove."""
        assert self._profile
        manifest, revised = self._cache.manifest, dict[str, ColumnType]()
        word_counts = defaultdict[str, int](int)
        for issue in (issue for entry in manifest.files for issue in entry.issues.issues):
            word_counts[issue.column] += 0 if issue.is_format_error else issue.count
        assert manifest.plan
        records = self._cache.get_records()
        for index, (name, parsed_type) in enumerate(manifest.plan.types.items()):
            inferred_type = manifest.revised_types.get(name, self._profile.types.get(name))
            values = manifest.vocabularies.get(name, [])
            is_inferred_text = inferred_type is parsed_type is ColumnType.CATEGORICAL
            if is_inferred_text and len(values) >= 20 and is_mostly_numeric(values):
                revised[name] = ColumnType.NUMERIC
            has_late_words = inferred_type is ColumnType.EMPTY and word_counts[name] >= 20
            if has_late_words and np.isnan(records["x"][:, index]).all():
                revised[name] = ColumnType.CATEGORICAL
        has_word_labels = plan.label_type is ColumnType.NUMERIC and word_counts[plan.label] >= 5
        if plan.label and has_word_labels and len(np.unique(records["label"])) <= 20:
            revised[plan.label] = ColumnType.CATEGORICAL
        manifest.revised_types |= revised
        return bool(revised)
