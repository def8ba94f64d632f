"""Working out a rollout's identity from its task and its settings."""

from pytest_benchflow.core.backend import Image
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.identity import Identity
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.tasks.model import Task


def identity_of(config: RolloutConfig, task: Task) -> Identity:
    """What goes into a rollout of `task`. This blocks."""
    return Identity()


def with_image(identity: Identity | None, image: Image, journal: Journal) -> Identity | None:
    """The identity with the content of what the agent's image was made from."""
    return identity
