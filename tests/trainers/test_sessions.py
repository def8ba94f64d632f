"""The sessions behind the `openenv` command. `with_openenv.py` has the tests with OpenEnv itself."""

import sys
from contextlib import ExitStack

import pytest

from pytest_benchflow.cli.main import main
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.trainers.episodes import EpisodeRunner, EpisodeSettings
from pytest_benchflow.trainers.sessions import TrainerSession, tasks_by_name
from tests.trainers.support import BROKEN, SOLVE, stored_results, write_steps_task


@pytest.fixture
def session_of(lab):
    with ExitStack() as stack:

        def open_session(*folders):
            settings = EpisodeSettings(folders, 30, 1000, lab.settings(job_name="served"))
            return TrainerSession(stack.enter_context(EpisodeRunner(settings)), tasks_by_name(settings.tasks))

        yield open_session


def test_only_the_end_of_an_episode_has_a_reward(make_task, session_of, lab):
    session = session_of(make_task("greet", instruction="Greet."))
    with pytest.raises(ConfigError, match="Call reset"):
        session.step("true", False)
    with pytest.raises(ConfigError, match=r"There is no task '/etc'.*such as: greet"):
        session.reset("/etc", None, None)
    first = session.reset(None, 7, "v2")
    assert (first["task"], first["instruction"], first["done"], first["reward"]) == (
        "greet",
        "Greet.",
        False,
        None,
    )
    with pytest.raises(ConfigError, match="does nothing"):
        session.step(None, False)
    middle = session.step("echo hi", False)
    assert (middle["output"], middle["exit_code"], middle["done"], middle["reward"]) == (
        "hi\n",
        0,
        False,
        None,
    )
    last = session.step(SOLVE, True)
    assert (last["done"], last["reward"], last["fault"]) == (True, 1, None)
    with pytest.raises(ConfigError, match="Call reset"):
        session.step(None, True)
    assert [each["policy_step"] for each in stored_results(lab.folder / "jobs/served")] == ["v2"]


def test_a_fault_ends_the_episode_with_no_reward(make_task, session_of):
    session = session_of(make_task("build", dockerfile="RUN exit 1"), make_task("verifier", test=BROKEN))
    unbuilt = session.reset("build", None, None)
    session.reset("verifier", None, None)
    for last in (unbuilt, session.step(SOLVE, True)):
        assert (last["done"], last["reward"]) == (True, None)
        assert last["fault"]


def test_a_submit_begins_the_next_step_unless_its_setup_fails(make_task, session_of, tmp_path):
    session = session_of(
        write_steps_task(tmp_path / "sound"), write_steps_task(tmp_path / "broken", "exit 1")
    )
    assert session.reset("sound", None, None)["instruction"] == "Make one."
    between = session.step("touch one", True)
    assert (between["instruction"], between["done"], between["reward"]) == ("Make two.", False, None)
    assert session.step(None, True)["reward"] == 0.5
    session.reset("broken", None, None)
    last = session.step("touch one", True)
    assert (last["done"], last["reward"]) == (True, None)
    assert "setup.sh" in last["fault"]


def test_two_tasks_of_one_name_are_refused(make_task, session_of):
    with pytest.raises(ConfigError, match=r"a/task and .*b/task are both named task"):
        session_of(make_task("a/task"), make_task("b/task"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "pip install 'pytest-benchflow[openenv]'"),
        (["--max-sessions=0"], "--max-sessions: 0"),
        (["no-such-folder"], "no-such-folder: holds no task"),
    ],
)
def test_the_command_says_what_it_lacks(make_task, monkeypatch, capsys, words, message):
    monkeypatch.setitem(sys.modules, "openenv.core.env_server", None)
    assert main(["openenv", str(make_task()), *words]) == 2
    assert message in capsys.readouterr().err
