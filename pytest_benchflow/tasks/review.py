"""Reporting the settings that pass validation, yet are probably mistakes or cannot be supported."""

import re
from typing import Annotated

from pydantic import Field

from pytest_benchflow.tasks.model import HARDENING_FEATURES, KeptService, Task
from pytest_benchflow.tasks.problems import KeyPath, SettingsReport
from pytest_benchflow.tasks.settings import Environment, Table, VerifierSettings, unknown_keys

KEEP_SERVICES_KEY = "x-keep-services"
_PACKAGE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*/[A-Za-z0-9][A-Za-z0-9._-]*")


class _Kept(Table):
    """An entry of `metadata.x-keep-services`."""

    port: Annotated[int, Field(ge=1, le=65535, strict=True)]
    name: str | None = None


class _KeptServiceList(Table):
    services: list[_Kept] = Field(alias=KEEP_SERVICES_KEY, max_length=8)


def kept_services(task: Task, report: SettingsReport) -> list[KeptService] | None:
    """The validated entries of `metadata.x-keep-services`, or None where the key is absent."""
    if KEEP_SERVICES_KEY not in task.metadata:
        return None
    services = report.validate(_KeptServiceList, task.metadata, ("metadata",)).services
    if len({service.port for service in services}) < len(services):
        raise report.error(("metadata", KEEP_SERVICES_KEY), "names a port twice. List each once.")
    return [KeptService(service.port, service.name) for service in services]


def has_package_name(task: Task) -> bool:
    """Whether the manifest's `task.name` has the form `org/name`, which registries require."""
    if task.task is None or not task.task.name:
        return False
    name = task.task.name
    return bool(_PACKAGE_NAME.fullmatch(name)) and ".." not in name


def warn_unknown(key: KeyPath, known: list[str], report: SettingsReport) -> None:
    """Warn of an unknown key, and suggest the closest of the `known` names."""
    from difflib import get_close_matches

    close = get_close_matches(str(key[-1]), known, n=1, cutoff=0.75)
    remedy = f"Did you mean `{close[0]}`?" if close else "Check its spelling, or remove it."
    report.add("warning", key, f"is not a known key, and has no effect. {remedy}")


def review_settings(task: Task, report: SettingsReport) -> None:
    """Add warnings, and the features that cannot run, to `report`."""
    for key, table in unknown_keys(task):
        warn_unknown(key, list(type(table).model_fields), report)
    if task.schema_version is not None and task.schema_version.partition(".")[0] != "1":
        report.add(
            "warning",
            ("schema_version",),
            f"{task.schema_version!r} is not a known version. It is read as 1.x.",
        )
    if task.task and not has_package_name(task):
        report.add(
            "warning",
            ("task", "name"),
            "should be `org/name`, in letters, digits and `._-`. Registries refuse others.",
        )
    _review_environment(task.environment, ("environment",), report)
    _review_verifier(task.verifier, ("verifier",), report)
    for index, step in enumerate(task.steps):
        _review_verifier(step.verifier, ("steps", index, "verifier"), report)
        if step.agent.prompt_prefix:
            report.add(
                "unsupported",
                ("steps", index, "agent", "prompt_prefix"),
                "cannot differ by step. Put it in the step's instruction.",
            )
        if step.verifier.type != "test-script":
            report.add(
                "unsupported",
                ("steps", index, "verifier", "type"),
                "cannot differ by step. Set it for the whole task.",
            )


def _review_verifier(verifier: VerifierSettings, under: KeyPath, report: SettingsReport) -> None:
    for feature in verifier.hardening:
        if feature not in HARDENING_FEATURES:
            warn_unknown((*under, "hardening", feature), [*HARDENING_FEATURES, "protect"], report)
    if verifier.memory and verifier.memory.expected_skills:
        report.add("warning", (*under, "memory"), "is only recorded. No memory score is computed from it.")
    if verifier.environment:
        _review_environment(verifier.environment, (*under, "environment"), report)


def _review_environment(environment: Environment, under: KeyPath, report: SettingsReport) -> None:
    if environment.os != "linux":
        report.add("unsupported", (*under, "os"), "Windows sandboxes are not supported.")
    if environment.tpu is not None:
        report.add("unsupported", (*under, "tpu"), "TPUs are not supported.")
    if environment.blocked_urls:
        report.add(
            "unsupported", (*under, "blocked_urls"), "single URLs cannot be blocked. Use `blocked_hosts`."
        )
    for index, command in enumerate(environment.setup_commands):
        for name in ("host_lock", "capture_dir", "capture_dir_b64_env", "capture_dir_b64_env_file_var"):
            if getattr(command, name):
                report.add(
                    "unsupported",
                    (*under, "setup_commands", index, name),
                    "a setup command cannot lock or write anything on the host.",
                )
