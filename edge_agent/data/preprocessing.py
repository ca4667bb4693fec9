"""Scaling and one-hot encoding. The exported ONNX graph applies the same steps."""

from collections.abc import Sequence

import numpy as np

from mec_core.data.categories import UNKNOWN_CATEGORY, match_categories
from mec_core.data.schema import Column, Schema
from mec_core.tensors.weights import Array, Floats


def convert_category_codes(codes: Array, source: Column, target: Column) -> Array:
    """Convert indices into the categories of `source` to indices into those of `target`.

    A missing value (NaN) or a category that `target` lacks becomes `UNKNOWN_CATEGORY`.
    """
    mapping = match_categories(source.categories, target.categories)
    indices: Array = np.nan_to_num(codes, nan=-1).astype(int)
    return np.array([*mapping, UNKNOWN_CATEGORY]).take(indices)


def preprocess_features(
    numeric_features: Floats, category_codes: Sequence[Array], schema: Schema
) -> Floats:
    """Standardise `numeric_features` in place, and append the one-hot encoded categories.

    `category_codes` has one array for each of the schema's categorical columns. In a table, a
    missing number becomes 0, which is the column's mean.
    """
    mean, inverse_scale = schema.get_scaling()
    numeric_features -= mean
    numeric_features *= inverse_scale
    if limit := schema.input_limit:
        numeric_features.clip(-limit, limit, out=numeric_features)
    if not schema.columns:
        return numeric_features
    numeric_features[np.isnan(numeric_features)] = 0
    one_hot_columns = [
        codes[:, None] == np.arange(len(column.categories))
        for codes, column in zip(category_codes, schema.categorical_columns, strict=True)
    ]
    return np.concatenate([numeric_features, *one_hot_columns], axis=1, dtype=np.float32)
