"""Which parts of the oracle's work to damage, and the edits to them."""

import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from posixpath import basename, dirname, splitext

from pytest_benchflow.core.names import short_hash
from pytest_benchflow.rewards.hardening.hints import TaskHints
from pytest_benchflow.rewards.mutations.damage import damage_file, undo
from pytest_benchflow.rewards.mutations.edits import (
    ChangedFile,
    WorkEdit,
    as_text,
    edit_id,
    mentions,
    names_file,
    quoted,
)
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rewards.workspace.paths import TEMPORARY_FOLDERS, path_prefixes, under
from pytest_benchflow.rollout.mutants.recording import RecordedStep, solution_text
from pytest_benchflow.sandbox.files import READ_LIMIT
from pytest_benchflow.tasks.model import ResolvedStep
from pytest_benchflow.tasks.mutant_marks import MutantMarks

#: Only so many files are read and damaged in their parts. The others are only left out.
_MAX_READ_FILES = 60
#: A new folder with more files than this that nobody names, such as a build's, is one part.
_MAX_LOOSE_FILES = 10
_ASKS_FOR_GIT = re.compile(r"\b(git|commits?|committed|branch|repository|repo)\b", re.I)
_IDLE_PROGRAMS = ("sleep", "tail")


@dataclass(frozen=True)
class WorkPart:
    """A piece of the oracle's work that can be left out by itself: a file, a folder, or a removal."""

    subject: str
    paths: Sequence[str]
    #: What leaving it out does, where it is not one regular file.
    summary: str | None = None
    #: Whether the instruction asks for it, as far as names show.
    is_asked_for: bool = False


class WorkParts:
    """The parts of the oracle's work on one step, and the edits to them. Its methods block."""

    def __init__(
        self, recorded: RecordedStep, step: ResolvedStep, hints: TaskHints, marks: MutantMarks
    ) -> None:
        self._recorded = recorded
        self._step = step
        self._instruction = hints.instruction
        self._verifier = f"{hints.commands}\n{hints.python}"
        self._named_folders = [
            path for path in hints.named_paths if path.count("/") > 1 and path != recorded.workspace
        ]
        self._solution = solution_text(step)
        self._work, self._originals = recorded.work.reopen(), recorded.originals.reopen()
        parts = [*self._written_parts(), *map(self._removal, recorded.removed)]
        self.parts = [part for part in parts if not marks.leaves_alone(part.subject)]

    def doubtful(self) -> list[WorkPart]:
        """The parts that the work may not need: those that nothing asks for, and compiled programs."""
        return [
            part for part in self.parts if not part.is_asked_for or part.subject in self._recorded.compiled
        ]

    def edits(
        self, unneeded: Sequence[WorkPart], unsettled: Sequence[WorkPart], seed: int
    ) -> Iterator[WorkEdit]:
        """Yield all the damage. The work passes without the `unneeded`, and may without the `unsettled`."""
        code = "\n".join(file.text for file in self.files_asked_for() if file.language) if unneeded else ""
        for part in unneeded:
            if part.is_asked_for or not self._is_scratch(part, code):
                yield self.without([part])
        needed = [part for part in self.parts if part not in unneeded]
        needed.sort(key=lambda part: (not part.is_asked_for, short_hash(f"{seed} {part.subject}")))
        for number, part in enumerate(needed):
            file = self._read(part) if number < _MAX_READ_FILES else None
            if file and (file.language or not (part in unsettled or self._is_private(part))):
                yield from damage_file(file, self._instruction)
            else:
                yield self.without([part])
        for number, service in enumerate(self._recorded.services):
            program = basename(service.argv[0])
            if service.ports or (program not in _IDLE_PROGRAMS and mentions(self._instruction, program)):
                subject = " ".join(service.argv)
                yield WorkEdit(
                    id=edit_id("stop-service", self._step.name, subject),
                    kind="stop-service",
                    subject=subject,
                    summary=f"the service {quoted(subject)} stopped",
                    stopped_service=number,
                )

    def files_asked_for(self) -> list[ChangedFile]:
        """The first few files that the instruction or the verifier names, or that the task had."""
        parts = list(filter(self._is_named, self.parts))
        return [file for part in (parts or self.parts)[:_MAX_READ_FILES] if (file := self._read(part))]

    def without(self, parts: Sequence[WorkPart]) -> WorkEdit:
        """The edit that leaves these parts out."""
        first = parts[0]
        paths = [path for part in parts for path in part.paths]
        was_there = first.subject in self._originals.records
        summary = first.summary or ("left as the task had it" if was_there else "left out")
        return undo(first.subject, paths, summary, self._step.name)

    def _written_parts(self) -> Iterator[WorkPart]:
        written = [path for path in self._recorded.written if self._differs(path)]
        repositories = {dirname(path) for path in self._work.records if basename(path) == "HEAD"}
        repositories = {each for each in repositories if f"{each}/objects" in self._work.records}
        in_repository: dict[str, list[str]] = defaultdict(list)
        in_new_folder: dict[str, list[str]] = defaultdict(list)
        for path in [*written, *self._recorded.removed]:
            above = path_prefixes(path)[:-1]
            repository = next(
                (each for each in above if each in repositories or each.endswith("/.git")), None
            )
            is_hook = dirname(path) == f"{repository}/hooks" and not path.endswith(".sample")
            if repository and not is_hook:
                in_repository[repository] += self._paths_before(path)
            elif path not in self._work.records:
                continue
            elif is_hook or self._is_asked_for(path):
                yield WorkPart(path, [path], is_asked_for=self._is_asked_for(path))
            elif self._work.records[path][0].size or self._work.records[path][0].link:
                new_folder = next((each for each in above if each in self._originals.absent_folders), path)
                in_new_folder[new_folder].append(path)
        if _ASKS_FOR_GIT.search(self._instruction):
            for folder, paths in in_repository.items():
                yield WorkPart(folder, paths, "the changes to this repository left out", is_asked_for=True)
        for folder, paths in in_new_folder.items():
            if len(paths) > _MAX_LOOSE_FILES:
                yield WorkPart(folder, paths, f"{len(paths)} files of this folder left out")
            else:
                yield from (WorkPart(path, [path]) for path in paths)

    def _removal(self, path: str) -> WorkPart:
        is_named = self._is_named_in(self._instruction, path)
        return WorkPart(path, self._paths_before(path), "not removed", is_asked_for=is_named)

    def _paths_before(self, path: str) -> list[str]:
        """A path and, if it is a folder that was removed, all that it held."""
        if path in self._work.records:
            return [path]
        return [each for each in self._originals.records if under(each, path)]

    def _differs(self, path: str) -> bool:
        """Whether a written path is not just as it was before."""
        if path not in self._work.records or path not in self._originals.records:
            return path in self._work.records
        (new, _), (old, _) = self._work.records[path], self._originals.records[path]
        if (new.mode, new.size, new.link) != (old.mode, old.size, old.link) or new.size > READ_LIMIT:
            return True
        return self._work.content(path) != self._originals.content(path)

    def _is_asked_for(self, path: str) -> bool:
        folder, workspace = dirname(path), self._recorded.workspace
        in_workspace = workspace is not None and under(path, workspace)
        if path in self._originals.records and in_workspace:
            return True
        is_folder_named = folder in self._named_folders
        if in_workspace and folder != workspace:
            relative = re.escape(folder.removeprefix(f"{workspace}/"))
            is_folder_named |= re.search(rf"(?<![\w/-])(\./)?{relative}/", self._instruction) is not None
        # What git has checked out, or is hidden, lies in such a folder without being asked for.
        is_by_chance = f"{folder}/.git" in self._work.records or basename(path).startswith(".")
        return (is_folder_named and not is_by_chance) or self._is_named_in(self._instruction, path)

    def _is_named_in(self, text: str, path: str) -> bool:
        """Whether a text names a file. A temporary one is likely a copy, and needs its whole path."""
        workspace = self._recorded.workspace
        if under(path, *TEMPORARY_FOLDERS) and not (workspace and under(path, workspace)):
            return mentions(text, path)
        return names_file(text, path)

    def _is_named(self, part: WorkPart) -> bool:
        """Whether the instruction asks for a part, or the verifier names it."""
        return part.is_asked_for or self._is_named_in(self._verifier, part.subject)

    def _is_private(self, part: WorkPart) -> bool:
        """Whether a file is hidden, and named by nobody but the oracle, who alone decides its content."""
        return basename(part.subject).startswith(".") and not self._is_named(part)

    def _is_scratch(self, part: WorkPart, code_asked_for: str) -> bool:
        """Whether a part that nothing asks for or needs is likely the oracle's tool, and no result."""
        file, stem = self._read(part), splitext(basename(part.subject))[0]
        if file is None or not file.is_text or not under(part.subject, self._recorded.workspace or "/"):
            return True
        if file.language:  # A module that the rest of the work loads is a part of it.
            loads_it = rf"\b(import|from|require|include|mod|source)\b.*\b{re.escape(stem)}\b"
            return re.search(loads_it, code_asked_for) is None
        # An instruction may ask for "a summary" or "a README", and leave the file's name open.
        return not mentions(self._instruction.lower(), stem.lower())

    def _read(self, part: WorkPart) -> ChangedFile | None:
        """The part as a file, or None where it is something else, or too large."""
        path = part.subject
        if part.summary or not _is_small_file(self._work, path):
            return None
        text = as_text(self._work.content(path) or b"")
        original = self._originals.content(path) if _is_small_file(self._originals, path) else None
        file = ChangedFile(
            path,
            text,
            None if original is None else as_text(original),
            self._work.records[path][0].mode,
            self._step.name,
        )
        if original is None and path in self._recorded.edited_packages:
            # Its package's version is gone, so the lines that the solution does not spell out stand for that.
            own = [line for line in file.lines if line.strip() and line.strip(" \t\r\n;") in self._solution]
            if len(own) < sum(bool(line.strip()) for line in file.lines):
                return replace(file, original="".join(line for line in file.lines if line not in own))
        return file


def _is_small_file(copies: FileCopies, path: str) -> bool:
    record, _ = copies.records.get(path, (None, 0))
    return record is not None and stat.S_ISREG(record.mode) and record.size <= READ_LIMIT
