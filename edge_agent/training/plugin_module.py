"""Builds a plug-in's module. A server can name only factories that the owner has installed."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from edge_agent.errors import PrivateDataError
from mec_core.errors import ConfigError, MecflError, MissingDependencyError
from mec_core.job.config import Job
from mec_core.job.plan import Plan, TensorSpecs
from mec_core.models.plugin import PLUGIN_PREFIX
from mec_core.tensors.weights import TensorRole, TensorSpec

ENTRY_POINT_GROUP = "mecfl.models"
MAX_GROUP_NORM_GROUPS = 32
INTEGER_TOLERANCE = 0.05  # the rounding error of scaling and unscaling an index is below this

_REGISTERED_FACTORIES: dict[str, Callable[..., object]] = {}


def register_plugin(name: str, factory: Callable[..., object]) -> None:
    """Make `factory` available as `plugin:NAME` in this process, without an entry point."""
    _REGISTERED_FACTORIES[name] = factory


class PluginModule(nn.Module):
    """Adapts a plug-in's module, `inner`, to take scaled inputs and return one float32 tensor."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self._unscaled_dtype: torch.dtype | None = None
        with wrap_plugin_errors(plan.job):
            self.factory = _load_factory(plan.job.model)
            self.inner = _call_factory(self.factory, plan).float().eval()
            self._unscaled_dtype = _detect_index_inputs(self.inner, plan.input_shape)
            with torch.no_grad():  # this also initialises lazy modules
                shape = tuple(self(torch.zeros(2, *plan.input_shape)).shape)
        if shape != (2, plan.output_count):
            raise ConfigError(
                f"{plan.job.model} returned shape {shape} for 2 examples; "
                f"return {(2, plan.output_count)}"
            )
        if plan.job.privacy == "record":
            _replace_batch_statistics(self.inner)
        self.eval()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.select_outputs(self.run_inner(inputs))

    def run_inner(self, inputs: torch.Tensor) -> Any:
        """Return whatever the plug-in's `forward` returns."""
        if self._unscaled_dtype is not None:
            inputs = self._restore_raw_inputs(inputs).to(self._unscaled_dtype)
        return self.inner(inputs)

    def select_outputs(self, result: Any) -> torch.Tensor:
        """Return the first item of a tuple or a mapping, unless it has "logits"."""
        if isinstance(result, Mapping) and result:
            result = result.get("logits", next(iter(result.values())))
        elif isinstance(result, tuple | list) and result:
            result = result[0]
        if not isinstance(result, torch.Tensor):
            raise ConfigError(
                f"{self._plan.job.model} returned {type(result).__name__} from forward; "
                "return a tensor, or a tuple that starts with one"
            )
        return (result[:, None] if result.ndim == 1 else result).float()

    def train(self, mode: bool = True) -> "PluginModule":
        """Frozen normalisation layers stay in evaluation mode, so their statistics are kept."""
        super().train(mode)
        for layer in _iter_frozen_norms(self.inner):
            layer.eval()
        return self

    def get_state(self) -> dict[str, torch.Tensor]:
        """Return the plug-in's state dict, with a shared tensor only under its first name."""
        entry_by_id: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in self.inner.state_dict(keep_vars=True).items():
            entry_by_id.setdefault(id(tensor), (name, tensor))
        return dict(entry_by_id.values())

    def get_tensor_specs(self) -> TensorSpecs:
        frozen_ids = {id(b) for layer in _iter_frozen_norms(self.inner) for b in layer.buffers()}

        def infer_role(tensor: torch.Tensor) -> TensorRole:
            if isinstance(tensor, nn.Parameter):
                return "trained" if tensor.requires_grad else "frozen"
            # Integer and boolean buffers are counters, indices or masks, which have no mean.
            # Under DP-SGD no buffer is sent, because it would have no noise.
            is_averaged = tensor.is_floating_point() and self._plan.job.privacy != "record"
            return "buffer" if is_averaged and id(tensor) not in frozen_ids else "frozen"

        specs = [
            TensorSpec(name, tuple(t.shape), str(t.dtype).removeprefix("torch."), infer_role(t))
            for name, t in self.get_state().items()
        ]
        return TensorSpecs.parse({"tensors": specs}, self._plan.job.model)

    def _restore_raw_inputs(self, inputs: torch.Tensor) -> torch.Tensor:
        schema = self._plan.data
        padding = inputs.shape[1] - len(schema.mean)  # one-hot inputs are not scaled
        shape = (-1,) + (1,) * (inputs.ndim - 2)
        scale = inputs.new_tensor(schema.scale + (1.0,) * int(padding)).reshape(shape)
        mean = inputs.new_tensor(schema.mean + (0.0,) * int(padding)).reshape(shape)
        values = inputs * scale + mean
        is_integer = (values - values.round()).abs() < INTEGER_TOLERANCE
        return (
            values.round()
            if self._unscaled_dtype is torch.int64
            else torch.where(is_integer, values.round(), values)
        )


@contextmanager
def wrap_plugin_errors(job: Job) -> Iterator[None]:
    """The message of a plug-in's exception may contain data, so the server gets only its type."""
    try:
        yield
    except MecflError:
        raise
    except Exception as error:
        summary = f"{job.model} raised {type(error).__name__}"
        raise PrivateDataError(f"{summary}: {error}", f"{summary}; see the agent's log") from None


def _load_factory(model: str) -> Callable[..., object]:
    name = model.removeprefix(PLUGIN_PREFIX)
    if not (factory := _REGISTERED_FACTORIES.get(name)):
        if not (matches := list(entry_points(group=ENTRY_POINT_GROUP, name=name))):
            raise MissingDependencyError(
                f"{model} is not installed; pip install the package that provides it"
            )
        factory = matches[0].load()
    return factory


def _call_factory(factory: Callable[..., object], plan: Plan) -> nn.Module:
    model = plan.job.model
    torch.manual_seed(plan.job.seed)
    module = factory(plan.input_shape, plan.output_count)
    if not isinstance(module, nn.Module):
        raise ConfigError(f"{model} returned {type(module).__name__}; return a torch.nn.Module")
    return module


def _detect_index_inputs(module: nn.Module, shape: tuple[int, ...]) -> torch.dtype | None:
    """If an embedding's indices depend on the inputs, return the dtype that `module` accepts."""
    embeddings = [m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    if not embeddings:
        return None
    indices: list[list[Any]] = []
    hooks = [
        embedding.register_forward_pre_hook(lambda _, args: indices[-1].append(args[0].tolist()))
        for embedding in embeddings
    ]
    try:
        with torch.no_grad():
            for value in (0.0, 1.0):
                indices.append([])
                module(torch.full((2, *shape), value))
    except RuntimeError:  # an embedding received floats
        return torch.int64
    finally:
        for hook in hooks:
            hook.remove()
    return torch.float32 if indices[0] != indices[1] else None


def _iter_frozen_norms(module: nn.Module) -> Iterator[_NormBase]:
    for layer in module.modules():
        is_affine_norm = isinstance(layer, _NormBase) and layer.affine and layer.track_running_stats
        if is_affine_norm and not any(parameter.requires_grad for parameter in layer.parameters()):
            assert isinstance(layer, _NormBase)
            yield layer


def _replace_batch_statistics(module: nn.Module) -> None:
    """Replace each trainable normalisation layer that uses or stores batch statistics."""
    frozen_norms = set(_iter_frozen_norms(module))
    for parent in list(module.modules()):
        for name, layer in list(parent.named_children()):
            if not isinstance(layer, _NormBase) or layer in frozen_norms:
                continue
            if isinstance(layer, _BatchNorm):
                setattr(parent, name, _build_group_norm(layer))
            else:  # instance normalisation needs no running statistics
                layer.track_running_stats = False
                layer.running_mean = layer.running_var = layer.num_batches_tracked = None


def _build_group_norm(layer: _BatchNorm) -> nn.GroupNorm:
    # After a dense layer, a group of one channel would be a single value, normalised to 0.
    is_dense = isinstance(layer, nn.BatchNorm1d)
    group_count = 1 if is_dense else math.gcd(MAX_GROUP_NORM_GROUPS, layer.num_features)
    group_norm = nn.GroupNorm(group_count, layer.num_features, layer.eps, layer.affine)
    group_norm.weight, group_norm.bias = layer.weight, layer.bias
    return group_norm
