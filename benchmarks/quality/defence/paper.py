"""RAFL's Table I: sign flip on all of MNIST, by fraction of attackers.

python -m benchmarks.quality.defence.paper MNIST [STORE_DIRECTORY]
"""

import sys
from functools import partial
from pathlib import Path
from statistics import mean, stdev

import mecfl
from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.result_cache import ResultCache
from benchmarks.quality.defence.runner import hash_defence_source

OPTIONS = {
    "devices": 100,
    "partition": "shards:2",
    "model": "logistic",
    "rounds": 100,
    "attack": "sign-flip",
    "evaluate_every": 0,
}
SEEDS = 12, 15, 18, 21, 24  # held out
PUBLISHED_ACCURACIES = {0.1: 88.45, 0.2: 88.52, 0.3: 88.94, 0.4: 89.52}  # by attacker fraction
SCORE_NAMES = "accuracy", "true_positive_rate", "false_positive_rate"


def measure_scores(options, data_path):
    result = mecfl.simulate(data=data_path, workers=1, **options)
    return [100 * getattr(result, name) for name in SCORE_NAMES]


def main(data_path, store_directory=Path("defence-results")):
    store_directory.mkdir(parents=True, exist_ok=True)
    cache = ResultCache(store_directory / f"paper-{hash_defence_source()}.jsonl")
    print_header("Attackers", "Paper", "Mean", "Deviation", "Malicious rejected", "Honest rejected")
    for fraction, published_accuracy in PUBLISHED_ACCURACIES.items():
        runs = []
        for seed in SEEDS:
            options = OPTIONS | {"attackers": fraction, "seed": seed}
            runs.append(cache.get_or_measure(options, partial(measure_scores, options, data_path)))
        accuracies, *rates = zip(*runs, strict=True)
        figures = published_accuracy, mean(accuracies), stdev(accuracies), *map(mean, rates)
        print_row(f"{fraction:.0%}", *(f"{figure:.2f}" for figure in figures))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
