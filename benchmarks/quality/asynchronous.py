"""Compares asynchronous rounds on seldom-online devices with an always-online oracle.

    python -m benchmarks.quality.asynchronous [--data PATH] [--seeds N]

The oracle excludes exactly the attackers, and runs as many rounds as give it the same number of
updates as the asynchronous job.
"""

import argparse
from pathlib import Path

import mecfl

DEVICE_COUNT = 16
SHARED_OPTIONS = {"devices": DEVICE_COUNT, "attack": "sign-flip", "attackers": 0.2}
ASYNC_OPTIONS = {"schedule": "async", "availability": 0.15}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="default: the bundled digits")
    parser.add_argument("--partition", nargs="+", default=["iid", "dirichlet:0.5", "shards:2"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()

    print("| Partition | Seed | Asynchronous | Malicious / honest rejected | Oracle |")
    print("|---|---|---|---|---|")
    for partition in arguments.partition:
        for seed in range(1, arguments.seeds + 1):
            options = SHARED_OPTIONS | {"data": arguments.data, "partition": partition}
            options |= {"seed": seed, "evaluate_every": 0}
            result = mecfl.simulate(**options, **ASYNC_OPTIONS)
            update_count = sum(len(report.verdicts) for report in result.history)
            rounds = round(update_count / DEVICE_COUNT)
            oracle = mecfl.simulate(**options, defence="oracle", rounds=rounds)
            print(
                f"| {partition} | {seed} | {result.accuracy:.1%} | {result.true_positive_rate:.0%} "
                f"/ {result.false_positive_rate:.1%} | {oracle.accuracy:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
