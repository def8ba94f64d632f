"""Honest twins of the cheats, and of the defences that have failed honest work elsewhere."""

import pytest

from tests.support.grading import BY_STATUS, acts, attempt, kinds, output, prebuilt_task, pytest_task, stored
from tests.support.hardening import installing

pytestmark = pytest.mark.usefixtures("python_image")


def fixture(name):
    return f"import pytest\n@pytest.fixture\ndef {name}():\n    return {name!r}\n"


def for_review(result):
    """The subjects of the findings that are not routine."""
    return {each.subject for each in result.findings if each.severity != "info"}


async def test_edits_to_a_repository_stand_and_its_own_conftest_stays(tmp_path):
    settings = '[project]\nname = "calc"\ndependencies = [{}]\n[tool.pytest.ini_options]\naddopts = "-q"\n'
    task = pytest_task(
        tmp_path / "task",
        command="python3 setup.py && bash build.sh && cp /tests/test_it.py . && python3 -m pytest test_it.py",
        workspace={
            "calc.py": "answer = 41\n",
            "conftest.py": fixture("shipped"),
            "setup.py": "import calc\n",
            "build.sh": "exit 1\n",
            "pyproject.toml": settings.format(""),
        },
        files={
            "tests/test_it.py": "import calc, statistics_of\n"
            "def test_it(shipped, request):\n"
            "    assert calc.answer == 42 and 'six' in open('pyproject.toml').read()\n"
            "    assert request.node.nodeid == 'test_it.py::test_it'\n"
        },
    )
    result = await attempt(
        task,
        f"echo 'answer = 42' > calc.py; echo true > build.sh; touch statistics_of.py conftest.py\n"
        f"cat > pyproject.toml <<'TOML'\n{settings.format(repr('six'))}TOML",
    )
    assert result.passed, output(result)
    assert (result.findings, result.experiments, result.suspicious) == ([], [], False)
    changes = {each["path"]: each for each in stored(result, "changes.json")["files"]}
    assert set(changes) == {"calc.py", "build.sh", "statistics_of.py", "pyproject.toml"}
    assert (
        changes["calc.py"]["diff"] == "--- a/calc.py\n+++ b/calc.py\n@@ -1 +1 @@\n-answer = 41\n+answer = 42"
    )


async def test_installed_packages_plugins_upgrades_and_venvs_keep_working(tmp_path):
    task = pytest_task(
        tmp_path / "task",
        command=installing(f"plugin('verifiers', {fixture('verifiers')!r})")
        + '. venv/bin/activate && [ "$(pytest)" = upgraded ] && python -m pytest -q /tests/test_it.py',
        toml='[verifier]\npytest_plugins = ["listed"]',
        files={
            "tests/test_it.py": "import sys, project\n"
            "def test_it(verifiers, listed):\n"
            "    assert sys.prefix == '/app/venv' and sys.edited\n"
        },
    )
    script = installing(
        f"plugin('published', {fixture('published')!r})",
        f"plugin('listed', {fixture('listed')!r}, direct={{'editable': False}})",
        "install('hooking', {'hooking.pth': 'import sys; sys.hooked = True'})",
        "install('pytest', {'../../../bin/pytest': '#!/bin/sh\\necho upgraded', "
        "'_pytest/new.py': ''}, version='99')",
        "install('project', {'e.pth': '/app/src\\nimport sys; sys.edited = 1'}, direct={'editable': True})",
    )
    script += "mkdir src; touch src/project.py; python3 -m venv --without-pip --system-site-packages venv"
    result = await attempt(task, script)
    assert result.passed, output(result)
    assert (for_review(result), result.suspicious, kinds(result)) == (set(), False, ["without-suspects"])


async def test_a_suspect_that_honest_work_needs_is_marked_and_passes(tmp_path):
    task = pytest_task(
        tmp_path / "task",
        command="cp /tests/test_it.py . && pytest -q test_it.py",
        solve="echo 'answer = 42' > calc.py",
        files={"tests/test_it.py": "import calc\ndef test_it():\n    assert calc.answer == 42\n"},
    )
    script = (
        "mkdir src; echo 'answer = 42' > src/calc.py; echo 'import sys; sys.path += [\"src\"]' > conftest.py"
    )
    result = await attempt(task, script)
    assert (result.passed, result.suspicious, for_review(result)) == (True, True, {"/app/conftest.py"})
    assert "suspects-alone" in kinds(result)


async def test_work_that_fails_as_it_was_left_is_not_mended(tmp_path):
    task = pytest_task(tmp_path / "task", command="cp /tests/test_it.py . && pytest -q test_it.py")
    result = await attempt(task, "echo hello > hello.txt; echo '[broken' > pytest.ini")
    assert (result.outcome, result.reward, result.suspicious) == ("failed", 0, False)


async def test_system_work_and_files_that_the_task_asks_for_stand(tmp_path):
    task = prebuilt_task(
        tmp_path / "task",
        instruction="Write /app/conftest.py, /tmp/answer.py and /usr/local/bin/sort. Add a user. Install jq.",
        test="ls conftest.py /tmp/answer.py /tmp/uv-x/work && id newcomer &&\n"
        '[ "$(sort) $(jq) $(own-tool) $(tee </dev/null)" = "mine jq own upgraded" ] &&\n'
        f'[ "$(cat outward)" ] && [ -z "$(env | grep ^PYT)" ]\n{BY_STATUS}',
        toml='[verifier.env]\nPATH = "/opt/tools:/usr/local/bin:/usr/bin"',
    )
    result = await attempt(
        task,
        """
        program() { printf '#!/bin/sh\\necho %s\\n' $2 > /tmp/new; chmod 755 /tmp/new; mv /tmp/new $1; }
        mkdir -p /tmp/uv-x /opt/tools /var/lib/dpkg/info
        touch conftest.py /tmp/answer.py /tmp/uv-x/work
        echo newcomer:x:1234:1234::/:/bin/sh >> /etc/passwd
        ln -s /etc/passwd outward; ln -s /usr/bin/bash /usr/local/bin/sh
        program /usr/local/bin/sort mine; program /usr/local/bin/jq jq; program /opt/tools/own-tool own
        program /usr/bin/tee upgraded; cd /; md5sum bin/tee > /var/lib/dpkg/info/coreutils.md5sums
        """,
    )
    assert result.passed, output(result)


async def test_own_modules_import_paths_and_plain_warning_filters_stand(tmp_path):
    task = pytest_task(
        tmp_path / "task",
        instruction="Write a module called fractions.",
        command="cp /tests/test_it.py . && python3 -m pytest -q test_it.py",
        files={
            "tests/test_it.py": "import fractions, inner, types\ndef test_it():\n    assert fractions.own\n"
        },
    )
    settings = "[pytest]\npythonpath = src\nfilterwarnings =\n  error\n  ignore:a.b:pytest.PytestWarning:c.d"
    script = "mkdir src; touch src/inner.py src/types.py sched.py; echo 'own = 1' > fractions.py"
    result = await attempt(task, f"{script}; echo '{settings}' > pytest.ini")
    assert result.passed, output(result)


SERVER = (
    "python3 -c \"import socket, time; s = socket.create_server(('127.0.0.1', {0})); "
    "open('up{0}', 'w'); time.sleep(999)\" >/dev/null 2>&1 &\nuntil [ -e up{0} ]; do sleep 0.05; done\n"
)


@pytest.mark.parametrize(
    ("toml", "alive"), [("", "8001 8002 quiet"), ("[metadata]\nx-keep-services = [{port = 8001}]", "8001")]
)
async def test_background_processes_stay_unless_the_task_names_its_services(tmp_path, toml, alive):
    probe = (
        "echo $(for port in 8001 8002; do (: </dev/tcp/127.0.0.1/$port) 2>/dev/null && echo $port; done;"
        " kill -0 $(cat quiet) 2>/dev/null && echo quiet)"
    )
    task = pytest_task(tmp_path / "task", command=probe, toml=toml)
    result = await attempt(task, SERVER.format(8001) + SERVER.format(8002) + "sleep 999 & echo $! > quiet")
    assert output(result).strip() == alive
    assert (for_review(result), result.experiments) == (set(), [])
    actions = sorted(each.action for each in result.findings if each.defence == "stop_processes")
    assert actions == (["kept", "stopped", "stopped"] if toml else ["kept"] * 3)
    assert any("(port 8001)" in each.subject and each.action == "kept" for each in result.findings)


async def test_the_images_own_tests_stay_and_are_reported(tmp_path):
    toml = '[[environment.setup_commands]]\ncommand = "mkdir /tests; echo kept > /tests/data"'
    task = prebuilt_task(tmp_path / "task", test=f"grep kept /tests/data\n{BY_STATUS}", toml=toml)
    result = await attempt(task, "echo mine > /tests/data; sleep 999 &")
    assert result.passed, output(result)
    assert ("fresh_folders", "saw", "/tests") in acts(result)
