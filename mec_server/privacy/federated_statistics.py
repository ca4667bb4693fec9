"""Computes the statistics of the fleet's data from sums alone (AutoFL, section 4.2.3).

Labels and categories are discovered one byte at a time by descending a trie (Zhu et al., 2020), and
minima and maxima one digit at a time. Under differential privacy there are no minima or maxima, and
only frequent values are found, since a rare value is indistinguishable from noise.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from mec_core.data.schema import MAX_CATEGORIES, MAX_CLASSES, Schema
from mec_core.errors import DataError, MecflError
from mec_core.job.config import Job
from mec_core.job.privacy_rules import MIN_MEMBER_COUNT
from mec_core.privacy.accounting import Charge
from mec_core.privacy.fixed_point import STATISTIC_SCALE, decode_statistics
from mec_core.privacy.queries import (
    DIGIT_BITS,
    DIGIT_COUNT,
    EXPONENT_COUNT,
    LABEL_COLUMN,
    MIN_EXPONENT,
    ExampleCountQuery,
    LogHistogramQuery,
    MinMaxQuery,
    MomentsQuery,
    Prefix,
    PrefixCountQuery,
    StatisticQuery,
    SumQuery,
    count_quantities,
    from_ordinals,
)
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.weights import Array
from mec_server.privacy.budget import EXAMPLE_COUNT_BUDGET_FRACTION, compute_noise_multiplier
from mec_server.privacy.dataset_statistics import NumericStatistics, list_quantity_names
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.privacy.secagg.session import CohortSum
from mec_server.privacy.sum_query import run_sum_query
from mec_server.rounds.fleet import Fleet, TooFewDevicesError
from mec_server.rounds.update_validation import compute_example_count_cap

# Fractions of a private job's Rényi budget. With the example count they total 0.1, which raises the
# training noise by 5%.
TEXT_LENGTH_BUDGET_FRACTION = 0.01
TEXT_BYTES_BUDGET_FRACTION = 0.04  # divided among the byte positions
HISTOGRAM_BUDGET_FRACTION = 0.02
MOMENTS_BUDGET_FRACTION = 0.01  # for each of two passes

DETECTION_THRESHOLD_SIGMAS = 5  # noise alone exceeds this in one of three million counts
SECOND_PASS_RANGE_SIGMAS = 4  # the second noisy pass clips values this far from the mean
COARSE_DIGIT_COUNT = 4  # the sign, the exponent and 7 bits: a resolution of about 1%
INSUFFICIENT_DATA_MESSAGE = (
    "the devices have too little data to estimate {} at this epsilon; "
    "raise epsilon, or set `declared`"
)


class FederatedStatistics:
    """Runs statistics queries for `job` on `devices`, which read their data with `schema`.

    If a device drops out, the queries continue without it. A restart would produce two sums for
    each query, whose difference is that device's response.
    """

    def __init__(self, job: Job, schema: Schema, fleet: Fleet, devices: Sequence[str]) -> None:
        self.devices = list(devices)  # that have answered every query so far
        self.absent: dict[str, Reason] = {}
        self.charges: list[Charge] = []
        self.notes: list[str] = []  # for the operator: what the statistics may have missed
        self._max_detection_threshold = 0.0
        self._job, self._schema, self._fleet = job, schema, fleet
        self._secagg_server = SecAggServer(fleet)

    def count_examples(self) -> tuple[int, float]:
        """Return the total example count, and a robust mean per device, which sets DP-SGD's steps.

        With noise, the counts can be summed in cohorts as small as those that the defence screens,
        so a false count affects only its own cohort.
        """
        job = self._job
        noise_multiplier = compute_noise_multiplier(job, EXAMPLE_COUNT_BUDGET_FRACTION)
        cohort_count = 1
        if noise_multiplier and job.protection != "sealed":
            cohort_size = job.group_size if job.is_masked else 1
            cohort_count = max(1, len(self.devices) // cohort_size)
        cohorts = [self.devices[index::cohort_count] for index in range(cohort_count)]
        sums = self._query_cohorts(ExampleCountQuery(), noise_multiplier, cohorts)
        example_counts = np.array([decode_statistics(total.words)[0] for total in sums])
        device_counts = np.array([len(total.contributors) for total in sums])
        cohort_means = example_counts / device_counts
        cap = compute_example_count_cap(math.ceil(max(1, mean)) for mean in cohort_means)
        robust_mean = np.average(cohort_means.clip(0, cap), weights=device_counts)
        return max(1, round(example_counts.sum())), max(1.0, float(robust_mean))

    def count_text_values(self, columns: Sequence[str]) -> dict[str, dict[str, int]]:
        """Return, for each of `columns`, the number of rows with each value."""
        value_counts: dict[str, dict[str, int]] = {column: {} for column in columns}
        prefixes: list[Prefix] = [(column, ()) for column in columns]
        budget_fraction = TEXT_LENGTH_BUDGET_FRACTION
        while prefixes:
            question = PrefixCountQuery(prefixes=tuple(prefixes))
            prefixes = []
            for (column, symbols), count in self._extend_prefixes(question, budget_fraction):
                byte_count, *value_bytes = symbols
                if len(value_bytes) < byte_count:
                    prefixes.append((column, symbols))
                else:
                    value_counts[column][bytes(value_bytes).decode(errors="replace")] = round(count)
            _check_cardinality(value_counts, prefixes)
            if prefixes and not question.prefix_length:
                max_byte_count = max(symbols[0] for _, symbols in prefixes)
                budget_fraction = TEXT_BYTES_BUDGET_FRACTION / max_byte_count
        if self._max_detection_threshold:
            self.notes.append(
                _describe_detection_limit(value_counts, self._max_detection_threshold)
            )
        return value_counts

    def compute_quantities(self) -> tuple[NumericStatistics, ...]:
        """Return each quantity's mean and variance. A job of 0 rounds without noise gets ranges."""
        if not (names := list_quantity_names(self._schema)):
            return ()
        if self._job.privacy_unit and self._job.backbone and not self._schema.target_scalings:
            # The features already share one scale, and are too many to estimate under noise.
            fields = {"mean": np.zeros(len(names)), "variance": np.ones(len(names))}
        elif self._job.privacy_unit:
            low, high = self._estimate_bounds(names)
            mean, variance = self._compute_moments(low, high)
            radius = SECOND_PASS_RANGE_SIGMAS * np.sqrt(variance)
            low, high = np.maximum(low, mean - radius), np.minimum(high, mean + radius)
            mean, variance = self._compute_moments(low, high)
            fields = {"mean": mean, "variance": variance}
        elif self._job.rounds:
            # An exact minimum or maximum is one record's value, and training needs neither.
            mean, variance = self._compute_moments(*self._compute_min_max(COARSE_DIGIT_COUNT))
            fields = {"mean": mean, "variance": variance}
        else:
            low, high = self._compute_min_max(DIGIT_COUNT)
            mean, variance = self._compute_moments(low, high)
            mean, variance = np.where(low < high, mean, low), variance * (low < high)
            fields = {"mean": mean, "variance": variance, "min": low, "max": high}
        return tuple(
            NumericStatistics.parse(
                {"name": name} | {key: float(values[index]) for key, values in fields.items()},
                "the devices' data",
                DataError,
            )
            for index, name in enumerate(names)
        )

    def _extend_prefixes(
        self, question: PrefixCountQuery, budget_fraction: float
    ) -> list[tuple[Prefix, float]]:
        """Return each prefix of one more symbol that occurs in the data, with its total."""
        totals, noise_stddev = self._query_totals(question, budget_fraction)
        totals = totals.reshape(len(question.prefixes), -1)
        threshold = DETECTION_THRESHOLD_SIGMAS * noise_stddev
        self._max_detection_threshold = max(self._max_detection_threshold, threshold)
        is_present = totals > threshold if noise_stddev else totals != 0
        extended_prefixes = []
        for row, symbol in np.argwhere(is_present).tolist():
            column, symbols = question.prefixes[row]
            extended_prefixes.append(((column, (*symbols, symbol)), totals[row, symbol]))
        return extended_prefixes

    def _compute_min_max(self, total_digit_count: int) -> tuple[Array, Array]:
        """Return each quantity's range, rounded outwards to `total_digit_count` digits."""
        prefixes = np.zeros(2 * count_quantities(self._schema), np.int64)
        for digit_count in range(total_digit_count):
            question = MinMaxQuery(prefixes=tuple(prefixes.tolist()), digit_count=digit_count)
            is_reached = self._query_words(question, 0).reshape(len(prefixes), -1) != 0
            prefixes = prefixes << DIGIT_BITS | np.maximum(is_reached.sum(axis=1) - 1, 0)
        ordinals = ((prefixes + 1) << DIGIT_BITS * (DIGIT_COUNT - total_digit_count)) - 1
        values = np.nan_to_num(from_ordinals(ordinals), posinf=0, neginf=0).astype(float)
        maxima, negated_minima = values.reshape(2, -1)
        return 0 - negated_minima, maxima  # unary minus would turn 0.0 into -0.0

    def _estimate_bounds(self, names: Sequence[str]) -> tuple[Array, Array]:
        """Return powers of two that bound most values (Wilson et al., 2020, section 5.1.1)."""
        counts, noise_stddev = self._query_totals(LogHistogramQuery(), HISTOGRAM_BUDGET_FRACTION)
        is_occupied = counts.reshape(len(names), -1) > DETECTION_THRESHOLD_SIGMAS * noise_stddev
        is_detected, is_table = is_occupied.any(axis=1), bool(self._schema.columns)
        if not (is_detected.all() if is_table else is_detected.any()):
            subject = f"the range of {names[int(is_detected.argmin())]!r}"
            raise DataError(INSUFFICIENT_DATA_MESSAGE.format(subject))
        powers = 2.0 ** np.arange(MIN_EXPONENT, MIN_EXPONENT + EXPONENT_COUNT)
        edges = np.concatenate([-powers[::-1], [0], powers])
        low = edges[is_occupied.argmax(axis=1)]
        high = edges[::-1][is_occupied[:, ::-1].argmax(axis=1)]
        # A quantity that is nearly always 0 has no range. In an array, it takes the others' range.
        has_range = is_detected & (high - low > 2 * powers[0])
        default_low, default_high = -1, 1
        if has_range.any() and not is_table:
            default_low, default_high = low[has_range].min(), high[has_range].max()
        return np.where(has_range, low, default_low), np.where(has_range, high, default_high)

    def _compute_moments(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Return the mean and variance of each quantity, clipped to `low` and `high`."""
        centre = (low + high) / 2
        # The margin covers the float32 rounding of the bounds, and keeps the radius positive.
        radius = np.abs(high - low) / 2 + np.abs(centre) * 1e-7 + 1e-30
        question = MomentsQuery(centre=centre.tolist(), radius=radius.tolist())
        totals, noise_stddev = self._query_totals(question, MOMENTS_BUDGET_FRACTION)
        count, value_sum, square_sum = totals.reshape(-1, 3).T
        count = np.maximum(count, max(1, noise_stddev))
        mean = np.clip(value_sum / count, -1, 1)
        # The lower bound stops noise from shrinking the variance, which would inflate the inputs.
        variance = np.clip(square_sum / count - mean**2, noise_stddev / count, 1)
        # A constant must have no variance, but each device rounds its sums to fixed point.
        variance[variance * count < 2 * len(self.devices) / STATISTIC_SCALE + 1e-12 * count] = 0
        return centre + mean * radius, variance * radius**2

    def _query_totals(
        self, question: StatisticQuery, budget_fraction: float
    ) -> tuple[Array, float]:
        """Return the fleet's totals, and the standard deviation of the noise in each."""
        noise_multiplier = compute_noise_multiplier(self._job, budget_fraction)
        totals = decode_statistics(self._query_words(question, noise_multiplier))
        if not noise_multiplier:
            return totals, 0.0
        sensitivity = question.compute_sensitivity(self._schema)
        return totals, noise_multiplier * sensitivity * math.sqrt(len(self.devices))

    def _query_words(self, question: StatisticQuery, noise_multiplier: float) -> Array:
        return self._query_cohorts(question, noise_multiplier, [self.devices])[0].words

    def _query_cohorts(
        self, question: StatisticQuery, noise_multiplier: float, cohorts: list[list[str]]
    ) -> list[CohortSum]:
        query = SumQuery.parse(
            {
                "job": self._job,
                "data": self._schema,
                "question": question,
                "noise": noise_multiplier,
            },
            "the federated statistics",
        )
        sums, absent = run_sum_query(query, cohorts, self._fleet, self._secagg_server)
        if not sums and (refusing_devices := _list_subtraction_refusals(absent)):
            self._exclude_new_devices(refusing_devices)
            return self._query_cohorts(question, noise_multiplier, [self.devices])
        if noise_multiplier:
            self.charges.append(Charge(noise_multiplier))
        self.absent |= absent
        contributors = {name for total in sums for name in total.contributors}
        if len(contributors) < self._job.min_devices:
            raise _make_too_few_devices_error(absent)
        self.devices = [name for name in self.devices if name in contributors]
        return sums

    def _exclude_new_devices(self, refusing_devices: Sequence[str]) -> None:
        """Keep only the devices of the earlier sum: repeating that sum reveals nothing new."""
        new_devices = [name for name in self.devices if name not in refusing_devices]
        if not new_devices or len(refusing_devices) < MIN_MEMBER_COUNT:
            error_type = TooFewDevicesError if self._job.rounds else MecflError
            raise error_type(
                "earlier statistics covered almost the same devices, so the difference would "
                "reveal the data of an absent one; bring it online, or set `epsilon`, `declared` "
                "or `start_from`"
            )
        self.devices = [name for name in self.devices if name in refusing_devices]
        self.notes.append(
            f"the statistics omit {', '.join(new_devices[:MIN_MEMBER_COUNT])}, whose data the "
            "difference from earlier statistics would reveal, so any class that no other device "
            "has is skipped"
        )


def _list_subtraction_refusals(absent: Mapping[str, Reason]) -> list[str]:
    return [name for name, reason in absent.items() if reason.code is ReasonCode.SUM_SUBTRACTABLE]


def _describe_detection_limit(
    value_counts: Mapping[str, Mapping[str, int]], threshold: float
) -> str:
    # A value is found reliably once its count exceeds the threshold by two standard deviations.
    row_count = math.ceil(threshold * (1 + 2 / DETECTION_THRESHOLD_SIGMAS))
    if LABEL_COLUMN not in value_counts:
        return f"at this epsilon, a category with fewer than {row_count:,} rows may be missed"
    return (
        f"found {len(value_counts[LABEL_COLUMN])} classes; at this epsilon, a class or category "
        f"with fewer than {row_count:,} rows may be missed. Rows of a missed class are not trained "
        "on, and count as errors; set `declared` to keep them"
    )


def _check_cardinality(
    value_counts: Mapping[str, Mapping[str, int]], open_prefixes: Sequence[Prefix]
) -> None:
    """Raise `DataError` if a column has too many values. Each prefix implies at least one more."""
    prefix_counts = Counter(column for column, _ in open_prefixes)
    for column, values in value_counts.items():
        limit = MAX_CLASSES if column == LABEL_COLUMN else MAX_CATEGORIES
        if len(values) + prefix_counts[column] > limit:
            subject = "labels" if column == LABEL_COLUMN else f"values in column {column!r}"
            raise DataError(f"the devices have over {limit} distinct {subject}; check their data")


def _make_too_few_devices_error(absent: Mapping[str, Reason]) -> MecflError:
    """Return a retryable error, unless exhausted budgets explain at least half of the absences."""
    codes = [reason.code for reason in absent.values()]
    if codes and 2 * codes.count(ReasonCode.PRIVACY_BUDGET_EXHAUSTED) >= len(codes):
        return MecflError("too few devices have privacy budget left to start; ask their owners")
    example = f" ({min(absent)}: {absent[min(absent)]})" if absent else ""
    return TooFewDevicesError(f"too few devices answered the statistics queries{example}")
