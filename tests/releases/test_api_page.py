"""docs/api.md is up to date, and can be read without the source. `api_page.py` generates it."""

import os
import re
from pathlib import Path

import pytest

import pytest_benchflow as bf
from tests.releases import api_page

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


@pytest.fixture(scope="module")
def generated():
    return api_page.generate()


def code_words(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))


def test_the_page_is_up_to_date(generated):
    page = PAGE.read_text().partition(api_page.MARK)[0] + api_page.MARK + generated
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page


def test_it_has_every_public_name():
    not_exported = " ".join(api_page.NOT_EXPORTED.values()).split()
    listed = [*api_page.WITH_A_SECTION, *api_page.ERRORS.split(), *api_page.ALIASES]
    assert sorted(listed) == sorted([*bf.__all__, *not_exported]), "Add the new name to SECTIONS or ERRORS."


def test_each_of_our_classes_that_it_names_is_described(generated):
    source = "\n".join(file.read_text() for file in Path(bf.__file__).parent.rglob("*.py"))
    classes = set(re.findall(r"^class (\w+)", source, re.MULTILINE))
    sections_and_rows = "\n".join(re.findall(r"^(?:### .+|\| [^|]+)", generated, re.MULTILINE))
    undescribed = (code_words(generated) & classes) - code_words(sections_and_rows)
    assert not undescribed, "Add each to SECTIONS and NOT_EXPORTED, or to WITHOUT_A_SECTION."


def test_it_shows_no_private_names_and_no_names_of_constants(generated):
    words = code_words(generated) - set(api_page.WITHOUT_A_SECTION)
    assert [word for word in words if re.fullmatch(r"_[^_]\w*|[A-Z]+_[A-Z_]+", word)] == []
    assert "mode: int=0o644" in generated


@pytest.mark.parametrize(
    ("name", "fact"),
    [
        ("Conversation", "*Protocol.*"),
        ("Conversation", "Raise `AgentInstallError` if it never came up"),
        ("Journal", "*Not exported.*"),
        ("LiveSandbox", "- `workdir"),
        ("Rollout", "- `result: RolloutResult | None`"),
        ("RolloutConfig", "- `pre_agent_hooks: "),
        ("HostSession", "- `skills_dir"),
        ("BenchError", "| `SandboxError` | `BenchError` | `sandbox` | `sandbox` | `True` |"),
    ],
)
def test_a_section_has_what_its_reader_needs(generated, name, fact):
    assert fact in generated.partition(f"### `{name}`")[2].partition("\n#")[0]
