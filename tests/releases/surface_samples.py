"""What shows only when a release is used: node ids, names to choose from, and keywords in no signature.

All of it is tried on a small project in a temporary folder. No sandbox starts, and no model is called.
"""

import asyncio
import contextlib
import io
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from surface_commands import run_command

import pytest_benchflow as bf

#: Another package, which adds the name `outside` to each entry-point group.
OUTSIDE_PACKAGE = {
    "site/outside-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: outside\nVersion: 1\n",
    "site/outside-1.dist-info/entry_points.txt": "".join(
        f"[pytest_benchflow.{group}]\noutside = outside:Outside\n"
        for group in ("sandboxes", "agents", "rewards", "adapters")
    ),
    "site/outside.py": """
import pytest_benchflow as bf

class Outside:
    name = "outside"
    capabilities = bf.Capabilities(frozenset())

    def __init__(self, settings=None): pass
    async def prompt(self, text, session): pass
    async def check(self): pass
    async def list(self, job_id=None): return []
    async def build(self, spec, log): raise bf.BuildError("This backend builds nothing.")
""",
}
TASK_FILES = {"environment/Dockerfile": "FROM scratch\n", "tests/test.sh": "", "solution/solve.sh": ""}
FILES = {
    **OUTSIDE_PACKAGE,
    **{f"tasks/{task}/{name}": text for task in ("toml", "md") for name, text in TASK_FILES.items()},
    "tasks/toml/task.toml": "",
    "tasks/toml/instruction.md": "Do it.\n",
    "tasks/md/task.md": "---\n{}\n---\nDo it.\n",
    "pytest.ini": "[pytest]\n",
    "mine.sh": "#!/bin/sh\n",
    "variants.yaml": "variants:\n  quick: {agent: claude, model: a}\n  two words: {agent: nop}\n",
    "scenes.yaml": "scenes:\n- {name: one, roles: [{name: coder, agent: nop}], turns: [{role: coder}]}\n",
    "registry.json": json.dumps(
        [{"name": "set", "version": "1.0", "tasks": [{"name": "toml", "path": "tasks/toml"}]}]
    ),
    "skill/SKILL.md": "---\nname: skill\ndescription: A skill.\n---\n",
    "skill/evals/evals.json": json.dumps(
        {
            "cases": [
                {"id": "door", "question": "?", "ground_truth": "1"},
                {"question": "?", "ground_truth": "2"},
            ]
        }
    ),
    "hosted/pyproject.toml": '[project]\nname = "hosted"\nversion = "1"\n',
}
#: The runs whose node ids are recorded, each with its arguments for pytest.
COLLECTIONS = {
    "both layouts": "tasks",
    "controls": "tasks --bench-controls --agent=claude",
    "an audit": "tasks/toml --bench-audit",
    "trials": "tasks/toml --agent=nop --bench-trials=11",
    "models": "tasks/toml --agent=claude-code --agent=codex --model=openai/gpt-5 --model=ollama/qwen:7b",
    "skill modes": (
        "tasks/md --agent=claude --model=a --bench-trials=2 "
        "--bench-skill-mode=with --bench-skill-mode=without --bench-skill-mode=self-generated"
    ),
    "users' agents": (
        "tasks/toml --agent=script:mine.sh --agent=acp:mine --agent=python:outside:Outside --agent=outside"
    ),
    "variants": "tasks/toml --bench-config=variants.yaml",
    "scenes": "tasks/toml --bench-config=scenes.yaml",
    "a dataset": "--bench-dataset=set@1.0 --bench-registry=registry.json",
    "a skill's evals": "skill --agent=claude --model=a",
    "a hosted environment": (
        "--bench-source-env=./hosted --bench-source-env-examples=2 --model=openai/gpt-5 --bench-trials=2"
    ),
}
#: Keywords and values that a config translates into its own, so that no field or annotation shows them.
TRANSLATED = [
    ("timeout", 7),
    ("agent_idle_timeout", 7),
    ("max_retries", 7),
    ("retries", 7),
    ("rerun_unscored", True),
    ("skill_mode", "with-skill"),
    ("skill_mode", "no-skill"),
    ("skill_mode", "self-gen"),
    ("prompts", "Do it."),
]


def node_ids(arguments):
    """The node ids that `pytest ARGUMENTS` collects."""
    words = ["--collect-only", "-q", "-pno:cacheprovider", "-pno:asyncio", *arguments.split()]
    with contextlib.redirect_stdout(io.StringIO()) as listing:
        pytest.main(words)
    ids = re.findall(r"^\S+::\S+$", listing.getvalue(), re.MULTILINE)
    # A hosted environment's folder ends in a hash of the temporary folder's path.
    return [re.sub(r"-[0-9a-f]{6}/", "-HASH/", each) for each in ids]


def choices_in(message):
    """The names that a message about an unknown name offers."""
    offered = re.search(r"Choose from: (.+)\.$", message, re.MULTILINE)
    return offered[1].split(", ") if offered else []


def agent_names():
    """Each name and alias that `pytest-benchflow agents` shows."""
    rows = run_command("agents").partition("\n\n")[0].splitlines()[1:]
    names = [row.split()[0] for row in rows]
    details = "".join(run_command("agents", name) for name in names)
    aliases = re.findall(r"^aliases +(.+)$", details, re.MULTILINE)
    return names + [alias for row in aliases for alias in row.split(", ") if alias != "none"]


def run_nop(*arguments, **settings):
    return asyncio.run(bf.run("nop", *arguments, task_path="tasks/toml", **settings))


def name_surface():
    """The built-in names of each kind. `outside` is among them while its entry-point group keeps its name."""
    return {
        "names of agents": agent_names(),
        "names of backends": choices_in(run_command("doctor", "--sandbox=unknown")),
        "names of adapters": choices_in(run_command("convert", "unknown")),
        "names of reward functions": choices_in(run_nop(sandbox="outside", rubric="unknown").error or ""),
    }


def flatten(settings, prefix=""):
    """Each value of nested settings, as `a.b=VALUE`."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={value!r}"


def translation_lines(config_class, **required):
    """What each of `TRANSLATED` that the class takes does to its fields."""
    defaults = set(flatten(config_class(**required).model_dump()))
    lines = []
    for keyword, value in TRANSLATED:
        with contextlib.suppress(bf.BenchError):
            settings = flatten(config_class(**required, **{keyword: value}).model_dump())
            lines += [f"{keyword}={value!r} sets {each}" for each in settings if each not in defaults]
    return lines


def run_lines():
    """The ways in which `run` takes the backend. An unknown one starts nothing, and is in the result."""
    lines = []
    for label, arguments, settings in [
        ("env=", (), {"env": "unknown"}),
        ("the second argument", ("unknown",), {}),
    ]:
        with contextlib.suppress(bf.BenchError, TypeError):
            if run_nop(*arguments, **settings).sandbox == "unknown":
                lines.append(f"{label} names the backend")
    return lines


@contextlib.contextmanager
def sample_project():
    """Work in a new folder that holds `FILES`, with its own cache and the package `outside` installed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, text in FILES.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        with (
            mock.patch.dict(os.environ, PYTEST_BENCHFLOW_CACHE=f"{folder}/cache"),
            mock.patch.object(sys, "path", [f"{folder}/site", *sys.path]),
        ):
            yield


def sample_surface():
    with sample_project():
        return {
            **{f"node ids of {label}": node_ids(arguments) for label, arguments in COLLECTIONS.items()},
            **name_surface(),
            "keywords of RolloutConfig": translation_lines(bf.RolloutConfig, task_path="task"),
            "keywords of EvaluationConfig": translation_lines(bf.EvaluationConfig),
            "keywords of run": run_lines(),
        }
