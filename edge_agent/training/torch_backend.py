"""The torch backend: weights as one flat tensor, on the GPU if there is one.

cuDNN's batch norm fails on a tensor at an unaligned address. On a GPU, each tensor is therefore
followed by padding, which optimisers update with the other values and no layer reads.
"""

from collections.abc import Iterable

import torch

from edge_agent.training.backend import Backend
from edge_agent.training.threads import get_thread_count
from mec_core.tensors.weights import Array, Layout, TensorSpec, Weights

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ALIGNMENT = {"cpu": 1, "cuda": 64}  # in float32 values; CUDA aligns its allocations to 256 bytes

torch.backends.cudnn.deterministic = True  # so that a seed determines the model


class TorchBackend(Backend):
    def from_numpy(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(DEVICE)

    def to_flat_tensor(self, weights: Weights) -> torch.Tensor:
        apply_thread_count()
        flat = self.from_numpy(weights.vector)
        if get_padded_layout(weights.layout, flat).size == len(flat):
            return flat
        sizes = [tensor.size for tensor in weights.layout.tensors]
        return concatenate_padded(torch.split(flat, sizes))

    def to_weights(self, layout: Layout, flat: torch.Tensor) -> Weights:
        if len(flat) > layout.size:
            flat = torch.cat([view.reshape(-1) for view in get_tensor_views(layout, flat).values()])
        return Weights(layout, flat.cpu().numpy())

    def get_trainable_size(self, layout: Layout, flat: torch.Tensor) -> int:
        return get_padded_layout(layout, flat).trainable_size

    def split_blocks(self, size: int) -> list[slice]:
        return [slice(0, size)]


TORCH_BACKEND = TorchBackend()


def apply_thread_count() -> None:
    """Give torch the process's thread count. Setting it clears a kernel cache, so compare first."""
    if torch.get_num_threads() != get_thread_count():
        torch.set_num_threads(get_thread_count())


def get_padded_layout(layout: Layout, flat: torch.Tensor) -> Layout:
    """Return the layout on the device of `flat`, with each run of padding as an extra tensor."""
    tensors = []
    for tensor in layout.tensors:
        tensors.append(tensor)
        if padding := _get_padding(tensor.size, flat.device):
            tensors.append(TensorSpec(f"padding after {tensor.name}", (padding,), role=tensor.role))
    return Layout(tuple(tensors)) if len(tensors) > len(layout.tensors) else layout


def get_tensor_views(layout: Layout, flat: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return a view of `flat` for each tensor name."""
    spans = get_padded_layout(layout, flat).spans
    # Views share autograd's version counter. Without `.data`, an in-place update of one buffer
    # would count as a modification of every weight.
    return {spec.name: flat[spans[spec.name]].view(spec.shape).data for spec in layout.tensors}


def concatenate_padded(
    tensors: Iterable[torch.Tensor], out: torch.Tensor | None = None
) -> torch.Tensor:
    """Flatten and concatenate `tensors`, each followed by its padding."""
    segments = []
    for tensor in tensors:
        segments.append(tensor.reshape(-1))
        if padding := _get_padding(tensor.numel(), tensor.device):
            segments.append(tensor.new_zeros(padding))
    return torch.cat(segments, out=out)


def _get_padding(size: int, device: torch.device) -> int:
    return -size % ALIGNMENT[device.type]
