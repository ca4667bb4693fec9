"""The report of a round. Its field names are JSON keys in storage and in the public API."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config

from mec_core.job.config import Job
from mec_core.reasons import Reason, ReasonCode

TRUST_SIGNAL = "trust"  # the factor by which a defence multiplied an accepted update's weight
MIN_UNREDUCED_TRUST = 0.5


def has_low_trust(signals: Mapping[str, float]) -> bool:
    return float(signals.get(TRUST_SIGNAL, 1)) < MIN_UNREDUCED_TRUST


@dataclass(frozen=True)
class UpdateOutcome:
    """The result of validating, screening and aggregating one device's update."""

    accepted: bool
    reason: str = ""  # for display only; compare `code`
    share: float = 0.0  # the normalised aggregation weight
    examples: int = 0  # the example count, after the cap
    effort: float = 1.0  # the fraction of the job's local steps that the device was assigned
    epsilon: float = 0.0  # the privacy budget spent on the job, as reported by the device
    signals: Mapping[str, float] = field(default_factory=dict)  # the defence's measurements
    code: ReasonCode | None = None  # None if accepted
    in_group: bool = False  # whether the verdict applies to a masked sum of several devices

    @property
    def is_reduced(self) -> bool:
        """Whether the update was accepted with less than half of its weight."""
        return self.accepted and has_low_trust(self.signals)


@dataclass(frozen=True)
class ParticipantSummary:
    """The devices that trained one round on one server."""

    examples: int  # the total example count of the accepted updates
    sample: tuple[str, ...]  # the first few device names, to detect overlap between servers
    devices: int = 1  # the number of devices that `examples` covers
    # For the screening of sites. `site_size` is 0 if that is disabled.
    site_size: int = 0  # the number of the cluster's devices that were connected to the server
    step_norm: float = 0.0  # of the server's latest non-zero change to the meta-model
    has_references: bool = False  # whether a larger site's updates were screened with these
    rejection: str = ""  # if every update was rejected, a summary of the reasons


@with_config(ConfigDict(ser_json_inf_nan="strings"))
@dataclass(frozen=True)
class RoundReport:
    """The outcome, metrics and cost of one round."""

    round: int
    digest: str  # of the meta-model after the round
    parent: str = ""  # the digest before the round

    # By device name.
    verdicts: Mapping[str, UpdateOutcome] = field(default_factory=dict)
    absent: Mapping[str, str] = field(default_factory=dict)  # why a selected device sent no update
    discarded: Mapping[str, str] = field(default_factory=dict)  # why a reply was not delivered

    note: str = ""
    # Metrics on held-out data, of the meta-model and of the personalised models.
    meta: Mapping[str, float] = field(default_factory=dict)
    personal: Mapping[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    bytes: int = 0
    epsilon: float | None = None  # the largest privacy budget that a device has spent on the job
    final: bool = False  # all rounds have run, or the privacy budget is exhausted

    # The Unix time at which round 0 was created. Checkpoints merge only if theirs are equal.
    opened: float = 0.0
    # By server name: the number of its rounds in this model, and the devices of the last one.
    lineage: Mapping[str, int] = field(default_factory=dict)
    crews: Mapping[str, ParticipantSummary] = field(default_factory=dict)

    absent_codes: Mapping[str, ReasonCode] = field(default_factory=dict)  # same keys as `absent`
    # The Unix time at which the job's last round ended. It is 0 for any other round, and for one
    # whose model must not be deployed automatically.
    finished_at: float = 0.0
    quality: Mapping[str, Any] = field(default_factory=dict)  # of `meta`; see `pool_evaluation`
    train_loss: float | None = None  # the mean over accepted updates, weighted by example count
    missing_devices: tuple[str, ...] = ()  # enrolled at round 0, and yet to send an update
    # By server name: the result of screening each smaller site, at its latest merge.
    sites: Mapping[str, UpdateOutcome] = field(default_factory=dict)

    def is_final_for(self, job: Job) -> bool:
        """Return whether `job` ends with this round."""
        # Only a privacy budget ends a job early. Any other job may have been extended since.
        return self.round >= job.rounds or (self.final and job.epsilon is not None)

    def list_distrusted_devices(self) -> set[str]:
        """Return the devices whose held-out scores must not count.

        These are the rejected ones, and those with a reduced weight if they are a minority.
        """
        rejected = {name for name, outcome in self.verdicts.items() if not outcome.accepted}
        distrusted = rejected | {name for name, each in self.verdicts.items() if each.is_reduced}
        return distrusted if 2 * len(distrusted) < len(self.verdicts) else rejected

    def with_absences(self, reasons: Mapping[str, Reason]) -> "RoundReport":
        """Return a copy whose `absent` and `absent_codes` hold `reasons`."""
        return replace(
            self,
            absent={device: str(reason) for device, reason in reasons.items()},
            absent_codes={device: reason.code for device, reason in reasons.items()},
        )


REPORT_ADAPTER = TypeAdapter(RoundReport)
