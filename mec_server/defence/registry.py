"""Choosing a job's defence from its model family's update format and its `defence` key."""

from collections.abc import Callable
from functools import partial

from mec_core.job.config import Job
from mec_core.models.base import DELTA_FORMAT
from mec_core.models.forest import TREES_FORMAT
from mec_core.models.plugin import PLUGIN_PREFIX
from mec_core.tasks.registry import get_task
from mec_server.aggregation import robust
from mec_server.aggregation.base import Aggregator, Defence, accept_all_updates
from mec_server.aggregation.mean import aggregate_fedavg
from mec_server.defence.forest import create_forest_defence
from mec_server.defence.plugins import load_plugin_defence
from mec_server.defence.rafl.screening import screen_updates
from mec_server.defence.rafl.sketch import sketch_update
from mec_server.defence.rafl.weighting import aggregate_by_similarity


def create_defence(job: Job) -> Defence:
    return DEFENCE_FACTORIES[job.family.update_format](job)


def _create_delta_defence(job: Job) -> Defence:
    """Return the defence for updates that are added to the model's weights."""
    if job.defence.startswith(PLUGIN_PREFIX):
        return load_plugin_defence(job.defence)
    if job.defence == "rafl":
        screen = partial(screen_updates, has_classes=get_task(job.task).min_class_count > 0)
        return Defence(screen, aggregate_by_similarity, sketch_update)
    fraction = job.assumed_attackers
    if job.defence in ("krum", "multi-krum"):
        multi_krum = job.defence == "multi-krum"
        screen = partial(robust.screen_with_krum, attacker_fraction=fraction, multi_krum=multi_krum)
        return Defence(screen, robust.aggregate_uniform_mean)
    aggregators: dict[str, Aggregator] = {
        "none": aggregate_fedavg,
        "fedavg": aggregate_fedavg,
        "median": robust.aggregate_median,
        "trimmed-mean": partial(robust.aggregate_trimmed_mean, attacker_fraction=fraction),
        "geometric-median": robust.aggregate_geometric_median,
        "centred-clipping": robust.aggregate_centred_clipping,
        "arc-nnm": partial(robust.aggregate_arc_nnm, attacker_fraction=fraction),
    }
    return Defence(accept_all_updates, aggregators[job.defence])


DEFENCE_FACTORIES: dict[str, Callable[[Job], Defence]] = {
    DELTA_FORMAT: _create_delta_defence,
    TREES_FORMAT: create_forest_defence,
}
"""By `ModelFamily.update_format`."""
