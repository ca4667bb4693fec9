"""A study's directory: its state file, and one checkpoint for each trial."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from mec_core.errors import MecflError
from mec_core.system.state_files import read_state_file, write_state_file
from mec_core.tensors.state import ComponentState, export_state, restore_state
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.storage.checkpoint_store import read_checkpoint, write_checkpoint
from mec_server.tuning.state import StudyState, Trial

FORMAT_VERSION = 1
STATE_FILE_NAME = "study.json"
INITIAL_CHECKPOINT_NUMBER = 0  # holds the schema that all trials share

STUDY_ADAPTER = TypeAdapter(StudyState)
TRIAL_ADAPTER = TypeAdapter(Trial)


@dataclass
class _TrialComponent:
    """A `StatefulComponent` that embeds a trial's JSON in its checkpoint."""

    state_prefix: ClassVar[str] = "study.v1"
    trial: Trial | None = None

    def state_dict(self) -> ComponentState:
        if self.trial is None:
            return {}
        trial_json = TRIAL_ADAPTER.dump_json(self.trial, by_alias=True)
        return {"trial": np.frombuffer(trial_json, np.uint8)}

    def load_state_dict(self, state: ComponentState) -> None:
        self.trial = TRIAL_ADAPTER.validate_json(state["trial"].tobytes())


class StudyStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.state_path = directory / STATE_FILE_NAME

    @classmethod
    def from_name(cls, studies_directory: Path, name: str) -> "StudyStore":
        return cls(studies_directory / hashlib.sha256(name.encode()).hexdigest()[:16])

    @classmethod
    def list_stores(cls, studies_directory: Path) -> list["StudyStore"]:
        state_paths = sorted(studies_directory.glob(f"*/{STATE_FILE_NAME}"))
        return [cls(path.parent) for path in state_paths]

    def load_state(self) -> StudyState:
        try:
            return STUDY_ADAPTER.validate_python(read_state_file(self.state_path, FORMAT_VERSION))
        except ValidationError:
            raise MecflError(
                f"{self.state_path} is corrupt; restore it from a backup, or remove its directory"
            ) from None

    def save_state(self, state: StudyState) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        content = STUDY_ADAPTER.dump_python(state, mode="json", by_alias=True)
        write_state_file(self.state_path, FORMAT_VERSION, content)

    def get_checkpoint_path(self, trial_number: int) -> Path:
        return self.directory / f"{trial_number}.safetensors"

    def has_checkpoint(self, trial_number: int) -> bool:
        return self.get_checkpoint_path(trial_number).exists()

    def find_model_path(self, trial_number: int = 0) -> Path:
        """Return the path of a trial's checkpoint. Number 0 means the chosen trial."""
        state = self.load_state()
        trial_number = trial_number or state.chosen_trial or 0
        if not trial_number:
            raise MecflError(
                f"{state.config.name} has not chosen a trial yet; wait, or give --trial"
            )
        numbers_with_model = [trial.number for trial in state.trials if trial.has_model]
        if trial_number not in numbers_with_model or not self.has_checkpoint(trial_number):
            front = ", ".join(map(str, state.compute_front())) or "none yet"
            raise MecflError(
                f"trial {trial_number} has no model; trials on the Pareto front: {front}"
            )
        return self.get_checkpoint_path(trial_number)

    def save_checkpoint(self, checkpoint: Checkpoint, trial: Trial | None = None) -> None:
        """Save a trial's checkpoint or, without `trial`, the initial checkpoint.

        The trial is stored in the same file, so that its weights and scores stay consistent
        through a crash or a backup.
        """
        path = self.get_checkpoint_path(trial.number if trial else INITIAL_CHECKPOINT_NUMBER)
        state = {**checkpoint.state, **export_state(_TrialComponent(trial))}
        write_checkpoint(path, replace(checkpoint, state=state))

    def load_checkpoint(self, trial_number: int) -> tuple[Checkpoint, Trial | None]:
        """Return a checkpoint and the trial that was saved with it."""
        checkpoint = read_checkpoint(self.get_checkpoint_path(trial_number))
        component = _TrialComponent()
        restore_state(component, checkpoint.state)
        prefix = f"{component.state_prefix}."
        state = {k: array for k, array in checkpoint.state.items() if not k.startswith(prefix)}
        return replace(checkpoint, state=state), component.trial
