"""The published schemas, held against a job run now and against one that is frozen at format 1."""

import json

import pytest
from jsonschema import Draft202012Validator

import pytest_benchflow as bf
from pytest_benchflow.core.files import read_json_lines
from pytest_benchflow.exports.training import FORMATS
from schemas.generate import FOLDER, SCHEMAS, schema
from tests.support.results import FROZEN_JOB


@pytest.fixture(params=["frozen", "real"])
def job(request):
    return FROZEN_JOB if request.param == "frozen" else request.getfixturevalue("real_job")


def published(name):
    return json.loads((FOLDER / f"{name}.schema.json").read_text("utf-8"))


def shape(value):
    """A schema without its wording, which pydantic's releases vary."""
    if isinstance(value, dict):
        wording = {key for key in ("title", "description") if isinstance(value.get(key), str)}
        return {key: shape(item) for key, item in value.items() if key not in wording}
    return list(map(shape, value)) if isinstance(value, list) else value


def test_the_schemas_are_current():
    assert sorted(path.name for path in FOLDER.iterdir()) == sorted(f"{name}.schema.json" for name in SCHEMAS)
    for name in SCHEMAS:
        Draft202012Validator.check_schema(published(name))
        assert shape(published(name)) == shape(schema(name)), "Run: python schemas/generate.py"


def test_every_json_file_of_a_job_has_a_schema_that_it_fits(job):
    checked = set()
    # Hidden files and folders are the workers' own, and no part of the format.
    files = [*job.glob("[!.]*.json*"), *job.glob("[!.]*/**/*.json*")]
    for path in (path for path in files if path.suffix in (".json", ".jsonl")):
        (name,) = [name for name, (file, _) in SCHEMAS.items() if path.match(file)]
        for value in read_json_lines(path) if path.suffix == ".jsonl" else [json.loads(path.read_bytes())]:
            Draft202012Validator(published(name)).validate(value)
        checked.add(name)
    assert set(SCHEMAS) - checked == {
        *("user-round", "message", "grading-notes", "start"),
        *(["experiment", "work", "review"] if job == FROZEN_JOB else []),
        *("recording", "summary", "comparison", "leaderboard", "review-findings"),
    }


def test_what_the_commands_print_fits_its_schema(cli, job):
    for name, words in {"summary": ["results", job], "comparison": ["compare", job, job]}.items():
        Draft202012Validator(published(name)).validate(json.loads(cli(*words, "--format=json").out))


def test_a_schema_refuses_a_wrong_file():
    record = json.loads(next(FROZEN_JOB.glob("*/result.json")).read_bytes())
    assert not Draft202012Validator(published("result")).is_valid({**record, "outcome": "crashed"})


def test_the_jobs_figures(job):
    agent, forks, nop = bf.collect_metrics(job).groups
    assert (agent.planned, agent.passed, agent.unscored, agent.errored, agent.missing) == (4, 2, 1, 1, 0)
    assert (agent.score, agent.usage.calls, agent.usage.cost_usd > 0) == (1, 6, True)
    assert (forks.arm.forked, forks.score, nop.arm.control, nop.failed) == (True, 0.5, True, 1)


def test_a_job_without_token_ids_says_so(cli, job, tmp_path):
    ran = cli("train", "convert", job, "--format=tokens", "-o", tmp_path / "rows")
    assert (ran.code, "4 without whole token ids" in ran.err) == (2, True)


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "tokens"])
def test_the_job_gives_training_rows(cli, job, tmp_path, format):
    rows = 2 if format == "branch-tree" else 4
    assert f"Wrote {rows} " in cli("train", "convert", job, f"--format={format}", "-o", tmp_path / "rows").err


def test_a_real_fork_gives_a_preference_pair(cli, job, tmp_path):
    cli("train", "convert", job, "--format=branch-tree", "--pairs", "-o", tmp_path / "rows")
    (pair,) = read_json_lines(tmp_path / "rows")
    assert [pair[part][-1]["content"] for part in ("prompt", "chosen", "rejected")] == [
        "Written.",
        "Done.",
        "Removed.",
    ]


def test_the_job_exports_and_reports(cli, job, tmp_path):
    for format in ("harbor", "inspect", "otlp", "ors"):
        assert cli("export", job, f"--format={format}", "-o", tmp_path / format).code == 0
    assert (tmp_path / "otlp").read_text("utf-8").count('"name": "think"') == 5
    assert cli("report", job, "-o", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "+hello" in page and "No reward is written." in page and "could not be read" not in page
