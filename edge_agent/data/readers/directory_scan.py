"""Lists the data files under a directory that also contains other files."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple, TypeAlias

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".parquet", ".pq", ".jsonl", ".ndjson"}
TEXT_SUFFIXES = {".txt", ".log", ".dat", ".json"}  # read as tables if no file has a table suffix
IMAGE_SUFFIXES = {
    f".{suffix}"
    for suffix in ("jpg", "jpeg", "png", "bmp", "gif", "tif", "tiff", "webp", "pgm", "ppm")
}
_HIDDEN_PREFIXES = (".", "~$", "__MACOSX", "lost+found")
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)
# log.csv.1, log.csv-20260301 and log.csv.2026-03-01_12
_ROTATED_NAME = re.compile(
    r"(.+\.[A-Za-z]\w*?|[^.]+?(?=\.))(?:\.(\d{1,5})|[-._](\d{4}[-\d_T]{4,}))"
)

FileVersion: TypeAlias = tuple[int, int, int]  # inode, size and modification time


class ScannedFile(NamedTuple):
    path: str
    version: FileVersion

    @property
    def size(self) -> int:
        return self.version[1]


def scan_files(path: Path) -> list[ScannedFile]:
    """Return the files under a directory, at any depth, or else a file and its rotations.

    Each directory's files come first, sorted by name, and then its subdirectories.
    """
    if path.is_dir():
        return list(_iter_files(str(path), set()))
    files = []
    with suppress(OSError):  # the directory may be traversable and not readable
        name = path.name
        for sibling in os.listdir(path.parent):  # noqa: PTH208 - it runs for each request
            if sibling.startswith(name) and sibling != name == strip_rotation_suffix(sibling):
                files += _scan_file(str(path.with_name(sibling)))
    return sorted(files) + _scan_file(str(path))


def strip_rotation_suffix(name: str) -> str:
    """Return the name that a rotated or compressed log had while it was written."""
    name = _COMPRESSION_SUFFIX.sub("", name)
    return match[1] if (match := _ROTATED_NAME.fullmatch(name)) else name


def get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122


def select_table_files(files: Sequence[ScannedFile]) -> list[ScannedFile]:
    suffixes = [get_suffix(strip_rotation_suffix(file.path.rpartition("/")[2])) for file in files]
    accepted = TABLE_SUFFIXES if TABLE_SUFFIXES.intersection(suffixes) else TEXT_SUFFIXES
    return [file for file, suffix in zip(files, suffixes, strict=True) if suffix in accepted]


def sort_logs(files: Sequence[ScannedFile]) -> list[ScannedFile]:
    """Sort the oldest first, by name. Omit empty files, and archives that are being written."""
    paths = {file.path for file in files}

    def is_complete(file: ScannedFile) -> bool:
        original_path = _COMPRESSION_SUFFIX.sub("", file.path)
        return file.size > 0 and (original_path == file.path or original_path not in paths)

    def get_sort_key(file: ScannedFile) -> tuple[object, ...]:
        directory, _, name = _COMPRESSION_SUFFIX.sub("", file.path).rpartition("/")
        match = _ROTATED_NAME.fullmatch(name)
        name, number, date = match.groups("") if match else (name, "", "")
        parts = re.split(r"([0-9]+)", f"{directory}/{name}")
        natural_name = [int(part) if index % 2 else part for index, part in enumerate(parts)]
        return natural_name, not match, -int(number or 0), re.sub(r"\D", "", date)

    return sorted(filter(is_complete, files), key=get_sort_key)


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries sorted by name, without hidden files and editors' lock files."""
    return sorted(
        path for path in directory.iterdir() if not path.name.startswith(_HIDDEN_PREFIXES)
    )


def format_skipped_files(directory: Path, skipped_paths: Sequence[str]) -> tuple[str, ...]:
    """Return one note that names the first of `skipped_paths`, or none if it is empty."""
    if not skipped_paths:
        return ()
    names = ", ".join(os.path.relpath(path, directory) for path in skipped_paths[:3])
    remainder = f" and {len(skipped_paths) - 3:,} more" if skipped_paths[3:] else ""
    return (f"{directory}: skipped {names}{remainder}",)


def compute_data_fingerprint(path: Path) -> list[tuple[str, int, int]]:
    """Return the names, sizes and modification times of `path` and its top-level entries."""
    paths = [path, *list_visible_entries(path)] if path.is_dir() else [path]
    for entry in paths[1:]:
        if entry.name.lower() == "train" and entry.is_dir():
            paths += list_visible_entries(entry)
    return [(p.name, (stat := p.stat()).st_size, stat.st_mtime_ns) for p in paths if p.exists()]


def _scan_file(path: str) -> list[ScannedFile]:
    """Return no file if it has just been rotated away, or is not a regular file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if S_ISREG((stat := os.stat(path)).st_mode):  # noqa: PTH116
            return [ScannedFile(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns))]
    return []


def _iter_files(directory: str, visited: set[str]) -> Iterator[ScannedFile]:
    """Follow symbolic links, but enter no directory twice."""
    if (real_path := os.path.realpath(directory)) in visited:
        return
    visited.add(real_path)
    subdirectories = []
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith(_HIDDEN_PREFIXES):
                continue
            if entry.is_dir():
                subdirectories.append(entry.path)
            else:
                yield from _scan_file(entry.path)
    for subdirectory in subdirectories:
        yield from _iter_files(subdirectory, visited)
