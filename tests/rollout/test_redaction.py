"""Secrets leave all that others wrote, and never damage a name, a path or a record."""

import json
import tarfile

import pytest
from hypothesis import given, settings, strategies as st

import pytest_benchflow as bf
from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.model_call import ModelCall
from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.core.result import Check, Experiment, Fault, Finding, StepRecord
from pytest_benchflow.rollout.attempt import Attempt
from tests.support.grading import stored

REAL = "sk-Canary0123456789"
WORDS = (
    "passed docker reward info 1 verifier unscored critical shared-root schema_version tool_call "
    "without-suspects pytest-benchflow messages assistant arguments anthropic function rollout_dir hunter2024"
)


def attempt_with(tmp_path, secret, text):
    """An attempt whose every free text is `text`, in a folder whose path holds `hunter2024`."""
    home = tmp_path / "hunter2024"
    config = RolloutConfig(
        task_path=home / "task", jobs_dir=home, agent=f"script:{home}/a.sh", agent_env={"PASSWORD": secret}
    )
    attempt = Attempt(config)
    attempt.claim_folder()
    journal = attempt.journal
    journal.note_grading(text)
    journal.findings.append(
        Finding(defence="d", action="saw", subject=text, detail=text, severity="critical")
    )
    journal.event(Event(type="tool_call", name=text, call_id=text, arguments={text: text}))
    journal.event(Event(type="message", text=text))
    message = {"role": "assistant", "content": text}
    call = ModelCall(
        model="m",
        dialect="chat",
        request={"messages": [message]},
        response={"choices": [{"message": message}]},
    )
    journal.append(layout.MODEL_CALLS, call.as_line())
    fault = Fault(phase="verifier", kind="cheat", message=text)
    attempt.record(outcome="unscored", isolation="shared-root", fault=fault, agent_fault=fault)
    attempt.record(
        checks=[Check(name=text, status=text, message=text)], other_models=[text], source={text: text}
    )
    attempt.record(experiments=[Experiment(kind="without-suspects", summary=text)])
    attempt.record(rewards={text: 1}, steps=[StepRecord(name="one", rewards={text: 1})])
    return attempt


def everything_in(folder):
    return b"".join(
        bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in folder.rglob("*")
    )


@pytest.mark.parametrize("secret", WORDS.split())
async def test_a_secret_that_is_one_of_our_words_changes_no_record(tmp_path, secret):
    attempt = attempt_with(tmp_path, secret, "text")
    before = attempt.result.model_dump(exclude={"notes", "findings", "overrides"})
    await attempt.store_result()
    result = bf.RolloutResult.read(attempt.journal.folder)
    assert result.model_dump(exclude={"notes", "findings", "overrides"}) == before
    assert (result.notes, result.findings) == (["text"], attempt.journal.findings)
    assert [event.type for event in result.trajectory] == ["tool_call", "message"]
    assert stored(result, layout.ATIF)["steps"]
    config = stored(result, layout.CONFIG)
    assert (config["schema_version"], config["config"]["agent"]) == (1, result.agent)
    assert config["config"]["agent_env"] == {"PASSWORD": "[redacted]" if len(secret) >= 8 else secret}


async def test_a_real_secret_leaves_every_text_that_others_can_write(tmp_path):
    attempt = attempt_with(tmp_path, REAL, f"/a/{REAL}.txt")
    result = await attempt.store_result()
    assert REAL.encode() not in everything_in(tmp_path) and REAL not in result.model_dump_json()
    assert result.experiments[0].summary == result.checks[0].name == "/a/[redacted].txt"
    assert stored(result, layout.GRADING_NOTES)["notes"] == result.notes


async def test_a_trajectory_that_cannot_be_built_does_not_cost_the_result(tmp_path):
    attempt = attempt_with(tmp_path, REAL, "text")
    attempt.journal.append(layout.EVENTS, {"type": "unknown"})
    await attempt.store_result()
    assert layout.ATIF in bf.RolloutResult.read(attempt.journal.folder).notes[-1]


def test_an_agents_own_record_is_searched_whatever_its_name(tmp_path):
    journal = attempt_with(tmp_path, REAL, "text").journal
    for name in ("agent/config.json", "agent/changes.json"):
        journal.write(name, {"key": REAL})
        assert json.loads((journal.folder / name).read_text()) == {"key": "[redacted]"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("test_postgres /postgres /var/lib/postgresql postgres.conf postgres-backup", None),
        ("password=postgres.", "password=[redacted]."),
        (
            "login -ppostgres u:postgres@db test[postgres]",
            "login -p[redacted] u:[redacted]@db test[[redacted]]",
        ),
    ],
)
def test_a_word_stays_in_a_sentence_only_within_a_name(text, expected):
    redactor = Redactor()
    redactor.add("postgres")
    assert redactor.sentence(text) == (expected or text)


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("a/._- \\", max_size=6), st.text("a/._- \\", max_size=6))
def test_a_real_secret_goes_whatever_is_around_it(before, after):
    redactor = Redactor()
    redactor.add(REAL)
    text, expected = before + REAL + after, f"{before}[redacted]{after}"
    assert redactor.name(text) == redactor.sentence(text) == expected
    assert redactor.value({text: {"role": text}}) == {expected: {"role": "[redacted]".join([before, after])}}


async def test_files_keep_a_word_in_their_names_and_lose_a_real_secret(lab, make_task):
    task = make_task("postgres-backup", toml='artifacts = ["/app/postgres"]')
    script = (
        "mkdir postgres; echo $PGPASSWORD | tee postgres/{postgres.conf,$API_KEY}; echo hello > hello.txt"
    )
    env = {"PGPASSWORD": "postgres", "API_KEY": REAL}
    result = await lab.run(task, agent=lab.script(script), agent_env=env, save_workspace=True)
    assert (result.outcome, result.task, result.task_path) == ("passed", "postgres-backup", str(task))
    names = {"postgres/postgres.conf", "postgres/[redacted]"}
    assert {each["path"] for each in stored(result, layout.CHANGES)["files"]} == {*names, "hello.txt"}
    assert {(result.rollout_dir / "artifacts/app" / name).read_text() for name in names} == {"[redacted]\n"}
    assert stored(result, "artifacts/manifest.json")["artifacts"][1]["destination"] == "app/postgres"
    with tarfile.open(result.rollout_dir / layout.WORKSPACE) as tar:
        assert names <= set(tar.getnames())
    assert REAL.encode() not in everything_in(result.rollout_dir)
