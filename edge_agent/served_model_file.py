"""The arrays that a served model's file holds in addition to the personalised weights."""

from mec_core.errors import MecflError
from mec_core.export.serialisation import ModelFile
from mec_core.tensors.weights import Weights

GLOBAL_WEIGHTS_KEY = "global"  # the meta-model's vector; absent if it is served unadapted
GRAPH_KEY = "graph"  # a traced ONNX graph, for the families that need one
GLOBAL_GRAPH_KEY = "global_graph"


def select_global_model(model: ModelFile) -> ModelFile:
    """Return the unadapted meta-model that is stored in a served model's file."""
    if not model.note:
        raise MecflError(
            "this device's model was saved without its meta-model; "
            "use --model personal until the next deployment"
        )
    if GLOBAL_WEIGHTS_KEY not in model.arrays:
        return model
    weights = Weights(model.plan.layout, model.arrays[GLOBAL_WEIGHTS_KEY])
    arrays = {GRAPH_KEY: model.arrays[GLOBAL_GRAPH_KEY]} if GLOBAL_GRAPH_KEY in model.arrays else {}
    return ModelFile(model.plan, weights, arrays, model.note)
