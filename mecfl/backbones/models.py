"""Finds the backbone of a trained model, for export and evaluation on the operator's machine."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import xxhash

from edge_agent.backbones.features import FeatureReader
from edge_agent.data.dataset import DatasetSplits
from edge_agent.data.readers.registry import read_dataset
from edge_agent.data.selection import ColumnSelection
from mec_core.backbones.file import TENSOR_NAME
from mec_core.export.serialisation import ModelFile
from mec_core.job.config import Job
from mecfl.backbones.preparation import get_cache_path, load_backbone, store_backbone


def cache_model_backbone(
    model: ModelFile, download: Callable[[str, Path], object] | None = None
) -> None:
    """Put the backbone of `model` in the cache, from its file or with `download(name, path)`."""
    name = model.plan.job.backbone
    if TENSOR_NAME in model.arrays:
        store_backbone(model.arrays[TENSOR_NAME].tobytes())
    elif name and download:
        load_backbone(name, lambda path: download(name, path))


def read_job_dataset(path: Path, selection: ColumnSelection, job: Job) -> DatasetSplits:
    """Read `path` as a board would for `job`."""
    return apply_backbone(partial(read_dataset, path), selection, job, str(path.resolve()))


def apply_backbone(
    read: Callable[[ColumnSelection], DatasetSplits],
    selection: ColumnSelection,
    job: Job,
    source_name: str,
) -> DatasetSplits:
    """Return `read(selection)`, as features if `job` has a backbone. Each source has a cache."""
    if not job.backbone:
        return read(selection)
    from edge_agent.backbones.extractor import FeatureExtractor  # imports onnxruntime

    cache_name = xxhash.xxh3_128_hexdigest(f"{job.backbone} {source_name}".encode())
    reader = FeatureReader(
        lambda: FeatureExtractor(load_backbone(job.backbone)),
        get_cache_path(f"{cache_name}.features"),
    )
    return reader.read_features(read, selection)
