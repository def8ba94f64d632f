"""What every phase of one rollout shares."""

from dataclasses import dataclass
from pathlib import Path

from pytest_benchflow.core.backend import SandboxProvider
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.proxy.model_proxy import ModelProxy
from pytest_benchflow.tasks.model import Task


@dataclass(frozen=True)
class Scope:
    task: Task
    config: RolloutConfig
    journal: Journal
    provider: SandboxProvider
    job_id: str
    proxy: ModelProxy
    #: A folder on the host, which goes when the attempt ends.
    scratch: Path
