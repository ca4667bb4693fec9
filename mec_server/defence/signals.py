"""Descriptions of the signals in `UpdateOutcome.signals`, for the dashboard and `mecfl explain`."""

from dataclasses import dataclass

from mec_server.defence.rafl.ascent import ASCENT_RANGE
from mec_server.defence.rafl.norms import MAX_RELATIVE_NORM
from mec_server.defence.rafl.opposition import REJECTION_OPPOSITION
from mec_server.defence.rafl.trigger_check import TRIGGER_RANGE


@dataclass(frozen=True)
class SignalSpec:
    """A signal has a chart if it has a `limit`, or if it is `plotted_against` another one."""

    label: str
    description: str = ""
    # Values above it are suspect. A string is the key of the signal that holds the round's limit.
    limit: float | str | None = None
    plotted_against: str = ""  # the key of the signal on the x axis


# A signal that is not listed, such as a plug-in's, is shown under its key.
SIGNALS = {
    "size": SignalSpec(
        "Relative norm", "The update's norm, relative to the round's median.", MAX_RELATIVE_NORM
    ),
    "rank_mean": SignalSpec("Mean rank"),
    "rank_spread": SignalSpec(
        "Deviation of ranks",
        "The rank of each update's coordinates among the round's updates. Honest updates form "
        "one cluster.",
        plotted_against="rank_mean",
    ),
    "trigger": SignalSpec(
        "Trigger score",
        "The update's energy in an input direction that most updates do not use, as a multiple "
        "of a typical update's.",
        TRIGGER_RANGE[1],
    ),
    "response": SignalSpec(
        "Response",
        "The cosine between the change in the device's update and the model's recent movement.",
    ),
    "ascent": SignalSpec(
        "Ascent score",
        "The device's recent responses. Training gives about -1, and its reverse about +1.",
        ASCENT_RANGE[1],
    ),
    "agreement": SignalSpec("Agreement", "The cosine with the sum of all global steps."),
    "conflict": SignalSpec(
        "Conflict", "How far the mean cosine with the majority's updates is below the median."
    ),
    "mismatch": SignalSpec(
        "Label mismatch",
        "Above 1 if the device's examples of a class resemble another class of the other devices.",
    ),
    "opposition": SignalSpec(
        "Opposition score",
        "The device's recent conflict, disagreement and label mismatch. Any value above 0 lowers "
        "its weight.",
        REJECTION_OPPOSITION,
    ),
    "vae_score": SignalSpec(
        "VAE score",
        "The size of the part of the update that neither the VAE nor the device's earlier updates "
        "explain. Above half of the limit, it lowers the device's weight.",
        "vae_threshold",
    ),
    "density_weight": SignalSpec(
        "Density weight", "Below 1 if the update shares its weight with near-duplicates."
    ),
    "trust": SignalSpec("Trust", "The factor by which the checks multiplied the update's weight."),
    # Only stored reports have this one.
    "suspicion": SignalSpec("Anomaly score", "Accumulated over the device's recent rounds.", 0.05),
}
