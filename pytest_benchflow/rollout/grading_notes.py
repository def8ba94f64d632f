"""`grading-notes.json`: which of a result's notes describe its grading, so that a regrade can drop them."""

from pydantic import BaseModel

from pytest_benchflow.core import layout
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.records import read_record
from pytest_benchflow.core.result import FORMAT_VERSION, RolloutResult

#: Release f05847e did not write the file, and began each of its notes on grading with one of these. They are
#: facts about jobs that are already stored, and do not follow the wording of today's notes.
_FIRST_RELEASE_OPENINGS = ("The reward ", "The verifier gave ", "Grading attempt ", "Regraded ")


class GradingNotes(BaseModel):
    """The result's notes that describe its grading. A rollout that has no such note has no such file."""

    schema_version: int = FORMAT_VERSION
    notes: list[str] = []


def store_grading_notes(journal: Journal) -> None:
    """Write the file, if the journal has notes on grading."""
    if journal.grading_notes:
        journal.write(layout.GRADING_NOTES, GradingNotes(notes=journal.grading_notes).model_dump())


def notes_apart_from_grading(stored: RolloutResult) -> list[str]:
    """The notes of a stored result that still hold when it is graded again."""
    file = stored.rollout_dir / layout.GRADING_NOTES
    on_grading = read_record(file, GradingNotes).notes if file.is_file() else _from_first_release(stored)
    return [note for note in stored.notes if note not in on_grading]


def _from_first_release(stored: RolloutResult) -> list[str]:
    """Migrate a rollout without the file: work out the list that it would hold."""
    return [note for note in stored.notes if note.startswith(_FIRST_RELEASE_OPENINGS)]
