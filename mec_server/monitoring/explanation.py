"""`mecfl explain`: why a device was excluded or is idle, and the remedy."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from mec_core.job.config import Job
from mec_core.reasons import ReasonCode
from mec_server.monitoring.sources import Row
from mec_server.monitoring.verdicts import explain_reason
from mec_server.rounds.report import TRUST_SIGNAL, RoundReport


class Finding(NamedTuple):
    text: str
    detail: str = ""  # an explanation or a remedy


def explain_device(
    device: Row,
    job: Job | None,
    job_row: Row | None,
    last_report: RoundReport | None,
    study: Row | None,
    successor: str | None = None,
) -> list[dict[str, str]]:
    """Return findings about `device`, the most important first.

    `job` is the current job of the device's cluster, and `job_row` is its status. `last_report`
    is the latest report that names the device. `study` is set if a study uses the cluster.
    `successor` is the name under which the board may have joined again.
    """
    name = device["name"]
    if device["state"] == "revoked":  # no job concerns it any more
        return [_explain_revocation(successor)._asdict()]
    job_findings = (
        [_explain_study(device, study)] if study else list(_explain_job_state(device, job, job_row))
    )
    round_findings = (
        list(_explain_round(name, job.name, last_report)) if job and last_report else []
    )
    outcome = last_report.verdicts.get(name) if last_report else None
    findings = list(_explain_device_state(device, "study" if study else "job"))
    if successor:
        findings.insert(0, _explain_rejoin(name, successor))
    if outcome and outcome.accepted and not outcome.is_reduced:
        findings += job_findings + round_findings
    else:
        findings += round_findings + job_findings
    findings = findings or [Finding("The device is ready, and has not been in a round yet.")]
    findings += _explain_board(device)
    return [finding._asdict() for finding in findings]


def _explain_revocation(successor: str | None) -> Finding:
    remedy = "To use the board again, join it with a new token. It gets a new name."
    if successor:
        remedy = (
            f"A board has since joined under the same name, and is called {successor}; "
            f"`mecfl explain {shlex.quote(successor)}` shows it."
        )
    return Finding("The device is permanently revoked.", remedy)


def _explain_rejoin(name: str, successor: str) -> Finding:
    return Finding(
        f"The board may have joined again, as {successor}.",
        "That device enrolled under the same name after this one was last connected. If it is the "
        f"same board, run `mecfl revoke {shlex.quote(name)}`, so that no job waits for this one.",
    )


def _explain_study(device: Row, study: Row) -> Finding:
    name = study["name"]
    if study.get("state") == "waiting":
        return Finding(f"The study {name} is waiting: {study['detail']}.")
    is_training = study.get("state") == "running" and device["condition"] in ("well", "hot")
    detail = "The device trains that study's trials." if is_training else ""
    return Finding(f"The device's cluster is busy with the study {name}.", detail)


def _explain_device_state(device: Row, workload: str) -> Iterator[Finding]:
    """`workload` is what uses the device's cluster: "job" or "study"."""
    quoted_name = shlex.quote(device["name"])
    match device["condition"]:
        case "quarantined":
            remedy = f"`mecfl pardon {quoted_name}` ends the quarantine."
            yield Finding("An operator quarantined the device.", remedy)
        case "expired" if device["readmitted"]:
            remedy = "It renews the certificate when it connects; check that its agent is running."
            yield Finding("The device's certificate has expired, and it is readmitted.", remedy)
        case "expired":
            remedy = f"`mecfl readmit {quoted_name}` lets the device renew it."
            yield Finding("The device's certificate has expired.", remedy)
        case "offline" if not (device["left_at"] or device["job"]):
            yield Finding(
                "The device is offline: it has not connected since this server started.",
                "If its agent has never been started, run `edge-agent run` on the board. "
                "Otherwise, check its power and network, then run `edge-agent doctor` there.",
            )
        case "offline":
            remedy = "Check its power and network, then run `edge-agent doctor` on the board."
            yield Finding("The device is offline: it is not connected to any server.", remedy)
        case "resting" if device.get("policy_unreadable"):
            remedy = "Its owner must correct policy.toml on the board. It then resumes by itself."
            yield Finding(f"The device is resting: {device['resting']}.", remedy)
        case "resting":
            detail = f"It resumes by itself once that ends. `mecfl doctor {quoted_name}` checks it."
            yield Finding(f"The device is resting: {device['resting']}.", detail)
        case "unusable":
            text = f"The waiting {workload} cannot use the device: {device['exclusion']}."
            remedy = (
                f"Correct the board or the {workload}; `mecfl doctor {quoted_name}` checks the "
                f"board. The {workload} continues by itself once enough devices can be used."
            )
            yield Finding(text, remedy)
        case "late":
            yield Finding(
                f"The device is late: it has not replied for {device['busy_seconds']:.0f} s.",
                "A round waits for it until the deadline, and it gets no further request until "
                "it replies. Check its log, or restart its agent.",
            )
        case "hot":
            remedy = "A board throttles its CPU at this temperature; improve its cooling."
            yield Finding(f"The device is at {device['celsius']:.0f} °C.", remedy)
    if (refusal := device.get("refusal")) and refusal not in (
        device["reason"],
        device["exclusion"],
    ):
        explanation = explain_reason(ReasonCode(device.get("refusal_code", "")))
        yield Finding(f"The device refused its last request: {refusal}.", explanation)


def _explain_board(device: Row) -> Iterator[Finding]:
    """Yield what the board reports about its data and its served model."""
    if skipped_count := device["skipped_count"]:
        remedy = "`edge-agent doctor` on the board says which ones."
        yield Finding(f"Damaged records skipped by the device: {skipped_count:,}.", remedy)
    serving = device.get("serving") or {}
    detail = serving.get("detail", "")
    if version := serving.get("version"):
        kind = "personalised" if serving["is_personalised"] else "not personalised"
        text = f"The device serves {version['model_id']} round {version['round']}, {kind}."
        yield Finding(text, detail and f"Note: {detail}.")
    elif detail:
        yield Finding(f"The device's served model: {detail}.")


def _explain_job_state(device: Row, job: Job | None, job_row: Row | None) -> Iterator[Finding]:
    if job is None or job_row is None:
        cluster = device["cluster"]
        yield Finding(
            f"The device's cluster {cluster!r} has no job.",
            f"`mecfl submit` starts one, from a job file whose `cluster` is {cluster!r}.",
        )
        return
    state, detail = job_row["state"], job_row["detail"]
    if state == "done" and detail:
        yield Finding(f"The device's cluster is idle: {job.name} is done, and {detail}.")
    elif state == "done":
        remedy = "`mecfl submit` starts another job."
        yield Finding(f"The device's cluster is idle: {job.name} is done.", remedy)
    elif state in ("stopped", "failed"):
        cause = f": {detail}" if detail else ""
        remedy = f"`mecfl resume {shlex.quote(job.name)}` continues the job."
        yield Finding(f"The device's cluster is idle: {job.name} {state}{cause}.", remedy)
    elif state != "running":
        yield Finding(f"{job.name} is {state}: {detail}.")
    elif job.participation < 1 and device["round"] != job_row["round"] and device["online"]:
        yield Finding(
            f"The device was not selected for round {job_row['round']} of {job.name}.",
            f"Each round selects {job.participation:.0%} of the devices that are ready.",
        )


def _explain_round(device_name: str, job_name: str, report: RoundReport) -> Iterator[Finding]:
    round_label = f"round {report.round} of {job_name}"
    if outcome := report.verdicts.get(device_name):
        if outcome.is_reduced:
            yield Finding(
                f"The defence reduced the weight of the device's update in {round_label}, "
                f"to {outcome.signals[TRUST_SIGNAL]:.0%} of its usual value.",
                "The update looks suspect, but not enough to be rejected. If that persists, check "
                f"the board's labels; `mecfl quarantine {shlex.quote(device_name)}` excludes it.",
            )
        elif outcome.accepted:
            update_count = len(report.verdicts)
            weight = f"Its aggregation weight was {outcome.share:.1%} ({update_count} received)."
            note = f" Note: {outcome.reason}." if outcome.reason else ""
            yield Finding(f"The device's update was accepted in {round_label}.", weight + note)
        else:
            yield Finding(
                f"The device's update was rejected in {round_label}: {outcome.reason}.",
                explain_reason(outcome.code, outcome.in_group),
            )
        if outcome.effort < 1:
            yield Finding(
                f"The device is slow, so it runs {outcome.effort:.0%} of the local steps.",
                "That keeps it from delaying the round.",
            )
    elif reason := report.absent.get(device_name):
        event = (
            f"sent no update in {round_label}" if report.round else f"was excluded from {job_name}"
        )
        explanation = explain_reason(report.absent_codes.get(device_name))
        yield Finding(f"The device {event}: {reason}.", explanation)
    if reason := report.discarded.get(device_name):
        yield Finding(f"An update from the device was discarded in {round_label}: {reason}.")
