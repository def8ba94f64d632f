"""What a job gives out when it ends: the list of sound tasks, the HTML report and the traces."""

from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.selection import write_sound_list
from pytest_benchflow.plugin.reporting.results import SessionResults


def write_outputs(
    settings: EvaluationConfig, tally: SessionResults, job: Path, *, interrupted: bool
) -> Iterator[tuple[bool, str]]:
    """For each thing that was asked for: whether it was done, and a line that says so."""
    results = list(tally.results.values())

    def sound_list(file: Path) -> str:
        count = write_sound_list(file, results, [Path(slot.task_path) for slot in tally.unfinished()])
        tasks = {slot.task_path for slot in tally.slots.values()}
        return f"Sound tasks: {count} of {len(tasks)}, listed in {file}"

    def html(file: Path) -> str:
        from pytest_benchflow.jobs.report.page import write_report

        write_report([job], file)
        return f"Report: {file}"

    def traces(endpoint: str) -> str:
        from pytest_benchflow.exports.otlp import send_traces

        send_traces(results, endpoint)
        return f"Traces: sent {len(results)}"

    if settings.html:
        yield _attempt(html, settings.html)
    # Half a list would replace a whole one, and whoever interrupts does not want to wait on a collector.
    if settings.sound_list and not interrupted:
        yield _attempt(sound_list, settings.sound_list)
    if settings.otlp_endpoint and not interrupted:
        yield _attempt(traces, settings.otlp_endpoint)


def _attempt(action: Callable[..., str], target: Path | str) -> tuple[bool, str]:
    try:
        return True, action(target)
    except BenchError as error:
        return False, str(error)
    except OSError as error:
        return False, f"{target}: cannot be written ({error.strerror}). Give another path."
