"""Keeping count of how a replayed rollout's requests differ from the recorded ones."""

import hashlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from pytest_benchflow.core.consent import REPLAY_DRIFT
from pytest_benchflow.core.copying import is_clutter
from pytest_benchflow.core.drift import INPUT_KINDS, ReplayDrift
from pytest_benchflow.core.file_hashes import file_hash
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.proxy.differences import RequestDifference

_DIGEST_LENGTH = 16


class DriftLog:
    """The ways in which a replay differs from its recording, which it writes to the journal.

    `allow` holds the run's consents.
    """

    def __init__(self, journal: Journal, allow: Collection[str] = ()) -> None:
        self._journal = journal
        self._allowed = REPLAY_DRIFT in allow

    def add(self, line_number: int, differences: Iterable[RequestDifference]) -> None:
        """Count and note the differences that the replay goes on in spite of, at a line of the recording."""
        for difference in differences:
            if self._count(line_number, difference):
                self._journal.note(f"The replay went on although, against line {line_number}, {difference}.")

    def add_changed_inputs(self, line_number: int, differences: Iterable[RequestDifference]) -> None:
        """Count only those in a prompt, a skill or a tool, of a side call or of one that ends the replay."""
        for difference in differences:
            if difference.kind in INPUT_KINDS:
                self._count(line_number, difference)

    def _count(self, line_number: int, difference: RequestDifference) -> bool:
        """Store a difference if it is the first in its subject, and return whether it was."""
        if any(difference.subject == each.subject for each in self._journal.replay_drift):
            return False
        self._journal.replay_drift.append(
            ReplayDrift(
                kind=difference.kind,
                subject=difference.subject,
                detail=str(difference),
                line=line_number,
                allowed=self._allowed,
            )
        )
        return True


def skill_digests(skills: Iterable[Path]) -> dict[str, str]:
    """The digest of what an agent gets of each skill, by its folder's name. This blocks.

    Recordings hold these, so the way in which they are made must never change.
    """
    folders = [skill.resolve() for skill in skills]
    return {folder.name: _skill_digest(folder) for folder in folders}


def _skill_digest(skill: Path) -> str:
    """A hash of the files' names and content. How a checkout ends the lines of Markdown does not count."""
    digest = hashlib.sha256()
    for file in _skill_files(skill, is_top=True):
        if file.is_symlink() and not file.is_file():
            content = os.fsencode(file.readlink())
        elif file.suffix == ".md":
            content = file.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        else:
            content = file_hash(file)
        digest.update(os.fsencode(file.relative_to(skill)) + b"\0" + hashlib.sha256(content).digest())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _skill_files(folder: Path, is_top: bool = False) -> Iterable[Path]:
    for path in sorted(folder.iterdir()):
        is_evals = is_top and path.name == "evals" and (path / "evals.json").is_file()
        if is_evals or is_clutter(path):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir():
            yield from _skill_files(path)
