"""Fixed-point encoding of updates and statistics as the integer words that SecAgg+ masks.

Each device clips its values to a fraction of the integer range that depends on the number of
members in the sum, so that the sum cannot overflow.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mec_core.job.plan import Plan
from mec_core.privacy.noise import MAX_STANDARD_NORMAL_SAMPLE
from mec_core.tensors.weights import Array, Floats

MAX_WEIGHT_CHANGE = 64  # per weight and round, unless the noise needs a wider range
MAX_EXAMPLE_COUNT_RATIO = 3  # cap on a device's example count, relative to the fleet's mean
# Without this cap, one false example count could inflate the mean until all updates round to 0.
MAX_GROUPED_EXAMPLE_COUNT = 1 << 16
STATISTIC_SCALE = 1 << 24

MAX_16_BIT_MEMBER_COUNT = 127
MIN_LEVEL_COUNT = 64  # of 16-bit words, between 0 and a typical device's largest value
MAX_HEADROOM = 16  # the ratio of a tensor's range to a typical device's largest value
_MAGNITUDE_SCALE = 1 << 24
_BYTE_VALUES = 256 ** np.arange(4)


class UpdateSum(NamedTuple):
    mean: Floats  # weighted by example counts
    example_count: int
    magnitude_sums: Array  # for each tensor: the sum of the devices' largest absolute values


@dataclass(frozen=True)
class UpdateEncoding:
    """The words of an update in a sum of `member_count` devices.

    With `ranges`, the largest absolute value of each tensor, a word has 16 bits. Without, it has
    32. The values are followed by the example count and each tensor's largest absolute value, as
    one byte per word, so that their sums cannot overflow either.
    """

    plan: Plan
    member_count: int
    ranges: Sequence[float] = ()

    def encode_update(self, delta: Floats, example_count: int, rounding_seed: int) -> Array:
        """Return `delta` weighted by `example_count`. 16-bit words are rounded stochastically."""
        weight = min(example_count, self._example_count_cap)
        words = np.zeros(
            4 * get_masked_size(self.plan, self.ranges) // self._word_bytes, f"<i{self._word_bytes}"
        )
        rng, magnitudes = np.random.default_rng(rounding_seed), list[float]()
        for span, max_value in self._iter_tensor_ranges():
            magnitudes.append(float(np.abs(delta[span]).max(initial=0)))
            values = np.clip(delta[span], -max_value, max_value)
            values *= np.float32(self._max_word / max_value * weight / self._example_count_cap)
            values += rng.random(len(values), np.float32) if self.ranges else 0.5
            words[span] = np.floor(values, out=values)
        if not is_range_adaptive(self.plan):
            magnitudes = [0] * len(magnitudes)
        scaled_magnitudes = np.ceil(np.minimum(magnitudes, MAX_WEIGHT_CHANGE) * _MAGNITUDE_SCALE)
        trailer = np.array([weight, *scaled_magnitudes], "<u4").view(np.uint8)
        words[len(delta) :][: len(trailer)] = trailer
        return words.view(get_word_dtype(self.ranges))

    def decode_sum(self, words: Array) -> UpdateSum:
        """Decode the sum of several results of `encode_update`."""
        size, signed_words = self.plan.update_size, words.view(f"<i{self._word_bytes}")
        trailer = words[size:][: _count_trailer_words(self.plan)].reshape(-1, 4) @ _BYTE_VALUES
        example_count = int(trailer[0])
        mean: Floats = signed_words[:size].astype(np.float32)
        factor = self._example_count_cap / max(example_count, 1) / self._max_word
        for span, max_value in self._iter_tensor_ranges():
            mean[span] *= np.float32(factor * max_value)
        return UpdateSum(mean, example_count, trailer[1:] / _MAGNITUDE_SCALE)

    def _iter_tensor_ranges(self) -> Iterator[tuple[slice, float]]:
        layout = self.plan.update_layout
        ranges = self.ranges or [_get_fixed_range(self.plan)] * len(layout.tensors)
        return zip((layout.spans[tensor.name] for tensor in layout.tensors), ranges, strict=True)

    @property
    def _word_bytes(self) -> int:
        return np.dtype(get_word_dtype(self.ranges)).itemsize

    @property
    def _max_word(self) -> int:
        if self.ranges:
            return _count_16_bit_levels(self.member_count)
        return 1 << 30 - (self.member_count - 1).bit_length()  # float32 represents it exactly

    @property
    def _example_count_cap(self) -> int:
        job = self.plan.job
        if job.privacy_unit:  # an example count would be a release without noise
            return 1
        limit = MAX_GROUPED_EXAMPLE_COUNT if job.protection == "grouped" else 1 << 31
        return min(limit, max(1, MAX_EXAMPLE_COUNT_RATIO * self.plan.mean_example_count))


def is_range_adaptive(plan: Plan) -> bool:
    """Return whether the job uses 16-bit words. Their rounding would void device-level DP."""
    return plan.job.compression != "float32" and plan.job.privacy_unit != "device"


def select_ranges(plan: Plan, magnitudes: Array | None, member_count: int) -> tuple[float, ...]:
    """Return `UpdateEncoding.ranges`, given a typical device's `magnitudes` in the last round."""
    if magnitudes is None or member_count > MAX_16_BIT_MEMBER_COUNT or not is_range_adaptive(plan):
        return ()
    headroom = min(MAX_HEADROOM, _count_16_bit_levels(member_count) / MIN_LEVEL_COUNT)
    return tuple(np.clip(headroom * magnitudes, 1 / _MAGNITUDE_SCALE, MAX_WEIGHT_CHANGE).tolist())


def get_word_dtype(ranges: Sequence[float]) -> str:
    return "<u2" if ranges else "<u4"


def get_masked_size(plan: Plan, ranges: Sequence[float]) -> int:
    """Return the length of a masked update in units of 32 bits."""
    word_count = plan.update_size + _count_trailer_words(plan)
    return math.ceil(word_count / 2) if ranges else word_count


def encode_statistics(values: Array, member_count: int) -> Array:
    """Return counts or sums as 64-bit words: they are fewer and larger than weight changes."""
    limit = float(1 << 62 - (member_count - 1).bit_length())
    scaled = np.nan_to_num(values * STATISTIC_SCALE).clip(-limit, limit)
    words: Array = np.rint(scaled).astype("<i8")
    return words.view("<u8")


def decode_statistics(words: Array) -> Array:
    """Return the totals from a sum of `encode_statistics` results."""
    return np.asarray(words.view("<i8") / STATISTIC_SCALE)


def _count_trailer_words(plan: Plan) -> int:
    return 4 * (1 + len(plan.update_layout.tensors))


def _count_16_bit_levels(member_count: int) -> int:
    """Return the largest word of one device. Rounding can add 1 to it."""
    return (2**15 - 1) // member_count - 1


def _get_fixed_range(plan: Plan) -> float:
    """Return a power of two, so that scaling is exact and no value rounds past the limit."""
    job = plan.job
    required_range: float = MAX_WEIGHT_CHANGE
    if job.privacy_unit == "device":
        max_noisy_value = job.clip * (1 + 2 * MAX_STANDARD_NORMAL_SAMPLE * plan.noise_multiplier)
        required_range = max(required_range, max_noisy_value)
    return float(1 << math.ceil(math.log2(required_range)))
