"""The adapter for ProgramBench: rebuild a program from its binary and documentation, to pass hidden tests."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import BaseModel, Field

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_yaml
from pytest_benchflow.sources.adapters.protocol import Conversion
from pytest_benchflow.sources.reading import read_model

_ARCHIVES = "https://huggingface.co/datasets/programbench/ProgramBench-Tests/resolve/main"
_IMAGE = "programbench/{name}:task_cleanroom_v6"
#: Where the tasks are, below each kind of source: the package, a checkout, a venv, or their own folder.
_TASK_LOCATIONS = (
    "data/tasks",
    "src/programbench/data/tasks",
    "lib/*/site-packages/programbench/data/tasks",
    "",
)
_INSTRUCTION = """`/workspace` holds a compiled program, `./executable`, and its documentation. Write a \
program from scratch that behaves exactly as it does.

Learn about the program only by running it and by reading that documentation. Do not decompile it, wrap \
it, copy it or look for its source code.

Leave your source code in `/workspace`, with a script `compile.sh` that builds `./executable` there. The \
script runs without a network, in a fresh copy of this environment that lacks the original program. Hidden \
tests then run what it built, and your score is the share that pass."""
_TEST = '#!/bin/bash\nexec python3 -I "$(dirname "$0")/grade.py"\n'


class _Ignored(BaseModel):
    name: str


class _TestBranch(BaseModel):
    ignored: bool = False
    tests: list[str] = []
    ignored_tests: list[_Ignored] | None = None


class _Tests(BaseModel):
    """A task's `tests.json`."""

    branches: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], _TestBranch]


def convert(source: Path | None, image: str = _IMAGE, archives: str = "") -> Iterator[Conversion]:
    """Convert ProgramBench's tasks.

    `source` is the package's folder, a checkout or a venv. Without one, the installed package is used.
    """
    if source is None and (spec := find_spec("programbench")) and spec.origin:
        source = Path(spec.origin).parent
    files = _find_task_files(source) if source else []
    if not files:
        raise ConfigError(
            "ProgramBench's tasks were not found. Run `pip install programbench` in a venv, and name that."
        )
    for file in files:
        try:
            yield _convert_task(file.parent, image, archives)
        except ConfigError as error:
            yield Conversion(file.parent.name, problem=str(error))


def _find_task_files(source: Path) -> list[Path]:
    """The `task.yaml` files in the first of `_TASK_LOCATIONS` that has any."""
    for location in _TASK_LOCATIONS:
        if files := sorted(source.glob(f"{location}/*/task.yaml".lstrip("/"))):
            return files
    return []


def _convert_task(folder: Path, image: str, archives: str) -> Conversion:
    about = read_yaml(folder / "task.yaml")
    expected = _counted_tests(folder / "tests.json")
    # ProgramBench's images have `_1776_` in their names where its tasks have `__`.
    image = image.replace("{name}", folder.name.replace("__", "_1776_").lower())
    hashes = about.get("eval_clean_hashes") or []
    files: dict[str, str | bytes | Path] = {
        "environment/Dockerfile": f"FROM {image}\nWORKDIR /workspace\n",
        "verifier/test.sh": _TEST,
        "verifier/grade.py": Path(__file__).with_name("programbench_grade.py"),
        "verifier/expected.json": json.dumps({"hashes": hashes, "branches": expected}, default=str),
    }
    verifier_dockerfile = [
        f"FROM {image}",
        "USER root",
        "RUN rm -rf /workspace",
        "WORKDIR /workspace",
        "COPY . /verifier",
    ]
    unverified = [
        "There is no reference solution, so nothing shows that the tests can be passed.",
        "The image was not pulled or built.",
        "Failed tests are not run again, as in ProgramBench, and scores were not compared with theirs.",
    ]
    if not hashes:
        unverified.append(
            "No hash of the original program is listed, so a renamed copy of it is not removed."
        )
    if not archives:
        unverified.append(
            "The test archives were not fetched. The verifier's image fetches them as it builds."
        )
    for branch in expected:
        name = f"{branch}.tar.gz"
        if not archives:
            verifier_dockerfile.append(
                f"ADD {_ARCHIVES}/{quote(folder.name)}/tests/{name} /verifier/archives/{name}"
            )
        elif (archive := Path(archives, folder.name, "tests", name)).is_file():
            files[f"verifier/archives/{name}"] = archive
        else:
            raise ConfigError(f"{archive}: is missing. Fetch it with `programbench blob sync`.")
    files["verifier/Dockerfile"] = "\n".join([*verifier_dockerfile, ""])
    facts = {key: str(about[key]) for key in ("difficulty", "language") if about.get(key)}
    settings: dict[str, Any] = {
        "metadata": {**facts, "category": "programming", "tags": ["programbench"]},
        "artifacts": ["/workspace"],
        "agent": {"timeout_sec": 6 * 3600},
        "environment": {"network_mode": "no-network", "build_timeout_sec": 3600},
        "verifier": {
            "timeout_sec": 1200 + 3600 * len(expected),
            "environment_mode": "separate",
            "environment": {"network_mode": "public", "build_timeout_sec": 3600},
        },
    }
    return Conversion(folder.name, settings, _INSTRUCTION, files, unverified)


def _counted_tests(file: Path) -> dict[str, list[str]]:
    """The tests that count, by branch."""
    expected = {}
    for name, branch in read_model(_Tests, file).branches.items():
        ignored = {test.name for test in branch.ignored_tests or ()}
        tests = [test for test in branch.tests if test not in ignored]
        if tests and not branch.ignored:
            expected[name] = list(dict.fromkeys(tests))
    if not expected:
        raise ConfigError(f"{file}: lists no test that counts.")
    return expected
