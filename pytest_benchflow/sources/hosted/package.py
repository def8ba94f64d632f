"""Finding a hosted environment's package, and installing it in a cached venv of its own."""

import asyncio
import hashlib
import shutil
import sys
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from pytest_benchflow.agents.bundles.installers import InstallerRunner
from pytest_benchflow.core.cache import cached_folder
from pytest_benchflow.core.copying import copy_source, is_clutter
from pytest_benchflow.core.errors import AgentInstallError, BuildError, ConfigError
from pytest_benchflow.core.files import parse_toml, read_text
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.sources.hosted.hub import Hub, HubName
from pytest_benchflow.sources.reading import as_dict, as_text

#: Earlier releases have another command line and other output.
VERIFIERS = "verifiers>=0.4"


class EnvironmentPackage(BaseModel):
    """The Python package of a hosted environment, pinned to one version.

    It is either on the hub, and has an `owner`, or in a local `folder`. A folder's version ends in a hash of
    its files.
    """

    name: str
    version: str
    owner: str | None = None
    folder: Path | None = None

    @classmethod
    def find(cls, reference: str, version: str | None, ca_bundle: Path | None) -> Self:
        """The package that `owner/name[@version]` or a folder's path refers to."""
        if not reference.startswith((".", "/", "~")):
            name = Hub(ca_bundle).pinned(HubName.parse(reference, version))
            return cls(name=name.name, version=name.version, owner=name.owner)
        if version:
            raise ConfigError("--bench-source-env-version: a folder has only its own version. Leave it out.")
        file = Path(reference).resolve() / "pyproject.toml"
        project = as_dict(parse_toml(read_text(file), file).get("project"))
        if not as_text(project.get("name"))[:1].isalnum():
            raise ConfigError(f"{file}: names no project. Add `name` under [project].")
        version = f"{as_text(project.get('version')) or 0}+{_folder_digest(file.parent)[:12]}"
        return cls(name=project["name"], version=version, folder=file.parent)

    @property
    def on_hub(self) -> HubName | None:
        """Its name on the hub, or None for a local folder."""
        return HubName(self.owner, self.name, self.version) if self.owner else None

    @property
    def uid(self) -> str:
        """The name and version by which results record the environment."""
        return self.on_hub.uid if self.on_hub else f"local:{self.name}@{self.version}"


class EnvironmentInstaller(InstallerRunner):
    """An installer that puts a hosted environment and Verifiers on the host, with uv."""

    async def path_to_uv(self) -> Path:
        return Path(await self._uv())

    async def venv(self, package: EnvironmentPackage, ca_bundle: Path | None) -> Path:
        """The cached venv that holds the package and Verifiers. It is made on first use."""

        async def fill(draft: Path) -> None:
            uv = await self.path_to_uv()
            venv = draft / "venv"
            source = draft / "source"
            if package.folder:
                # A copy is built, since a build leaves files behind that would change the folder's hash.
                await asyncio.to_thread(copy_source, package.folder, source)
            wanted = await asyncio.to_thread(_requirements, package, ca_bundle) or [str(source)]
            await self.run(uv, "venv", "--no-project", "--relocatable", "-p", sys.executable, venv, cwd=draft)
            await self.run(uv, "pip", "install", "--python", venv, VERIFIERS, *wanted, cwd=draft)
            shutil.rmtree(source, ignore_errors=True)

        key = f"{slug(package.name)}-{short_hash(f'{package.uid} {sys.base_prefix} {sys.version}', 16)}"
        try:
            return await cached_folder("hosted", key, fill) / "venv"
        except AgentInstallError as error:
            raise BuildError(f"{package.uid} could not be installed.\n{error}", retryable=True) from None


def _requirements(package: EnvironmentPackage, ca_bundle: Path | None) -> list[str]:
    """The arguments of `uv pip install` that fetch the package from the hub. Empty for a folder."""
    if not package.on_hub:
        return []
    details = Hub(ca_bundle).details(package.on_hub)
    wheel = as_text(details.get("wheel_url"))
    index = as_text(details.get("install_index_url") or details.get("simple_index_url"))
    if not wheel and not index:
        raise ConfigError(
            f"The hub offers no package of {package.on_hub}, which may be private. "
            "Fetch it with `prime env pull`, and give its folder."
        )
    wanted = f"{package.name} @ {wheel}" if wheel else f"{package.name}=={package.version}"
    return [wanted, f"--extra-index-url={index}"] if index else [wanted]


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if is_clutter(path) or path.is_symlink():
            continue
        content: str | bytes = ""
        if path.is_dir():
            content = _folder_digest(path)
        elif path.is_file():
            content = path.read_bytes()
        digest.update(ascii((path.name, content)).encode())
    return digest.hexdigest()
