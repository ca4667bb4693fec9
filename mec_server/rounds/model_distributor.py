"""Sends each device the smallest transfer that brings its copy of the meta-model up to date."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from mec_core.job.plan import Plan
from mec_core.messages import EvaluateRequest, ModelTransfer, Refusal, Reply, Request, TrainRequest
from mec_core.privacy.secagg.messages import MaskingParameters
from mec_core.reasons import ReasonCode
from mec_core.tensors.compression import EncodedVector, encode_vector
from mec_core.tensors.weights import Floats, Weights, create_random_weights
from mec_server.rounds.fleet import Fleet, stream_replies
from mec_server.rounds.straggler_policy import StragglerPolicy


class ModelDistributor:
    """Attaches the full model, the deltas that a device lacks, or no values to each request."""

    def __init__(
        self, plan: Plan, fleet: Fleet, straggler_policy: StragglerPolicy | None = None
    ) -> None:
        self.plan, self.fleet = plan, fleet
        self.straggler_policy = straggler_policy or StragglerPolicy(plan.job)
        # The model that each device is assumed to have. If it does not, it refuses the request.
        self._digest_by_device: dict[str, str] = {}
        self._devices_sent_seed: set[str] = set()
        # Consecutive deltas, each with the digest of its base. They end at `_latest_digest`.
        self._recent_deltas: list[tuple[str, EncodedVector]] = []
        self._latest_digest = ""
        self._residual = np.zeros(plan.update_layout.size, np.float32)  # for error feedback

    def list_ready_devices(self) -> Sequence[str]:
        return self.fleet.list_ready_devices()

    def apply_delta(self, weights: Weights, delta: Floats) -> Weights:
        """Return `weights` plus the compressed `delta`, which is what each device will compute."""
        encoded_delta = encode_vector(
            delta, self.plan.job.compression, self._residual, layout=self.plan.update_layout
        )
        vector = weights.vector.copy()
        encoded_delta.add_to(vector)
        updated = Weights(weights.layout, vector)
        earlier = self._recent_deltas if weights.digest == self._latest_digest else []
        # Any more deltas would be no smaller than the float32 values that they lead to.
        max_count = max(1, (self._residual.nbytes - 1) // encoded_delta.data.nbytes)
        self._recent_deltas = [*earlier, (weights.digest, encoded_delta)][-max_count:]
        self._latest_digest = updated.digest
        return updated

    def iter_updates(
        self,
        devices: Sequence[str],
        weights: Weights,
        round_number: int,
        encrypted_shares: Mapping[str, MaskingParameters] = {},
    ) -> Iterator[tuple[str, Reply]]:
        """Have `devices` train from `weights`, and yield their unvalidated replies on arrival.

        A device that has an entry in `encrypted_shares` masks its update.
        """

        def create_request(model: ModelTransfer, device: str) -> TrainRequest:
            step_fraction = self.straggler_policy.get_step_fraction(device)
            return TrainRequest(round_number, model, step_fraction, encrypted_shares.get(device))

        return self._stream_replies(devices, weights, create_request, round_number == 1)

    def request_updates(
        self,
        devices: Sequence[str],
        weights: Weights,
        round_number: int,
        encrypted_shares: Mapping[str, MaskingParameters] = {},
    ) -> dict[str, Reply]:
        """Return the replies of `iter_updates` by device name."""
        return dict(self.iter_updates(devices, weights, round_number, encrypted_shares))

    def create_train_requests(
        self, devices: Sequence[str], weights: Weights, round_number: int
    ) -> dict[str, TrainRequest]:
        """Return requests for the caller to send. It must call `record_device_model` on success."""
        transfers = self._select_transfers(devices, weights, round_number == 1)
        return {device: TrainRequest(round_number, model) for device, model in transfers.items()}

    def record_device_model(self, device: str, digest: str) -> None:
        """Record that `device` has the meta-model with `digest`, so it can be sent a delta."""
        self._digest_by_device[device] = digest

    def request_scores(
        self, devices: Sequence[str], weights: Weights, round_number: int, final: bool
    ) -> dict[str, Reply]:
        """Have `devices` evaluate `weights`. If `final`, they first personalise the model."""

        def create_request(model: ModelTransfer, _device: str) -> EvaluateRequest:
            return EvaluateRequest(round_number, model, final)

        return dict(self._stream_replies(devices, weights, create_request, is_final=final))

    def _stream_replies(
        self,
        devices: Sequence[str],
        weights: Weights,
        create_request: Callable[[ModelTransfer, str], Request],
        is_first_round: bool = False,
        is_final: bool = False,
    ) -> Iterator[tuple[str, Reply]]:
        """Yield at most one reply per device. One that lacks its base model gets the full model."""
        transfers = self._select_transfers(devices, weights, is_first_round)
        requests = {device: create_request(model, device) for device, model in transfers.items()}

        def compute_timeout(models: Iterable[ModelTransfer]) -> float:
            timeout = self.straggler_policy.compute_timeout(devices, self._get_size_ratio(models))
            return self.plan.job.deadline if is_final else timeout

        timeout = compute_timeout(set(transfers.values()))
        refusals: dict[str, Reply] = {}
        for device, reply in stream_replies(self.fleet, requests, timeout):
            self.record_device_model(device, weights.digest)
            if isinstance(reply, Refusal) and reply.reason.code is ReasonCode.MODEL_MISSING:
                refusals[device] = reply
            else:
                yield device, reply
        if refusals:
            full_model = self._create_full_transfer(weights)
            timeout = compute_timeout([full_model])
            retries = {device: create_request(full_model, device) for device in refusals}
            for device, reply in stream_replies(self.fleet, retries, timeout):
                del refusals[device]
                yield device, reply
            yield from refusals.items()

    def _get_size_ratio(self, models: Iterable[ModelTransfer]) -> float:
        """Return how many times larger the largest of `models` is than one delta, or else 1."""
        if not self._recent_deltas:
            return 1
        _, delta = self._recent_deltas[-1]
        return max([1, *(model.byte_count / delta.data.nbytes for model in models)])

    def _create_full_transfer(self, weights: Weights) -> ModelTransfer:
        values = encode_vector(weights.vector, "float32")
        return ModelTransfer(self.plan.id, weights.digest, "", values, self.plan)

    def _select_transfers(
        self, devices: Sequence[str], weights: Weights, is_first_round: bool
    ) -> dict[str, ModelTransfer]:
        """Return each device's smallest transfer. Its model is then unknown until it replies."""
        digest, transfer_by_base = weights.digest, self._list_incremental_transfers(weights.digest)
        refresh = full_model = self._create_full_transfer(weights)
        # A device that has had any model of this plan needs only the tensors that can change.
        if (update_size := self.plan.update_layout.size) < weights.layout.size:
            values = encode_vector(weights.vector[:update_size], "float32")
            refresh = ModelTransfer(self.plan.id, digest, "", values)
        is_seeded = is_first_round and digest == self._seeded_digest
        seeded_model = ModelTransfer(self.plan.id, digest, plan=self.plan)
        transfers = {}
        for device in devices:
            if device in self._digest_by_device:
                transfers[device] = transfer_by_base.get(self._digest_by_device[device], refresh)
                self._digest_by_device[device] = ""
            elif is_seeded and device not in self._devices_sent_seed:
                self._devices_sent_seed.add(device)  # once: its NumPy might draw other values
                transfers[device] = seeded_model
            else:
                transfers[device] = full_model
        return transfers

    def _list_incremental_transfers(self, digest: str) -> dict[str, ModelTransfer]:
        """Return the transfers that lead to the model with `digest`, by the digest of the base."""
        transfer_by_base = {}
        if digest == self._latest_digest:
            *earlier, latest = [delta for _, delta in self._recent_deltas]
            for index, (base_digest, _) in enumerate(self._recent_deltas):
                transfer_by_base[base_digest] = ModelTransfer(
                    self.plan.id, digest, base_digest, latest, None, tuple(earlier[index:])
                )
        return transfer_by_base | {digest: ModelTransfer(self.plan.id, digest, digest)}

    @cached_property
    def _seeded_digest(self) -> str:
        """The digest of the initial weights that a device can draw from the plan alone."""
        if self.plan.job.start_from or self.plan.tensor_specs:
            return ""
        return create_random_weights(self.plan.layout, self.plan.job.seed).digest
