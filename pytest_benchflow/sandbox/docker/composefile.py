"""Reading a task's compose file, without letting it read the host."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_benchflow.core import consent
from pytest_benchflow.core.errors import TaskError, UnsupportedError
from pytest_benchflow.core.files import read_compose, read_text
from pytest_benchflow.core.redact import is_secret
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.commands import command_env, compose_command, run
from pytest_benchflow.sandbox.docker.engine import Json

MAIN = "main"
KEEP_ALIVE = ["sh", "-c", "sleep infinity"]
#: A placeholder for the name of the image that was made for the task.
MAIN_IMAGE = f"{labels.IMAGE_PREFIX}main"
#: Other runners bind these folders from the host. We copy them out, so the host's paths are only names.
LOG_FOLDERS = {
    f"{labels.MOUNTS_FOLDER}/logs/{name}": f"/logs/{name}" for name in ("verifier", "agent", "artifacts")
}
MAX_FILES = 64

_VARIABLE = re.compile(r"\$\$|\$\{?([A-Za-z_]\w*)", re.A)
#: What the `compose` program itself needs to start.
_COMPOSE_NEEDS = ("PATH", "HOME", "DOCKER_CONFIG", "TMPDIR")


def is_inside(path: str | Path, folder: Path) -> bool:
    """Whether `path` lies in `folder` once links are resolved. A relative path starts at `folder`."""
    return Path(folder, path).resolve().is_relative_to(folder.resolve())


async def read_project(
    file: Path, values: Mapping[str, str], allow: Collection[str], host: Mapping[str, str]
) -> Json:
    """The project as `compose config` resolves it, laid over our default `main` service.

    The file's variables come from `values`, or else from `host`, the host's environment. Using a secret of
    the host's, or a file outside the task's folder, needs consent in `allow`.
    """
    file = file.absolute()
    given = {
        "MAIN_IMAGE_NAME": MAIN_IMAGE,
        "PREBUILT_IMAGE_NAME": MAIN_IMAGE,
        "CONTEXT_DIR": str(file.parent),
    }
    log_names = ("VERIFIER_LOGS", "AGENT_LOGS", "ARTIFACTS")
    for name, (host_path, sandbox_path) in zip(log_names, LOG_FOLDERS.items(), strict=True):
        given[f"HOST_{name}_PATH"] = host_path
        given[f"ENV_{name}_PATH"] = sandbox_path
    given = {"CPUS": "0", "MEMORY": "0", **values, **given}
    used_names = sorted(_scan_project(file, allow))
    for name in used_names:
        if name not in given and host.get(name) and is_secret(name, host[name]):
            consent.require(allow, consent.ONE_SECRET + name, f"{file} asks for the host's secret {name}")
    known = {**host, **given}
    with scratch_folder() as folder:
        base = folder / "base.json"
        base.write_text(json.dumps({"services": {MAIN: {"image": MAIN_IMAGE, "command": KEEP_ALIVE}}}))
        # In a file, not the environment, where a task's LD_PRELOAD or DOCKER_CONFIG would act on the host.
        variables = folder / "env"
        lines = [f"{name}={_quoted(known[name])}\n" for name in used_names if name in known]
        task_env_file = file.with_name(".env")
        if task_env_file.is_file():
            lines.insert(0, f"{read_text(task_env_file, TaskError)}\n")
        variables.write_text("".join(lines), "utf-8", "surrogateescape")
        argv = [*await compose_command(), "--project-name=task", f"--project-directory={file.parent}"]
        argv += [f"--env-file={variables}", f"--file={base}", "--file=-", "config", "--format=json"]
        env = {name: value for name, value in command_env().items() if name in _COMPOSE_NEEDS}
        outcome = await run(argv, env=env, stdin=read_text(file, TaskError).encode(), timeout_sec=300)
    if outcome.code != 0:
        raise TaskError(f"{file}: Compose cannot read it. Correct this:\n{outcome.tail}")
    return dict(json.loads(outcome.stdout.replace(b"$$", b"$")))


def write_project(project: Json) -> bytes:
    """The project as a file for Compose, with `$` escaped so that nothing is substituted again."""
    return json.dumps(project, ensure_ascii=False).replace("$", "$$").encode()


def _quoted(value: str) -> str:
    """`value` as a quoted string of an env file."""
    return '"' + re.sub(r'([\\"$])', r"\\\1", value).replace("\n", "\\n").replace("\r", "\\r") + '"'


def _scan_project(root: Path, allow: Collection[str]) -> set[str]:
    """The names of the variables that the project uses, in this file and in those that it pulls in.

    Each file that Compose would read from outside the task's folder needs consent.
    """
    names: set[str] = set()
    # Each file comes with the folder at which its relative paths start.
    pending = [(root, root.parent)]
    seen: set[Path] = set()

    def checked_path(file: Path, folder: Path, path: object) -> Path:
        if re.search(r"[$:~]", str(path)) or not is_inside(folder / str(path), root.parent):
            consent.require(allow, consent.HOST_PATHS, f"{file} reads {path}, which is outside its folder")
        return (folder / str(path)).resolve()

    while pending:
        file, folder = pending.pop()
        if file in seen or not file.is_file():
            continue
        seen.add(file)
        if len(seen) > MAX_FILES:
            raise UnsupportedError(f"{root}: includes more than {MAX_FILES} files. Merge some of them.")
        document = _load(file)
        names.update(name for text in _strings_in(document) for name in _VARIABLE.findall(text))
        checked_path(file, folder, ".env")
        for entry in _as_list(document.get("include")):
            entry = entry if isinstance(entry, dict) else {"path": entry}
            for path in _as_list(entry.get("env_file")):
                checked_path(file, folder, path)
            parts = [checked_path(file, folder, path) for path in _as_list(entry.get("path"))]
            project_folder = entry.get("project_directory")
            for part in parts:
                start = checked_path(file, folder, project_folder) if project_folder else parts[0].parent
                pending.append((part, start))
        for service in _mappings_in(document.get("services")):
            for entry in (*_as_list(service.get("env_file")), *_as_list(service.get("label_file"))):
                checked_path(file, folder, entry.get("path") if isinstance(entry, dict) else entry)
            if other := _as_mapping(service.get("extends")).get("file"):
                extended = checked_path(file, folder, other)
                pending.append((extended, extended.parent))
            names.update(_inherited_variables(service.get("environment")))
            names.update(_inherited_variables(_as_mapping(service.get("build")).get("args")))
    return {name for name in names if re.fullmatch(r"(?!COMPOSE_)\w+", name, re.A)}


def _load(file: Path) -> Json:
    document = read_compose(file)
    if any(isinstance(each, bytes) for each in _strings_in(document)):
        raise TaskError(f"{file}: holds a !!binary value, which cannot be checked. Write it as text.")
    return document


def _strings_in(value: Any) -> Iterator[Any]:
    """Every string and bytes value in a document, keys included."""
    if isinstance(value, str | bytes):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _as_mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _mappings_in(value: Any) -> list[Json]:
    return [_as_mapping(each) for each in _as_mapping(value).values()]


def _inherited_variables(variables: Any) -> list[str]:
    """The variables that are named without a value, and so take the host's.

    A list is returned whole: the caller drops its `NAME=value` entries, which are not names.
    """
    if isinstance(variables, dict):
        return [str(name) for name, value in variables.items() if value is None]
    return [str(entry) for entry in _as_list(variables)]
