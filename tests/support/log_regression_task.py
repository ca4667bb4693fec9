"""A task that mecfl does not have, in one file: regression on the logarithm of a positive label."""

import numpy as np

from edge_agent.training.losses import LOSSES
from mec_core.tasks.base import Task
from mec_core.tasks.registry import TASKS


class LogRegressionTask(Task):
    name = "log-regression"
    loss_name = "squared_error"
    metric_names = ("within_10_percent", "loss")
    primary_metric = "within_10_percent"
    primary_metric_label = "fraction within 10%"

    def validate_schema(self, schema):
        if schema.classes:
            raise ValueError("log-regression requires classes = []")

    def create_placeholder_schema(self, schema):
        return schema.model_copy(update={"classes": (), "target": (1.0, 1.0)})

    def summarise_labels(self, dataset):
        return {"target": (dataset.regression_targets.mean(), dataset.regression_targets.std())}

    def accepts_summary(self, summary):
        return summary.target is not None and not summary.labels

    def encode_targets(self, dataset, schema, strict=True):
        return np.log(dataset.regression_targets).astype(np.float32)

    def get_output_count(self, schema):
        return 1

    def add_onnx_head(self, graph, schema, outputs):
        logarithms = graph.add_node("Reshape", outputs, np.array([-1]))
        graph.add_node("Exp", logarithms, output=graph.add_output("prediction", np.float32))

    def _count_batch(self, schema, outputs, targets):
        return {"sums": (float(np.sum(np.abs(outputs[:, 0] - targets) < np.log(1.1))),)}

    def _can_pool(self, counts):
        return counts.sums is None or len(counts.sums) == 1

    def _compute_metrics(self, total):
        return {"within_10_percent": total.sums[0] / total.examples} if total.sums.size else {}

    def _get_details_size(self, schema):
        return 1

    def _encode_details(self, schema, counts):
        return np.array(counts.sums)

    def _decode_details(self, schema, values):
        return {"sums": values.tolist()}


def compute_squared_error(job, inputs, outputs, targets):
    errors = outputs - targets[:, None]
    return errors[:, 0] ** 2, 2 * errors


def register_task(set_item):
    set_item(TASKS, LogRegressionTask.name, LogRegressionTask())
    set_item(LOSSES, LogRegressionTask.loss_name, compute_squared_error)
