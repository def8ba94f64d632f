"""Tasks with one folder name get a recording each, and find it again wherever the checkout is."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.dialects.wire import ModelRequest
from pytest_benchflow.models.providers.endpoints import Endpoint
from pytest_benchflow.models.providers.table import Provider
from pytest_benchflow.models.proxy.recording import Recorder, read_recording
from pytest_benchflow.models.proxy.recording_key import RecordingKey, recording_path


class Caller:
    role, purpose, token = "agent", "agent", "sk-bench-0"
    endpoint = Endpoint("custom", "m", {}, Provider(urls={"chat": "http://127.0.0.1"}))


def key(task):
    return RecordingKey("hello__claude", Path(task).absolute())


def edit(task, text):
    Path(task).mkdir(parents=True, exist_ok=True)
    Path(task, "instruction.md").write_text(text)


def record(folder, task, reply):
    recorder = Recorder(Path(folder), key(task), Journal(Path("unused")))
    recorder.add(Caller, ModelRequest("chat", "generate", "m", False, {}), 200, {"text": reply})
    recorder.close(keep=True)


def replay(folder, task):
    path = recording_path(Path(folder), key(task))
    return read_recording(path)[0].recorded.reply["text"] if path.exists() else None


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    monkeypatch.chdir(tmp_path / "first")
    return tmp_path / "first"


@pytest.mark.parametrize("alike", [False, True], ids=["different", "copies"])
@pytest.mark.parametrize("folder", ["tapes", "../tapes"])
@pytest.mark.parametrize(
    ("one", "other"),
    [("a/hello", "b/hello"), ("v1/tasks/hello", "v2/tasks/hello"), ("tasks/hello", "v2/tasks/hello")],
)
def test_namesakes_keep_their_own_through_edits_and_a_move(checkout, monkeypatch, one, other, folder, alike):
    edit(one, "One")
    edit(other, "One" if alike else "Other")
    record(folder, one, "1")
    assert replay(folder, other) == ("1" if alike else None)
    record(folder, other, "2")
    assert (replay(folder, one), replay(folder, other)) == ("1", "2")

    monkeypatch.chdir(checkout.rename(checkout.with_name("moved")))
    edit(other, "Edited")
    assert (replay(folder, one), replay(folder, other)) == ("1", "2")
    record(folder, other, "3")
    assert (replay(folder, one), replay(folder, other), len(list(Path(folder).iterdir()))) == ("1", "3", 2)
    assert recording_path(Path(folder), key(one)).name == "hello__claude.jsonl"


@pytest.mark.parametrize("folder", ["tapes", "../tapes"])
def test_a_second_checkout_with_only_one_of_them_finds_and_replaces_that_ones(checkout, monkeypatch, folder):
    Path(".git").mkdir()
    for name in "ab":
        edit(f"{name}/hello", name)
        record(folder, f"{name}/hello", name)
    monkeypatch.chdir(shutil.copytree(checkout, checkout.with_name("second")))
    shutil.rmtree("a")
    edit("b/hello", "Edited")
    assert replay(folder, "b/hello") == "b"
    record(folder, "b/hello", "new")
    replies = [read_recording(file)[0].recorded.reply["text"] for file in Path(folder).iterdir()]
    assert sorted(replies) == ["a", "new"]


def test_runs_from_each_tasks_own_parent_and_at_one_time_do_not_collide(checkout, monkeypatch):
    names = [f"set{number}" for number in range(8)]
    for name in names:
        edit(f"{name}/hello", name)
    with ThreadPoolExecutor(8) as workers:
        list(workers.map(lambda name: record("tapes", f"{name}/hello", name), names))
    for name in names:
        monkeypatch.chdir(checkout / name)
        assert replay("../tapes", "hello") == name
        record("../tapes", "hello", name)
    assert len(list((checkout / "tapes").iterdir())) == 8


def test_a_recording_that_names_no_task_is_replayed_and_replaced(checkout):
    record("tapes", "not/there/yet", "old")
    assert "task" not in Path("tapes/hello__claude.jsonl").read_text()
    edit("hello", "One")
    assert replay("tapes", "hello") == "old"
    record("tapes", "hello", "new")
    assert (replay("tapes", "hello"), len(list(Path("tapes").iterdir()))) == ("new", 1)
