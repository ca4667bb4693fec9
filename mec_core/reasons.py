"""Reason codes: why a device refused a request, sent no update, or had its update rejected.

Code branches on `ReasonCode`, never on message text. The idle agent imports this module, so it
must import nothing beyond the standard library and `mec_core.errors`.
"""

from dataclasses import dataclass
from enum import Enum

from mec_core.errors import MecflError


class ReasonCode(str, Enum):
    """A stable identifier, with a short `message` and an `explanation` for operators.

    The values are stored in round reports and sent on the wire, so they must never change.
    """

    message: str
    explanation: str

    def __new__(cls, value: str, message: str = "", explanation: str = "") -> "ReasonCode":
        member = str.__new__(cls, value)
        member._value_, member.message, member.explanation = value, message, explanation
        return member

    @classmethod
    def _missing_(cls, value: object) -> "ReasonCode":
        """Map a code that only a later release defines to `OTHER`."""
        return cls.OTHER

    # The detail is the whole message.
    OTHER = "other"

    # Refusals, which a device sends in place of a reply.
    MODEL_MISSING = ("model_missing", "the device does not have the required meta-model")
    BACKBONE_MISSING = ("backbone_missing", "the device does not have the job's backbone")
    SECAGG_KEYS_STALE = (
        "secagg_keys_stale",
        "the device no longer has the keys of this secure aggregation",
        "The agent restarted or began another aggregation. The server repeats the key exchange.",
    )
    SECAGG_REQUEST_INVALID = (
        "secagg_request_invalid",
        "invalid secure aggregation request",
        "The device refuses any step that could reveal its individual update.",
    )
    ROUND_ALREADY_UNMASKED = (
        "round_already_unmasked",
        "the device's update for this round was already unmasked",
        "A device contributes to one sum per round, since the difference of two sums could "
        "reveal its update. The server skips the round.",
    )
    SUM_SUBTRACTABLE = (
        "sum_subtractable",
        "the sum could be subtracted from an earlier one",
        "The device contributed the same statistic to a sum over almost the same devices. The "
        "difference of the two sums would reveal the other devices' data.",
    )
    PRIVACY_BUDGET_EXHAUSTED = (
        "privacy_budget_exhausted",
        "privacy budget exhausted",
        "The device's ledger permits no further release, so the job excludes the device.",
    )
    PRIVACY_REQUIREMENT_UNMET = (
        "privacy_requirement_unmet",
        "the privacy guarantee cannot be met",
    )
    OWNER_POLICY = (
        "owner_policy",
        "refused by the owner's policy",
        "Change the job's privacy keys, or ask the device's owner to change policy.toml.",
    )
    TRAINING_DIVERGED = ("training_diverged", "training diverged; lower the job's learning_rate")
    DATA_MISMATCH = ("data_mismatch", "the device's data does not match the job")
    TOO_FEW_EXAMPLES = (
        "too_few_examples",
        "too few examples to train this model",
        "The device is excluded, and does not count towards the quorum. Add data, or choose a "
        "model without batch normalisation.",
    )
    PLUGIN_MISMATCH = (
        "plugin_mismatch",
        "the device's plug-in differs from the other devices'; install the same version",
    )
    PRIVATE_ERROR = (
        "private_error",
        "the request failed on the device; see the agent's log",
        "In a protected job, error messages stay on the device, since they can reveal its data.",
    )
    WORKER_FAILED = ("worker_failed", "the training process failed")

    # Absences and discarded replies, which the server observes.
    NO_REPLY = (
        "no_reply",
        "went offline or missed the deadline",
        "No reply arrived in time. Check the device's power and network, or raise the job's "
        "`deadline`.",
    )
    UNEXPECTED_REPLY = ("unexpected_reply", "sent an unexpected type of reply")
    SECAGG_ABORTED = (
        "secagg_aborted",
        "secure aggregation was aborted",
        "Too few devices of the group completed the protocol for the sum to be unmasked.",
    )
    SERVER_STORAGE_FAILED = (
        "server_storage_failed",
        "the server could not store the update",
        "The device is not at fault. Check the free disk space on the server.",
    )

    # Rejections by update validation, which precedes the defence.
    MALFORMED_REPLY = ("malformed_reply", "malformed reply", "The reply violated the protocol.")
    STALE_UPDATE = (
        "stale_update",
        "stale update",
        "The update was computed for another round or another meta-model.",
    )
    DUPLICATE_UPDATE = (
        "duplicate_update",
        "duplicate update",
        "The device sent a second update in one round.",
    )
    PAYLOAD_TOO_LARGE = (
        "payload_too_large",
        "payload too large",
        "The payload exceeded the size that the request permits, so the server did not read it.",
    )
    WRONG_SHAPE = (
        "wrong_shape",
        "wrong shape",
        "The update's size or encoding differs from the job's. No unmodified agent sends that.",
    )
    WRONG_SENDER = (
        "wrong_sender",
        "the update names another device as its sender",
        "The contributor name differs from the name in the device's certificate.",
    )
    NO_EXAMPLES = (
        "no_examples",
        "the example count is 0",
        "The device reported that it trained on no examples.",
    )
    INVALID_VALUES = (
        "invalid_values",
        "non-finite or out-of-range values",
        "The update contained NaN, infinity or values that training cannot produce. The cause is "
        "faulty hardware or an attack.",
    )
    INVALID_TREE = (
        "invalid_tree",
        "invalid decision tree",
        "The update does not encode valid trees. No unmodified agent sends that.",
    )

    # Rejections by a defence.
    NORM_OUTLIER = (
        "norm_outlier",
        "update norm is far above the round's median",
        "The update would have dominated the aggregate. The cause is a scaling or noise attack, "
        "or data in other units than the other devices'.",
    )
    ZERO_UPDATE = (
        "zero_update",
        "update is all zeros",
        "The device receives the model without contributing any training.",
    )
    RANK_OUTLIER = (
        "rank_outlier",
        "coordinate ranks are outliers in most layers",
        "A trained update ranks above the other updates in some parameters and below them in "
        "others. This update's ranks are too extreme or too uniform, as when an attacker "
        "computes it from the other updates.",
    )
    BACKDOOR_TRIGGER = (
        "backdoor_trigger",
        "update learns an input pattern that most devices lack",
        "Much of the update concerns one input direction that most devices do not use, as with a "
        "backdoor trigger. A stuck pixel or sensor can have the same effect.",
    )
    COPIED_UPDATE = (  # only in stored reports
        "copied_update",
        "update duplicates another device's update",
        "Separate data does not produce equal updates. The devices collude, or they have the "
        "same data files.",
    )
    DIRECTION_REVERSED = (
        "direction_reversed",
        "update direction is opposite to the device's recent updates",
        "The direction of a device's updates normally changes slowly. A sudden reversal suggests "
        "that the device is compromised.",
    )
    OPPOSES_OWN_LABELS = (  # only in stored reports
        "opposes_own_labels",
        "update lowers the output biases of a few classes, where other updates raise them",
        "Training raises the model's confidence in the classes that the device has. This update "
        "lowered it, as a sign-flipped update does.",
    )
    OPPOSES_MAJORITY = (
        "opposes_majority",
        "update direction opposes the majority of the round's updates",
        "Most devices push the meta-model in the opposite direction. The update's sign is "
        "flipped, or the device's labels contradict the other devices'.",
    )
    OPPOSES_TRAJECTORY = (
        "opposes_trajectory",
        "update direction opposes the sum of previous global steps",
        "The update would undo the meta-model's progress so far. Its sign is flipped, or the "
        "device's labels contradict the other devices'.",
    )
    LABEL_MISMATCH = (
        "label_mismatch",
        "update gives one label to examples that other devices give another",
        "The examples that this update labels as one class resemble another class of the other "
        "devices. Check the device's labels: they are swapped, or named differently.",
    )
    GRADIENT_ASCENT = (
        "gradient_ascent",
        "update grows along the direction in which the meta-model has just moved",
        "Under gradient descent, an update shrinks along that direction, and raises the output "
        "biases of the device's classes. The reverse indicates gradient ascent, or an attempt to "
        "cancel the other updates.",
    )
    ANOMALY_SCORE = (
        "anomaly_score",
        "anomaly score from earlier rounds is still above the threshold",
        "The device's recent updates opposed the other devices'. The score decays within a few "
        "rounds once that ends, and `mecfl pardon` resets it.",
    )
    VAE_OUTLIER = (
        "vae_outlier",
        "VAE score is above the threshold",
        "The update differs from the recently accepted updates on which the variational "
        "autoencoder (VAE) is trained, and from the device's own earlier updates.",
    )
    TREE_DISAGREEMENT = (
        "tree_disagreement",
        "tree predictions disagree with the majority",
        "On secret synthetic inputs, these trees agreed with the majority far less often than the "
        "median device's did. The device's labels may contradict the other devices'.",
    )
    NOT_SELECTED_BY_KRUM = (
        "not_selected_by_krum",
        "not selected by Krum",
        "Krum keeps only the updates that are nearest to the others. This does not imply an "
        "attack.",
    )
    BASELINE_OUTLIER = (
        "baseline_outlier",
        "rejected by the baseline defence",
        "A defence that exists only for comparison in the simulator rejected the update.",
    )

    # Rejections of a smaller site's change, when two servers' models are merged.
    SITE_UPDATES_REJECTED = (
        "site_updates_rejected",
        "every update of the site was rejected",
        "The site's server compared its devices' updates with those of a larger site, and its "
        "defence rejected them all. `mecfl explain DEVICE` gives each device's reason.",
    )
    SITE_CHANGE_TOO_LARGE = (
        "site_change_too_large",
        "the site's model is too far from the larger site's",
        "Merging would have moved the model by many times the larger site's own step. The site "
        "trained alone for a long time, as in a network partition, or its devices attack. It "
        "continues from the larger site's model.",
    )


@dataclass(frozen=True)
class Reason:
    """A `code`, and a `detail` that gives the values of this occurrence. `str` formats both."""

    code: ReasonCode
    detail: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.code.message, self.detail]))

    @classmethod
    def from_wire(cls, code: str, detail: str) -> "Reason":
        """Parse a received reason. An unknown `code` becomes `OTHER`, and is kept in the detail."""
        known_code = ReasonCode(code)
        if known_code.value != code:
            detail = ": ".join(filter(None, [code, detail]))
        return cls(known_code, detail)

    @classmethod
    def from_error(cls, error: Exception, default: ReasonCode = ReasonCode.OTHER) -> "Reason":
        """Return the reason of a `ReasonError`, or else `default` with the error's message."""
        return error.reason if isinstance(error, ReasonError) else cls(default, str(error))


class ReasonError(MecflError):
    """An error that is reported as a refusal or a rejection with a specific code."""

    def __init__(self, code: ReasonCode, detail: str = "") -> None:
        super().__init__(code, detail)
        self.reason = Reason(code, detail)

    def __str__(self) -> str:
        return str(self.reason)
