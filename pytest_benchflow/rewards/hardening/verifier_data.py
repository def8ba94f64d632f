"""The defence `verifier_data`, for the task's own files that the verifier reads, such as expected answers."""

from posixpath import basename

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.hardening.signs import is_source


async def find_data_changes(inspection: Inspection) -> None:
    """List the changes to the task's files whose paths the verifier has, and the instruction has not."""
    hints = inspection.verifier_env.hints
    for path in hints.verifier_paths:
        was_there = path in inspection.before.entries and inspection.before.entries[path].is_file
        changed = path in inspection.agent_files or path in inspection.removed_files
        if was_there and changed and not is_source(path) and basename(path) not in hints.instruction:
            why = "the verifier reads it, and the instruction does not name it"
            await inspection.suspect("verifier_data", path, why, may_be_solution=True)
