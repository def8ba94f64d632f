"""What mutants do as the controls of experiments do."""

from dataclasses import replace
from typing import Any

from pytest_benchflow.rewards.hardening.hints import TaskHints
from pytest_benchflow.rewards.hardening.provenance import _OTHER_DATABASES, _recorded_files
from pytest_benchflow.rollout import phases
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.environment import LIFETIME_MARGIN_SEC
from pytest_benchflow.rollout.experiments.recent_control import _DOWNLOADS
from pytest_benchflow.rollout.grading import Grader

PACKAGE_DATABASES = ("/var/lib/dpkg", *_OTHER_DATABASES)
recorded_files = _recorded_files


def may_download(hints: TaskHints) -> bool:
    return _DOWNLOADS.search(f"{hints.commands}\n{hints.python}") is not None


def control_settings(context: RolloutContext, agent: str) -> dict[str, Any]:
    config, task = context.config, context.task
    has_limit = task.solution.timeout_sec or all(step.agent.timeout_sec for step in task.resolved_steps)
    return {
        "agent": agent,
        "scenes": [],
        "prompts": None,
        "agent_timeout_sec": None if has_limit else 3600,
        "agent_timeout_multiplier": max(1, config.scaled("agent", 1)),
    }


def plan_for_grading(grader: Grader) -> phases.RolloutPlan:
    config = grader.context.config
    n_gradings = 1 + config.retry.max_retries + phases.EXPERIMENT_GRADINGS
    lifetime_sec = n_gradings * grader.plan.launch.timeout_sec + config.scaled("setup", LIFETIME_MARGIN_SEC)
    return replace(phases.preflight(grader.context), lifetime_sec=lifetime_sec)
