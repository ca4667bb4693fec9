"""Reads a data set of images as the feature vectors of a backbone."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edge_agent.backbones.feature_cache import FeatureCache
from edge_agent.data.dataset import Dataset, DatasetSplits
from edge_agent.data.selection import ColumnSelection
from mec_core.errors import DataError
from mec_core.tensors.weights import Array, Floats

if TYPE_CHECKING:
    from edge_agent.backbones.extractor import FeatureExtractor


class FeatureReader:
    """Runs the backbone only on images whose features are not in the file `cache_path`.

    The extractor is released after each read, so a training board does not hold it in memory.
    """

    def __init__(
        self, create_extractor: Callable[[], "FeatureExtractor"], cache_path: Path
    ) -> None:
        self._create_extractor = create_extractor
        self._extractor: FeatureExtractor | None = create_extractor()
        self._cache = FeatureCache(cache_path, self._extractor.feature_count)
        self._last_result: tuple[DatasetSplits, DatasetSplits] | None = None  # as read, as features

    def read_features(
        self, read: Callable[[ColumnSelection], DatasetSplits], selection: ColumnSelection
    ) -> DatasetSplits:
        """Return `read(selection)`, with each image replaced by its features."""
        try:
            splits = read(replace(selection, schema=None, encode_image=self._encode_file))
            if self._last_result is None or self._last_result[0] is not splits:
                test = splits.test and self._encode_arrays(splits.test)
                features = replace(splits, train=self._encode_arrays(splits.train), test=test)
                if self._last_result is None:  # only the first read requests every image
                    self._cache.remove_unused()
                self._last_result = splits, features
        finally:
            self._extractor = None
        return self._last_result[1]

    def _encode_file(self, path: Path) -> Floats:
        try:
            contents = path.read_bytes()
        except PermissionError:
            raise DataError(f"{path} cannot be read; check its permissions") from None
        return self._cache.get_features(contents, lambda: self._get_extractor().encode_file(path))

    def _encode_arrays(self, dataset: Dataset) -> Dataset:
        if dataset.image_paths is not None:  # `_encode_file` has been applied
            return dataset
        if dataset.header:
            raise DataError("a backbone takes images, but the data is a table; remove `backbone`")
        return replace(dataset, x=np.stack([self._encode_image(image) for image in dataset.x]))

    def _encode_image(self, image: Array) -> Floats:
        contents = f"{image.dtype}{image.shape}".encode() + image.tobytes()
        return self._cache.get_features(
            contents, lambda: self._get_extractor().encode_pixels(image[None])[0]
        )

    def _get_extractor(self) -> "FeatureExtractor":
        self._extractor = self._extractor or self._create_extractor()
        return self._extractor
