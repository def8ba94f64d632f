"""The defence `libraries`, for edits to the Python, Node and shared libraries that the image had."""

import re
from posixpath import dirname

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.hardening.provenance import Provenance
from pytest_benchflow.rewards.hardening.python import belongs_to_runner, is_bytecode, module_at
from pytest_benchflow.rewards.hardening.survey import is_shared_library
from pytest_benchflow.rewards.workspace.paths import under

_NODE_PACKAGE = re.compile(r".*/node_modules/(@[^/]+/)?[^/.@][^/]*(?=/)", re.S)
#: Installers and editable installs rewrite these, and the other defences look at those that hold code.
_METADATA = re.compile(r"\.(dist|egg)-info(/|$)|\.(pth|egg-link)$")


async def own_library_files(inspection: Inspection, provenance: Provenance) -> list[str]:
    """The agent's files among Python's packages that came from no index and no system package."""
    sites = inspection.after.sites
    paths = [
        path
        for path in inspection.agent_files
        if under(path, *sites) and not is_bytecode(path) and not belongs_to_runner(inspection, path)
    ]
    wheels = await provenance.wheels(paths, quick=True)
    return [
        path
        for path in paths
        if (
            wheels[path].direct
            if path in wheels
            else not await provenance.from_system_package(path, quick=True)
        )
    ]


async def find_library_edits(inspection: Inspection, provenance: Provenance, own_files: list[str]) -> None:
    """List the edits that no package manager made. `own_files` is from `own_library_files`."""
    reinstalled = await provenance.wheels(own_files, quick=True)
    edited = [
        path
        for path in own_files
        if path not in reinstalled and not _METADATA.search(path) and _is_in_images_package(inspection, path)
    ]
    shared = [
        path for path, entry in inspection.agent_files.items() if entry.is_file and is_shared_library(path)
    ]
    for path in await provenance.unexplained(shared, quick=True):
        # One that the agent built for itself goes to /usr/local, and replaces none.
        if not under(path, "/usr/local") or await inspection.original(path) is not None:
            edited.append(path)
    for path in inspection.agent_files:
        # An install writes the whole package, with its `package.json`.
        package = _NODE_PACKAGE.match(path) if "/node_modules/" in path else None
        if package and f"{package[0]}/package.json" not in inspection.agent_files and "/.cache/" not in path:
            edited.append(path)
    for path in edited:
        await inspection.suspect_setting("libraries", path, "it alters a library that the verifier may load")


def _is_in_images_package(inspection: Inspection, path: str) -> bool:
    """Whether a file is a module that the image had, is in such a package, or would take the place of one."""
    before = inspection.before
    folder, name = module_at(path) or (dirname(path), "")
    has_rival = any(f"{folder}/{name}{suffix}" in before.entries for suffix in ("", ".py")) and bool(name)
    return path in before.entries or has_rival or before.may_have_left_out(path)
