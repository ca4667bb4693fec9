"""The result of one round of local training."""

from dataclasses import dataclass

from mec_core.tensors.weights import Floats, Weights


@dataclass(frozen=True)
class LocalUpdate:
    """The update is `values - base`. The encoder subtracts in chunks, which saves a model copy."""

    values: Floats
    base: Floats | None
    example_count: int
    personal: Weights | None  # the personalised model, if training produced one
    train_loss: float | None = None  # the mean over the round's examples, before each step
    class_indices: tuple[int, ...] = ()  # the classes that are common in the training examples

    @classmethod
    def from_weights(
        cls, personal: Weights, base: Weights, example_count: int, train_loss: float | None = None
    ) -> "LocalUpdate":
        """Return the delta from `base` to `personal`."""
        size = base.layout.without_frozen.size
        return cls(personal.vector[:size], base.vector[:size], example_count, personal, train_loss)

    def to_vector(self) -> Floats:
        return self.values if self.base is None else self.values - self.base
