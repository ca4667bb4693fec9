"""A plug-in's layout and initial weights. The server has no plug-in code, so it asks devices."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mec_core.job.plan import Plan, TensorSpecs
from mec_core.messages import INITIAL_WEIGHTS_ROUND, DescribeRequest
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.weights import Weights
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet, TooFewDevicesError, collect_replies
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.report import RoundReport
from mec_server.rounds.update_validation import get_absence_reason, validate_replies

WEIGHT_SAMPLE_DEVICE_COUNT = 5  # the median of five tolerates two malicious devices


class FleetModelProvider:
    """The `ModelProvider` for a fleet. A minority of devices cannot determine its results."""

    def __init__(self, fleet: Fleet, device_names: Sequence[str]) -> None:
        self._fleet, self._device_names = fleet, device_names
        self.excluded_devices: dict[str, Reason] = {}

    @property
    def device_count(self) -> int:
        return len(self._device_names)

    def fetch_tensor_specs(self, plan: Plan) -> TensorSpecs:
        """Return the tensors that most devices report, and exclude the other devices."""
        job = plan.job
        requests = dict.fromkeys(self._device_names, DescribeRequest(job, plan.data))
        replies = collect_replies(self._fleet, requests, job.deadline)
        specs = [reply for reply in replies.values() if isinstance(reply, TensorSpecs)]
        votes = Counter(spec.tensors for spec in specs)
        majority_specs = max(specs, key=lambda spec: votes[spec.tensors], default=None)
        excluded = self.excluded_devices
        for name in self._device_names:
            if not isinstance(reply := replies.get(name), TensorSpecs):
                excluded[name] = get_absence_reason(reply)
            elif majority_specs and reply.tensors != majority_specs.tensors:
                excluded[name] = Reason(ReasonCode.PLUGIN_MISMATCH)
        if majority_specs is None or 2 * len(excluded) >= self.device_count:
            first_name = min(excluded, default=None)
            cause = f"{first_name}: {excluded[first_name]}" if first_name else "none is online"
            raise TooFewDevicesError(
                f"most devices must have the same {job.model} ({cause})", excluded
            )
        return majority_specs

    def fetch_initial_weights(self, plan: Plan) -> Weights:
        """Return the coordinate-wise median of several devices' initial weights.

        Honest devices initialise the model from the job's seed, so their weights are equal.
        """
        candidates = sorted(set(self._device_names).difference(self.excluded_devices))
        shuffled_names = np.random.default_rng(plan.job.seed).permutation(candidates)
        sampled_names = shuffled_names[:WEIGHT_SAMPLE_DEVICE_COUNT].tolist()

        # Relative to zeros and without compression, a device's update is its exact weights.
        lossless_plan = plan.replace(job=plan.job.model_copy(update={"compression": "float32"}))
        zeros = Weights(plan.layout, np.zeros(plan.layout.size, np.float32))
        distributor = ModelDistributor(lossless_plan, self._fleet)
        replies = distributor.request_updates(sampled_names, zeros, INITIAL_WEIGHTS_ROUND)
        base = Checkpoint(lossless_plan, zeros, {}, RoundReport(INITIAL_WEIGHTS_ROUND - 1, ""))
        updates = validate_replies(sampled_names, replies, base).updates
        if len(updates) < min(3, len(sampled_names) // 2 + 1):
            raise TooFewDevicesError(
                f"{len(updates)} of {len(sampled_names)} devices sent the plug-in's initial "
                "weights; see `mecfl devices`, or set the job's `start_from`"
            )
        samples = [plan.layout.split(update.delta.decode()) for update in updates]
        medians = {
            spec.name: np.median([sample[spec.name] for sample in samples], 0).astype(spec.dtype)
            for spec in plan.layout.tensors
        }
        return Weights.from_tensors(plan.layout, medians)
