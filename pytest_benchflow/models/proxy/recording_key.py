"""What a rollout's recording is found by."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RecordingKey:
    """What tells a rollout's recording from the others in a folder."""

    #: The task's folder name, the agent, the model and the trial.
    name: str
    #: The task's folder, by which two tasks of one name are told apart.
    task_path: Path | None = None
