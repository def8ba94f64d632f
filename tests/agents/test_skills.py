"""Finding and reading skills. test_native.py shows that real agents see each one once."""

import contextlib

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from pytest_benchflow.agents.skills import discover_skills
from pytest_benchflow.core.errors import ConfigError
from tests.support.agents import ended, skill, texts


def test_skills_are_found_at_any_depth_but_not_inside_each_other(write, tmp_path):
    write("all/b/SKILL.md", skill("tidy", "Tidies."))
    write("all/b/examples/SKILL.md", skill("inner"))
    write("all/a/deep/plain/SKILL.md", "No front matter.\n")
    write("all/c/SKILL.md", skill("colon", "Use when: ever").replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "all/a/loop").symlink_to("..")
    found = discover_skills(tmp_path / "all")
    assert [(each.name, each.description, each.body) for each in found] == [
        ("plain", "", "No front matter."),
        ("tidy", "Tidies.", "The body of tidy."),
        ("colon", "Use when: ever", "The body of colon."),
    ]
    assert discover_skills(found[1].path) == [found[1]]


def test_what_cannot_be_read_is_named(write, tmp_path):
    with pytest.raises(ConfigError, match="missing: cannot be searched"):
        discover_skills(tmp_path / "missing")
    with pytest.raises(ConfigError, match=r"SKILL.md:\d: is not valid YAML"):
        discover_skills(write("bad/SKILL.md", "---\nname: [\n---\n").parent)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.sampled_from(["---\n", "name: ", "description: ", "\n", "[", ": ", "- "]) | st.text(max_size=3)
    )
)
def test_any_text_is_a_skill_or_a_config_error(write, parts):
    with contextlib.suppress(ConfigError):
        assert discover_skills(write("any/SKILL.md", "---\n" + "".join(parts)).parent)[0].name


@pytest.mark.parametrize(("mode", "seen"), [(None, ["held"]), ("without", [])])
async def test_the_tasks_skills_dir_is_deployed_unless_the_run_is_without(roll, make_task, write, mode, seen):
    files = {"environment/held/SKILL.md": skill("held")}
    task = make_task(
        toml='[environment]\nskills_dir = "/my skills"\n',
        dockerfile='COPY ["held", "/my skills/held"]',
        files=files,
    )
    lister = write("list.sh", 'ls "${BENCHFLOW_SKILLS_DIR:-/app}"')
    assert texts(await roll(task, f"script:{lister}", skill_mode=mode), "message") == seen


async def test_a_run_without_skills_is_refused_where_the_agent_would_still_read_one(roll, make_task, write):
    task = make_task(dockerfile="RUN mkdir -p ~/.agents/skills/held && touch ~/.agents/skills/held/SKILL.md")
    agent = write(
        "reader.toml", 'protocol = "script"\ncommand = "true"\nskills.shared = ["~/.agents/skills"]'
    )
    result = await roll(task, agent, skill_mode="without")
    assert ended(result) == ("errored", "setup")
    assert "/root/.agents/skills/held" in result.error


async def test_a_skills_answers_and_keys_stay_on_the_host(roll, make_task, write):
    for name in ("evals/evals.json", ".env", "notes.md"):
        write(f"skills/tidy/{name}", "text")
    skills = write("skills/tidy/SKILL.md", skill("tidy")).parents[1]
    lister = write("list.sh", 'LC_ALL=C ls -A "$BENCHFLOW_SKILLS_DIR/tidy"')
    result = await roll(make_task(), f"script:{lister}", skills_dir=skills)
    assert texts(result, "message")[0].split() == ["SKILL.md", "notes.md"]
