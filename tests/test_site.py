"""The site's settings and hook, on a small repository. `.ci/run` builds the real site."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
GUIDE = """# Guide

## What's `new`, and why?

## Twice

## Twice

| A |
|---|
| `a\\|b` |

[Home](../README.md#start), [rules](../CONTRIBUTING.md), [a file](../examples/a.py), [a folder](../examples),
[here](#whats-new-and-why), [the second](#twice-1), and `[no link](../README.md)`.

![A picture](../examples/a.png)
"""


@pytest.fixture
def build(tmp_path):
    """Builds the site of a small repository in strict mode, with text added to some of its files."""
    settings = yaml.safe_load((ROOT / "mkdocs.yml").read_text())
    shutil.copy(ROOT / "mkdocs_hook.py", tmp_path)
    files = {
        "mkdocs.yml": yaml.safe_dump(settings | {"nav": ["index.md", "guide.md", "contributing.md"]}),
        "README.md": "# Home\n\n## Start\n\n[The guide](docs/guide.md#twice)\n",
        "CONTRIBUTING.md": "# Rules\n",
        "docs/guide.md": GUIDE,
        "examples/a.py": "the_example\n",
        "examples/a.png": "\0",
        "examples/.env": "the_secret\n",
    }

    def build(added):
        for name in files | added:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(files.get(name, "") + added.get(name, ""))
        words = [sys.executable, "-m", "mkdocs", "build", "--strict"]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    return build


def test_links_that_work_on_github_work_in_the_site(build, tmp_path):
    done = build({})
    assert done.returncode == 0, done.stderr
    site = tmp_path / "site"
    assert 'href="guide/#twice"' in (site / "index.html").read_text()
    guide = (site / "guide/index.html").read_text()
    for text in ('href="../repository/examples/a.py/"', "<code>a|b</code>", "[no link](../README.md)"):
        assert text in guide
    folder = (site / "repository/examples/index.html").read_text()
    assert "the_example" in folder and "the_secret" not in folder
    assert (site / "repository/examples/a.png").is_file()
    assert "fonts.googleapis.com" not in guide


def test_a_broken_link_or_anchor_or_a_page_outside_the_navigation_fails_the_build(build):
    links = ["gone.md", "../gone", "../examples/gone.py", "#gone-here", "../README.md#gone-there"]
    done = build(
        {
            "docs/guide.md": "".join(f"\n[x]({link})\n" for link in links),
            "README.md": "\n[Only on the site](guide.md)\n",
            "docs/unlisted.md": "# Unlisted\n",
        }
    )
    assert done.returncode == 1
    for name in [*links[:4], "#gone-there", "../guide.md"]:
        assert f"'{name}'" in done.stderr
    assert "unlisted.md" in done.stderr
    assert "Aborted with 7 warnings" in done.stdout + done.stderr
