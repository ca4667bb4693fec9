"""A classifier's results by class: recall, and a confusion matrix of bounded size."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mec_core.tasks.metric_counts import PooledCounts
from mec_core.tensors.weights import Array

# Every evaluated round's report stores these.
MAX_REPORTED_CLASSES = 100
MAX_MATRIX_CLASSES = 20


def select_lowest_recalls(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return at most `MAX_REPORTED_CLASSES` of `rows`, in order of their `recall`."""
    ordered_rows = sorted(rows, key=lambda row: (row["recall"] is None, row["recall"] or 0))
    return ordered_rows[:MAX_REPORTED_CLASSES]


def list_class_results(class_names: Sequence[str], class_counts: Array) -> list[dict[str, Any]]:
    """Return a row for each class. `class_counts` is `PooledCounts.classes`."""
    rounded_counts = np.rint(class_counts).astype(int).tolist()
    return select_lowest_recalls(
        {"name": name, "examples": actual, "predicted": predicted, "correct": correct}
        | {"recall": correct / actual if actual else None}
        for name, (actual, predicted, correct) in zip(class_names, rounded_counts, strict=True)
    )


def build_confusion_matrix(
    class_names: Sequence[str], total: PooledCounts
) -> dict[str, Any] | None:
    """Return the matrix, or None if `total` has errors and does not say between which classes.

    `counts[i][j]` is the number of examples of `classes[i]` that were predicted as `classes[j]`.
    Beyond `MAX_MATRIX_CLASSES`, it has the classes that are most often confused, and `other[i]`
    is the number of remaining examples of `classes[i]`.
    """
    class_sizes, _, true_positives = total.classes.T
    error_counts = class_sizes - true_positives
    confusions = total.sum_confusions()
    if len(class_names) == 2:
        confusions = {(0, 1): error_counts[0], (1, 0): error_counts[1]}
    if error_counts.any() and not confusions:
        return None
    ranked_pairs = sorted(confusions, key=lambda pair: (-confusions[pair], pair))
    ranked_indices = [*(i for pair in ranked_pairs for i in pair), *range(len(class_names))]
    indices = sorted(list(dict.fromkeys(ranked_indices))[:MAX_MATRIX_CLASSES])
    matrix = np.array([[confusions.get((i, j), 0.0) for j in indices] for i in indices])
    np.fill_diagonal(matrix, true_positives[indices])
    return {
        "classes": [class_names[index] for index in indices],
        "class_count": len(class_names),
        "counts": np.rint(matrix).astype(int).tolist(),
        "other": np.rint(class_sizes[indices] - matrix.sum(1)).astype(int).tolist(),
    }
