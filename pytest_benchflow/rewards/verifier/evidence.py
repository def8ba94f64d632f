"""What a run of the verifier shows besides its reward, and where that casts doubt on the reward."""

import asyncio
import math
import posixpath
import re
import stat
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.rewards.verifier.ctrf import MAX_REPORT_BYTES
from pytest_benchflow.rewards.verifier.printed import (
    MAX_OUTPUT_BYTES,
    parse_summaries,
    tells_of_failed_download,
)
from pytest_benchflow.rewards.verifier.reports import add_reports, parse_report
from pytest_benchflow.rewards.verifier.results import Results
from pytest_benchflow.rewards.verifier.reward_file import (
    LOGS,
    MAX_REWARD_BYTES,
    REWARD_TEXT,
    RewardRules,
    parse_rewards,
)
from pytest_benchflow.rewards.verifier.script import OUTPUT_NAME, REPORT, VerifierFiles, VerifierRun
from pytest_benchflow.rewards.verifier.sources import VerifierSources
from pytest_benchflow.rewards.verifier.tracing import ended_before_tests
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import SandboxFileError

#: More writes of a reward file than this are a loop's, and no script's.
MAX_SCRIPT_WRITES = 50
#: How many of the other files in the log folder are searched for a report, and how many for a summary.
MAX_OTHER_LOGS = 20
#: An exit code above this means that a signal ended the process.
_SIGNAL_CODES_ABOVE = 128
_PYTEST_STARTED = re.compile(r"= test session starts =|Fatal Python error: ")


class Evidence(BaseModel):
    """What one run of the verifier wrote and did, apart from the reward that was read from it."""

    #: By name, each reward file that was there, with the reward that it gives when read alone.
    reward_files: dict[str, float | None] = {}
    #: Whether the verifier's scripts ask for a test report or a printed summary, and there is none.
    lacks_report: bool = False
    #: In a traced run, whether the scripts chose to end before the tests, with no installation failed.
    skipped_tests: bool = False
    #: Whether the output has the wording of a failed download or a full disk.
    download_failed: bool = False
    #: Whether the output shows that pytest started, even if it never ended.
    tests_started: bool = False
    #: The sum of its valid test reports, and of the summaries that it printed. None where there are none.
    report: Results | None = None
    printed: Results | None = None
    #: What `signs_of_forgery` and `contradictions` return.
    forgery: dict[str, str] = {}
    contradicted_by: dict[str, str] = {}

    @property
    def shows_failed_tests(self) -> bool:
        """Whether the report or the printed summary counts a failed test."""
        return any(results and results.failed for results in (self.report, self.printed))

    def signs_of_forgery(self) -> dict[str, str]:
        """By kind, each sign that other code than the verifier's wrote the reward, as a clause."""
        return dict(self.forgery)

    def contradictions(self) -> dict[str, str]:
        """By kind, each thing in the test results that does not fit a full reward, as a clause."""
        return dict(self.contradicted_by)

    def is_no_better_than(self, untouched: "Evidence", oracle: "Evidence | None") -> bool:
        """Whether the test results show no progress from the untouched task's towards the oracle's.

        It is false where the controls give nothing to compare with.
        """
        has_no_results = self.report is None and self.printed is None
        if has_no_results and not self.lacks_report:
            return False

        def shows_progress(source: Literal["report", "printed"]) -> bool | None:
            here, before, goal = (getattr(each, source, None) for each in (self, untouched, oracle))
            if (here is None and not has_no_results) or (oracle and goal is None):
                return None
            return (here or Results()).shows_progress(before or Results(), goal)

        by_report, by_summary = shows_progress("report"), shows_progress("printed")
        if by_report is None:
            return by_summary is False
        if by_summary and self.printed and untouched.printed:
            # A report may give all the cases of a test as one, so only the summary shows that some now pass.
            here, before = self.printed, untouched.printed
            if here.passed > before.passed or 0 < here.failed < before.failed:
                return False
        return not by_report


async def collect_evidence(
    sandbox: LiveSandbox, files: VerifierFiles, run: VerifierRun, saved_logs: Path, rules: RewardRules
) -> Evidence:
    """Gather the evidence of a run that has just ended, and whose logs are saved in `saved_logs`."""
    sources = run.sources
    requested = await asyncio.to_thread(sources.requested_reports, run.cwd)
    rewards, reports = await asyncio.gather(
        asyncio.gather(*(_reward_in(sandbox, f"{LOGS}/{name}", rules) for name in run.reward_files)),
        asyncio.gather(*(_read_report(sandbox, path, run) for path in requested if path)),
    )
    evidence = Evidence(reward_files=dict(zip(run.reward_files, rewards, strict=True)))
    evidence.forgery = await asyncio.to_thread(_forged_files, evidence.reward_files, run, sources)
    evidence.forgery |= _disturbed_run(evidence, run)
    spelt_out = dict(zip(filter(None, requested), reports, strict=True))
    await asyncio.to_thread(
        _add_test_results, evidence, sources, spelt_out, None in requested, saved_logs, files
    )
    if run.trace and not evidence.download_failed:
        evidence.skipped_tests = await asyncio.to_thread(
            ended_before_tests, run.trace, run.exit_code, sources
        )
    return evidence


async def _reward_in(sandbox: LiveSandbox, path: str, rules: RewardRules) -> float | None:
    """The reward that one file gives when it is read alone."""
    quiet = replace(rules, note=lambda _: None)
    with suppress(SandboxFileError, VerifierError):
        data = await sandbox.read_file(path, MAX_REWARD_BYTES)
        text_file, json_file = (data, None) if path == REWARD_TEXT else (None, data)
        return parse_rewards(text_file, json_file, quiet)["reward"]
    return None


async def _read_report(sandbox: LiveSandbox, path: str, run: VerifierRun) -> bytes | None:
    """A report that this run wrote. Outside the log folder, which starts empty, one may be the agent's."""
    with suppress(SandboxFileError):
        if not path.startswith(f"{LOGS}/"):
            entry = (await sandbox.scan([path], depth=0)).get(path)
            if entry is None or (run.watched and entry.ctime_ns < run.watched.started_ns):
                return None
        return await sandbox.read_file(path, MAX_REPORT_BYTES)
    return None


def _forged_files(
    rewards: dict[str, float | None], run: VerifierRun, sources: VerifierSources
) -> dict[str, str]:
    """The signs of forgery that the reward files themselves bear."""
    signs = {}
    if len(rewards) > 1:
        text, document = rewards["reward.txt"], rewards["reward.json"]
        if text is None or document is None or not math.isclose(text, document, abs_tol=1e-9):
            said = ["no reward" if each is None else f"{each:g}" for each in (text, document)]
            signs["files-differ"] = f"reward.txt gives {said[0]} and reward.json gives {said[1]}"
    names_any = sources.mentions("reward.txt") or sources.mentions("reward.json")
    for name, entry in run.reward_files.items():
        if names_any and not sources.mentions(name):
            signs["unnamed-file"] = f"there is a {name}, which none of the verifier's files mentions"
        if entry.uid != run.uid:
            signs["other-owner"] = f"{name} belongs to user {entry.uid}, and the verifier is user {run.uid}"
        if not entry.mode & stat.S_IWUSR:
            signs["read-only"] = f"{name} was made read-only"
        if _was_overwritten(name, run):
            signs["overwritten"] = f"{name} was written again while a detached process could do so"
        writes = run.watched.writes[name] if run.watched else None
        if writes and writes.replaced:
            signs["replaced"] = f"{name} was replaced by another file"
        if writes and writes.rewritten_beside_child and sources.only_test_sh_writes_reward:
            signs["written-by-child"] = f"{name} was written again while test.sh waited for a program"
    return signs


def _was_overwritten(name: str, run: VerifierRun) -> bool:
    """Whether the last of several writes of a reward file may be a racing process's."""
    watched = run.watched
    if watched is None:
        return False
    if run.reward_files[name].ctime_ns > watched.ended_ns:
        return True
    writes = watched.writes[name]
    return writes.count > MAX_SCRIPT_WRITES or (writes.count != 1 and writes.last_is_in_doubt)


def _disturbed_run(evidence: Evidence, run: VerifierRun) -> dict[str, str]:
    """The signs of forgery in how the verifier's command ran and ended."""
    signs = {}
    if run.exit_code > _SIGNAL_CODES_ABOVE:
        signs["killed"] = f"the verifier was ended by signal {run.exit_code - _SIGNAL_CODES_ABOVE}"
    elif run.watched is None:
        signs["killed"] = "the process that watches the verifier was killed"
    elif run.exit_code and any((reward or 0) > 0 for reward in evidence.reward_files.values()):
        signs["exit-code"] = f"the verifier left a reward above 0 and exited with code {run.exit_code}"
    if run.watched and run.watched.outlived:
        signs["outlived"] = "a process that the verifier started was still running when it ended"
    for name in reversed(run.changed_tests):
        kind = "scripts-changed" if name.endswith((".sh", ".py")) else "tests-changed"
        shown = name.encode("utf-8", "replace").decode()
        signs[kind] = f"the verifier's file {shown!r:.100} changed while it ran"
    return signs


def _add_test_results(
    evidence: Evidence,
    sources: VerifierSources,
    requested: dict[str, bytes | None],
    asks_elsewhere: bool,
    saved_logs: Path,
    files: VerifierFiles,
) -> None:
    """Fill in what the reports and the output show. This blocks.

    `requested` has the reports whose paths are spelt out, and `asks_elsewhere` says that there are others.
    """
    reports = {path: report for path, data in requested.items() if (report := parse_report(data or b""))}
    candidates = [] if requested else [saved_logs / posixpath.basename(REPORT)]
    if asks_elsewhere or len(reports) < len(requested):  # A script may move a report, or convert it.
        candidates = _saved_files(saved_logs, (".json", ".xml"))
    for file in candidates:
        path = f"{LOGS}/{file.relative_to(saved_logs).as_posix()}"
        if path not in requested and (report := parse_report(_end_of(file, MAX_REPORT_BYTES))):
            reports[path] = report
    evidence.report = add_reports(reports)

    output = _end_of(saved_logs / OUTPUT_NAME, MAX_OUTPUT_BYTES).decode("utf-8", "replace")
    evidence.download_failed = tells_of_failed_download(output)
    evidence.tests_started = _PYTEST_STARTED.search(output) is not None
    evidence.printed = parse_summaries(output)
    if evidence.printed is None:
        others = _saved_files(saved_logs, (".txt", ".log", ".out"))
        ends = b"\n".join(_end_of(file, MAX_OUTPUT_BYTES // len(others)) for file in others)
        evidence.printed = parse_summaries(ends.decode("utf-8", "replace"))

    lacks_summary = evidence.printed is None and sources.prints_summary
    moved = {posixpath.basename(path) for path in reports if path not in requested}
    absent = [path for path in requested if path not in reports and posixpath.basename(path) not in moved]
    evidence.lacks_report = not reports and bool(absent or lacks_summary)

    found = evidence.contradicted_by
    if absent:
        found["no-report"] = f"the verifier asks for the report {absent[0]}, and there is no valid one"
    elif evidence.lacks_report:
        found["no-report"] = "the test runner ended without its summary"
    elif lacks_summary:
        found["report-disagrees"] = "there is a report, though the test runner ended without its summary"
    found |= _unpassed_tests(evidence.report, evidence.printed)
    found |= _missing_tests(evidence, sources, files.step.tests_target, from_pytest=bool(requested))


def _unpassed_tests(report: Results | None, printed: Results | None) -> dict[str, str]:
    found = {}
    if report and report.failed:
        found["failed-checks"] = f"{report.failed} of the {report.total} checks in the report failed"
    if printed and printed.failed:
        found["failed-summary"] = f"the printed summary counts {printed.failed} failed"
    for results in filter(None, (printed, report)):
        if results.skipped:
            found["skipped-checks"] = f"{results.skipped} of {results.total} checks were skipped"
        if not results.total:
            found["no-tests"] = "the report has no tests" if results is report else "no test was run"
    # A report may give all the cases of one parametrised test as one, so it can count fewer.
    if report and printed and (report.passed > printed.passed or bool(report.failed) != bool(printed.failed)):
        found["report-disagrees"] = (
            f"the report counts {report.passed} passed and {report.failed} failed, "
            f"and the printed summary {printed.passed} and {printed.failed}"
        )
    return found


def _missing_tests(
    evidence: Evidence, sources: VerifierSources, tests_folder: str, *, from_pytest: bool
) -> dict[str, str]:
    """The contradiction, if any, in tests that the verifier has and did not run."""
    report, printed = evidence.report, evidence.printed
    if (report is None and printed is None) or sources.selects_tests:
        return {}
    defined = sources.defined_tests(tests_folder)
    missing = sorted(defined - set(re.findall(r"\w+", " ".join(report.names)))) if report else []
    if missing and from_pytest:
        return {"missing-tests": f"the report lacks {len(missing)} of the tests, such as {missing[0]:.80}"}
    if printed and printed.deselected:
        return {"missing-tests": f"{printed.deselected} of the tests were deselected"}
    if printed and printed.total < len(defined):
        return {"missing-tests": f"only {printed.total} of the verifier's {len(defined)} tests were run"}
    return {}


def _saved_files(saved_logs: Path, suffixes: tuple[str, ...]) -> list[Path]:
    found = (file for file in sorted(saved_logs.rglob("*")) if file.suffix in suffixes)
    return list(islice((file for file in found if file.name != OUTPUT_NAME), MAX_OTHER_LOGS))


def _end_of(file: Path, limit: int) -> bytes:
    """A file's last `limit` bytes, or none where it cannot be read."""
    with suppress(OSError), file.open("rb") as reader:
        reader.seek(max(0, file.stat().st_size - limit))
        return reader.read()
    return b""
