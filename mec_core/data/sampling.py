"""The sample period of time series. A window must cover the same duration on every device."""

from collections.abc import Iterable

from mec_core.data.schema import DataSummary

MAX_PERIOD_RATIO = 1.2


def merge_sample_periods(summaries: Iterable[DataSummary]) -> float | None:
    """Return the median period of the devices that report one."""
    periods = sorted(summary.sample_period for summary in summaries if summary.sample_period)
    return periods[(len(periods) - 1) // 2] if periods else None


def find_period_mismatch(period: float | None, expected_period: float | None) -> str:
    """Return a description of the mismatch, or "" if the periods agree or either is unknown."""
    if not (period and expected_period):
        return ""
    if max(period / expected_period, expected_period / period) <= MAX_PERIOD_RATIO:
        return ""
    return (
        f"the data has a row every {period:.3g} s and the model requires one every "
        f"{expected_period:.3g} s; log at that rate, or use another cluster"
    )
