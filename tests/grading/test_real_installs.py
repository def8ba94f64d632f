"""Honest work by the real package managers, which need the network."""

import pytest

from tests.support.grading import BY_STATUS, attempt, output
from tests.support.tasks import write_task

pytestmark = [pytest.mark.interop, pytest.mark.usefixtures("base_image")]

WORK = """
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get install -yqq --reinstall --no-install-recommends coreutils grep dash curl jq gawk python3-pytest
apt-get install -yqq --no-install-recommends libxml2 python3-yaml
pip install -q --upgrade pip pytest uv setuptools requests coverage
mkdir -p src/project; echo 'answer = 42' > src/project/__init__.py
printf '[project]\\nname = "project"\\nversion = "1"\\n' > pyproject.toml
pip install -q -e .
python -m venv --copies copied; copied/bin/pip install -q pytest
uv venv -q .venv; uv pip install -q -p .venv pytest -e .
sleep 999 >/dev/null 2>&1 &
"""
CHECK = f"""
(
set -ex
pip install -q pytest-json-ctrf pytest-asyncio
pytest -q --asyncio-mode=auto --ctrf /logs/verifier/ctrf.json /tests/test_it.py
echo '{{}}' | jq . | awk 1 | grep -q {{
/usr/bin/python3 -m pytest --version
copied/bin/python -m pytest --version
. .venv/bin/activate; python -c 'import project, pytest'
uvx --with pytest-json-ctrf pytest --version
)
{BY_STATUS}"""


async def test_what_they_install_is_no_suspect(tmp_path):
    task = write_task(
        tmp_path / "task",
        test=CHECK,
        toml='[environment]\ndocker_image = "python:3.13-slim-bookworm"\nworkdir = "/app"',
        files={
            "environment/Dockerfile": None,
            "tests/test_it.py": "import project\nasync def test_it():\n    assert project.answer == 42\n",
        },
    )
    result = await attempt(task, WORK)
    assert result.passed, (result.findings, output(result))
    assert [check.status for check in result.checks] == ["passed"]
    assert [each for each in result.findings if each.defence != "stop_processes"] == []
    assert (result.experiments, result.suspicious) == ([], False)
