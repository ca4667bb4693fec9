"""Run the defence's benchmark. Each run is stored, so the same command resumes it."""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.quality.defence.cells import DEVELOPMENT_SEEDS, HELD_OUT_SEEDS, list_cells
from benchmarks.quality.defence.report import format_cell_result, print_means, print_verdicts
from benchmarks.quality.defence.runner import CellRunner, hash_defence_source
from benchmarks.quality.defence.workloads import QUICK_WORKLOADS, WORKLOADS

SPLITS = "development", "held-out"


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="without it, the quick subset on generated data")
    parser.add_argument("--store", type=Path, default=Path("defence-results"))
    parser.add_argument("--split", choices=[*SPLITS, "both"], default=SPLITS[0])
    parser.add_argument(
        "--seed", type=int, nargs="+", default=[*DEVELOPMENT_SEEDS, *HELD_OUT_SEEDS]
    )
    for name in "workload", "fleet", "attack":
        parser.add_argument(f"--{name}", nargs="+", default=["*"], help="names or glob patterns")
    parser.add_argument("--defence", default="rafl", help="as in `mecfl simulate`")
    parser.add_argument("--label", help="names the stored runs; default: the defence source's hash")
    parser.add_argument("--report", action="store_true", help="only print the stored results")
    parser.add_argument("--means", action="store_true", help="also print each workload's means")
    return parser.parse_args(argv)


def select_cells(arguments):
    def matches_any(value, patterns):
        return any(fnmatch(str(value), pattern) for pattern in patterns)

    return [
        cell
        for seed in arguments.seed
        for workload in (WORKLOADS if arguments.data else QUICK_WORKLOADS)
        if matches_any(workload.name, arguments.workload)
        for cell in list_cells(workload, seed)
        if arguments.split in (cell.split, "both")
        and matches_any(cell.fleet, arguments.fleet)
        and matches_any(cell.attack, arguments.attack)
    ]


def run_benchmark(argv=None):
    """Print each selected cell's result and the verdicts, and return the results."""
    arguments = parse_arguments(argv)
    if not (cells := select_cells(arguments)):
        sys.exit("no cell matches --split, --seed, --workload, --fleet and --attack")
    label = arguments.label or hash_defence_source()
    runner = CellRunner(arguments.data, arguments.store, label, arguments.defence, arguments.report)
    results = []
    for cell in cells:
        if result := runner.run_cell(cell):
            results.append(result)
            print(format_cell_result(result), flush=True)
    for split in SPLITS:
        if split_results := [result for result in results if result.cell.split == split]:
            print_verdicts(split, split_results)
            if arguments.means:
                print_means(split, split_results)
    print(f"\n{len(results)} of {len(cells)} cells; label {label}")
    return results


if __name__ == "__main__":
    run_benchmark()
