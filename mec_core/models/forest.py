"""The family of random forests. Each update is a set of new trees, encoded as in `trees.py`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mec_core.errors import MecflError
from mec_core.models import trees as tree_arrays
from mec_core.models.base import ModelFamily, ModelProvider
from mec_core.models.trees import BRANCHES, FEATURE, THRESHOLD, VALUES
from mec_core.reasons import Reason, ReasonCode
from mec_core.tasks.registry import get_task
from mec_core.tensors.compression import EncodedVector
from mec_core.tensors.weights import Array, Floats, Layout, TensorSpec, Weights

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_core.job.plan import Plan
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

TREES_FORMAT = "trees"
SUPPORTED_DEFENCES = ("rafl", "none", "fedavg")

_MODEL_PATTERN = re.compile(r"forest(:[1-9]\d{0,3}(,([2-9]|[1-9]\d{1,4}))?)?", re.ASCII)


class ForestFamily(ModelFamily):
    name = "forest"
    syntax = "forest[:TREES[,LEAVES]]"
    update_format = TREES_FORMAT
    default_keys: ClassVar[Mapping[str, Any]] = {
        "rounds": 1,
        "compression": "float32",
        "leaf_size": tree_arrays.MIN_LEAF_SIZE,
    }
    ignored_keys = frozenset(
        {"epochs", "batch_size", "optimiser", "learning_rate", "cooldown", "momentum"}
        | {"proximal", "beta", "server_momentum", "compression", "weight_decay"}
    )
    memory_keys = ("model", "participation")
    has_fixed_latency = False

    def __init__(self, model: str, tree_count: int = 100, max_leaf_count: int = 256) -> None:
        super().__init__(model)
        self.tree_count, self.max_leaf_count = tree_count, max_leaf_count

    @classmethod
    def parse(cls, model: str) -> ForestFamily | None:
        if not _MODEL_PATTERN.fullmatch(model := model.lower()):
            return None
        return cls(model, *map(int, re.findall(r"\d+", model)))

    def validate_job(self, job: Job) -> None:
        subject = f'model = "{self.model}"'
        if not get_task(job.task).requires_labels:
            raise ValueError(f'{subject} does not support task = "{job.task}"; remove `model`')
        if job.is_protected:
            raise ValueError(
                f'{subject} does not support protection = "{job.protection}" with privacy = '
                f'"{job.privacy}", because trees cannot be masked or noised; use another model'
            )
        if job.compression != "float32":
            raise ValueError(
                f'{subject} requires compression = "float32", got "{job.compression}"; '
                "remove `compression`"
            )
        if job.defence not in SUPPORTED_DEFENCES:
            raise ValueError(
                f'{subject} does not support defence = "{job.defence}", because trees cannot be '
                "compared coordinate by coordinate; remove `defence`"
            )
        for key in ("auto_cluster", "start_from", "server_momentum"):
            if getattr(job, key):
                raise ValueError(f"{subject} does not support `{key}`; remove it")

    def complete_plan(self, plan: Plan, devices: ModelProvider) -> Plan:
        """Divide the trees among the updates that the whole job is expected to receive."""
        devices_per_round = max(1, round(plan.job.participation * devices.device_count))
        update_count = max(1, plan.job.rounds) * devices_per_round
        return plan.replace(trees_per_update=math.ceil(self.tree_count / update_count))

    def get_layout(self, plan: Plan) -> Layout:
        shape = (self.tree_count, self.max_leaf_count, VALUES.start + plan.output_count)
        return Layout((TensorSpec("trees", shape),))

    def create_initial_weights(self, plan: Plan, devices: ModelProvider) -> Weights:
        return Weights(plan.layout, np.zeros(plan.layout.size, np.float32))

    def get_update_size(self, plan: Plan) -> int:
        return plan.layout.size // self.tree_count * plan.trees_per_update

    def find_update_error(self, plan: Plan, update: EncodedVector) -> Reason | None:
        trees = tree_arrays.get_tree_view(update.decode(), plan.layout)
        feature_count = math.prod(plan.input_shape)
        detail = tree_arrays.find_tree_error(trees, feature_count, bool(plan.data.classes))
        return Reason(ReasonCode.INVALID_TREE, detail) if detail else None

    def apply_update(
        self,
        plan: Plan,
        weights: Weights,
        aggregate: Floats,
        add_delta: Callable[[Weights, Floats], Weights],
    ) -> Weights:
        return tree_arrays.prepend_trees(weights, aggregate)

    def merge_weights(
        self, local: Weights, remote: Weights, local_share: float, remote_share: float
    ) -> Weights:
        return tree_arrays.merge_forests(local, remote)

    def grow_weights(self, weights: Weights, layout: Layout, input_indices: Array) -> Weights:
        old_trees = tree_arrays.get_tree_view(weights.vector, weights.layout)
        trees = np.zeros(layout.tensors[0].shape, np.float32)
        trees[..., : old_trees.shape[-1]] = old_trees  # new classes have probability 0
        if input_indices[-1] != len(input_indices) - 1:
            trees[:, :-1, FEATURE] = input_indices[old_trees[:, :-1, FEATURE].astype(int)]
        return Weights(layout, trees.ravel())

    def extrapolate_weights(self, weights: Weights, update: Floats) -> Weights:
        return Weights(weights.layout, np.resize(update, weights.layout.size))

    def estimate_relative_cost(self, plan: Plan) -> float:
        return self.tree_count * math.log2(self.max_leaf_count)

    def add_onnx_body(
        self, graph: OnnxGraphBuilder, plan: Plan, weights: Weights, traced: bytes
    ) -> str:
        trees, is_classifier = tree_arrays.get_active_trees(weights), bool(plan.data.classes)
        if not len(trees):
            raise MecflError("the forest has no trees yet; wait for its first round")
        mean = graph.add_node(
            "TreeEnsembleRegressor",
            graph.add_node("Flatten", graph.MODEL_INPUTS),
            domain="ai.onnx.ml",
            n_targets=plan.output_count,
            **_build_ensemble_attributes(trees, is_classifier),
        )
        if not is_classifier:
            return mean
        min_probability = np.array(tree_arrays.MIN_PROBABILITY, np.float32)
        return graph.add_node("Log", graph.add_node("Add", mean, min_probability))


def _build_ensemble_attributes(trees: Floats, omit_zero_values: bool) -> dict[str, Any]:
    """Return the attributes of a TreeEnsembleRegressor."""
    tree_count, leaf_count = trees.shape[:2]
    branches = trees[..., BRANCHES].astype(int)
    branches[:, -1] = 0
    is_present = np.zeros((tree_count, 2 * leaf_count), bool)
    is_present[np.arange(tree_count)[:, None, None], branches] = True  # id 0 marks each root
    tree_ids, node_ids = np.nonzero(is_present)
    is_split = node_ids < leaf_count
    splits = np.where(is_split[:, None], trees[tree_ids, node_ids % leaf_count, : VALUES.start], 0)
    values = trees[..., VALUES] * tree_arrays.compute_vote_shares(trees)[:, None, None]
    value_tree_ids, leaf_indices, output_indices = np.nonzero(
        is_present[:, leaf_count:, None] & ((values != 0) | (not omit_zero_values))
    )
    # onnxruntime requires ids below the number of nodes, so number each tree's consecutively.
    compact_ids = is_present.cumsum(axis=1) - 1
    child_ids = compact_ids[tree_ids[:, None], splits[:, BRANCHES].astype(int)]
    return {
        "nodes_treeids": tree_ids.tolist(),
        "nodes_nodeids": compact_ids[tree_ids, node_ids].tolist(),
        "nodes_modes": np.where(is_split, "BRANCH_LEQ", "LEAF").tolist(),
        "nodes_featureids": splits[:, FEATURE].astype(int).tolist(),
        "nodes_values": splits[:, THRESHOLD].tolist(),
        "nodes_truenodeids": child_ids[:, 0].tolist(),
        "nodes_falsenodeids": child_ids[:, 1].tolist(),
        "target_treeids": value_tree_ids.tolist(),
        "target_nodeids": compact_ids[value_tree_ids, leaf_count + leaf_indices].tolist(),
        "target_ids": output_indices.tolist(),
        "target_weights": values[value_tree_ids, leaf_indices, output_indices].tolist(),
    }
