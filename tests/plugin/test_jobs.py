import json
import shutil

import pytest

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs import selection
from pytest_benchflow.jobs.merge import merge_jobs
from tests.support.suite import commit_all, git
from tests.support.tasks import write_task


def names(ids):
    return [nodeid.split("/")[-2] for nodeid in ids]


def test_a_plain_rerun_never_overwrites_a_job(live):
    live.task("a")
    for words in ([], [], ["--bench-job=named"]):
        live.run(*words).assert_outcomes(passed=1)
    assert len(list(live.path.glob("jobs/*/a__oracle/result.json"))) == 3
    assert "Pass --bench-resume" in live.refusal("--bench-job=named")


def test_resume_runs_only_what_is_missing_and_gives_one_whole_junit_file(live):
    for name in ("kept", "lost"):
        live.task(name)
    live.task("low", solve="true")
    live.task("mended", toml="[agent")
    live.run("--bench-job=j")
    before = live.results()
    shutil.rmtree(live.path / "jobs/j/lost__oracle")
    live.task("mended")

    resumed = live.run("--bench-resume", "--junitxml=out.xml", "-n2")

    resumed.assert_outcomes(passed=3, failed=1)
    assert "Resumed j: 2 from earlier runs, 2 run now." in resumed.outlines
    after = live.results()
    assert [name for name in sorted(after) if after[name] == before[name]] == ["kept__oracle", "low__oracle"]
    assert "Verifier (exit code 0)" in live.junit()["low::oracle"].text
    assert len(live.junit()) == 4


@pytest.mark.parametrize("how", ["-n0", "-n1", "--bench-concurrency=2"])
def test_resume_refuses_other_settings_and_a_changed_task(live, how):
    live.task("a")
    live.run("--bench-job=j")
    assert "with these settings" in live.refusal("--bench-resume", "--bench-threshold=0.5", how)
    if how == "-n0":
        live.task("a", instruction="Something else.")
        assert "has changed since" in live.refusal("--bench-resume")


def test_shards_split_whole_tasks_and_do_not_depend_on_other_filters(suite):
    for name in "abcde":
        suite.task(name)
    shards = [names(suite.ids(f"--bench-shard={n}/3", "--bench-controls")) for n in (1, 2, 3)]
    assert shards == [list("aadd"), list("bbee"), list("cc")]
    assert names(suite.ids("--bench-shard=1/3", "--deselect=tasks/a/")) == ["d"]
    assert suite.run("--bench-shard=6/6").ret == 0


def test_tasks_are_included_and_excluded_by_name(suite):
    for name in "abc":
        suite.task(name)
    assert names(suite.ids("--bench-exclude-task=b")) == ["a", "c"]
    assert names(suite.ids("--bench-include-task=a", "--bench-include-task=b", "--bench-exclude-task=a")) == [
        "b"
    ]
    assert "leave none of these 3 tasks" in suite.refusal("--bench-include-task=d")


def test_last_failed_under_another_agent_leaves_no_task_out(suite):
    """A score over only the tasks that some other agent failed would pass for the suite's."""
    for name in "abc":
        suite.task(name)
    conftest = """
        import pytest

        @pytest.fixture
        def bench_rollout(bench_task):
            assert bench_task.name != "b"
            pytest.skip()
    """
    suite.pytester.makeconftest(conftest)
    suite.run().assert_outcomes(errors=1, skipped=2)
    for paths in ([], ["tasks"]):
        assert names(suite.ids("--lf", *paths)) == ["b"]
        assert sorted(names(suite.ids("--lf", "--agent=nop", *paths))) == ["a", "b", "c"]


def test_a_worker_on_another_machine_is_refused(suite):
    suite.task("a")
    suite.write(
        "conftest.py",
        "import platform\ndef pytest_configure(config):\n"
        "    if hasattr(config, 'workerinput'): platform.node = lambda: 'far-away'",
    )
    assert "is on far-away" in suite.refusal("--dist=load", "--tx=popen")


def test_shards_with_nothing_to_run_still_merge(live):
    live.task("a")
    live.task("unsolved", solve=None)
    for number, workers in ((1, 0), (2, 0), (3, 0), (4, 1)):
        words = [f"--bench-shard={number}/4", f"--bench-job=shard-{number}", f"-n{workers}"]
        assert live.run(*words, "--collect-only", "-n0").ret in (0, 5)
        assert not (live.path / f"jobs/shard-{number}").exists()
        assert live.run(*words).ret == 0
    merged = merge_jobs([live.path / "jobs"], live.path / "merged")
    assert [(result.task, result.outcome) for result in merged.results] == [("a", "passed")]
    assert len(merged.planned) == 1


def test_a_model_without_an_agent_does_not_run_the_oracle(suite):
    suite.task("a")
    assert "--agent claude" in suite.refusal("--model=claude-sonnet-4-5")
    assert "--bench-prompt: no agent" in suite.refusal("--bench-prompt=Go", "-n1")
    assert suite.ids("--model=m", "--agent=oracle") == ["tasks/a/task.toml::oracle"]


def test_changed_selects_what_this_branch_touched(suite):
    for name in ("a", "a-b", "committed", "on-main", "pruned"):
        suite.task(name)
    suite.write("tasks/pruned/tests/old.txt", "")
    suite.write("shared/lib.sh", "")
    suite.write(".gitignore", "*.log\n.pytest_cache\nstd*")
    commit_all(suite.path)
    git(suite.path, "switch", "-c", "feature")
    for workers in ("0", "1"):
        nothing = suite.run("--bench-changed=main", "-n", workers)
        assert nothing.ret == 0
        nothing.stdout.fnmatch_lines(["None of the 5 tasks is changed*"])
    assert suite.run("--bench-changed=main", "shared").ret == 5

    git(suite.path, "switch", "main")
    suite.write("tasks/on-main/instruction.md", "Newer.")
    commit_all(suite.path)
    git(suite.path, "switch", "feature")
    suite.write("tasks/committed/tests/naïve file.txt", "")
    commit_all(suite.path)
    suite.write("tasks/a-b/instruction.md", "Edited.")
    suite.write("tasks/a/ignored.log", "")
    (suite.path / "tasks/pruned/tests/old.txt").unlink()
    suite.task("untracked")

    assert names(suite.ids("--bench-changed=main")) == ["a-b", "committed", "pruned", "untracked"]
    suite.write("shared/lib.sh", "changed")
    assert len(suite.ids("--bench-changed=main", "--bench-context-root=shared")) == 4
    for ref in ("nowhere", "--output=made"):
        assert "Check the ref's name" in suite.refusal(f"--bench-changed={ref}")
    assert not (suite.path / "made").exists()
    assert not (suite.path / "jobs").exists()


def test_a_list_tells_namesakes_apart_and_survives_an_editor(tmp_path):
    folders = [tmp_path / name for name in ("old/a", "new/a", "#b", "c d", "unfinished")]

    def control(folder, agent, outcome):
        expected = "failed" if agent == "nop" else "passed"
        fields = {"task": folder.name, "task_path": str(folder), "sandbox": "docker", "rollout_dir": folder}
        return RolloutResult(agent=agent, control=True, outcome=outcome, expected=expected, **fields)

    results = [control(folder, "oracle", "passed") for folder in folders]
    results += [
        control(folder, "nop", "errored" if "old" in folder.parts else "failed") for folder in folders
    ]
    file = tmp_path / "sound.txt"
    assert selection.write_sound_list(file, results, folders[4:]) == 3
    assert selection.filter_by_list_file(folders, file) == folders[1:4]
    file.write_bytes(("# sound\r\n\r\n" + file.read_text().replace("\n", " \r\n")).encode("utf-16"))
    assert selection.filter_by_list_file(folders, file) == folders[1:4]
    with pytest.raises(ConfigError, match="names none of these"):
        selection.filter_by_list_file(folders[:1], file)


def test_a_dataset_runs_under_the_suites_conftest_and_is_named_in_results(live, tmp_path, monkeypatch):
    for name in ("one", "two", "unlisted"):
        write_task(tmp_path / "origin" / name, files={"conftest.py": "raise SystemExit"})
    commit_all(tmp_path / "origin")
    tasks = [
        {"name": name, "git_url": (tmp_path / "origin").as_uri(), "path": name} for name in ("one", "two")
    ]
    live.write("registry.json", json.dumps([{"name": "demo", "version": "1.0", "tasks": tasks}]))
    live.write("test_other.py", "def test_other(): assert False")
    live.write("conftest.py", "def pytest_bench_verdict(result): return result.task == 'one'")
    words = ("--bench-dataset=demo@1.0", "--bench-registry=registry.json")

    live.run(*words, "-n1", "--junitxml=out.xml").assert_outcomes(passed=1, failed=1)

    assert [record["dataset"] for record in live.results().values()] == ["demo@1.0"] * 2
    assert live.ids(*words) == [f".benchflow/demo-1.0/{name}/task.toml::oracle" for name in ("one", "two")]
    assert live.ids() == ["test_other.py::test_other"]
    live.run(live.ids(*words)[0], "--bench-job=again").assert_outcomes(passed=1)
    assert live.results("again")["one__oracle"]["dataset"] == "demo@1.0"
    assert "demo" in live.refusal("--bench-dataset=demo@9", words[1])
