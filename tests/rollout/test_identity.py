"""What counts as an input of a rollout, on which side, and what does not count."""

import shutil
import sys

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.identity import input_changes, without_ports
from pytest_benchflow.rollout.identity import identity_of, input_paths
from tests.support.tasks import write_task

SKILL = "---\nname: notes\ndescription: How to work.\n---\nBe brief.\n"
AGENT = """import helper
PROMPT = "prompt.md"
LOG = "calls.txt"
class Mine:
    async def prompt(self, text, session):
        from deep import more
        (HERE / "kit" / "system.txt").read_text(), (HERE / "kit").glob("*.j2"), open("config.json")
        (HERE / "notes.txt").write_text(text), open(DIARY, "a")
DIARY = "diary.txt"
"""
FILES = {
    "skills/notes/SKILL.md": SKILL,
    "skills/notes/run.py": "",
    "agent/mine.py": AGENT,
    "agent/helper.py": "",
    "agent/deep/__init__.py": "",
    "agent/deep/more.py": "",
    "agent/unused.py": "",
    "agent/prompt.md": "Work.",
    **{f"agent/{name}": "" for name in ("calls.txt", "notes.txt", "diary.txt", "config.json", "other.txt")},
    **{f"agent/kit/{name}": "" for name in ("system.txt", "a.j2")},
    "task/environment/__pycache__/lone.cpython-311.pyc": "",
    "task/environment/__pycache__/tool.cpython-311.pyc": "",
    "task/environment/tool.py": "",
    "agent.sh": "true",
    "agent.toml": 'name = "t"\ncommand = "run"\n[install]\nfiles = "kit"\n',
    "kit/run": "",
    "rubric.toml": '[[criterion]]\ndescription = "Good."\n',
    "score.py": "def mine(folder): return 1\n",
}


@pytest.fixture
def changes(tmp_path, monkeypatch):
    """The changes between a project, and a copy in another place with edits and other settings."""

    def identity(root, settings):
        monkeypatch.syspath_prepend(root / "agent")
        sys.modules.pop("helper", None)
        filled = {k: v.format(root=root) if isinstance(v, str) else v for k, v in settings.items()}
        config = bf.RolloutConfig(task_path=root / "task", **{"agent": "claude", **filled})
        return identity_of(config, bf.load_task(config.task_path))

    def changes(edits=None, now=None, **settings):
        first, second = tmp_path / "first", tmp_path / "moved here"
        write_task(first / "task", files={"shared/data": "1"})
        (first / "task/environment/link").symlink_to("../shared/data")
        for name, text in FILES.items():
            (first / name).parent.mkdir(parents=True, exist_ok=True)
            (first / name).write_text(text)
        shutil.copytree(first, second, symlinks=True)
        for name, text in (edits or {}).items():
            with (second / name).open("a") as file:
                file.write(text)
        before, after = identity(first, settings), identity(second, settings | (now or {}))
        return [f"{change.part}: {change.name}" for change in input_changes(before, after)]

    yield changes
    sys.modules.pop("helper", None)


PYTHON = {"agent": "python:{root}/agent/mine.py:Mine"}
SKILLS = {"skills_dir": "{root}/skills"}
UNUSUAL = "task.environment/ modes and bytecode"
COMMENT = "\n# more\n"


@pytest.mark.parametrize(
    ("file", "text", "settings", "expected"),
    [
        ("task/instruction.md", "More.", {}, "agent: task.instruction"),
        ("task/environment/Dockerfile", COMMENT, {}, "agent: task.environment/"),
        ("task/shared/data", "2", {}, "agent: task.environment/"),
        ("task/task.toml", "[agent]\ntimeout_sec = 5", {}, "agent: task.agent.timeout_sec"),
        ("task/task.toml", "[environment]\nenv = {A = 'b'}", {}, "agent: task.environment.env"),
        ("task/task.toml", "[verifier]\ntimeout_sec = 5", {}, "grading: task.verifier.timeout_sec"),
        ("task/task.toml", "# Mine.\n[metadata]\ntags = ['a']", {}, None),
        ("task/NOTES.md", "Mine.", {}, None),
        ("task/tests/test.sh", COMMENT, {}, "grading: task.tests/"),
        ("task/tests/test.sh", COMMENT, {"user": bf.PassthroughUser()}, "agent: task.tests/"),
        ("task/tests/test.sh", COMMENT, {"agent": "mutant:1"}, "agent: task.tests/"),
        ("task/solution/solve.sh", COMMENT, {}, None),
        ("task/solution/solve.sh", COMMENT, {"agent": "oracle"}, "agent: task.solution/"),
        ("task/solution/solve.sh", COMMENT, {"user": print, "oracle_access": True}, "agent: task.solution/"),
        ("skills/notes/SKILL.md", "More.", SKILLS, "agent: skill notes"),
        ("skills/notes/run.py", COMMENT, SKILLS, "agent: skill notes"),
        ("skills/notes/SKILL.md", "More.", SKILLS | {"skill_mode": "without"}, None),
        ("skills/notes/SKILL.md", "More.", SKILLS | {"agent": "nop"}, None),
        ("agent/mine.py", COMMENT, PYTHON, "agent: agent"),
        ("agent/helper.py", COMMENT, PYTHON, "agent: agent"),
        ("agent/deep/more.py", COMMENT, PYTHON, "agent: agent"),
        ("agent/prompt.md", "More.", PYTHON, "agent: agent"),
        *(
            (f"agent/{name}", "1", PYTHON, "agent: agent")
            for name in ("kit/system.txt", "kit/a.j2", "config.json")
        ),
        *((f"agent/{name}.txt", "1", PYTHON, None) for name in ("calls", "notes", "diary", "other")),
        ("task/environment/__pycache__/lone.cpython-311.pyc", "1", {}, f"agent: {UNUSUAL}"),
        ("task/environment/__pycache__/tool.cpython-311.pyc", "1", {}, None),
        ("agent/unused.py", COMMENT, PYTHON, None),
        ("agent.sh", COMMENT, {"agent": "script:{root}/agent.sh"}, "agent: agent"),
        ("kit/run", COMMENT, {"agent": "{root}/agent.toml"}, "agent: agent"),
        ("agent.sh", COMMENT, {"agent": "{root}/agent.toml"}, None),
        ("rubric.toml", COMMENT, {"rubric": "{root}/rubric.toml"}, "grading: rubric"),
        ("score.py", COMMENT, {"rubric": "{root}/score.py:mine"}, "grading: rubric"),
        ("rubric.toml", COMMENT, {"rubric": "{root}/score.py:mine", "context_root": "{root}"}, None),
    ],
)
def test_a_file_counts_by_its_content_and_never_by_its_place(changes, file, text, settings, expected):
    assert changes({file: text}, **settings) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"base_url": "http://127.0.0.1:1/v1"}, {"base_url": "http://node17:2/v1/"}, None),
        (
            {"base_url": "https://a.example.com/v1"},
            {"base_url": "https://b.example.com/v1"},
            "agent: base_url",
        ),
        (
            {"agent_env": {"API_KEY": "a", "MCP_PORT": "1"}},
            {"agent_env": {"API_KEY": "b", "MCP_PORT": "2"}},
            None,
        ),
        ({"agent_env": {"URL": "http://10.0.0.1:1/a"}}, {"agent_env": {"URL": "http://10.0.0.2:2/a"}}, None),
        ({"agent_env": {"MODE": "a"}}, {"agent_env": {"MODE": "b"}}, "agent: agent_env.MODE"),
        ({"sampling": {"temperature": 1}}, {"sampling": {"temperature": 1.0}}, None),
        ({"sampling": {"temperature": 1}}, {"sampling": {"temperature": 0}}, "agent: sampling.temperature"),
        ({}, {"oracle_access": True}, "agent: oracle_access"),
        ({}, {"agent_version": "0.0.1"}, "agent: agent_version"),
        ({}, {"timeout_multiplier": 1}, None),
        ({}, {"threshold": 0.5}, "grading: threshold"),
        ({}, {"agent": "claude-code", "variant": "v", "keep": True, "trial": 2}, None),
        ({"agent": "nop"}, {"effort": "low"}, None),
    ],
)
def test_a_setting_counts_by_its_value(changes, before, after, expected):
    assert changes(now=after, **before) == ([expected] if expected else [])


def test_no_secret_is_in_an_identity(make_task, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    task = make_task(toml='[verifier.env]\nA = "hunter2hunter2"')
    config = bf.RolloutConfig(
        task_path=task,
        agent="claude",
        base_url="https://me:hunter2hunter2@example.com",
        prompts=["Log in with hunter2hunter2"],
        extra_body={"note": "hunter2hunter2", "api_key": "hunter3", "seed": 7},
    )
    identity = identity_of(config, bf.load_task(task))
    assert "hunter" not in identity.model_dump_json()
    assert identity.agent["extra_body.seed"] == 7
    monkeypatch.delenv("MY_TOKEN")
    assert input_changes(identity, identity_of(config, bf.load_task(task))) == []


def test_the_files_of_a_runs_own_inputs_are_known(changes, tmp_path):
    changes(**PYTHON)
    root = tmp_path / "moved here"
    config = bf.RolloutConfig(
        task_path=root, agent=PYTHON["agent"].format(root=root), skills_dir=root / "skills"
    )
    names = {path.relative_to(root).as_posix() for path in input_paths(config)}
    code = {"mine.py", "helper.py", "deep/__init__.py", "deep/more.py"}
    read = {"prompt.md", "config.json", "kit/system.txt", "kit/a.j2"}
    assert names == {"skills", *(f"agent/{name}" for name in code | read)}


def test_a_files_mode_an_options_file_and_a_hooks_file_count(make_task, tmp_path):
    task, seed, marker = make_task(files={"environment/data": ""}), tmp_path / "seed.sh", tmp_path / "done"

    def identity():
        def hook(sandbox):
            marker.write_text(seed.read_text())

        options = {"prompt_file": str(seed), "log": str(marker)}
        config = bf.RolloutConfig(
            task_path=task, agent="claude", agent_options=options, pre_agent_hooks=[hook]
        )
        return identity_of(config, bf.load_task(task))

    seed.write_text("one")
    before = identity()
    marker.write_text("")
    assert input_changes(before, identity()) == []
    seed.write_text("two")
    (task / "environment/data").chmod(0o600)
    names = [change.name for change in input_changes(before, identity())]
    assert names == ["agent_options.prompt_file", "pre_agent_hooks", UNUSUAL]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("see http://[::1]:80/x", "see http://private/x"),
        ("HTTPS://u:p@API.Example.com:8443/V1", "https://api.example.com/V1"),
        ("http://vllm.ns.svc.cluster.local:8000", "http://private"),
        ("http://8.8.8.8:1", "http://8.8.8.8"),
    ],
)
def test_an_address_loses_its_port_and_a_private_host(url, expected):
    assert without_ports(url) == expected
