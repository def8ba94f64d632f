"""`init`, `check`, `import` and `export`, through the command."""

import io
import json
import pickle
import re
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from pytest_benchflow.cli.main import main
from pytest_benchflow.core.errors import ConfigError, TaskError
from pytest_benchflow.sandbox.shim.folders import folder_to_records
from pytest_benchflow.tasks.convert import differences
from pytest_benchflow.tasks.detect import find_tasks
from pytest_benchflow.tasks.digest import tree_digest
from pytest_benchflow.tasks.document import drop_canary
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.write import write_task
from tests.support.folders import md_task, toml_task

EXAMPLES = Path(__file__).parents[2] / "example_tasks"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main([str(word) for word in words])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("layout", ["md", "toml"])
def test_init_writes_a_clean_task_and_overwrites_nothing(command, tmp_path, layout):
    assert command("init", "Моя задача", "--format", layout)[0] == 0
    assert command("check", "--strict") == (0, "1 of 1 tasks passed.\n")
    before = tree_digest(tmp_path)
    status, output = command("init", "Моя задача")
    assert (status, tree_digest(tmp_path)) == (2, before) and "already exists" in output


def test_init_gives_each_folder_a_name_of_its_own(command):
    folders = ("задача", "日本", "_a b", "plain-name")
    assert [command("init", folder)[0] for folder in folders] == [0] * 4
    names = [load_task(folder).name for folder in folders]
    assert len(set(names)) == 4 and names[-1].endswith("plain-name")
    assert command("check", "--strict")[0] == 0


def test_the_examples_are_clean(command):
    assert command("check", EXAMPLES)[0] == 0


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"task.toml": "[agent]\ntimeout = 1"}, r"task.toml:2: warning: agent.timeout: "),
        ({"task.toml": "[agent]\ntimeout_sec = -1"}, r"task.toml:2: error: agent.timeout_sec: "),
        ({"task.toml": "[environment]\nos = 'windows'"}, r"task.toml:2: unsupported: "),
        ({"task.toml": "artifacts = ['/']"}, r"task.toml:1: error: artifacts: / is never"),
        ({"task.toml": "[verifier]\nservice = 'db'"}, r"task.toml:1: error: verifier: names the service db"),
        (
            {"task.toml": "artifacts = ['/tests/a']\n[verifier]\nenvironment_mode = 'separate'"},
            r"task.toml:1: warning: artifacts: /tests/a is the verifier's",
        ),
        ({"task.toml": "[reward]\nmethod = 'meen'"}, r"task.toml: error: .*'meen'"),
        (
            {"task.toml": "[verifier]\ntype = 'llm-judge'", "tests/rubric.toml": "[[criterion]"},
            r"tests/rubric.toml:1: error: is not valid TOML",
        ),
        ({"tests/test.sh": None}, r"tests/test.sh: error: is missing"),
        ({"tests/test.sh": b"#!/bin/bash\r\necho 1 > reward.txt\r\n"}, r"tests/test.sh:1: warning: has CRLF"),
        ({"solution/solve.sh": b"\xef\xbb\xbftrue\n"}, r"solution/solve.sh:1: warning: has CRLF"),
        ({"tests/test.sh": "exit 0"}, r"tests/test.sh: warning: never mentions a reward"),
        ({"tests/.harborignore": "*.sh"}, r"tests/test.sh: error: is left out"),
        (
            {"environment/Dockerfile": "FROM a\nRUN <<E\nE \n"},
            r"environment/Dockerfile:2: error: has a heredoc",
        ),
        ({"environment/Dockerfile": None}, r"environment/Dockerfile: error: is missing"),
        (
            {"environment/Dockerfile": "FROM a\nRUN <<E\nCOPY x y\nE\nCOPY \\\n z /"},
            r"environment/Dockerfile:5: error: z ",
        ),
        (
            {"environment/Dockerfile": "FROM a\nCOPY ../tests /"},
            r"environment/Dockerfile:2: error: .*--context-root",
        ),
        (
            {"environment/answer": "#!/bin/bash\ntrue\n"},
            r"environment/answer: warning: is a copy of the solution",
        ),
        (
            {"task.md": "---\nsandbox: {cpus: 2}\n---\nDo it."},
            r"task.toml: warning: differs .* in environment",
        ),
        pytest.param(
            {"solution/solve.sh": "touch ran\nfi\n"},
            r"solution/solve.sh:2: error: bash cannot parse",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs a recent bash"),
        ),
    ],
)
def test_check_finds_one_problem_and_passes_the_other_task(command, tmp_path, files, expected):
    toml_task(tmp_path / "bad", files=files)
    toml_task(tmp_path / "good")
    status, output = command("check", "--quiet", "bad", "good")
    problem, summary = output.splitlines()
    assert status == 1 and re.match(f"bad/{expected}", problem) and summary.startswith("1 of 2 ")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("link", "target", "files", "refused"),
    [
        ("tests/data", "../instruction.md", {}, True),
        ("tests/data", "../../other/tests/test.sh", {}, True),
        ("solution/data", "../tests", {}, True),
        ("tests/data", "test.sh", {}, False),
        ("tests/data", "../instruction.md", {"tests/.harborignore": "data"}, False),
    ],
)
def test_check_refuses_the_links_that_an_upload_does(command, tmp_path, link, target, files, refused):
    toml_task(tmp_path / "other")
    task = load_task(toml_task(tmp_path / "t", files=files))
    (task.path / link).symlink_to(target)
    status, output = command("check", "--quiet", "t")
    assert (status, f"t/{link}: error: is a link out of" in output) == (refused, refused)
    with pytest.raises(TaskError, match="is a link to") if refused else nullcontext():
        folder = (task.path / link).parent
        folder_to_records(folder, io.BytesIO(), adjust=lambda record: record, ignore=task.ignores)


def test_check_looks_for_sources_where_the_build_does(command, tmp_path):
    compose = "services:\n  main:\n    ports: !reset []\n"
    files = {"Dockerfile": "FROM a\nCOPY shared /\nCOPY own /", "own": "", "docker-compose.yaml": compose}
    files = {f"environment/{name}": text for name, text in files.items()}
    files["tests/Dockerfile"] = "FROM a\nCOPY test.sh /tests/"
    toml_task(tmp_path / "t", "verifier.environment_mode = 'separate'", files)
    (tmp_path / "shared").touch()
    for options, missing in (((), "2: error: shared"), (("--context-root=.",), "3: error: own")):
        problem, _ = command("check", "--quiet", *options, "t")[1].splitlines()
        assert problem.startswith(f"t/environment/Dockerfile:{missing} is not in")


def test_check_places_each_error_in_its_file_whatever_the_path_holds(command, tmp_path):
    toml_task(tmp_path / "a: b", "[agent]\ntimeout_sec = -1\n[verifier]\ntimeout_sec = -1")
    rubric = "[[criterion]]\nweight = 1\n[[criterion]]\nweight = 1"
    toml_task(tmp_path / "judged", "verifier.type = 'llm-judge'", {"tests/rubric.toml": rubric})
    problems = json.loads(command("check", "--quiet", "--json")[1])
    assert [(each["path"], each["line"], each["message"].partition(":")[0]) for each in problems] == [
        ("a: b/task.toml", 2, "agent.timeout_sec"),
        ("a: b/task.toml", 4, "verifier.timeout_sec"),
        ("judged/tests/rubric.toml", None, "criterion.0.description"),
        ("judged/tests/rubric.toml", None, "criterion.1.description"),
    ]


def test_a_failed_conversion_names_its_task_once(command, tmp_path):
    toml_task(tmp_path / "tasks/a:b", "agent.timeout_sec = -1")
    toml_task(tmp_path / "tasks/taken")
    (tmp_path / "out/taken/file").mkdir(parents=True)
    broken, taken = command("export", "tasks", "out")[1].splitlines()
    assert broken.startswith(f"error: {tmp_path}/tasks/a:b/task.toml:1: agent.timeout_sec: ")
    assert taken.startswith(f"error: {tmp_path}/out/taken: already exists.")
    assert command("export", "tasks/taken", "out")[1].startswith(f"error: tasks/taken: {tmp_path}/out: ")


def test_an_error_in_a_task_survives_pickling(tmp_path):
    with pytest.raises(TaskError) as caught:
        load_task(toml_task(tmp_path / "t", "agent.timeout_sec = -1"))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.kind, copy.problems) == (str(caught.value), "task", caught.value.problems)


def test_notes_fail_only_a_strict_check(command, tmp_path):
    toml_task(tmp_path / "t", "agent.timeout_sec = 1\nenvironment.memory = '1G'")
    status, output = command("check", "--json")
    assert (status, [(each["level"], each["line"]) for each in json.loads(output)]) == (0, [("note", 2)])
    assert (command("check", "--strict")[0], command("check", "nowhere")[0]) == (1, 2)


@pytest.mark.parametrize("example", find_tasks(EXAMPLES), ids=lambda path: path.name)
def test_examples_round_trip(command, tmp_path, example):
    assert command("export", example, "out")[0] == 0
    assert load_task("out").manifest.name == "task.toml"
    assert command("import", "out", "--remove-legacy")[0] == 0
    assert load_task("out").manifest.name == "task.md"
    assert differences(load_task(example), load_task("out")) == []


def test_import_keeps_comments_canaries_and_keys_that_it_does_not_know(command, tmp_path):
    text = (
        "# canary 1\nfuture = 1\n[task]\nname = 'bad name'  # why\n[metadata]\nurl = 'a#b'\nday = 2024-01-02"
    )
    task = load_task(
        toml_task(tmp_path / "t", text, {"instruction.md": "<!-- canary 2 -->\nA\n## prompt\n\\## prompt"})
    )
    assert command("import", "t", "--remove-legacy")[0] == 0
    written = (tmp_path / "t/task.md").read_text()
    assert re.findall(r"^# .*|<!--.*", written, re.MULTILINE) == ["# canary 1", "# why", "<!-- canary 2 -->"]
    assert "future: 1" in written and differences(task, load_task("t")) == []
    assert not (tmp_path / "t/task.toml").exists() and not (tmp_path / "t/instruction.md").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.md": "# My notes"}, "already exists"),
        ({"verifier/test.sh": "another verifier"}, "converting would change"),
        ({"task.toml": "metadata.at = 12:00:00"}, "cannot be written as YAML"),
    ],
)
def test_a_failed_import_loses_nothing(command, tmp_path, files, message):
    before = tree_digest(toml_task(tmp_path / "bad", files=files))
    toml_task(tmp_path / "good")
    status, output = command("import", ".", "--remove-legacy")
    assert (status, tree_digest(tmp_path / "bad")) == (1, before) and message in output
    assert (tmp_path / "good/task.md").exists()


def test_export_reports_what_harbor_will_not_honour(command, tmp_path):
    text = "agents: {roles: {a: {agent: claude}}}\nscenes: [{}]\nsandbox: {setup_commands: [{command: make}]}"
    files = {"tests/test.sh": None, "verifier/test.sh": "#!/bin/sh\n/verifier/run\n", ".env": "KEY=1"}
    md_task(tmp_path / "set/t", text, "Go.\n## role:a\nYou.", files)
    status, report = command("export", "set", "--report-only")
    assert status == 0 and not (tmp_path / "out").exists()
    assert [line.split(":")[0].strip() for line in report.splitlines()[1:]] == [
        "environment.setup_commands",
        "agents, scenes",
        "/verifier",
    ]
    assert command("export", "set", "--output=out")[0] == 0
    assert (tmp_path / "out/t/tests/test.sh").read_text().splitlines()[
        1
    ] == "[ -e /verifier ] || ln -s /tests /verifier"
    assert load_task("out/t").role_prompts == {"a": "You."} and not (tmp_path / "out/t/.env").exists()
    assert [command("export", "set/t", folder)[0] for folder in ("out/t", "set/t/inner")] == [1, 1]


def test_write_task_leaves_nothing_when_it_fails(tmp_path):
    for values, files in (({"agent": {"timeout_sec": -1}}, {}), ({}, {"../escape": "x"})):
        with pytest.raises(TaskError):
            write_task(tmp_path / "t", values, "Go.", files)
    assert list(tmp_path.iterdir()) == []


def test_write_task_refuses_an_unknown_layout(tmp_path):
    with pytest.raises(ConfigError, match=r"'yaml' is not a task layout. Give one of: md, toml"):
        write_task(tmp_path / "t", {}, "Go.", layout="yaml")
    assert list(tmp_path.iterdir()) == []


PIECES = st.sampled_from(
    [
        "---",
        "## prompt",
        "## role:a",
        "\\",
        "\n",
        " ",
        "\t",
        "```",
        "'",
        '"',
        "#",
        ": ",
        "\x85",
        "\u2028",
        "é李",
        "no",
        "1e3",
    ]
)
TEXT = st.lists(PIECES, max_size=8).map("".join)


@settings(
    derandomize=True, deadline=None, max_examples=150, database=None, suppress_health_check=list(HealthCheck)
)
@given(text=TEXT, value=TEXT, layout=st.sampled_from(["md", "toml"]))
def test_any_text_survives_writing(tmp_path, text, value, layout):
    shutil.rmtree(tmp_path / "t", ignore_errors=True)
    task = write_task(
        tmp_path / "t", {"source": value, "metadata": {value: [value]}}, f"{text}x{text}", layout=layout
    )
    assert (task.instruction, task.source, task.metadata) == (
        drop_canary(f"{text}x{text}"),
        value,
        {value: [value]},
    )
