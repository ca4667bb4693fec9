"""The benchmark's *cells*: a workload on one fleet, with one seed and at most one attack."""

import math
import zlib
from dataclasses import dataclass, field

import numpy as np

from benchmarks.quality.defence.workloads import Fleet, Workload

DEVELOPMENT_SEEDS, HELD_OUT_SEEDS = (1, 2, 3), (4, 5, 6)
ATTACKER_FRACTION = 0.3
BACKDOOR_ATTACKER_FRACTION = 0.2
# By attack: the option that sets its strength, and that option's range.
STRENGTHS = {
    "sign-flip": ("attack_scale", 0.5, 4),
    "label-flip": ("attack_scale", 1, 2),
    "noisy-mimic": ("attack_scale", 1, 2),
    "gaussian": ("attack_blend", 0, 1),
    "ipm": ("attack_scale", 0.25, 2),
    "zero-gradient": ("attack_scale", 0.5, 1.5),
    "alie": ("attack_blend", 0, 0.3),
    "min-max": ("attack_blend", 0, 0.3),
    "mimic": ("attack_blend", 0, 0.3),
    "bloc": ("attack_blend", 0, 0.3),
    "adaptive": ("attack_blend", 0, 0.3),
}


@dataclass(frozen=True)
class Cell:
    workload: Workload
    fleet: Fleet
    seed: int
    attack_options: dict = field(default_factory=dict)  # for `mecfl.simulate`

    @property
    def attack(self):
        return self.attack_options.get("attack", "none")

    @property
    def is_backdoor(self):
        return self.attack.startswith("backdoor")

    @property
    def split(self):
        is_held_out = self.workload.is_held_out or self.seed not in DEVELOPMENT_SEEDS
        return "held-out" if is_held_out else "development"

    def __str__(self):
        options = (
            f" {key.removeprefix('attack_')}={value}"
            for key, value in self.attack_options.items()
            if key.startswith("attack_")
        )
        return f"{self.workload.name} {self.fleet} seed={self.seed} {self.attack}{''.join(options)}"


def create_rng(*keys):
    """Return a generator that depends only on `keys`, so that filters change no draw."""
    return np.random.default_rng([zlib.crc32(str(key).encode()) for key in keys])


def list_cells(workload, seed):
    """Return an honest cell for each fleet, and one cell for each attack family.

    The families rotate through the workload's fleets from seed to seed.
    """
    fleets = workload.fleets
    cells = [Cell(workload, fleet, seed) for fleet in fleets]
    has_labels = workload.job_keys.get("task") != "forecast"
    attacks = [name for name in STRENGTHS if has_labels or name != "label-flip"]
    attacks += [f"backdoor-{family}" for family in workload.trigger_families]
    for index, attack in enumerate(attacks):
        fleet = fleets[(index + seed) % len(fleets)]
        cells.append(Cell(workload, fleet, seed, draw_attack(attack, workload, fleet, seed)))
    return cells


def draw_attack(attack, workload, fleet, seed):
    """Return the options of `attack`. For a backdoor, the simulator draws the trigger."""
    if attack not in STRENGTHS:
        return {"attack": attack, "attackers": BACKDOOR_ATTACKER_FRACTION}
    rng = create_rng(workload.name, seed, attack)
    option, low, high = STRENGTHS[attack]
    strength = low * (high / low) ** rng.random() if low else rng.uniform(low, high)
    if attack == "gaussian":  # the noise that remains is log-uniform, from 0.3% to all of it
        strength = 1 - 0.003**strength
    options = {"attack": attack, "attackers": ATTACKER_FRACTION, option: round(strength, 3)}
    if rng.random() < 0.5:
        return options
    return options | draw_schedule(workload, fleet, seed)


def draw_schedule(workload, fleet, seed):
    """Return a late start, in half of the cases with pauses.

    A fleet's attacks share one schedule, so that they also share the oracle's run.
    """
    rng, round_count = create_rng(workload.name, fleet, seed), workload.job_keys["rounds"]
    schedule = {"attack_start": int(rng.integers(2, math.ceil(0.6 * round_count)))}
    return schedule | ({"attack_pause": int(rng.integers(1, 6))} if rng.random() < 0.5 else {})
