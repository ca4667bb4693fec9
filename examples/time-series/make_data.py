"""Write a synthetic pump log with one row per second: make_data.py FILE [SEED] [leak].

The pump alternates between two modes, which differ only in how fast its flow oscillates. With
`leak`, the pressure is slightly low in the last 300 rows.
"""

import csv
import math
import random
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

ROW_COUNT = 4000
RADIANS_PER_SECOND_BY_MODE = {"filling": 0.3, "mixing": 0.8}


def generate_rows(rng: random.Random, has_leak: bool) -> Iterator[list[object]]:
    phase, normal_pressure = 0.0, rng.uniform(2, 3)  # each pump has its own
    for second in range(ROW_COUNT):
        mode = list(RADIANS_PER_SECOND_BY_MODE)[second // 150 % 2]
        phase += RADIANS_PER_SECOND_BY_MODE[mode]
        pressure_loss = 0.1 * (has_leak and second >= ROW_COUNT - 300)
        yield [
            datetime(2026, 3, 1) + timedelta(seconds=second),
            round(rng.gauss(30 + 5 * math.sin(phase), 0.5), 2),
            round(rng.gauss(normal_pressure - pressure_loss, 0.05), 3),
            mode,
        ]


if __name__ == "__main__":
    path, *options = sys.argv[1:]
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time", "flow", "pressure", "mode"])
        writer.writerows(generate_rows(random.Random("".join(options[:1])), "leak" in options))
