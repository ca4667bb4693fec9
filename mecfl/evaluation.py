"""Scoring of a meta-model on the operator's own data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge_agent.data.selection import ColumnSelection
from edge_agent.training.deployment_evaluation import evaluate_all_labels
from mec_core.errors import DataError
from mec_core.export.serialisation import ModelFile
from mec_server.rounds.quality import pool_evaluation
from mecfl.backbones.models import cache_model_backbone, read_job_dataset


def evaluate_on_file(model: ModelFile, path: Path, selection: ColumnSelection) -> dict[str, Any]:
    """Return the output of `mecfl evaluate --json`. Data with a test split is scored on that."""
    plan = model.plan
    cache_model_backbone(model)
    selection = replace(selection.restrict_to_job(plan.job), schema=plan.data)
    splits = read_job_dataset(path, selection, plan.job)
    dataset = splits.train if splits.test is None else splits.test
    if mismatch := dataset.find_input_mismatch(plan.data):
        cause = mismatch.partition(";")[0]  # the remedy applies only to training
        raise DataError(f"{path} does not match the model: {cause}")
    if not (is_known := plan.task.get_known_label_mask(dataset, plan.data)).any():
        raise DataError(f"no label in {path} is one of the model's classes; check --label")
    counts = evaluate_all_labels(plan, model.weights, dataset, np.arange(len(dataset)))
    return {
        "metrics": plan.task.pool_metrics([counts]),
        # Errors on a label that the model lacks belong to no class, so they would distort this.
        "quality": pool_evaluation(plan, [counts]).quality if is_known.all() else {},
        "unknown_label_count": int(np.sum(~is_known)),
        "example_count": len(dataset),
        "skipped_count": splits.skipped_count,
        "model_digest": model.weights.digest,
    }
