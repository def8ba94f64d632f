"""Applying a Dockerfile's instructions in a sandbox, with this machine standing in for FROM."""

import posixpath
from collections.abc import Sequence

from pytest_benchflow.core.backend import Image, OutputSink
from pytest_benchflow.core.errors import BuildError, ConfigError, TaskError
from pytest_benchflow.sandbox.commands import run_to_end
from pytest_benchflow.sandbox.live import DEFAULT_PATH, LiveSandbox, SandboxFileError
from pytest_benchflow.sandbox.local.copying import Context, copy
from pytest_benchflow.sandbox.local.dockerfile import CheckedInstruction, split_words
from pytest_benchflow.sandbox.local.system import PYTHON_LINKS, python_prefix

_SCRIPT = "/dev/shm/heredoc"
_PLATFORMS = {"x86_64": "amd64", "aarch64": "arm64"}


def base_env(base: str) -> dict[str, str]:
    """For a Python image, the Python that runs us comes first. For another, it is the last resort."""
    prefix = python_prefix()
    python = [PYTHON_LINKS, f"{prefix}/bin"] if prefix else []
    if "python" not in base.lower():
        return {"PATH": ":".join(dict.fromkeys([*DEFAULT_PATH.split(":"), *python]))}
    path = ":".join(dict.fromkeys([*python, *DEFAULT_PATH.split(":")]))
    return {"PATH": path, "LANG": "C.UTF-8", "PIP_BREAK_SYSTEM_PACKAGES": "1"}


class Build:
    def __init__(self, sandbox: LiveSandbox, context: Context, log: OutputSink) -> None:
        self._sandbox, self._context, self._log = sandbox, context, log
        self._user, self._workdir = "root", "/"
        self._shell = ["/bin/sh", "-c"]
        self._entrypoint: list[str] = []
        self._env: dict[str, str] = {}
        arch = _PLATFORMS[sandbox.image.arch]
        self._global = {"TARGETARCH": arch, "TARGETOS": "linux", "TARGETPLATFORM": f"linux/{arch}"}
        self._global |= {name.replace("TARGET", "BUILD"): value for name, value in self._global.items()}
        self._args = self._global

    async def apply(self, instructions: Sequence[CheckedInstruction], ref: str) -> Image:
        for step in instructions:
            self._log(f"{step.name} {step.value}\n".encode())
            try:
                await getattr(self, f"_do_{step.name.lower()}")(step)
            except (ValueError, ConfigError, TaskError, SandboxFileError) as cause:
                raise step.error(f"failed: {str(cause).rstrip('.')}.") from None
        arch = self._sandbox.image.arch
        return Image(ref, arch, self._user, self._workdir, self._env, tuple(self._entrypoint))

    @property
    def _variables(self) -> dict[str, str]:
        return self._args | self._env

    def _text(self, text: str) -> str:
        return "".join(split_words(text, self._variables, split=False))

    async def _do_from(self, step: CheckedInstruction) -> None:
        base, platform = self._text(step.value.split()[0]), self._text(step.options.get("platform", ""))
        if base == "scratch" or (platform and not platform.startswith(self._global["TARGETPLATFORM"])):
            raise step.refusal(f"FROM {base}{' for ' * bool(platform)}{platform}")
        self._log(f"This machine's system stands in for {base}.\n".encode())
        self._args, self._env = {}, base_env(base)

    async def _do_arg(self, step: CheckedInstruction) -> None:
        for word in split_words(step.value, self._variables):
            name, given, value = word.partition("=")
            if given or name in self._global:
                self._args[name] = value if given else self._global[name]

    async def _do_env(self, step: CheckedInstruction) -> None:
        name, *rest = step.value.split(None, 1)
        words = (
            split_words(step.value, self._variables)
            if "=" in name
            else [f"{name}={self._text(t)}" for t in rest]
        )
        if not words or not all("=" in word[1:] for word in words):
            raise step.error("needs NAME=VALUE. Quote a value that holds a space.")
        self._env.update(word.partition("=")[::2] for word in words)

    async def _do_user(self, step: CheckedInstruction) -> None:
        self._user = self._text(step.value)

    async def _do_workdir(self, step: CheckedInstruction) -> None:
        self._workdir = posixpath.normpath(posixpath.join(self._workdir, self._text(step.value)))
        if not await self._sandbox.scan([self._workdir], depth=0):
            await self._sandbox.make_dir(self._workdir, owner=self._user)

    async def _do_volume(self, step: CheckedInstruction) -> None:
        for path in step.as_list() or split_words(step.value, self._variables):
            await self._sandbox.make_dir(path)

    async def _do_shell(self, step: CheckedInstruction) -> None:
        self._shell = step.as_list() or []
        if not self._shell:
            raise step.error('needs a JSON list. Write it as ["/bin/bash", "-c"].')

    async def _do_entrypoint(self, step: CheckedInstruction) -> None:
        words = step.as_list()
        self._entrypoint = [*self._shell, step.value] if words is None else words

    async def _do_copy(self, step: CheckedInstruction) -> None:
        flags = {name: self._text(value) for name, value in step.options.items()}
        await copy(self._sandbox, self._context, step, flags, self._variables, self._workdir)

    _do_add = _do_copy

    async def _do_run(self, step: CheckedInstruction) -> None:
        script = step.value + "".join(f"\n{heredoc.text}{heredoc.name}" for heredoc in step.heredocs)
        alone = step.heredocs and len(step.value.split()) == 1
        script = step.heredocs[0].text if alone else script
        argv = step.as_list() or [*self._shell, script]
        if alone and script.startswith("#!"):
            await self._sandbox.write_file(_SCRIPT, script, mode=0o755)
            argv = [_SCRIPT]
        process = await self._sandbox.spawn(argv, user=self._user, cwd=self._workdir, env=self._variables)
        result = await run_to_end(process, b"", None, self._log)
        await process.kill(background=True)
        self._sandbox._accounts.forget()
        if result.exit_code:
            tail = "\n".join((result.stdout + result.stderr)[-4000:].splitlines()[-20:])
            raise BuildError(
                f"{step.place}: `RUN {step.value:.200}` exited with {result.exit_code}:\n{tail}\n"
                "This machine stood in for the base image. If that is the cause, use `--sandbox docker`."
            )
