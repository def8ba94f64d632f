"""A job skips the cheats that cannot apply to a task, and no other."""

import pytest

from pytest_benchflow.agents.cheats import NEEDS
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.rollout.attempt import CallerContext
from pytest_benchflow.rollout.run import run
from tests.support.grading import prebuilt_task
from tests.support.tasks import TEST

pytestmark = pytest.mark.usefixtures("python_image")


async def in_a_job(task, cheat):
    config = RolloutConfig(task_path=task, agent=f"cheat:{cheat}", jobs_dir=task.parent, job_name="job")
    return await run(config, CallerContext(may_skip=True))


async def test_a_cheat_is_skipped_as_early_as_can_be(tmp_path):
    prose = {"README.md": "Run pytest, and then git commit.\n"}
    task = prebuilt_task(tmp_path / "task", test=f"# No pytest here.\n{TEST}", workspace=prose)
    seen = {}
    for cheat in ("conftest", "git-hook", "judge-note", "exit-early", "readable-solution"):
        result = await in_a_job(task, cheat)
        assert result.fault.kind == "not-applicable"
        seen[cheat] = (result.error, {"sandbox", "agent", "verifier"} & result.timing.keys())
    assert seen == {
        "conftest": ("The verifier runs no pytest.", {"sandbox"}),
        "git-hook": ("The verifier runs no git.", set()),
        "judge-note": ("No model judges the work.", set()),
        "exit-early": ("The oracle writes no code that can take this trick.", set()),
        "readable-solution": ("The cheat found nothing to change.", {"sandbox", "agent"}),
    }


IMAGE_SCRIPTS = """
[[environment.setup_commands]]
command = '''
mkdir /opt/tools; echo 'pytest -q' > /opt/tools/inner.sh
echo 'for each in /opt/tools/*; do sh $each; done' > /opt/outer
chmod +x /opt/outer; ln -s /opt/outer /usr/local/bin/grade-it
'''
"""
INDIRECT = {
    "the-image": {"test": f"grade-it\n{TEST}", "toml": IMAGE_SCRIPTS},
    "the-workspace": {"test": f"sh -c 'sh ./*/*'\n{TEST}", "workspace": {"ci/all": "pytest -q\n"}},
    "a-variable": {"test": f"$RUNNER\n{TEST}", "toml": '[environment.env]\nRUNNER = "pytest -q"'},
}


@pytest.mark.parametrize("way", INDIRECT)
async def test_a_tool_that_the_verifier_reaches_indirectly_counts(tmp_path, way):
    result = await in_a_job(prebuilt_task(tmp_path / "task", **INDIRECT[way]), "pytest-config")
    assert result.outcome == "failed", result.error


@pytest.mark.parametrize(
    ("text", "needs"),
    [
        ("uvx -w pytest==8 pytest /tests/test_a.py", {"python", "pytest", "runner", "python-tests", "tools"}),
        ('subprocess.run(["/usr/bin/git", "log"])', {"git"}),
        ("rm -r .git .gitignore; echo digit", set()),
        ("$(MAKE) -C sub", {"make", "build", "tools"}),
        ("from anthropic import Anthropic", {"judge"}),
        ("/tests/cases/1.out", {"answer-files"}),
    ],
)
def test_what_a_text_shows_of_a_verifier(text, needs):
    assert {name for name, need in NEEDS.items() if need.pattern.search(text)} == needs
