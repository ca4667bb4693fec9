"""Privacy accounting with the Rényi DP accountant of `dp-accounting` (Mironov, 2017).

Rényi costs are additive even when each release is chosen adaptively (Feldman and Zrnic, 2021), so
one ledger can span independent jobs.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mec_core.errors import ConfigError
from mec_core.job.plan import Plan
from mec_core.job.provenance import TrainingRecord
from mec_core.optional_imports import require_dependency
from mec_core.tensors.weights import Array

MIN_NOISE_MULTIPLIER = 0.05
MAX_NOISE_MULTIPLIER = 1e5
_CALIBRATION_TOLERANCE = 1.002  # ratio of the upper to the lower bound at which bisection stops


@dataclass(frozen=True)
class Charge:
    """`count` releases of the Poisson-subsampled Gaussian mechanism.

    Studies store charges under these field names.
    """

    noise: float  # noise multiplier: the standard deviation divided by the L2 sensitivity
    rate: float = 1.0  # sample rate: the probability that a release includes a given record
    count: int = 1


def compute_round_charge(plan: Plan, noise_multiplier: float) -> Charge:
    """Return the privacy cost to one device of one training round."""
    if plan.job.privacy_unit == "record":
        return Charge(noise_multiplier, plan.sample_rate, plan.step_count)
    return Charge(noise_multiplier)


def list_prior_charges(provenance: Iterable[TrainingRecord]) -> list[Charge]:
    """Return the charges of the earlier jobs of a model, which its `epsilon` must also cover."""
    return [Charge(*fields) for record in provenance for fields in record.charges]


def compute_epsilon(charges: Iterable[Charge], delta: float) -> float:
    """Return the ε, at `delta`, of the composition of `charges`."""
    curves = [charge.count * _compute_rdp_curve(charge.noise, charge.rate) for charge in charges]
    if not curves:
        return 0.0
    rdp = _import_dp_accounting().rdp
    return float(rdp.compute_epsilon(rdp.RdpAccountant().orders, sum(curves), delta)[0])


def calibrate_noise_multiplier(
    get_charges: Callable[[float], Iterable[Charge]], epsilon: float, delta: float
) -> float:
    """Return the smallest noise multiplier, within 0.2%, whose charges cost at most `epsilon`."""
    low, high = MIN_NOISE_MULTIPLIER, MAX_NOISE_MULTIPLIER
    if compute_epsilon(get_charges(high), delta) > epsilon:
        raise ConfigError(
            f"no noise multiplier up to {high:g} achieves epsilon = {epsilon:g}; "
            "raise epsilon, or lower rounds"
        )
    while high > _CALIBRATION_TOLERANCE * low:
        middle = (low * high) ** 0.5
        if compute_epsilon(get_charges(middle), delta) < epsilon:
            high = middle
        else:
            low = middle
    return high


@lru_cache(4096)
def _compute_rdp_curve(noise_multiplier: float, sample_rate: float) -> Array:
    """Return the Rényi divergence of one release at each of the accountant's orders."""
    dp_accounting = _import_dp_accounting()
    event = dp_accounting.GaussianDpEvent(noise_multiplier)
    if sample_rate != 1:
        event = dp_accounting.PoissonSampledDpEvent(sample_rate, event)
    curve: Array = dp_accounting.rdp.RdpAccountant().compose(event).rdp
    return curve


def _import_dp_accounting() -> Any:
    """Import on first use: it loads SciPy, whose memory only a private job should pay for."""
    with require_dependency("Differential privacy"):
        import dp_accounting
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns about each order that it skips
    return dp_accounting
