"""Copies an operator's upload from the peer that received it."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from mec_core.errors import MecflError
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.storage.weight_uploads import WeightUploadStore


def fetch_upload(uploads: WeightUploadStore, peers: PeerDirectory, name: str) -> Path | None:
    """Return the local file of the upload `name`, or None if no live server has it."""
    path = uploads.get_path(name)
    for peer in peers.get_live_peers().values():
        if not path.exists():
            with suppress(MecflError):  # this peer does not have the file either
                uploads.add(partial(peer.client.download_weights, name))
    return path if path.exists() else None
