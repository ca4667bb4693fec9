"""The division of a device's examples into training and held-out rows."""

import numpy as np
import xxhash

from edge_agent.data.dataset import Dataset
from edge_agent.data.score_store import SplitScoreStore
from edge_agent.data.split_scores import compute_time_scores, is_time_split
from mec_core.job.plan import Plan
from mec_core.tensors.weights import Array


class HoldoutSplit:
    """Holds out the examples whose split score is below the job's `holdout`.

    The scores do not depend on the job's seed, so no job trains on examples that another job with
    the same `holdout` and `split` is evaluated on. Under DP-SGD they come from `secret_seed`: with
    public scores, adding one record would shift the other records between the sets in a known way.
    With a `score_store`, a record keeps its first score when the data changes.
    """

    def __init__(
        self,
        dataset: Dataset,
        device_seed: int,
        secret_seed: int | None,
        score_store: SplitScoreStore | None = None,
    ) -> None:
        self._dataset, self._score_store = dataset, score_store
        self._device_seed, self._secret_seed = device_seed, secret_seed
        self._scores_by_name: dict[str, Array] = {}

    def get_training_rows(self, plan: Plan) -> Array:
        return np.flatnonzero(self._get_scores(plan) >= plan.job.holdout)

    def get_evaluation_rows(self, plan: Plan) -> Array:
        """Return the held-out rows in `plan.holdout_range`."""
        low, high = np.clip(plan.holdout_range, 0, 1) * plan.job.holdout
        scores = self._get_scores(plan)
        return np.flatnonzero((low <= scores) & (scores < high))

    def _get_scores(self, plan: Plan) -> Array:
        dataset, is_by_time = self._dataset, is_time_split(plan.job, self._dataset)
        is_secret = plan.job.privacy_unit == "record"
        name = "time" if is_by_time else "secret" if is_secret else "random"
        if is_by_time and dataset.groups is not None:
            name = "time-by-group"

        def assign_scores(scores: Array) -> Array:
            if is_by_time:
                return compute_time_scores(dataset, scores)
            return self._draw_random_scores(plan, scores, is_secret)

        if name not in self._scores_by_name:
            if self._score_store and dataset.record_keys is not None:
                scores = self._score_store.get_scores(name, dataset.record_keys, assign_scores)
            else:
                scores = assign_scores(np.full(len(dataset), np.nan))
            self._scores_by_name[name] = scores
        return self._scores_by_name[name]

    def _draw_random_scores(self, plan: Plan, scores: Array, is_secret: bool) -> Array:
        seed, is_new = self._secret_seed if is_secret else self._device_seed, np.isnan(scores)
        if is_new.all():
            scores = plan.task.draw_split_scores(len(scores), np.random.default_rng(seed))
            if not is_secret:
                scores[:1] = 1  # guarantees one training example
            return scores
        # Seeded by the records too, because in a rotating log new ones recur at the same indices.
        assert self._dataset.record_keys is not None
        digest = xxhash.xxh3_64_intdigest(self._dataset.record_keys.tobytes())
        rng = np.random.default_rng(None if seed is None else [seed, digest])
        scores[is_new] = plan.task.draw_split_scores(int(is_new.sum()), rng)
        return scores
