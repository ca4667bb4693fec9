"""A link between the two bridges that delays and drops frames, for kernels without netem."""

import fcntl
import os
import random
import select
import struct
import subprocess
import sys
import time
from collections import deque

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
LIFETIME_SECONDS = 900


def open_tap_device(bridge):
    descriptor, name = os.open("/dev/net/tun", os.O_RDWR), f"to-{bridge}"
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_HEADER))
    subprocess.run(["ip", "link", "set", name, "up", "master", bridge], check=True)
    return descriptor


def forward_frames(delay_seconds, loss_rate):
    left, right = open_tap_device("left"), open_tap_device("right")
    rng, in_flight, deadline = random.Random(0), deque(), time.monotonic() + LIFETIME_SECONDS
    while (now := time.monotonic()) < deadline:
        while in_flight and in_flight[0][0] <= now:
            os.write(*in_flight.popleft()[1:])
        timeout = in_flight[0][0] - now if in_flight else 1
        for source in select.select([left, right], [], [], timeout)[0]:
            frame, destination = os.read(source, 65_536), right if source == left else left
            if rng.random() >= loss_rate:
                in_flight.append((time.monotonic() + delay_seconds, destination, frame))


if __name__ == "__main__":
    forward_frames(float(sys.argv[1]), float(sys.argv[2]))
