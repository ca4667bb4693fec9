"""Readiness and watchdog notifications to systemd; see sd_notify(3)."""

import os
import socket
from contextlib import suppress

from mec_core.validation import sanitise_text


def notify_ready(status: str) -> None:
    """Signal readiness, reset the watchdog timer and set the text that `systemctl status` shows.

    Does nothing if NOTIFY_SOCKET is unset.
    """
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):  # an abstract socket
            address = f"\0{address[1:]}"
        message = f"READY=1\nWATCHDOG=1\nSTATUS={sanitise_text(status)}".encode()
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.sendto(message, socket.MSG_DONTWAIT, address)
