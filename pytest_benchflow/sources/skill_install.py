"""Installing skills: from a folder or a repository to where an agent looks."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pytest_benchflow.agents.skills import discover_skills
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.names import slug
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sources.skill_copy import copy_skill
from pytest_benchflow.tasks import git
from pytest_benchflow.tasks.datasets import split_git_ref
from pytest_benchflow.tasks.write import new_folder


def install_skills(source: str, into: Path, names: Sequence[str] = ()) -> list[Path]:
    """Copy the skills of a folder or of `org/repo/path@ref` into `into`, and return their new folders.

    `names` picks some of them. If one is refused, none is copied.
    """
    if Path(source).is_dir():
        return _install(Path(source).resolve(), source, into, names)
    if source.startswith((".", "/", "~")) and "@" not in source:
        raise ConfigError(f"{source}: is not a folder. Check the path.")
    try:
        url, path, revision = split_git_ref(source)
    except ConfigError:
        raise ConfigError(
            f"{git.without_credentials(source)!r:.200} names no skills. "
            "Give a folder, org/repo/path@ref or a git address."
        ) from None
    with scratch_folder() as scratch:
        clone = scratch.resolve() / slug(url.rstrip("/").rpartition("/")[2].removesuffix(".git"))
        git.check_out(url, git.find_commit(url, revision), [path], clone)
        return _install(clone / path, git.without_credentials(source), into, names, clone)


def _install(
    root: Path, label: str, into: Path, names: Sequence[str], clone: Path | None = None
) -> list[Path]:
    """Install from the folder `root`. `label` names it in errors, and `clone` is the checkout it lies in."""
    # A repository's link must not lead to this machine's files.
    found = [each for each in discover_skills(root) if not clone or each.path.resolve().is_relative_to(clone)]
    known = {name for skill in found for name in (skill.name, skill.path.name)}
    if not found or not known.issuperset(names):
        choice = f"Choose from: {', '.join(sorted(known))}." if found else "Give a place with a SKILL.md."
        unknown = " ".join(sorted(set(names) - known))
        problem = f"{label}: holds no skill {unknown}".strip()
        raise ConfigError(f"{problem}. {choice}")
    # Reversed, so that the first of two skills with the same folder name wins.
    chosen = {
        into / skill.path.name: skill.path.resolve()
        for skill in reversed(found)
        if not names or skill.name in names or skill.path.name in names
    }
    for target, folder in chosen.items():
        if target.exists() or target.resolve().is_relative_to(folder):
            raise ConfigError(
                f"{target}: exists, or is inside the skill. Remove it, or choose another --dir."
            )
    with ExitStack() as drafts:
        for target, folder in chosen.items():
            copy_skill(folder, drafts.enter_context(new_folder(target)))
    return sorted(chosen)
