"""The operator's gRPC client, used by the commands and as the Python API."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import grpc

from mec_core.errors import MecflError
from mec_core.pki.identity import Identity
from mec_core.wire.file_transfer import read_chunks, write_chunks
from mec_core.wire.transport import RENEWAL_TRAILER
from mec_core.wire.v1 import operator_pb2 as pb
from mec_core.wire.v1.operator_pb2_grpc import OperatorStub
from mecfl.connection import ServerConnection, ServerUnreachableError

POLL_INTERVAL_SECONDS = 0.2
CALL_TIMEOUT_SECONDS = 60
DIAGNOSIS_TIMEOUT_SECONDS = 590  # the checks read all of a board's data
OUTAGE_TIMEOUT_SECONDS = 300  # how long `follow` retries while no server is reachable

_Request = TypeVar("_Request")


def read_job_file(file: Path) -> dict[str, Any]:
    """Return a job file's keys, validated locally so that an error names the file."""
    from mec_core.job.config import Job
    from mec_core.toml_file import read_toml
    from mecfl.backbones.preparation import resolve_backbone_path

    keys = resolve_backbone_path(read_toml(file), file.parent)
    # With a backbone, `declared` is incomplete until `submit` adds the feature count.
    job = Job.parse({**keys, "declared": None} if keys.get("backbone") else keys, str(file))
    is_file = job.start_from.lower().endswith(".safetensors")
    return {**keys, "start_from": str(file.parent / job.start_from)} if is_file else dict(keys)


def _convert_to_json_value(value: Any) -> Any:
    """Convert a NumPy scalar, an array or a path to a JSON value."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def poll_until_done(
    fetch_status: Callable[[], dict[str, Any]],
    interval_seconds: float,
    outage_seconds: float = OUTAGE_TIMEOUT_SECONDS,
) -> Iterator[dict[str, Any]]:
    """Yield `fetch_status()` until its state is `done`, retrying for up to `outage_seconds`."""
    last_success_time = time.monotonic()
    while True:
        try:
            row = fetch_status()
        except ServerUnreachableError:
            if time.monotonic() - last_success_time > outage_seconds:
                raise
        else:
            last_success_time = time.monotonic()
            yield row
            if row["state"] == "done":
                return
        time.sleep(interval_seconds)


class Client(ServerConnection):
    """A connection to any reachable server of the federation.

    `state` is a server's state directory, or the one that `mecfl login` wrote. It defaults to
    MECFL_STATE, and then to the default directories of `mec-server` and `mecfl`.
    """

    def token(
        self, role: str = "device", uses: int = 1, cluster: str = "", hours: float = 24
    ) -> str:
        """Issue an enrolment token for `uses` members of `role`, valid for `hours`."""
        request = pb.TokenRequest(role=role, uses=uses, cluster=cluster, seconds=hours * 3600)
        return self._call_for_text(lambda stub: stub.IssueToken, request)

    def tokens(self) -> list[dict[str, Any]]:
        """Return the tokens that can still be used, without their secrets."""
        return list(json.loads(self._call_for_text(lambda stub: stub.ListTokens, pb.Text())))

    def cancel_token(self, token_id: str) -> str:
        return self._call_for_text(lambda stub: stub.CancelToken, pb.Text(text=token_id))

    def submit(self, job: Mapping[str, Any] | Path | str | None = None, **keys: Any) -> str:
        """Submit a job file or a mapping of job keys, and return the server's message.

        Keyword arguments override the job's keys.
        A `start_from` file is uploaded first, and so is a `backbone` that the server lacks.
        """
        job = {**(read_job_file(Path(job)) if isinstance(job, Path | str) else job or {}), **keys}
        if (start := str(job.get("start_from", ""))).lower().endswith(".safetensors"):
            job = {**job, "start_from": self.upload_file(Path(start))}
        if job.get("backbone"):
            from mecfl.backbones.preparation import prepare_job_backbone

            backbone_paths: list[Path] = []
            job = prepare_job_backbone(job, backbone_paths.append)
            for path in backbone_paths:
                try:
                    return self._submit_keys(job)  # the server may have it from an earlier job
                except ServerUnreachableError:
                    raise
                except MecflError:
                    self.upload_file(path)
        return self._submit_keys(job)

    def _submit_keys(self, job: Mapping[str, Any]) -> str:
        return self._call_for_text(
            lambda stub: stub.Submit,
            pb.SubmitRequest(job_json=json.dumps(job, default=_convert_to_json_value).encode()),
        )

    def upload_file(self, path: Path) -> str:
        """Upload initial weights or a backbone, and return the name that the server gives it."""
        return self._call_any_server(
            lambda channel: OperatorStub(channel).Upload(read_chunks(path.open("rb"))).text
        )

    def steer_job(
        self, job: str, action: Literal["stop", "resume", "rollback"], round: int = 0
    ) -> str:
        return self._call_for_text(
            lambda stub: stub.SteerJob, pb.JobCommand(job=job, action=action.upper(), round=round)
        )

    def steer_device(
        self, name: str, action: Literal["revoke", "quarantine", "pardon", "readmit"]
    ) -> str:
        return self._call_for_text(
            lambda stub: stub.SteerDevice, pb.DeviceCommand(name=name, action=action.upper())
        )

    def deploy(
        self,
        job: str = "",
        round: int | None = None,
        *,
        force: bool = False,
        previous: bool = False,
        cluster: str = "",
    ) -> dict[str, Any]:
        """Deploy a job's model, or the previous one.

        Returns the deployment's status once the online boards serve it, or it is rejected.
        """
        command = pb.DeployCommand(
            job=job, round=round, force=force, previous=previous, cluster=cluster
        )
        reply = json.loads(self._call_for_text(lambda stub: stub.Deploy, command))
        while not (status := self.view("deployment", reply["request_id"]))["settled"]:
            time.sleep(POLL_INTERVAL_SECONDS)
        return dict(status)

    def diagnose(self, device: str) -> dict[str, Any]:
        """Run `edge-agent doctor` on a connected device, and return the results of its checks."""
        request = pb.Text(text=device)
        reply = self._call_for_text(lambda stub: stub.Diagnose, request, DIAGNOSIS_TIMEOUT_SECONDS)
        return dict(json.loads(reply))

    def status(self, job: str = "") -> dict[str, Any]:
        """Return what `mecfl status --json` prints. `job` restricts it to that job."""
        return dict(self.view("status", job))

    def explain(self, device: str) -> dict[str, Any]:
        return dict(self.view("device", device))

    def audit(self) -> list[dict[str, Any]]:
        """Return the audit log, oldest entry first."""
        page = self.view("audit")
        entries: list[dict[str, Any]] = page["entries"]
        while page["earlier"]:
            page = self.view("audit", round=page["earlier"])
            entries = page["entries"] + entries
        return entries

    def dashboard(self) -> dict[str, str]:
        """Return the dashboard's `url` and `login_url`, with a `user` and `password`."""
        return dict(json.loads(self._call_for_text(lambda stub: stub.Dashboard, pb.Text())))

    def view(self, kind: str, name: str = "", round: int = 0) -> Any:
        return json.loads(
            self._call_for_text(
                lambda stub: stub.View, pb.ViewRequest(kind=kind, name=name, round=round)
            )
        )

    def wait(self, job: str, timeout: float = math.inf) -> dict[str, Any]:
        """Return the job's final status. Raises if it stops or fails, or after `timeout` s."""
        deadline = time.monotonic() + timeout
        for row in self.follow(job, min(timeout, OUTAGE_TIMEOUT_SECONDS)):
            if row["state"] != "done" and time.monotonic() > deadline:
                cause = row["detail"] or "wait for it again"
                raise TimeoutError(f"{job} is {row['state']} at round {row['round']}: {cause}")
        return row

    def follow(self, job: str, outage: float = OUTAGE_TIMEOUT_SECONDS) -> Iterator[dict[str, Any]]:
        """Yield the job's status repeatedly until it is done. Raises if it stops or fails."""
        for row in poll_until_done(
            lambda: self.status(job)["jobs"][0], POLL_INTERVAL_SECONDS, outage
        ):
            yield row
            if row["state"] in ("stopped", "failed"):
                cause = row["detail"] or "`mecfl resume` continues it"
                raise MecflError(f"{job} {row['state']} at round {row['round']}: {cause}")

    def history(self, job: str, after: int = 0) -> Iterator[dict[str, Any]]:
        """Yield each retained round report after round `after`, with every device's verdict."""
        while page := json.loads(
            self._call_for_text(lambda stub: stub.History, pb.HistoryRequest(job=job, after=after))
        ):
            yield from page
            after = page[-1]["round"]

    def figures(self, job: str) -> list[dict[str, Any]]:
        """Return one flat row of metrics for each round, suitable for a data frame."""
        rows: list[dict[str, Any]] = []
        while page := self.view("round_metrics", job, rows[-1]["round"] if rows else 0):
            rows += page
        return rows

    def export(self, job: str, file: Path | str, round: int | None = None) -> str:
        """Write the meta-model of `round` (default: the newest), and return its digest."""
        from mecfl.export import export_model

        return export_model(lambda path: self.download(job, path, round), Path(file))

    def report(self, job: str, file: Path | str | None = None) -> list[Path]:
        """Write what `mecfl report` does, and return the files."""
        from mecfl.reporting.job_report import write_report

        return write_report(self, job, Path(file) if file else None)

    def download(self, job: str, path: Path, round: int | None = None) -> None:
        """Write the job's checkpoint of `round` (default: the newest), and cache its backbone."""
        from mec_core.export.serialisation import load_model
        from mecfl.backbones.models import cache_model_backbone

        self._download_file(job, path, round)
        cache_model_backbone(load_model(path), self._download_file)

    def _download_file(self, name: str, path: Path, round: int | None = None) -> None:
        request = pb.DownloadRequest(job=name, round=round)
        self._call_any_server(
            lambda channel: write_chunks(OperatorStub(channel).Download(request), path)
        )

    def _call_for_text(
        self,
        get_method: "Callable[[OperatorStub], grpc.UnaryUnaryMultiCallable[_Request, pb.Text]]",
        request: _Request,
        timeout_seconds: float = CALL_TIMEOUT_SECONDS,
    ) -> str:
        """Make a unary call, and store a renewed certificate if the server returns one."""

        def call(channel: grpc.Channel) -> str:
            method = get_method(OperatorStub(channel))
            reply, outcome = method.with_call(request, timeout_seconds)
            chain = dict(outcome.trailing_metadata()).get(RENEWAL_TRAILER)
            if isinstance(chain, bytes):
                replace(Identity.load(self._path), chain=chain.decode()).save(self._path)
            return str(reply.text)

        return self._call_any_server(call)
