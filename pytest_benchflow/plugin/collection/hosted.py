"""A hosted environment as pytest items: one for each example, model and trial."""

from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.jobs.store import JobFolder
from pytest_benchflow.plugin.channel import activate
from pytest_benchflow.plugin.collection.task_summary import TaskSummary
from pytest_benchflow.plugin.collection.tasks import TaskFile
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.recognise import HOSTED
from pytest_benchflow.rollout.attempt import CallerContext
from pytest_benchflow.sources.hosted.package import EnvironmentPackage
from pytest_benchflow.sources.hosted.plan import check_settings, hosted_cases
from pytest_benchflow.sources.hosted.run import run_hosted
from pytest_benchflow.sources.reading import read_model


def write_manifest(links: Path, settings: EvaluationConfig) -> Path:
    """Pin the environment's version once, for all workers."""
    assert settings.source_env
    check_settings(settings)
    package = EnvironmentPackage.find(settings.source_env, settings.source_env_version, settings.ca_bundle)
    origin = package.owner or short_hash(str(package.folder), 6)
    file = links / slug(f"{package.name}-{origin}") / HOSTED
    try:
        write_atomically(links / ".gitignore", b"*\n")
        write_atomically(file, package.model_dump_json(indent=2).encode())
    except OSError as error:
        raise ConfigError(
            f"{file}: cannot be written ({error.strerror}). Pass a writable --rootdir=DIR."
        ) from None
    return file


class HostedFile(TaskFile):
    package: EnvironmentPackage

    def collect(self) -> list[BenchItem]:
        run = activate(self.config)
        if run.refusal:
            return []
        try:
            self.package = read_model(EnvironmentPackage, self.path)
            cases = list(hosted_cases(self.package, run.settings, self.path.parent))
        except BenchError as error:
            run.refusal = str(error)
            return []
        outline = TaskSummary(self.package.name, markers=("tag_hosted",))
        self.mark(outline)
        return [HostedItem.of(self, case, outline) for case in cases]


class HostedItem(BenchItem):
    """It has no task and no backend of ours, so those fixtures are None."""

    parent: HostedFile

    def load(self) -> Any:
        return None

    def provider(self) -> Any:
        return None

    def roll_out(self, task: Any, agent: str, provider: Any) -> RolloutResult:
        return self._await(self.case)

    async def execute(self, job: JobFolder, case: Case, caller: CallerContext) -> RolloutResult:
        stored = job.stored(case)
        if stored and (
            stored.scored or (stored.outcome == "unscored" and not case.config.retry.rerun_unscored)
        ):
            return stored
        return await run_hosted(self.parent.package, job.config_for(case), caller)
