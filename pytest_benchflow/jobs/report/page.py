"""Writing the HTML report from its template.

Tables and plots are markup. Each rollout's details are embedded as JSON, which is parsed only when that
rollout is opened.
"""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from pytest_benchflow.agents.cheats import PREFIX
from pytest_benchflow.agents.mutants import is_mutation
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.result import RolloutResult, total_usage
from pytest_benchflow.jobs import phrases, tables
from pytest_benchflow.jobs.audit import without_grading_counts
from pytest_benchflow.jobs.kill_rates import kill_rate_lines
from pytest_benchflow.jobs.metrics import verdicts_of
from pytest_benchflow.jobs.output import new_file
from pytest_benchflow.jobs.reading import StoredJob, read_job
from pytest_benchflow.jobs.report import plots
from pytest_benchflow.jobs.report.details import rollout_details
from pytest_benchflow.jobs.statistics import (
    Group,
    arm_of,
    matching_arm,
    split_by_arm,
    split_by_task,
    summarise,
    unfinished,
)

#: How many characters of conversations, diffs and logs the page holds, for all rollouts together.
PAGE_BUDGET = 40_000_000
#: The bounds on one rollout's share of them.
MIN_ROLLOUT_BUDGET = 4_000
MAX_ROLLOUT_BUDGET = 2_000_000


@dataclass(frozen=True)
class _ReportColumn:
    """A column of the report's grid of tasks: one arm of one job, with its trials of each task.

    A planned rollout without a result is None.
    """

    group: Group
    tasks: dict[str, list[RolloutResult | None]]


def write_report(jobs: Iterable[str | Path], target: Path) -> None:
    """Write one HTML page about the jobs to `target`, with their arms side by side."""
    distinct_jobs = {job.path.resolve(): job for job in map(read_job, jobs)}
    stored = list(distinct_jobs.values())
    names = [job.name for job in stored]
    columns = [column for job in stored for column in _columns(job, _label_prefix(job, names))]
    results = [result for job in stored for result in job.results]
    all_groups = [column.group for column in columns]
    # The many cheats and mutants have a verdict or a kill rate, and a column in the grid, but no score.
    groups = [group for group in all_groups if not _is_summed_up(group)]
    verdicts = [line for job in stored for line in _verdict_lines(job, _label_prefix(job, names))]
    equal_share = PAGE_BUDGET // max(1, len(results))
    rollout_budget = max(MIN_ROLLOUT_BUDGET, min(MAX_ROLLOUT_BUDGET, equal_share))
    to_review = tables.rollouts_to_review(results)
    script = _asset("report.js")
    phases = [plots.mean_phases(group) for group in groups]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        duration=phrases.duration,
        dollars=phrases.dollars,
        suspicion=phrases.suspicion,
        shown_findings=phrases.shown_findings,
    )
    page = environment.from_string(_asset("report.html")).generate(
        title=", ".join(names),
        results=results,
        usage=total_usage(result.usage for result in results),
        spent=total_usage(group.total_usage for group in all_groups),
        remarks=tables.remarks(without_grading_counts(all_groups) if verdicts else all_groups),
        verdicts=verdicts,
        all_groups=all_groups,
        to_review=list(zip(to_review, tables.review_table(to_review)[1:], strict=True)),
        columns=columns,
        groups=groups,
        cells=list(map(tables.score_cells, groups)),
        tasks=sorted({task for column in columns for task in column.tasks}),
        scatter=plots.scatter(groups),
        phases=phases,
        phase_names=[name for name in plots.PHASES if any(name in each for each in phases)],
        longest=max((sum(each.values()) for each in phases), default=0) or 1,
        numbers={result.rollout_dir: number for number, result in enumerate(results)},
        records=_embedded_details(results, rollout_budget),
        style=Markup(_asset("report.css")),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )
    with new_file(target) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(page)


def _is_summed_up(group: Group) -> bool:
    return is_mutation(group.arm) or (group.arm.control and group.arm.agent.startswith(PREFIX))


def _verdict_lines(job: StoredJob, prefix: str) -> list[str]:
    """An audit's verdicts, or else the kill rates, with `prefix` before each task's name."""
    lines = [line for verdict in verdicts_of(job) for line in verdict.lines] or kill_rate_lines(job.results)
    return [line if line.startswith(" ") else prefix + line for line in lines]


def _label_prefix(job: StoredJob, all_names: list[str]) -> str:
    """What goes before the labels of a job's arms, to tell them from the other jobs' on the page."""
    if len(all_names) == 1:
        return ""
    if all_names.count(job.name) == 1:
        return f"{job.name}: "
    return f"{job.path}: "


def _columns(job: StoredJob, prefix: str) -> Iterator[_ReportColumn]:
    arms = split_by_arm(job.results)
    missing = unfinished(job.results, job.planned)
    for group in summarise(job.results, job.planned, job.path).groups:
        tasks: dict[str, list[RolloutResult | None]] = defaultdict(list)
        for task, trials in split_by_task(arms.get(group.arm, [])).items():
            tasks[task] += sorted(trials, key=lambda result: result.trial)
        for entry in missing:
            if matching_arm(arm_of(entry), arms) == group.arm:
                tasks[entry.task].append(None)
        yield _ReportColumn(group.model_copy(update={"label": prefix + group.label}), dict(tasks))


def _embedded_details(results: Sequence[RolloutResult], budget: int) -> Iterator[Markup]:
    """Each rollout's details as JSON, with `<` escaped so that no text can end the `<script>` around it."""
    for result in results:
        yield Markup(to_json(rollout_details(result, budget)).decode().replace("<", "\\u003c"))


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
