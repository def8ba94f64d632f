"""Applying a Dockerfile's instructions in a sandbox, with this machine standing in for FROM."""

import posixpath
from collections.abc import Sequence

from pytest_benchflow.core.backend import Image, OutputSink
from pytest_benchflow.core.dockerfile_words import split_words
from pytest_benchflow.core.errors import BuildError, ConfigError, TaskError
from pytest_benchflow.sandbox.commands import run_to_end
from pytest_benchflow.sandbox.live import DEFAULT_PATH, LiveSandbox, SandboxFileError
from pytest_benchflow.sandbox.local.copying import LocalBuildContext, copy_files
from pytest_benchflow.sandbox.local.dockerfile import CheckedInstruction
from pytest_benchflow.sandbox.local.system import PYTHON_LINKS, python_prefix

#: Where a heredoc with a `#!` line is saved to be run. It is in memory, and so no part of the image.
_HEREDOC_SCRIPT = "/dev/shm/heredoc"
_DOCKER_ARCH_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}


def base_env(base: str) -> dict[str, str]:
    """Return the variables that stand in for those of the base image `base`.

    For a Python image, the Python that runs us comes first on the PATH. For any other, it comes last.
    """
    prefix = python_prefix()
    python = [PYTHON_LINKS, f"{prefix}/bin"] if prefix else []
    if "python" not in base.lower():
        return {"PATH": ":".join(dict.fromkeys([*DEFAULT_PATH.split(":"), *python]))}
    path = ":".join(dict.fromkeys([*python, *DEFAULT_PATH.split(":")]))
    return {"PATH": path, "LANG": "C.UTF-8", "PIP_BREAK_SYSTEM_PACKAGES": "1"}


class LocalImageBuilder:
    """A builder that applies a Dockerfile in a sandbox, and tracks the user, workdir and variables.

    The instruction NAME is applied by the method `_do_name`.
    """

    def __init__(self, sandbox: LiveSandbox, context: LocalBuildContext, log: OutputSink) -> None:
        self._sandbox = sandbox
        self._context = context
        self._log = log
        self._user = "root"
        self._workdir = "/"
        self._shell = ["/bin/sh", "-c"]
        self._entrypoint: list[str] = []
        self._env: dict[str, str] = {}
        arch = _DOCKER_ARCH_NAMES[sandbox.image.arch]
        self._global_args = {"TARGETARCH": arch, "TARGETOS": "linux", "TARGETPLATFORM": f"linux/{arch}"}
        self._global_args |= {
            name.replace("TARGET", "BUILD"): value for name, value in self._global_args.items()
        }
        # Until FROM these are one dict, so that an ARG before it sets a global one.
        self._args = self._global_args

    async def apply(self, instructions: Sequence[CheckedInstruction], ref: str) -> Image:
        """Apply each instruction in turn, and return the description of the image, under `ref`."""
        for instruction in instructions:
            self._log(f"{instruction.name} {instruction.value}\n".encode())
            try:
                await getattr(self, f"_do_{instruction.name.lower()}")(instruction)
            except (ValueError, ConfigError, TaskError, SandboxFileError) as cause:
                raise instruction.error(f"failed: {str(cause).rstrip('.')}.") from None
        arch = self._sandbox.image.arch
        return Image(ref, arch, self._user, self._workdir, self._env, tuple(self._entrypoint))

    @property
    def _variables(self) -> dict[str, str]:
        return self._args | self._env

    def _expand(self, text: str) -> str:
        """Return text with its quotes removed and its variables replaced."""
        return "".join(split_words(text, self._variables, split=False))

    async def _do_from(self, instruction: CheckedInstruction) -> None:
        base = self._expand(instruction.value.split()[0])
        platform = self._expand(instruction.options.get("platform", ""))
        foreign_platform = platform and not platform.startswith(self._global_args["TARGETPLATFORM"])
        if base == "scratch" or foreign_platform:
            raise instruction.refusal(f"FROM {base} for {platform}" if platform else f"FROM {base}")
        self._log(f"This machine's system stands in for {base}.\n".encode())
        self._args = {}
        self._env = base_env(base)

    async def _do_arg(self, instruction: CheckedInstruction) -> None:
        for word in split_words(instruction.value, self._variables):
            name, equals, value = word.partition("=")
            if equals:
                self._args[name] = value
            elif name in self._global_args:
                self._args[name] = self._global_args[name]

    async def _do_env(self, instruction: CheckedInstruction) -> None:
        first_word, *rest = instruction.value.split(None, 1)
        if "=" in first_word:
            pairs = split_words(instruction.value, self._variables)
        else:  # The old form, `ENV NAME the value`.
            pairs = [f"{first_word}={self._expand(value)}" for value in rest]
        if not pairs or not all("=" in pair[1:] for pair in pairs):
            raise instruction.error("needs NAME=VALUE. Quote a value that holds a space.")
        for pair in pairs:
            name, _, value = pair.partition("=")
            self._env[name] = value

    async def _do_user(self, instruction: CheckedInstruction) -> None:
        self._user = self._expand(instruction.value)

    async def _do_workdir(self, instruction: CheckedInstruction) -> None:
        self._workdir = posixpath.normpath(posixpath.join(self._workdir, self._expand(instruction.value)))
        if not await self._sandbox.scan([self._workdir], depth=0):
            await self._sandbox.make_dir(self._workdir, owner=self._user)

    async def _do_volume(self, instruction: CheckedInstruction) -> None:
        for path in instruction.as_list() or split_words(instruction.value, self._variables):
            await self._sandbox.make_dir(path)

    async def _do_shell(self, instruction: CheckedInstruction) -> None:
        self._shell = instruction.as_list() or []
        if not self._shell:
            raise instruction.error('needs a JSON list. Write it as ["/bin/bash", "-c"].')

    async def _do_entrypoint(self, instruction: CheckedInstruction) -> None:
        words = instruction.as_list()
        self._entrypoint = [*self._shell, instruction.value] if words is None else words

    async def _do_copy(self, instruction: CheckedInstruction) -> None:
        flags = {name: self._expand(value) for name, value in instruction.options.items()}
        await copy_files(self._sandbox, self._context, instruction, flags, self._variables, self._workdir)

    _do_add = _do_copy

    async def _do_run(self, instruction: CheckedInstruction) -> None:
        heredocs = instruction.heredocs
        # In `RUN <<EOF`, with no command, the heredoc is the script itself.
        heredoc_is_script = bool(heredocs) and len(instruction.value.split()) == 1
        if heredoc_is_script:
            script = heredocs[0].text
        else:
            script = instruction.value + "".join(f"\n{heredoc.text}{heredoc.name}" for heredoc in heredocs)
        argv = instruction.as_list() or [*self._shell, script]
        if heredoc_is_script and script.startswith("#!"):
            await self._sandbox.write_file(_HEREDOC_SCRIPT, script, mode=0o755)
            argv = [_HEREDOC_SCRIPT]
        process = await self._sandbox.spawn(argv, user=self._user, cwd=self._workdir, env=self._variables)
        result = await run_to_end(process, b"", None, self._log)
        await process.kill(background=True)
        self._sandbox._accounts.forget()  # The command may have added or changed users.
        if result.exit_code:
            tail = "\n".join((result.stdout + result.stderr)[-4000:].splitlines()[-20:])
            raise BuildError(
                f"{instruction.place}: `RUN {instruction.value:.200}` exited with {result.exit_code}:\n"
                f"{tail}\n"
                "This machine stood in for the base image. If that is the cause, use `--sandbox docker`."
            )
