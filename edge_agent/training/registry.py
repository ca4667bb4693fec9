"""The `LocalTrainer` of each model family."""

import pkgutil

from edge_agent.training.base import LocalTrainer
from edge_agent.training.forest import ForestTrainer
from edge_agent.training.sequential import SequentialTrainer
from mec_core.job.config import Job
from mec_core.models.forest import ForestFamily
from mec_core.models.plugin import PluginFamily
from mec_core.models.sequential import SequentialFamily

# A trainer whose module imports torch is given as "MODULE:CLASS", and is created at its first use.
TRAINERS: dict[str, LocalTrainer | str] = {
    ForestFamily.name: ForestTrainer(),
    PluginFamily.name: "edge_agent.training.plugins:PluginTrainer",
    SequentialFamily.name: SequentialTrainer(),
}


def get_trainer(job: Job) -> LocalTrainer:
    name = job.family.name
    if not isinstance(entry := TRAINERS[name], str):
        return entry
    trainer: LocalTrainer = pkgutil.resolve_name(entry)()
    TRAINERS[name] = trainer
    return trainer
