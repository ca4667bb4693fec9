"""Sends a job's backbone to each device that lacks it, and then repeats the refused request."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mec_core.backbones.transfer import CHUNK_BYTES, find_request_job
from mec_core.messages import BackboneChunk, BackboneProgress, Refusal, Reply, Request
from mec_core.reasons import ReasonCode


@dataclass
class _Transfer:
    request: Request  # that requires the backbone
    name: str
    path: Path | None = None  # set once the device has asked for the file
    sent_offset: int = -1


class BackboneSender:
    """A device stores each chunk, so a transfer that outlasts a timeout resumes in the next call.

    `fetch_backbone` returns the file of a backbone's name, or None if it is unavailable.
    """

    def __init__(self, fetch_backbone: Callable[[str], Path | None]) -> None:
        self._fetch_backbone = fetch_backbone
        self._transfers: dict[str, _Transfer] = {}

    def record_request(self, device: str, request: Request) -> None:
        """Note the caller's latest `request` to `device`."""
        self._transfers.pop(device, None)
        if (job := find_request_job(request)) and job.backbone:
            self._transfers[device] = _Transfer(request, job.backbone)

    def get_next_request(self, device: str, reply: Reply) -> Request | None:
        """Return what to send to `device` next, or None if `reply` is for the caller."""
        transfer = self._transfers.pop(device, None)
        if transfer is None:
            return None
        if transfer.path is None:
            if not (
                isinstance(reply, Refusal) and reply.reason.code is ReasonCode.BACKBONE_MISSING
            ):
                return None
            if (path := self._fetch_backbone(transfer.name)) is None:
                return None
            transfer.path, self._transfers[device] = path, transfer
            return BackboneChunk(transfer.name, path.stat().st_size, 0, b"")  # asks for the offset
        if not isinstance(reply, BackboneProgress) or reply.offset <= transfer.sent_offset:
            return None
        if reply.offset >= (size := transfer.path.stat().st_size):
            return transfer.request
        transfer.sent_offset, self._transfers[device] = reply.offset, transfer
        with transfer.path.open("rb") as file:
            file.seek(reply.offset)
            return BackboneChunk(transfer.name, size, reply.offset, file.read(CHUNK_BYTES))
