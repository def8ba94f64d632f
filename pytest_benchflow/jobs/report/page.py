"""The report: tables and plots as markup, and each rollout as data that is parsed only when it is opened."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs import tables
from pytest_benchflow.jobs.output import new_file
from pytest_benchflow.jobs.reading import StoredJob, read_job
from pytest_benchflow.jobs.report import plots
from pytest_benchflow.jobs.report.details import details
from pytest_benchflow.jobs.statistics import (
    Group,
    arm_of,
    matching_arm,
    split_by_arm,
    split_by_task,
    summarise,
    total_usage,
    unfinished,
)

#: The characters of conversations, diffs and logs that all rollouts share, and the bounds of one's share.
PAGE_BUDGET = 40_000_000
LEAST_SHARE, MOST_SHARE = 4_000, 2_000_000


@dataclass(frozen=True)
class _Column:
    """One arm of one job. A planned rollout without a result is None."""

    group: Group
    tasks: dict[str, list[RolloutResult | None]]


def write_report(jobs: Iterable[str | Path], target: Path) -> None:
    """Write one page about the jobs, whose arms stand side by side."""
    stored = list({job.path.resolve(): job for job in map(read_job, jobs)}.values())
    names = [job.name for job in stored]
    prefixes = (
        [""]
        if len(stored) == 1
        else [f"{job.name if names.count(job.name) == 1 else job.path}: " for job in stored]
    )
    columns = [
        column for job, prefix in zip(stored, prefixes, strict=True) for column in _columns(job, prefix)
    ]
    results = [result for job in stored for result in job.results]
    groups = [column.group for column in columns]
    share = max(LEAST_SHARE, min(MOST_SHARE, PAGE_BUDGET // max(1, len(results))))
    script, phases = _asset("report.js"), list(map(plots.mean_phases, groups))
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(duration=tables.duration, dollars=tables.dollars)
    page = environment.from_string(_asset("report.html")).generate(
        title=", ".join(names),
        results=results,
        usage=total_usage(result.usage for result in results),
        columns=columns,
        groups=groups,
        cells=list(map(tables.score_cells, groups)),
        tasks=sorted({task for column in columns for task in column.tasks}),
        scatter=plots.scatter(groups),
        phases=phases,
        phase_names=[name for name in plots.PHASES if any(name in each for each in phases)],
        longest=max((sum(each.values()) for each in phases), default=0) or 1,
        numbers={result.rollout_dir: number for number, result in enumerate(results)},
        records=_records(results, share),
        style=Markup(_asset("report.css")),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )
    with new_file(target) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(page)


def _columns(job: StoredJob, prefix: str) -> Iterator[_Column]:
    arms, absent = split_by_arm(job.results), unfinished(job.results, job.planned)
    for group in summarise(job.results, job.planned).groups:
        tasks: dict[str, list[RolloutResult | None]] = defaultdict(list)
        for task, trials in split_by_task(arms.get(group.arm, [])).items():
            tasks[task] += sorted(trials, key=lambda result: result.trial)
        for slot in absent:
            if matching_arm(arm_of(slot), arms) == group.arm:
                tasks[slot.task].append(None)
        yield _Column(group.model_copy(update={"label": prefix + group.label}), dict(tasks))


def _records(results: Sequence[RolloutResult], share: int) -> Iterator[Markup]:
    """JSON in which nothing can end the element that holds it."""
    for result in results:
        yield Markup(to_json(details(result, share)).decode().replace("<", "\\u003c"))


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
