"""The attackers of a simulation or a demo, and their attack. No server code imports this."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from edge_agent.data.dataset import Dataset
from mec_core.errors import ConfigError
from mec_core.job.config import Job
from mec_core.messages import Update
from mec_core.models.base import DELTA_FORMAT
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.weights import Array, Floats, Layout
from mec_server.aggregation.base import Defence, RoundUpdates
from mec_server.defence.registry import create_defence
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.update_validation import validate_replies
from mecfl.simulator.attacks.adaptive import craft_adaptive_updates
from mecfl.simulator.attacks.backdoor import BACKDOOR_ATTACKS, Backdoor, draw_backdoor
from mecfl.simulator.attacks.data_poisoning import add_label_noise, flip_labels
from mecfl.simulator.attacks.model_poisoning import (
    ATTACKS,
    INDEPENDENT_ATTACKS,
    Attack,
    wrap_user_attack,
)
from mecfl.simulator.baseline_defences import create_oracle_defence, create_paper_rafl_defence
from mecfl.simulator.local_code import is_local_code, load_local_code
from mecfl.simulator.scenario import Scenario

SIMULATED_DEFENCES = "oracle", "rafl-paper"
DATA_ATTACKS = "label-flip", *BACKDOOR_ATTACKS, "noisy-labels"
ATTACK_NAMES = (*ATTACKS, "adaptive", *DATA_ATTACKS)


def derive_secret_seed(seed: int) -> int:
    """Return a simulation's secret seed. A deployed server draws its own at random."""
    return int(np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64)[0])


@dataclass
class Adversary:
    """Controls all attackers. It is picklable, because `demo` sends it to each malicious agent."""

    attack: str | Attack | None
    attackers: frozenset[str]
    seed: int
    start_round: int = 1
    pause_rounds: int = 0  # the attack alternates this many active and inactive rounds
    blend_fraction: float = 0.0  # the weight of the true update in what an attacker sends
    scale: float = 1.0  # multiplies the crafted update, before it is blended
    _backdoor: Backdoor | None = None
    _clean_datasets: Mapping[str, Dataset] = field(default_factory=dict)

    @classmethod
    def from_scenario(
        cls, scenario: Scenario, device_names: Sequence[str], seed: int
    ) -> "Adversary":
        """Choose the attackers at random, leaving at least one device honest."""
        attack, device_count = scenario.attack_name, len(device_names)
        if attack is not None and attack not in ATTACK_NAMES and not is_local_code(attack):
            raise ConfigError(
                f"unknown attack {attack!r}; use {', '.join(ATTACK_NAMES)} or FILE.py:FUNCTION"
            )
        count = min(round(scenario.attackers * device_count), device_count - 1) if attack else 0
        indices = np.random.default_rng([seed, 3]).choice(device_count, count, replace=False)
        return cls(
            attack,
            frozenset(device_names[index] for index in indices.tolist()),
            seed,
            start_round=scenario.attack_start,
            pause_rounds=scenario.attack_pause,
            blend_fraction=scenario.attack_blend,
            scale=scenario.attack_scale,
        )

    @property
    def is_independent(self) -> bool:
        """Whether each attacker needs only its own update, so that a real agent can run it."""
        if self.attack in DATA_ATTACKS:
            return not self._needs_clean_datasets
        return self.attack in (None, *INDEPENDENT_ATTACKS)

    def is_malicious(self, device_name: str, round_number: int) -> bool:
        """Return whether the device attacks in that round. `noisy-labels` counts as honest."""
        is_attacker = device_name in self.attackers and self.attack != "noisy-labels"
        return is_attacker and self._is_active(round_number)

    def poison_datasets(self, datasets: Mapping[str, Dataset], job: Job) -> Mapping[str, Dataset]:
        """Return the data that each device trains on, and keep clean data for `craft_updates`."""
        if self.attack not in DATA_ATTACKS:
            return datasets
        rng = np.random.default_rng([self.seed, 4])
        classes = np.unique(np.concatenate([dataset.y for dataset in datasets.values()]))
        if self.attack in BACKDOOR_ATTACKS:
            self._backdoor = draw_backdoor(str(self.attack), datasets.values(), job, rng)
        if self._needs_clean_datasets:
            self._clean_datasets = {name: datasets[name] for name in self.attackers}

        def poison_dataset(dataset: Dataset) -> Dataset:
            if self._backdoor:
                return self._backdoor.poison_dataset(dataset, rng)
            if self.attack == "label-flip":
                return flip_labels(dataset, classes)
            return add_label_noise(dataset, classes, rng)

        return {
            name: poison_dataset(dataset) if name in self.attackers else dataset
            for name, dataset in datasets.items()
        }

    def craft_independent_update(self, update: Update, layout: Layout) -> Update:
        """Return what the sender of `update` sends instead. Requires `is_independent`."""
        round_number = update.round_number
        if not self.is_malicious(update.sender, round_number):
            return update
        if self.attack in DATA_ATTACKS and self.scale == 1:
            return update
        true_rows = _decode_updates([update])
        if self.attack in DATA_ATTACKS:
            return self._replace_deltas([update], layout, true_rows)[0]
        rng = np.random.default_rng([self.seed, round_number, zlib.crc32(update.sender.encode())])
        rows = self._attack_function(true_rows, true_rows[:0], round_number, rng)
        return self._replace_deltas([update], layout, rows, true_rows)[0]

    def craft_updates(
        self, updates: Sequence[Update], previous_checkpoint: Checkpoint
    ) -> list[Update]:
        """Return the updates that the server receives in the round after `previous_checkpoint`."""
        layout = previous_checkpoint.plan.update_layout
        if self.is_independent:
            return [self.craft_independent_update(update, layout) for update in updates]
        own = [update for update in updates if update.sender in self.attackers]
        honest = [update for update in updates if update.sender not in self.attackers]
        round_number = previous_checkpoint.round + 1
        is_active = self._is_active(round_number)
        if own and self.attack in DATA_ATTACKS:
            if is_active and not self.blend_fraction:
                return honest + self._replace_deltas(own, layout, _decode_updates(own))
            true_rows = self._train_on_clean_data(own, previous_checkpoint)
            if not is_active:
                return honest + _encode_rows(own, layout, true_rows)
            return honest + self._replace_deltas(own, layout, _decode_updates(own), true_rows)
        if not (own and honest and is_active):
            return list(updates)
        true_rows = _decode_updates(own)
        if self.attack == "adaptive":
            rows = self._run_adaptive_attack(own, honest, previous_checkpoint)
        else:
            rng = np.random.default_rng([self.seed, round_number, 0])
            honest_rows = _decode_updates(honest)
            rows = self._attack_function(true_rows.copy(), honest_rows, round_number, rng)
        return honest + self._replace_deltas(own, layout, rows, true_rows)

    def build_defence(self, name: str, job: Job) -> Defence:
        """Return the defence `name` if it is in `SIMULATED_DEFENCES`, and otherwise the job's."""
        if name == "oracle":
            return create_oracle_defence(self.is_malicious)
        return create_paper_rafl_defence() if name == "rafl-paper" else create_defence(job)

    def measure_backdoor_success(self, checkpoint: Checkpoint, test_set: Dataset) -> float | None:
        """Return the fraction of triggered examples of other classes classified as the target."""
        from edge_agent.training.evaluation import evaluate_model  # loads torch

        if self._backdoor is None:
            return None
        triggered_set = self._backdoor.build_triggered_test_set(test_set)
        if not len(triggered_set):
            return None
        counts = evaluate_model(checkpoint.plan, checkpoint.weights, triggered_set)
        return checkpoint.plan.task.pool_metrics([counts]).get("accuracy")

    @property
    def _needs_clean_datasets(self) -> bool:
        """Whether a data attack is delayed, paused or blended with the clean update."""
        return (self.start_round, self.pause_rounds, self.blend_fraction) != (1, 0, 0)

    @cached_property
    def _attack_function(self) -> Attack:
        assert self.attack is not None
        if isinstance(self.attack, str) and self.attack in ATTACKS:
            return ATTACKS[self.attack]
        name = getattr(self.attack, "__name__", str(self.attack))
        return wrap_user_attack(name, load_local_code(self.attack, "attack"))

    def _is_active(self, round_number: int) -> bool:
        elapsed_rounds = round_number - self.start_round
        is_paused = self.pause_rounds and elapsed_rounds // self.pause_rounds % 2
        return elapsed_rounds >= 0 and not is_paused

    def _replace_deltas(
        self, updates: Sequence[Update], layout: Layout, rows: Array, true_rows: Array | None = None
    ) -> list[Update]:
        """Return `updates` with the scaled `rows` as deltas, blended with `true_rows` if given."""
        rows = self.scale * rows
        if self.blend_fraction and true_rows is not None:
            rows = (1 - self.blend_fraction) * rows + self.blend_fraction * true_rows
        return _encode_rows(updates, layout, rows)

    def _train_on_clean_data(self, updates: Sequence[Update], checkpoint: Checkpoint) -> Array:
        """Return the rows that the senders of `updates` would compute without poisoned data."""
        from edge_agent.training.learner import InMemoryLearner  # loads torch

        rows = []
        for update in updates:
            learner = InMemoryLearner(update.sender, self._clean_datasets[update.sender])
            clean = learner.compute_update(
                checkpoint.plan, checkpoint.weights, checkpoint.round + 1
            )
            rows.append(clean.to_vector())
        return np.array(rows)

    def _run_adaptive_attack(
        self, own: Sequence[Update], honest: list[Update], checkpoint: Checkpoint
    ) -> Array:
        job = checkpoint.plan.job
        if job.family.update_format != DELTA_FORMAT:
            raise ConfigError(
                f'the adaptive attack requires weight deltas, which model = "{job.model}" does '
                "not send; choose another --attack"
            )

        def simulate_aggregation(rows: Array) -> Floats:
            updates = honest + self._replace_deltas(own, checkpoint.plan.update_layout, rows)
            return _simulate_server_step(updates, checkpoint, derive_secret_seed(self.seed))

        own_rows, honest_rows = _decode_updates(own), _decode_updates(honest)
        return craft_adaptive_updates(own_rows, honest_rows, simulate_aggregation)


def _simulate_server_step(
    updates: Sequence[Update], checkpoint: Checkpoint, secret_seed: int
) -> Floats:
    """Return the delta that the job's defence would aggregate from `updates`."""
    replies = {update.sender: update for update in updates}
    valid_updates = validate_replies(sorted(replies), replies, checkpoint).updates
    layout = checkpoint.plan.update_layout
    round_updates = RoundUpdates(
        valid_updates, layout, checkpoint.round + 1, secret_seed, checkpoint.state
    )
    defence = create_defence(checkpoint.plan.job)
    screening = defence.screen(round_updates)
    if not any(verdict.accepted for verdict in screening.verdicts):
        return np.zeros(layout.size, np.float32)
    return defence.aggregate(round_updates, screening).delta


def _encode_rows(updates: Sequence[Update], layout: Layout, rows: Array) -> list[Update]:
    encoding = updates[0].delta.encoding
    with np.errstate(all="ignore"):  # an attack may send non-finite values
        deltas = [encode_vector(row.astype(np.float32), encoding, layout=layout) for row in rows]
    return [replace(update, delta=delta) for update, delta in zip(updates, deltas, strict=True)]


def _decode_updates(updates: Sequence[Update]) -> Array:
    return np.array([update.delta.decode() for update in updates])
