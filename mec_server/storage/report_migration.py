"""Migration of version 1 round reports, which identify each reason by its message text only."""

from pydantic_core import from_json, to_json

from mec_core.reasons import ReasonCode

_GROUP_PREFIX = "its group: "

# How each version 1 message begins. These strings are stored data, so never reword them.
_CODE_BY_PREFIX = {
    "far larger than the other updates": ReasonCode.NORM_OUTLIER,
    "changes nothing": ReasonCode.ZERO_UPDATE,
    "ranks too regularly among the others": ReasonCode.RANK_OUTLIER,
    "dwells on a few inputs": ReasonCode.BACKDOOR_TRIGGER,
    "copies another update": ReasonCode.COPIED_UPDATE,
    "the reverse of what this device sent before": ReasonCode.DIRECTION_REVERSED,
    "takes away the labels that others add": ReasonCode.OPPOSES_OWN_LABELS,
    "opposes most other updates": ReasonCode.OPPOSES_MAJORITY,
    "works against what the fleet has learned": ReasonCode.OPPOSES_TRAJECTORY,
    "pulls harder the more it gets its way": ReasonCode.GRADIENT_ASCENT,
    "repeats an update that worked against the fleet": ReasonCode.ANOMALY_SCORE,
    "unlike any recent update": ReasonCode.VAE_OUTLIER,
    "its trees answer unlike the others'": ReasonCode.TREE_DISAGREEMENT,
    "others lie closer together": ReasonCode.NOT_SELECTED_BY_KRUM,
    "holds non-finite or absurd values": ReasonCode.INVALID_VALUES,
    "stale: ": ReasonCode.STALE_UPDATE,
    "wrong shape: ": ReasonCode.WRONG_SHAPE,
    "oversized: ": ReasonCode.PAYLOAD_TOO_LARGE,
    "repeated: ": ReasonCode.DUPLICATE_UPDATE,
    "speaks for another device": ReasonCode.WRONG_SENDER,
    "claims no examples": ReasonCode.NO_EXAMPLES,
    "a tree": ReasonCode.INVALID_TREE,
    "a leaf's ": ReasonCode.INVALID_TREE,
    "the server could not spool": ReasonCode.SERVER_STORAGE_FAILED,
    "went offline or missed the deadline": ReasonCode.NO_REPLY,
    "sent the wrong kind of reply": ReasonCode.UNEXPECTED_REPLY,
    "sent something other than a masked update": ReasonCode.UNEXPECTED_REPLY,
    "its masked sum was abandoned": ReasonCode.SECAGG_ABORTED,
    "it no longer holds the keys": ReasonCode.SECAGG_KEYS_STALE,
    "its update for this round was unmasked": ReasonCode.ROUND_ALREADY_UNMASKED,
    "its privacy budget is spent": ReasonCode.PRIVACY_BUDGET_EXHAUSTED,
    "its owner ": ReasonCode.OWNER_POLICY,
    "training diverged": ReasonCode.TRAINING_DIVERGED,
    "does not hold the meta-model": ReasonCode.MODEL_MISSING,
    "its plug-in is not like the others'": ReasonCode.PLUGIN_MISMATCH,
    "it cannot do this job": ReasonCode.PRIVATE_ERROR,
    "its trainer ": ReasonCode.WORKER_FAILED,
}


def add_reason_codes(report_json: bytes | str) -> bytes:
    """Return the report with a code beside each message. A report that has codes is unchanged.

    The stored messages are kept. One that is not recognised gets `ReasonCode.OTHER`.
    Raises `ValueError` if `report_json` is not a report.
    """
    try:
        report = from_json(report_json)
        if "absent_codes" in report:
            return report_json.encode() if isinstance(report_json, str) else report_json
        absent = report.get("absent", {})
        report["absent_codes"] = {name: _find_code(message) for name, message in absent.items()}
        for outcome in report.get("verdicts", {}).values():
            message = outcome["reason"].removeprefix(_GROUP_PREFIX)
            outcome["code"] = None if outcome["accepted"] else _find_code(message)
            outcome["in_group"] = message != outcome["reason"]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"not a round report: {error!r}") from None
    return to_json(report)


def _find_code(message: str) -> ReasonCode:
    codes = (code for prefix, code in _CODE_BY_PREFIX.items() if message.startswith(prefix))
    return next(codes, ReasonCode.OTHER)
