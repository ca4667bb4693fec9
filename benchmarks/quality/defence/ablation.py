"""Print the defence's mean loss under each attack, with each of its checks disabled in turn.

python -m benchmarks.quality.defence.ablation DATA_DIRECTORY [STORE_DIRECTORY]
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import numpy as np

from benchmarks.harness.markdown import print_header, print_row
from benchmarks.quality.defence.cells import list_cells
from benchmarks.quality.defence.criteria import compute_loss
from benchmarks.quality.defence.runner import CellRunner, hash_defence_source
from benchmarks.quality.defence.workloads import WORKLOADS

SEED = 1
WORKLOAD_NAMES = "mnist", "spar", "occupancy", "forecast", "regression"  # the quickest to run
# By row: a function in mec_server.defence.rafl, and its replacement.
ABLATIONS = {
    "no rank rule": ("screening.run_rank_check", lambda context: None),
    "no ascent score": ("screening.run_ascent_check", lambda context: None),
    "no density weight": ("screening.run_density_check", lambda context: None),
    "no opposition score": ("screening.run_opposition_check", lambda context: None),
    "no label mismatch": ("screening.measure_label_mismatches", lambda _, trust: 0 * trust),
    "no VAE": ("screening.run_vae_check", lambda context: None),
    "no clipping": (
        "norms.compute_clip_factors",
        lambda sketches, *_: np.ones(len(sketches.norms)),
    ),
}


def main(data_directory, store_directory="defence-results"):
    cells = [
        cell
        for workload in WORKLOADS
        for cell in list_cells(workload, SEED)
        if workload.name in WORKLOAD_NAMES and not cell.is_backdoor
    ]
    attacks = list(dict.fromkeys(cell.attack for cell in cells))
    print_header("", *attacks)

    def print_losses(title, results, compute_value):
        groups = ([r for r in results if r.cell.attack == attack] for attack in attacks)
        print_row(title, *(f"{mean(map(compute_value, group)):.1f}" for group in groups))

    for name, ablation in {"all checks": None, **ABLATIONS}.items():
        label = hash_defence_source() + (f"-{name.replace(' ', '-')}" if ablation else "")
        runner = CellRunner(Path(data_directory), Path(store_directory), label)
        target, replacement = ablation or ("", None)
        with patch(f"mec_server.defence.rafl.{target}", replacement) if ablation else nullcontext():
            results = [runner.run_cell(cell) for cell in cells]
        print_losses(name, results, compute_loss)
    print_losses("no defence", results, compute_undefended_loss)


def compute_undefended_loss(result):
    return result.reference["score"] - (result.undefended or result.reference)["score"]


if __name__ == "__main__":
    main(*sys.argv[1:])
