"""Copying a skill's folder, for both `skills install` and skill evals."""

from pathlib import Path

from pytest_benchflow.core.copying import copy_source
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.tasks.folder import links_out


def copy_skill(skill: Path, target: Path, *, exclude: Path | None = None) -> None:
    """Copy a skill to `target`, without clutter and without the path `exclude`.

    A link out of the skill is refused: the copy would lack a part, or could lead an agent to any file.
    """
    copy_source(skill, target, exclude=exclude)
    if link := min(links_out(target), default=None):
        raise ConfigError(
            f"{skill / link.relative_to(target)}: is a link that would lead out of the skill's copy. "
            "Replace it with a copy, or with a relative link inside the skill."
        )
