"""A model family that mecfl does not have, in one file: ridge regression in closed form."""

import numpy as np

from edge_agent.training.base import LocalTrainer
from edge_agent.training.batches import encode_targets
from edge_agent.training.registry import TRAINERS
from mec_core.models.base import ModelFamily
from mec_core.models.registry import FAMILIES
from mec_core.tensors.weights import Layout, TensorSpec, Weights

PENALTY = 1e-3


class RidgeFamily(ModelFamily):
    name = syntax = "ridge"

    @classmethod
    def parse(cls, model):
        return cls(model) if model == "ridge" else None

    def get_layout(self, plan):
        weight = TensorSpec("weight", (plan.output_count, *plan.data.shape))
        return Layout((weight, TensorSpec("bias", (plan.output_count,))))

    def add_onnx_body(self, graph, plan, weights, traced):
        return graph.add_node("Gemm", graph.MODEL_INPUTS, *weights.to_tensors().values(), transB=1)


class RidgeTrainer(LocalTrainer):
    def train_local_model(self, training, global_weights):
        plan, rows = training.plan, training.rows
        inputs = np.c_[training.dataset.preprocess_inputs(rows, plan.data), np.ones(len(rows))]
        targets = encode_targets(plan, training.dataset)[rows]
        targets = np.eye(plan.output_count)[targets] if plan.data.classes else targets[:, None]
        gram = inputs.T @ inputs + PENALTY * np.eye(inputs.shape[1])
        solution = np.linalg.solve(gram, inputs.T @ targets)
        return Weights.from_tensors(plan.layout, {"weight": solution[:-1].T, "bias": solution[-1]})

    def create_forward_function(self, plan, weights):
        weight, bias = weights.to_tensors().values()
        return lambda inputs: inputs @ weight.T + bias


def register_family(set_item):
    set_item(FAMILIES, RidgeFamily.name, RidgeFamily)
    set_item(TRAINERS, RidgeFamily.name, RidgeTrainer())
