"""A task's folder as a pytest collector, which hands the manifest to the collector for its kind."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import pytest

from pytest_benchflow.plugin import compat
from pytest_benchflow.plugin.collection.tasks import TaskFile
from pytest_benchflow.plugin.recognise import FoundManifest, ManifestKind
from pytest_benchflow.plugin.reporting.explain import printable


def _collector_class(kind: ManifestKind) -> type[TaskFile]:
    """Return the collector for a kind of manifest. A run of plain tasks does not load the other two."""
    match kind:
        case "task":
            return TaskFile
        case "evals":
            from pytest_benchflow.plugin.collection.evals import EvalsFile

            return EvalsFile
        case "hosted":
            from pytest_benchflow.plugin.collection.hosted import HostedFile

            return HostedFile


def _nodeid(config: pytest.Config, path: Path) -> str:
    """Return the node id of a path: relative to the rootdir, even from outside it, and valid UTF-8.

    Outside the rootdir pytest would give two tasks one id. xdist dies of an id that is not UTF-8.
    """
    text = str(path)
    root = f"{config.rootpath}{os.sep}"
    relative = text.removeprefix(root) if text.startswith(root) else os.path.relpath(text, root)
    return relative.encode("utf-8", "backslashreplace").decode().replace("::", ":%3A")


class TaskDirectory(pytest.Directory):
    """The collector of a task's folder. It holds just the manifest, so pytest sees no other file there."""

    manifest: FoundManifest

    @classmethod
    def from_manifest(cls, parent: pytest.Collector, manifest: FoundManifest) -> Self:
        """Make the collector of the folder that holds this manifest."""
        path = manifest.path.parent
        nodeid = _nodeid(parent.config, path)
        node = cls.from_parent(parent, path=path, name=printable(path.name), nodeid=nodeid)
        node.manifest = manifest
        if parent.path == path.parent:
            compat.inherit_conftests(parent.config, path)
        return node

    def collect(self) -> Iterator[pytest.Collector]:
        path = self.manifest.path
        collector = _collector_class(self.manifest.kind)
        yield collector.from_parent(self, path=path, name=path.name, nodeid=_nodeid(self.config, path))
