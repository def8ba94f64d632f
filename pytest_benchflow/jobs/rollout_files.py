"""Finding the logs and trajectories in a stored rollout's folder, whichever runner wrote it."""

from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.atif import Trajectory
from pytest_benchflow.core.result import RolloutResult

#: Where Harbor keeps the ATIF trajectory of a trial, or of one of its steps.
HARBOR_TRAJECTORY = "agent/trajectory.json"


def file_inside(folder: Path, name: str | Path) -> Path | None:
    """The path `folder / name` if it is a regular file that really lies inside `folder`, or else None.

    An agent may have left a link in its rollout's folder, which must not lead us to one of the host's files.
    """
    path = folder / name
    return path if path.is_file() and path.resolve().is_relative_to(folder.resolve()) else None


def verifier_logs(result: RolloutResult) -> list[Path]:
    """The verifier's logs that exist: the rollout's own, then each step's."""
    step_logs = [f"{layout.STEPS_DIR}/{step.name}/{layout.VERIFIER_LOG}" for step in result.steps]
    names = [layout.VERIFIER_LOG, *step_logs]
    return [path for name in names if (path := file_inside(result.rollout_dir, name))]


def read_trajectories(result: RolloutResult) -> list[Trajectory]:
    """Read a rollout's stored ATIF: one file, or from Harbor one for each step and continuation."""
    folders = [Path(), *(Path(layout.STEPS_DIR, step.name) for step in result.steps)]
    # Our own file comes first, because in a rollout of ours `agent/` holds whatever the agent put there.
    first_file = layout.ATIF if (result.rollout_dir / layout.ATIF).exists() else HARBOR_TRAJECTORY
    trajectories: dict[Path, Trajectory] = {}
    for folder in folders:
        name = folder / first_file
        # Each file may name the one that continues it. Stop at a file that was already read.
        while (file := file_inside(result.rollout_dir, name)) and file.resolve() not in trajectories:
            trajectory = Trajectory.read(file)
            trajectories[file.resolve()] = trajectory
            if not trajectory.continued_trajectory_ref:
                break
            name = name.parent / trajectory.continued_trajectory_ref
    return list(trajectories.values())
