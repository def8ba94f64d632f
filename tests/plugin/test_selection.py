"""Names that match no task, and which tasks count as changed."""

import shutil
from xml.etree import ElementTree

import pytest

import pytest_benchflow as bf
from pytest_benchflow.jobs.selection import select_tasks, unmatched_names
from pytest_benchflow.tasks.detect import find_tasks
from tests.support.engines import write_files
from tests.support.suite import commit_all, git
from tests.support.tasks import write_task


@pytest.mark.parametrize("how", ["--collect-only", "-n0", "-n1"])
def test_a_name_that_matches_nothing_is_shown_with_the_nearest_and_the_run_goes_on(suite, how):
    for name in ("first", "task-two", "third"):
        suite.task(name, solve=None)
    suite.write("list.txt", "first\ntaks-two\n")
    suite.write("run.yaml", "select: list.txt\nexclude_tasks: [Third]\n")
    result = suite.run("--bench-config=run.yaml", how, "--junitxml=out.xml", "-Werror::UserWarning")
    assert result.ret == 0
    ending = "\n".join(result.outlines[-8:])
    assert "list.txt: no task among the 3 found matches 'taks-two' (did you mean 'task-two'?)." in ending
    assert "--bench-exclude-task: no task among the 3 found matches 'Third' (did you mean 'third'?)" in ending
    assert len(ElementTree.parse(suite.path / "out.xml").findall(".//*[@name='selection_warning']")) == 2


def test_a_slip_stands_out_in_a_list_for_a_larger_suite_and_is_named_in_a_refusal(tmp_path):
    folders = [tmp_path / name for name in ("alpha", "omega")]
    file = (
        write_files(tmp_path, {"list": "\n".join([*map(str, range(50)), "alpha", "tasks\\omgea"])}) / "list"
    )
    (note,) = unmatched_names(folders, bf.EvaluationConfig(select=file))
    assert "matches 'tasks\\\\omgea' (did you mean 'omega'?), '0', " in note and note.endswith("and 31 more.")
    with pytest.raises(bf.ConfigError, match=r"'alhpa' \(did you mean 'alpha'"):
        select_tasks(folders, bf.EvaluationConfig(include_tasks=["alhpa"]))
    assert not unmatched_names(folders, bf.EvaluationConfig(include_tasks=["alpha"], shard="2/2"))


async def test_an_evaluation_warns_of_such_a_name(tmp_path):
    write_task(tmp_path / "tasks/first", solve=None)
    config = bf.EvaluationConfig(include_tasks=["first", "frist"])
    with pytest.warns(UserWarning, match="'frist'"):
        await bf.Evaluation(tmp_path / "tasks", tmp_path / "jobs", config).run()


@pytest.fixture(scope="module")
def committed(tmp_path_factory):
    root = tmp_path_factory.mktemp("committed")
    files = {"README.md": "Read me.", "solutions/wrong/solve.sh": "true", "environment/big": bytes(2**21)}
    write_task(root / "tasks/a", files=files | {"tests/lib.sh": "x=1"})
    write_task(root / "tasks/links", instruction="Other.")
    (root / "tasks/links/tests/lib.sh").symlink_to("../../a/tests/lib.sh")
    write_task(root / "tasks/copies", dockerfile="COPY shared/*.sh shared/data /app/")
    shared = {"shared/x.sh": "", "shared/y.sh": "", "shared/data/one": "", "shared/unused.txt": ""}
    inputs = {"skills/s/SKILL.md": "---\nname: s\ndescription: d\n---\n", "agent.sh": "true", "run.yaml": ""}
    write_files(root, shared | inputs | {".gitignore": "*.log\n", ".dockerignore": "**/*.tmp\n"})
    commit_all(root)
    return root


ALL = ["a", "copies", "links"]
CONTEXT = {"context_root": "."}
SCRIPT = {"agents": "script:agent.sh", "skills_dir": "skills"}
#: What is done to the checkout, the run's settings, and the tasks that it then selects.
CHANGES = {
    "readme": ({"tasks/a/README.md": "New."}, {}, []),
    "comment and tags": ({"tasks/a/task.toml": '# Note\n[metadata]\ntags = ["x"]\n'}, {}, []),
    "ignored file": ({"tasks/a/environment/x.log": "", "tasks/a/README.md": ""}, {}, []),
    "limit": ({"tasks/a/task.toml": "[agent]\ntimeout_sec = 5\n"}, {}, ["a"]),
    "broken manifest": ({"tasks/a/task.toml": "[agent"}, {}, ["a"]),
    "large file": ({"tasks/a/environment/big": bytes(2**21 - 1) + b"x"}, {}, ["a"]),
    "behind a link": ({"tasks/a/tests/lib.sh": "x=2"}, {}, ["a", "links"]),
    "removed behind a link": ({"tasks/a/tests/lib.sh": None}, {}, ["a", "links"]),
    "stored solution": ({"tasks/a/solutions/wrong/solve.sh": "false"}, {}, ["a"]),
    "solution": ({"tasks/a/solution/solve.sh": "false"}, {}, ["a"]),
    "solution that does not run": ({"tasks/a/solution/solve.sh": "false"}, SCRIPT, []),
    "copied file": ({"shared/data/two": ""}, CONTEXT, ["copies"]),
    "removed copied file": ({"shared/y.sh": None}, CONTEXT, ["copies"]),
    "files that no build sees": ({"shared/unused.txt": "x", "shared/data/x.tmp": ""}, CONTEXT, []),
    "dockerignore": ({".dockerignore": "shared/y.sh\n"}, CONTEXT, ["copies"]),
    "skill": ({"skills/s/notes.md": ""}, SCRIPT, ALL),
    "agent": ({"agent.sh": "false"}, SCRIPT, ALL),
    "another run's inputs": ({"agent.sh": "false", "skills/s/notes.md": ""}, {}, []),
    "run file": ({"run.yaml": "trials: 2"}, {}, ALL),
    "recording": ({"skills/copies__x.jsonl": ""}, {"replay": "skills"}, ["copies"]),
}


@pytest.fixture
def checkout(committed, tmp_path):
    return shutil.copytree(committed, tmp_path / "a checkout", symlinks=True)


def changed(root, **settings):
    config = bf.EvaluationConfig(changed="main", **settings).anchored(root)
    return [task.name for task in select_tasks(find_tasks(root / "tasks"), config, root / "run.yaml")]


@pytest.mark.parametrize(("edits", "settings", "expected"), CHANGES.values(), ids=CHANGES)
def test_a_task_has_changed_when_an_input_of_its_rollouts_has(checkout, edits, settings, expected):
    for name, content in edits.items():
        (checkout / name).unlink() if content is None else write_files(checkout, {name: content})
    assert changed(checkout, **settings) == expected


def test_a_move_is_no_change_but_a_copy_and_an_edit_are(checkout):
    shutil.rmtree(checkout / "tasks/links")
    (checkout / "tasks/deep").mkdir()
    (checkout / "tasks/a").rename(checkout / "tasks/deep/moved")
    assert changed(checkout) == []
    git(checkout, "switch", "-c", "feature")
    shutil.copytree(checkout / "tasks/copies", checkout / "tasks/twin")
    commit_all(checkout)
    assert changed(checkout) == ["twin"]
    (checkout / "tasks/deep/moved/tests/lib.sh").chmod(0o755)
    assert changed(checkout) == ["moved", "twin"]
