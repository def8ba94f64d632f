"""Rules for the project as a whole."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

import pytest_benchflow
from tests.support.backends import REQUIRE

ROOT = Path(__file__).parents[1]
PACKAGE = Path(pytest_benchflow.__file__).parent


@pytest.fixture(scope="module")
def modules():
    return {str(path.relative_to(PACKAGE)): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


@pytest.fixture(scope="module")
def import_graph(modules):
    """Which module imports which: at its top, in a function, for annotations, or by a `MODULE:NAME` text."""
    graph = grimp.build_graph("pytest_benchflow", cache_dir=None)
    for path, module in modules.items():
        importer = ".".join(["pytest_benchflow", *Path(path).with_suffix("").parts]).removesuffix(".__init__")
        for node in ast.walk(module):
            match node:
                case ast.Constant(value=str(text)) if ":" in text:
                    imported = text.partition(":")[0]
                    if imported in graph.modules:
                        graph.add_import(
                            importer=importer, imported=imported, line_number=node.lineno, line_contents=text
                        )
    return graph


def test_no_modules_import_each_other_in_a_circle(import_graph):
    """`lint-imports` sees neither a circle through a package's `__init__.py`, nor an import by text."""
    imports = {name: import_graph.find_modules_directly_imported_by(name) for name in import_graph.modules}
    assert "pytest_benchflow.sandbox.docker.podman" in imports["pytest_benchflow.sandbox.registry"]
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_inner_modules_import_only_the_version_from_the_top_level(import_graph):
    """The top level hands out names of every layer, so an import from it escapes `lint-imports`."""
    imports = [
        (importer, found["line_contents"])
        for importer in import_graph.find_modules_that_directly_import("pytest_benchflow")
        for found in import_graph.get_import_details(importer=importer, imported="pytest_benchflow")
    ]
    assert imports
    assert [each for each in imports if each[1] != "from pytest_benchflow import __version__"] == []


def classes_in(module):
    return [node for node in ast.walk(module) if isinstance(node, ast.ClassDef)]


def test_no_two_classes_share_a_name(modules):
    places = defaultdict(list)
    for path, module in modules.items():
        for node in classes_in(module):
            places[node.name].append(path)
    assert "Attempt" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_each_module_and_each_class_that_is_not_private_says_what_it_is(modules):
    silent = [path for path, module in modules.items() if not ast.get_docstring(module)]
    for path, module in modules.items():
        names = [node.name for node in classes_in(module) if not ast.get_docstring(node)]
        silent += [f"{path}:{name}" for name in names if not name.startswith("_")]
    assert silent == []


def test_the_docs_and_examples_import_only_from_the_top_level():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    files += [
        file
        for name in (
            "agents",
            "rewards",
            "sandbox",
            "example_scenes",
            "example_repository",
            "example_training",
        )
        for file in ROOT.glob(f"{name}/**/*.py")
    ]
    imports = {
        line
        for file in files
        for line in re.findall(r"(?:from|import) pytest_benchflow\S*", file.read_text())
    }
    assert imports == {"import pytest_benchflow", "from pytest_benchflow"}


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_each_file_that_a_contributor_is_sent_to_exists(page):
    named = set(re.findall(r"`([\w.]+/[\w/.]*)`", (ROOT / page).read_text()))
    assert len(named) > 3
    assert [name for name in named if not (PACKAGE / name).exists() and not (ROOT / name).exists()] == []


@pytest.mark.parametrize(("required", "summary"), [("local", "1 skipped"), ("local docker", "1 error")])
def test_a_required_backend_is_not_skipped(tmp_path, required, summary):
    env = {**os.environ, REQUIRE: required, "DOCKER_HOST": f"unix://{tmp_path}/no-engine"}
    test = "tests/grading/test_regrade.py::test_the_command_records_its_overrides"
    words = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", test]
    done = subprocess.run(words, cwd=ROOT, env=env, capture_output=True, text=True)
    assert summary in done.stdout.splitlines()[-1], done.stdout
