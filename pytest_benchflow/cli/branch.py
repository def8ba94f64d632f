"""The `branch` command, which runs a finished rollout again from one of its turns."""

import argparse
import asyncio
from collections.abc import Callable
from pathlib import Path

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.phrases import usage_text
from pytest_benchflow.jobs.tables import printable
from pytest_benchflow.rollout import branching

#: The arguments that are fields of `RolloutConfig` as they are.
_SETTINGS = (
    "task_path",
    "jobs_dir",
    "job_name",
    "base_url",
    "dialect",
    "api_key_env",
    "effort",
    "rubric",
    "allow",
)


def branch(parser: argparse.ArgumentParser) -> Callable[[argparse.Namespace], int]:
    """Add the command's arguments to `parser`, and return the function that runs it."""
    add = parser.add_argument
    add("rollout", type=Path, metavar="ROLLOUT", help="a finished rollout's folder")
    add("--turn", type=int, required=True, metavar="N", help="the first turn that goes to the model, from 1")
    add("--model", help="the model that answers from that turn on")
    add(
        "--prompt", action="append", metavar="TEXT", help="in place of the agent's prompts, as --bench-prompt"
    )
    add("--task", type=Path, dest="task_path", metavar="DIR", help="the task's folder, where it has moved")
    add("--jobs-dir", type=Path, metavar="DIR", help="where its job goes (default: jobs/branches)")
    add("--job", dest="job_name", metavar="NAME", help="its job's name (default: the date and time)")
    for name, metavar in (
        ("base-url", "URL"),
        ("dialect", "API"),
        ("api-key-env", "NAME"),
        ("effort", "LEVEL"),
    ):
        add(f"--{name}", f"--bench-{name}", metavar=metavar, help=f"as --bench-{name}")
    add("--rubric", help="as --bench-rubric")
    add("--agent-env", action="append", default=[], metavar="K=V", help="as --bench-agent-env")
    add("--allow", action="append", metavar="WHAT", help="as --bench-allow")
    return _run


def _run(arguments: argparse.Namespace) -> int:
    settings = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    if not all("=" in pair for pair in arguments.agent_env):
        raise ConfigError("--agent-env takes KEY=VALUE. Give one pair each time.")
    if arguments.agent_env:
        settings["agent_env"] = dict(pair.split("=", 1) for pair in arguments.agent_env)
    prompts = [text or None for text in arguments.prompt] if arguments.prompt else None
    result = asyncio.run(
        branching.branch(arguments.rollout, arguments.turn, model=arguments.model, prompt=prompts, **settings)
    )
    for line in _report(result):
        print(printable(line))
    return 0 if result.scored else 1


def _report(result: RolloutResult) -> list[str]:
    assert result.branch
    reward = "" if result.reward is None else f" ({result.reward:g})"
    before = "no reward" if result.branch.reward is None else f"{result.branch.reward:g}"
    name = f"{result.branch.rollout} from turn {result.branch.turn}"
    lines = [f"{name}: {result.outcome}{reward}. Its parent got {before}."]
    if result.error:
        lines.append(f"  {result.error}")
    if result.branch.changed:
        lines.append(f"  These have changed since its parent ran: {', '.join(result.branch.changed)}")
    if (continued := result.continued) and continued.went_live_at:
        lines.append(f"  It went live early, at turn {continued.went_live_at}: {continued.difference}")
    if result.total_usage:
        lines.append(f"  Spent: {usage_text(result.total_usage)}")
    return [*lines, f"  {result.rollout_dir}"]
