"""Installing an agent once on the host, for the image's platform, into a folder that sandboxes mount."""

import asyncio
import hashlib
import json
import os
import platform
import shutil
import stat
import sys
import sysconfig
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_benchflow.agents.bundles.recipe import BundleRecipe
from pytest_benchflow.agents.protocol import BUNDLE_ROOT
from pytest_benchflow.core.backend import Mount, OutputSink
from pytest_benchflow.core.cache import cache_dir, cached_folder
from pytest_benchflow.core.errors import AgentInstallError, ConfigError
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.core.scripts import clean_script

if TYPE_CHECKING:
    from pytest_benchflow.agents.bundles.tools import Tools

#: Raised when the same recipe would give another tree.
_LAYOUT = 1
_RATTLER = "py-rattler>=0.30,<0.31"
_NODE_FOR_NPM = "24"
_NPM_ARCH = {"x86_64": "x64", "aarch64": "arm64"}
_CONDA_ARCH = {"x86_64": "64", "aarch64": "aarch64", "arm64": "arm64"}
_NOT_FILES = (".git", ".env", ".venv", "__pycache__")


@dataclass(frozen=True)
class Bundle:
    """One agent at one version, for one architecture."""

    name: str
    version: str | None
    recipe: BundleRecipe
    arch: str

    @cached_property
    def key(self) -> str:
        local = [
            Path(package) for package in (*self.recipe.pypi, *self.recipe.npm) if package.startswith("/")
        ]
        content = [_digest(path) for path in (*local, self.recipe.files) if path]
        recipe = self.recipe.model_dump(exclude={"files"})
        digest = short_hash(json.dumps([_LAYOUT, recipe, content]))
        return f"{slug(self.name)}-{slug(self.version or '0')}-{self.arch}-{self.recipe.libc}-{digest}"

    @property
    def target(self) -> str:
        """Where sandboxes see it. It names no version, since paths reach prompts and so recordings."""
        return f"{BUNDLE_ROOT}/{slug(self.name)}"

    @property
    def paths(self) -> dict[str, str]:
        """The placeholders that a definition has for it."""
        programs = f"{self.target}/runtime/bin"
        return {"bundle": self.target, "python": f"{programs}/python", "node": f"{programs}/node"}

    @property
    def folder(self) -> Path:
        return cache_dir("bundles") / self.key

    async def install(self, ca_bundle: Path | None, log: OutputSink) -> Mount:
        async def fill(draft: Path) -> None:
            from pytest_benchflow.agents.bundles.tools import Tools

            log(f"Installing {self.name} {self.version or ''} for {self.arch}, once.\n".encode())
            try:
                await self._fill(draft, Tools(ca_bundle, log))
            except (AgentInstallError, OSError) as error:
                await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
                raise AgentInstallError(
                    f"The agent {self.name} {self.version or ''} could not be installed for {self.arch}. "
                    f"Check the version, the network, the disk and your package index settings.\n{error}",
                    retryable=getattr(error, "retryable", False),
                ) from None

        key = await asyncio.to_thread(lambda: self.key)
        return Mount(key, await cached_folder("bundles", key, fill), self.target)

    async def _fill(self, draft: Path, tools: "Tools") -> None:
        recipe = self.recipe
        if runtime := self._runtime:
            subdir = f"linux-{_CONDA_ARCH[self.arch]}"
            await _fetch_runtime(tools, runtime, subdir, draft / "runtime", f"{self.target}/runtime")
            await asyncio.to_thread(_trim, draft / "runtime")
        if recipe.pypi:
            await self._add_wheels(draft, tools)
        if recipe.npm:
            await self._add_npm(draft, tools)
        if recipe.files:
            await asyncio.to_thread(_copy_files, recipe.files, draft / "files")
        if recipe.python:
            await self._compile(draft, tools)
        await asyncio.to_thread(_open_to_all, draft)

    @property
    def _runtime(self) -> str | None:
        if self.recipe.python:
            return f"python={self.recipe.python}"
        return f"nodejs={self.recipe.node}" if self.recipe.node else None

    def _pinned(self, packages: tuple[str, ...], arch: str) -> list[str]:
        return [name.replace("{version}", self.version or "").replace("{arch}", arch) for name in packages]

    async def _add_wheels(self, draft: Path, tools: "Tools") -> None:
        """Into the runtime's own site-packages, so that no variable need name them."""
        packages = self._pinned(self.recipe.pypi, self.arch)
        options = ("--python-platform", f"{self.arch}-manylinux_2_28")
        if not self.recipe.python:
            return await tools.pip_install(packages, draft, *options, "--only-binary=:all:", deps=False)
        version = ".".join(self.recipe.python.split(".")[:2])
        site = draft / f"runtime/lib/python{version}/site-packages"
        await tools.pip_install(packages, site, *options, "--python-version", version)
        if (site / "bin").is_dir():
            (site / "bin").rename(draft / "bin")
        return None

    async def _add_npm(self, draft: Path, tools: "Tools") -> None:
        runtime = await self._host_runtime(draft, tools, f"nodejs={self.recipe.node or _NODE_FOR_NPM}")
        (draft / "package.json").write_text('{"private": true}')
        await tools.run(
            *(
                runtime / "bin/node",
                runtime / "lib/node_modules/npm/bin/npm-cli.js",
                "install",
                "--prefix",
                draft,
            ),
            *("--os=linux", f"--cpu={_NPM_ARCH[self.arch]}", "--libc=glibc", "--install-links", "--omit=dev"),
            # Install scripts would run on the host, and for the host's platform. `--force` lets npm take a
            # package that is only for the image's platform.
            *("--ignore-scripts", "--force", "--no-audit", "--no-fund", "--no-update-notifier"),
            *self._pinned(self.recipe.npm, _NPM_ARCH[self.arch]),
            cwd=draft,
        )

    async def _compile(self, draft: Path, tools: "Tools") -> None:
        """A read-only bundle cannot cache bytecode, and compiling at each start costs up to a minute."""
        runtime = await self._host_runtime(draft, tools, f"python={self.recipe.python}")
        # Unchecked, since copying a bundle changes its times. Files that are not valid Python are data.
        code = (
            "import compileall, py_compile, sys; compileall.compile_dir(sys.argv[1], quiet=2, force=True, "
            "workers=0, ddir=sys.argv[2], invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)"
        )
        await tools.run(runtime / "bin/python", "-I", "-Wignore", "-c", code, draft, self.target, cwd=draft)

    async def _host_runtime(self, draft: Path, tools: "Tools", package: str) -> Path:
        """The same runtime for the host: the bundle's own, where the host can run that."""
        subdir = f"{'osx' if sys.platform == 'darwin' else 'linux'}-{_CONDA_ARCH[platform.machine()]}"
        if package == self._runtime and subdir == f"linux-{_CONDA_ARCH[self.arch]}":
            return draft / "runtime"
        return await cached_folder(
            "tools",
            slug(f"{package}-{subdir}"),
            lambda folder: _fetch_runtime(tools, package, subdir, folder, ""),
        )


async def _fetch_runtime(tools: "Tools", package: str, subdir: str, folder: Path, seen_as: str) -> None:
    rattler = await cached_folder(
        "tools",
        f"rattler-{short_hash(_RATTLER)}-{sysconfig.get_platform()}",
        lambda draft: tools.pip_install([_RATTLER], draft, "--only-binary=:all:"),
    )
    await tools.run(
        *(
            sys.executable,
            "-P",
            Path(__file__).with_name("fetch_runtime.py"),
            package,
            subdir,
            folder,
            seen_as,
        ),
        cache_dir("downloads"),
        cwd=rattler,
        env={"PYTHONPATH": str(rattler)},
    )


def _trim(runtime: Path) -> None:
    """Headers and manuals are thousands of files that every copy of the bundle would carry."""
    for name in ("include", "man", "share/man", "share/doc", "conda-meta"):
        shutil.rmtree(runtime / name, ignore_errors=True)


def _own_files(folder: Path) -> list[Path]:
    if not folder.exists():
        raise ConfigError(f"{folder}: does not exist. Correct the path in the agent's [install] table.")
    found = [folder] if folder.is_file() else []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in _NOT_FILES]
        found += [Path(parent, name) for name in files if name not in _NOT_FILES]
    return sorted(path for path in found if path.is_file())


def _name_in(source: Path, path: Path) -> Path:
    return path.relative_to(source.parent if path == source else source)


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in _own_files(folder):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(os.fsencode(f"{_name_in(folder, path)}\0{os.access(path, os.X_OK)}\0{content}\0"))
    return digest.hexdigest()


def _copy_files(source: Path, target: Path) -> None:
    for path in _own_files(source):
        copy = target / _name_in(source, path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
        with path.open("rb") as file:
            is_script = file.read(5).removeprefix(b"\xef\xbb\xbf").startswith(b"#!")
        if is_script:
            copy.chmod(0o755)
            copy.write_bytes(clean_script(path.read_bytes()))


def _open_to_all(bundle: Path) -> None:
    """The agent may run as any user, whatever the host's umask."""
    for parent, _, files in os.walk(bundle):
        for path in (Path(parent), *(Path(parent, name) for name in files)):
            mode = path.lstat().st_mode
            if not stat.S_ISLNK(mode):
                path.chmod(0o755 if mode & stat.S_IXUSR else 0o644)
