"""Prints results: a line for each cell, and Markdown tables for each split."""

from benchmarks.harness.markdown import print_header, print_row
from benchmarks.quality.defence.criteria import CRITERIA, get_kind


def format_cell_result(result):
    defended, is_honest = result.defended, result.undefended is None
    text = f"{result.cell}: {defended['score']:.1f}"
    text += f", {'FedAvg' if is_honest else 'oracle'} {result.reference['score']:.1f}"
    if not is_honest:
        text += f", none {result.undefended['score']:.1f}"
        text += f"; malicious {defended['malicious_rejected'] or 0:.0%} rejected"
        text += f", weight {defended['malicious_weight']:.0%}"
    text += f"; honest {defended['honest_rejected']:.0%} rejected"
    if defended["honest_reasons"]:
        text += f", one device {defended['worst_device_rejected']:.0%} {defended['honest_reasons']}"
    if result.cell.is_backdoor:
        runs = defended, result.reference, result.undefended
        rates = (run["backdoor_success"] or 0 for run in runs)
        text += "; success {:.0%}, oracle {:.0%}, none {:.0%}".format(*rates)
    missed = [criterion.name for criterion in CRITERIA if criterion.is_missed_by(result)]
    return text + (f"  MISSED: {', '.join(missed)}" if missed else "")


def print_verdicts(split, results):
    """A criterion is met if the mean of each workload and attack is within its limit."""
    columns = "Criterion", "Limit", "Verdict", "Means within", "Cells within", "Worst mean"
    print_header(*columns, title=f"Verdicts, {split}")
    for criterion in CRITERIA:
        if not (means := criterion.compute_group_means(results)):
            continue
        relevant = [result for result in results if get_kind(result.cell) == criterion.kind]
        (workload, attack), worst = max(means.items(), key=lambda item: item[1])
        print_row(
            criterion.name,
            criterion.limit,
            "met" if worst <= criterion.limit else "missed",
            f"{sum(value <= criterion.limit for value in means.values())} of {len(means)}",
            f"{sum(not criterion.is_missed_by(result) for result in relevant)} of {len(relevant)}",
            f"{worst:.1f} ({workload}{'' if attack == 'none' else f', {attack}'})",
        )


def print_means(split, results):
    """Print a column for each workload. A mean that misses its limit is bold."""
    workloads = list(dict.fromkeys(result.cell.workload.name for result in results))
    print_header("", *workloads, title=f"Means, {split}")
    for criterion in CRITERIA:
        means = criterion.compute_group_means(results)
        for attack in dict.fromkeys(attack for _, attack in means):
            values = (means.get((workload, attack)) for workload in workloads)
            title = criterion.name if attack == "none" else f"{attack}: {criterion.name}"
            print_row(title, *(format_mean(value, criterion.limit) for value in values))


def format_mean(value, limit):
    if value is None:
        return ""
    text = f"{round(value, 1) + 0:.1f}"  # adding 0 turns -0.0 into 0.0
    return f"**{text}**" if value > limit else text
