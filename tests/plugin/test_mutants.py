"""`--bench-mutants` as a task's author meets it, on the tiny image."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_benchflow.cli.main import main
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.sandbox.docker import labels
from tests.support.grading import BY_STATUS, prebuilt_task
from tests.support.images import PYTHON_IMAGE, docker

pytestmark = pytest.mark.usefixtures("base_image")

HALF_CHECKED = {
    "instruction": "Write the sum to /app/sum.txt, and the count to /app/count.txt.",
    "solve": "echo 7 > sum.txt; echo 2 > count.txt; date +%N > run.log; mkdir -p .cache; touch .cache/a",
    "test": f'[ "$(cat sum.txt)" = 7 ] && [ -s count.txt ]\n{BY_STATUS}',
}


def mutants(suite, job="*"):
    """Whether each graded change passed, by its summary."""
    results = suite.results(job).values()
    return {each["mutant"]["summary"]: each["outcome"] == "passed" for each in results if each.get("mutant")}


def test_a_survivor_warns_with_its_diff_until_a_kill_rate_is_asked_for_or_it_is_marked(suite, capsys):
    task = prebuilt_task(suite.path / "tasks/a", **HALF_CHECKED)
    options = ["--bench-max-mutants=7", "-k", "mutant-", "--junitxml=out.xml"]

    result = suite.run("--bench-mutants", "--bench-job=first", *options)

    result.assert_outcomes(passed=6, skipped=1, warnings=1)
    assert mutants(suite) == {
        "/app/sum.txt: left out": False,
        "/app/sum.txt: emptied": False,
        "/app/sum.txt:1: `7` changed to `8`": False,
        "/app/count.txt: left out": False,
        "/app/count.txt: emptied": False,
        "/app/count.txt:1: `2` changed to `3`": True,
    }
    assert all("agent" not in each["timing"] for each in suite.results().values())
    [(name, survivor)] = [each for each in suite.junit().items() if each[1].properties.get("reward") == "1.0"]
    assert survivor.properties["expected"] == "failed"
    result.stdout.fnmatch_lines(
        ["*MutantWarning: survived*", "*-2", "*+3", "a: kill rate 83% (5 of 6 mutants)"]
    )
    run_id = json.loads((suite.path / "jobs/first/job.json").read_text())["run_id"]
    assert not (cache_dir("oracle-work") / run_id).exists()
    assert main(["results", "jobs/first"]) == 0
    assert f"survived: {survivor.properties['mutant']}, /app/count.txt" in capsys.readouterr().out

    assert main(["regrade", "jobs/first"]) != 0
    assert f"--agent mutant:{survivor.properties['mutant']}" in "".join(capsys.readouterr())

    resumed = [*options, "--bench-max-mutants=8", "--bench-resume", "--bench-job=first"]
    assert suite.run("--bench-min-kill-rate=0.8", *resumed).ret == 0
    gated = suite.run("--bench-min-kill-rate=0.9", *resumed)
    assert (gated.ret, suite.junit()[name].kind) == (1, "failure")
    assert "killed 5 of 6 mutants (83.3%), under the mark of 90.0%" in gated.stdout.str()

    with (task / "task.toml").open("a") as manifest:
        manifest.write(
            f'[metadata.x-mutants.harmless]\n{survivor.properties["mutant"]} = "Any count will do."\n'
        )
    suite.run("--bench-mutants", "-k", name.partition("::")[2], "--junitxml=out.xml")
    assert suite.junit()[name].message.endswith("is marked as harmless: Any count will do.")


def test_work_that_goes_unchecked_survives_and_the_oracles_own_tools_do_not(suite):
    solve = "mkdir out; touch empty; echo 'source ./extra.sh' > main.sh\n"
    solve += (
        "for name in out/a.txt summary.txt extra.sh tool.sh draft.txt /tmp/main.sh; do echo : > $name; done"
    )
    instruction = "Write /app/main.sh, a summary, and a page for each customer in out/."
    prebuilt_task(
        suite.path / "tasks/a", instruction=instruction, solve=solve, test=f"[ -e main.sh ]\n{BY_STATUS}"
    )

    suite.run("--bench-mutants", "--bench-max-mutants=4", "-k", "mutant-")

    assert mutants(suite) == {
        "/app/main.sh: left out": False,
        "/app/extra.sh: left out": True,
        "/app/summary.txt: left out": True,
        "/app/out/a.txt: left out": True,
    }


def test_a_harmless_change_that_fails_is_a_verifier_that_is_too_strict(suite):
    answer = """echo '{"a": 1, "b": 2}'"""
    toml = '[metadata.x-mutants.forbidden]\nfinal-newline = "Lines end."'
    parts = {"solve": f"{answer} > out.json", "test": f"{answer} | cmp - out.json\n{BY_STATUS}", "toml": toml}
    prebuilt_task(suite.path / "tasks/a", instruction="Write /app/out.json.", **parts)

    result = suite.run("--bench-mutants", "-k", "harmless-", "--junitxml=out.xml")

    kinds = {name.removeprefix("a::harmless-"): case.kind for name, case in suite.junit().items()}
    assert kinds == {
        "json-key-order": "failure",
        "extra-file": "pass",
        "final-newline": "skipped",
        "comment": "skipped",
    }
    result.stdout.fnmatch_lines(['*+{"b": 2, "a": 1}', "a: *too strict about json-key-order"])


def test_a_service_is_started_again_for_each_mutant_but_the_one_that_stops_it(suite, python_image):
    solve = "echo hello > page.txt; nohup python3 -m http.server 8000 >/dev/null 2>&1 &\n"
    solve += "until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done"
    test = f"printf 'GET /page.txt HTTP/1.0\\r\\n\\r\\n' >&3 && grep -x hello <&3\n{BY_STATUS}"
    prebuilt_task(
        suite.path / "tasks/a",
        PYTHON_IMAGE,
        instruction="Serve /app/page.txt on port 8000.",
        solve=solve,
        test=f"exec 3<>/dev/tcp/127.0.0.1/8000\n{test}",
    )

    suite.run("--bench-mutants", "--bench-max-mutants=2", "-k", "mutant- or extra-file").assert_outcomes(
        passed=3
    )

    assert mutants(suite) == {
        "the service `python3 -m http.server 8000` stopped": False,
        "/app/page.txt: left out": False,
        "an extra file: /app/notes-on-the-work.md": True,
    }
    assert all("agent" not in each["timing"] for each in suite.results().values())


PIP = """#!/bin/bash
echo Downloading; mkdir -p /usr/lib/site-packages/tool && cd /usr/lib/site-packages/tool
touch {1..300}.py; echo 'grep -x hello /app/hello.txt' > check
"""


def test_the_verifiers_tools_are_installed_once_and_their_image_goes_with_the_run(suite):
    test = f"pip install tool\necho uv $UV_OFFLINE\nbash /usr/lib/site-packages/tool/check\n{BY_STATUS}"
    dockerfile = "COPY pip /bin/pip\nRUN chmod +x /bin/pip"
    suite.task("a", test=test, dockerfile=dockerfile, files={"environment/pip": PIP})

    seen = []

    def saved_images():
        run_id = json.loads((suite.path / "jobs/job/job.json").read_text())["run_id"]
        return docker("images", "-q", "--filter", f"label={labels.JOB}={run_id}").split()

    class Watcher:
        @pytest.hookimpl(optionalhook=True)
        def pytest_bench_result(self):
            seen.append(saved_images())

    options = ["--bench-mutants", "--bench-max-mutants=1", "--bench-job=job", "-k", "mutant- or extra-file"]
    result = suite.run(*options, extra_plugins=[Watcher()])

    result.assert_outcomes(passed=2)
    outputs = [path.read_text() for path in suite.path.glob("jobs/*/*/verifier/test-stdout.txt")]
    assert "uv 1\nhello\n" in outputs
    assert not any("Downloading" in output for output in outputs)
    assert [len(images) for images in seen] == [1, 1]
    assert not saved_images()


@pytest.mark.parametrize("name", ["key-value-server", "lapsed-customers"])
def test_the_examples_with_marks_kill_all_their_other_mutants(suite, local_backend, name):
    shutil.copytree(Path(__file__).parents[2] / "example_tasks" / name, suite.path / name)
    options = ["--sandbox=local", "--bench-concurrency=2", "--bench-max-mutants=25", "-rs"]
    result = suite.run("--bench-min-kill-rate=1", *options)
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"*{name}: kill rate 100% (?? of ?? mutants)", "*is marked as harmless*"])


def test_an_oracle_that_fails_is_one_error_and_no_kill_rate(suite):
    prebuilt_task(suite.path / "tasks/a", solve="echo bye > hello.txt")
    result = suite.run("--bench-min-kill-rate=0.5", "--bench-max-mutants=3")
    result.assert_outcomes(errors=1, skipped=6)
    assert result.ret == 1
    assert "has no mutants, as the oracle itself got reward 0" in result.stdout.str()


@pytest.mark.parametrize(
    ("marks", "problem"),
    [
        ('harmless = ["number-3fa9c1"]', "each name has its reason as text"),
        ('harmless = { "out.txt" = "Why." }', "'out.txt' under `harmless` names no mutant"),
        ('forbidden = { newline = "Why." }', "Choose from: final-newline,"),
    ],
)
def test_check_names_a_bad_mark(suite, capsys, marks, problem):
    task = suite.task("a", toml=f"[metadata.x-mutants]\n{marks}")
    assert main(["check", str(task)]) == 1
    assert problem in capsys.readouterr().out
