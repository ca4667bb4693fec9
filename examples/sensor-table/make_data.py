"""Write a synthetic pump log. A worn pump vibrates more than is normal for its mode."""

import csv
import random
import sys
from datetime import datetime, timedelta
from pathlib import Path

VIBRATION_BY_MODE = {"idle": 0.5, "normal": 2.0, "boost": 3.5}


def generate_row(rng: random.Random, minute: int) -> dict[str, object]:
    mode, is_worn = rng.choice(list(VIBRATION_BY_MODE)), rng.random() < 0.3
    return {
        "time": datetime(2026, 3, 1) + timedelta(minutes=minute),
        "mode": mode,
        "vibration": round(rng.gauss(VIBRATION_BY_MODE[mode] + 1.5 * is_worn, 0.3), 2),
        "temperature": round(rng.gauss(55 + 8 * is_worn, 5), 1) if rng.random() > 0.05 else "",
        "technician": rng.choice(["T1", "T2"]),
        "state": "worn" if is_worn else "healthy",
    }


if __name__ == "__main__":
    rng = random.Random(0)
    rows = [generate_row(rng, minute) for minute in range(3000)]
    with Path(sys.argv[1]).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
