"""The opposition score, which detects an update that works against the majority's.

Opposition shows in two ways. While the update is aggregated, the other devices push the model back,
so their updates point away from it: that is its *conflict*. Once it is left out, the model moves
away from what it asks for, and its *agreement* with the trajectory turns negative. The score has
both, so it depends little on the device's own weight. A device whose data is only unusual has
little conflict, and loses it as soon as its weight falls. Under label skew, honest updates also
conflict, so the score includes a third term, the label *mismatch*.
"""

import numpy as np

from mec_core.tensors.weights import Array
from mec_server.defence.rafl.population import Population
from mec_server.defence.rafl.sketch import compute_median

# Under label skew, half of a large population can agree well by chance, so its scale is higher.
CONFLICT_SCALE_BY_INVERSE_SIZE = (0, 1 / 10), (0.5, 0.24)
CONFLICT_NOISE_FRACTION = 0.75  # of the cosine noise, which is added to that scale
DISAGREEMENT_SCALE = 0.17
EXPECTED_AGREEMENT_FRACTION = 0.35  # of the median agreement
MAX_EXPECTED_COSINE = 0.22  # so that an update that is merely orthogonal stays below the scale
UNCOVERED_CONFLICT_WEIGHT = 0.2  # for an update whose main class the majority lacks
MAX_VOTER_OPPOSITION = 0.7  # of the scales, for a device to show that the majority holds a class
EVIDENCE_RANGE = -0.5, 4.0  # of one round
RISE_RATE, FALL_RATE = 0.5, 0.25  # the weight of the latest round in the score
REJECTION_OPPOSITION = 1.5
PROBATION_TRUST = 0.1  # of a score from 1 to `REJECTION_OPPOSITION`
MAJORITY_ITERATIONS = 2


def compute_conflicts(population: Population, trust: Array, density_weights: Array) -> Array:
    """Return how far each device's mean cosine with the majority is below the median.

    The *majority* is the half of the population that agrees best with itself and the trajectory.
    Near-duplicates share one vote through `density_weights`, and low `trust` keeps a device out.
    """
    directions = population.directions

    def compute_mean_cosines(votes: Array) -> Array:
        """Average over the voters other than the device itself, in linear time."""
        sums = directions @ (votes.astype(np.float32) @ directions) - votes
        means: Array = sums / np.maximum(votes.sum() - votes, 1e-3)
        return means

    cosines = compute_mean_cosines(trust * density_weights)
    priors = 0.5 * population.statistics["agreement"] + 2 * trust
    for _ in range(MAJORITY_ITERATIONS):
        order = np.argsort(-cosines - priors, kind="stable")
        cumulative_votes = density_weights[order].cumsum()
        voter_count = int(cumulative_votes.searchsorted(cumulative_votes[-1] / 2, "right")) + 1
        votes = density_weights.copy()
        votes[order[max(voter_count, 2) :]] = 0
        cosines = compute_mean_cosines(votes)
    conflicts: Array = min(compute_median(cosines), MAX_EXPECTED_COSINE) - cosines
    return conflicts


def compute_opposition_terms(
    population: Population, conflicts: Array, mismatches: Array, trust: Array
) -> Array:
    """Return each sender's conflict, disagreement and mismatch, each relative to its scale."""
    statistics, noise = population.statistics, population.cosine_noise
    base_scale = np.interp(1 / population.size, *CONFLICT_SCALE_BY_INVERSE_SIZE)
    median_agreement = compute_median(statistics["agreement"])
    expected_agreement = min(median_agreement, EXPECTED_AGREEMENT_FRACTION * median_agreement)
    terms = np.zeros((3, population.size))
    terms[0] = conflicts / (base_scale + CONFLICT_NOISE_FRACTION * noise)
    terms[1] = (expected_agreement - statistics["agreement"]) / np.hypot(DISAGREEMENT_SCALE, noise)
    terms[2, : population.sender_count] = mismatches
    terms = terms.clip(0)

    is_voter = combine_opposition_terms(terms) < MAX_VOTER_OPPOSITION
    coverage = _compute_class_coverage(population, trust * is_voter)
    terms = terms[:, : population.sender_count]
    terms[1:] *= coverage
    if population.sketches.bias_changes.shape[1] > 2:  # with two, false labels look the same
        terms[0] *= np.maximum(coverage, UNCOVERED_CONFLICT_WEIGHT)
    return terms


def combine_opposition_terms(terms: Array) -> Array:
    """Disagreement and mismatch both compare with what was learned, so only the larger counts."""
    combined: Array = np.hypot(terms[0], terms[1:].max(axis=0))
    return combined


def _compute_class_coverage(population: Population, votes: Array) -> Array:
    """Return the total `votes`, at most 1, of the other devices that hold each sender's main class.

    The main class is the one whose bias an update raises most. A class that the majority lacks
    opposes it as false labels do, until the model has learned that class.
    """
    bias_changes = population.sketches.bias_changes
    if not (population.has_classes and bias_changes.size):
        return np.ones(len(bias_changes))
    votes_by_class = votes @ population.table.class_masks[: population.size]
    coverage: Array = votes_by_class[bias_changes.argmax(axis=1)] - votes[: len(bias_changes)]
    return coverage.clip(0, 1)


def update_opposition_scores(population: Population, relative_opposition: Array) -> None:
    """Move each sender's score towards twice the excess of `relative_opposition` over 1."""
    evidence = (2 * (relative_opposition - 1)).clip(*EVIDENCE_RANGE)
    scores = population.sender_statistics["opposition"]
    rates = np.where(evidence > scores, RISE_RATE, FALL_RATE)
    scores[:] = np.maximum(scores + rates * (evidence - scores), 0)


def compute_opposition_trust(opposition_scores: Array) -> Array:
    trust: Array = np.maximum(1 - opposition_scores, PROBATION_TRUST)
    return trust * (opposition_scores < REJECTION_OPPOSITION)
