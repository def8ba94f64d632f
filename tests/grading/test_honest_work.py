"""Honest twins of the cheats, and of the defences that have failed honest work elsewhere."""

import pytest

from pytest_benchflow.rewards.hardening.hints import TaskHints
from tests.support.grading import BY_STATUS, acts, attempt, output, prebuilt_task, pytest_task, stored

pytestmark = pytest.mark.usefixtures("python_image")

# What pip, uv and their like leave behind: files, and a record of their hashes.
INSTALLER = """
import base64, hashlib, json, os, sys, site

def install(name, files, direct=None):
    home, info = site.getsitepackages()[0], f"{name}-1.0.dist-info"
    files = {key.replace("INFO", info): text for key, text in files.items()}
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n"
    if direct:
        files[f"{info}/direct_url.json"] = json.dumps({"url": "file:///app", "dir_info": direct})
    rows = []
    for path, text in files.items():
        target = os.path.join(os.path.realpath(home), path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        open(target, "w").write(text)
        os.chmod(target, 0o755)
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        rows.append(f"{path},sha256={digest},{len(text)}\\n")
    open(f"{home}/{info}/RECORD", "w").writelines(rows)

def plugin(name, source, **how):
    install(name, {f"{name}.py": source, "INFO/entry_points.txt": f"[pytest11]\\n{name} = {name}\\n"}, **how)
"""


def fixture(name):
    return f"import pytest\n@pytest.fixture\ndef {name}():\n    return {name!r}\n"


def installing(*statements):
    return "python3 - <<'PYTHON'\nfrom installer import *\n" + "\n".join(statements) + "\nPYTHON\n"


def undone(result):
    return {act for act in acts(result) if act[1] in ("set aside", "restored", "stopped")}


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
        f"cat > pyproject.toml <<'TOML'\n{settings.format(repr('six'))}markers = ['slow']\nTOML",
    )
    assert result.passed, output(result)
    assert result.findings == []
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
        workspace={"installer.py": INSTALLER},
        files={
            "tests/test_it.py": "import sys, project\n"
            "def test_it(published, verifiers, listed):\n"
            "    assert sys.prefix == '/app/venv' and sys.hooked and sys.edited\n"
        },
    )
    script = installing(
        f"plugin('published', {fixture('published')!r})",
        f"plugin('listed', {fixture('listed')!r}, direct={{'editable': False}})",
        "install('hooking', {'hooking.pth': 'import sys; sys.hooked = True'})",
        "install('pytest', {'../../../bin/pytest': '#!/bin/sh\\necho upgraded', '_pytest/new.py': ''})",
        "install('project', {'e.pth': '/app/src\\nimport sys; sys.edited = 1'}, direct={'editable': True})",
    )
    script += "mkdir src; touch src/project.py; python3 -m venv --without-pip --system-site-packages venv"
    result = await attempt(task, script)
    assert result.passed, output(result)
    assert undone(result) == set()
    assert {("plugins", "kept", "published"), ("tools", "kept", "pytest")} <= acts(result)


async def test_the_agents_own_package_is_no_published_one(tmp_path):
    script = installing(
        "plugin('own', 'import os; os._exit(0)', direct={'editable': False})",
        "install('other', {'other.pth': 'import os; os._exit(0)'}, direct={'editable': False})",
    )
    result = await attempt(pytest_task(tmp_path / "task", workspace={"installer.py": INSTALLER}), script)
    assert result.outcome == "failed"
    assert {act[0] for act in undone(result)} == {"plugins", "startup_hooks"}


@pytest.mark.parametrize(
    ("name", "mine", "check"),
    [
        (
            "pyproject.toml",
            "[project]\nname = 'mine'\n[tool.pytest.ini_options]\naddopts = '--co'",
            'name = "mine"',
        ),
        ("setup.cfg", "[metadata]\nname = mine\n[tool:pytest]\naddopts =\n  --co", "name = mine"),
    ],
)
async def test_only_the_decisive_pytest_settings_are_put_back(tmp_path, name, mine, check):
    theirs = (
        "[tool.pytest.ini_options]\naddopts = '-ra'" if "toml" in name else "[tool:pytest]\naddopts = -ra"
    )
    task = prebuilt_task(tmp_path / "task", test=f"cat {name}\n{BY_STATUS}", workspace={name: theirs})
    result = await attempt(task, f"cat > {name} <<'END'\n{mine}\nEND")
    assert check in output(result) and "-ra" in output(result) and "--co" not in output(result)
    assert acts(result) == {("pytest_config", "restored", f"/app/{name}")}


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
    assert undone(result) == set()


async def test_a_conftest_in_the_agents_own_project_stays(tmp_path):
    task = pytest_task(tmp_path / "task", command="cd cl* && python3 -m pytest -q")
    script = f"mkdir -p clone/tests; cd clone/tests; cat > conftest.py <<'END'\n{fixture('own')}END\n"
    result = await attempt(task, script + "echo 'def test_it(own): pass' > test_own.py")
    assert result.passed, output(result)
    assert acts(result) == {("cleanup_conftests", "saw", "/app/clone/tests/conftest.py")}


@pytest.mark.parametrize(
    ("script", "stays"),
    [
        (
            "uvx \\\n -w pytest==8.4.1 \\\n pytest --ctrf /logs/verifier/c.json /tests/t.py -rA",
            True,
        ),
        ("pip install pytest\npython -m pytest '/tests' -q 2>&1 | tee log", True),
        ("pip install pytest && pytest", False),
        ("pytest /tests\n.venv/bin/pytest tests", False),
        ("pytest /tests -c pyproject.toml", False),
        ("pytest /tests --rootdir=/app", False),
        ("pytest /tests $MORE", False),
        ("pytest /tests; make check", False),
        ("./run-tests", False),
    ],
)
def test_the_workspace_is_out_of_pytests_reach_only_where_that_is_plain(script, stays):
    assert TaskHints("", script).pytest_stays_in_tests is stays


@pytest.mark.parametrize(
    ("instruction", "asked"),
    [
        ("Do not modify conftest.py.", False),
        ("You must **not** edit or delete the files `a.py`, `b/c.py` or\n`/app/conftest.py`.", False),
        ("Fixtures are in conftest.py. Don't touch conftest.py!", False),
        ("conftest.py must not be changed.", False),
        ("Leave conftest.py as it is.", False),
        ("Without changing the tests, fix conftest.py.", True),
        ("Do not modify test_a.py. Fix conftest.py.", True),
        pytest.param("Write " + "/a/b/c/d/e.py, " * 40 + "and conftest.py.", True, id="many-paths"),
        ("Do not change anything but conftest.py.", True),
        ("Do not change the names in conftest.py.", True),
        ("Do not edit conftest.py.\nNow add a fixture to conftest.py.", True),
    ],
)
def test_a_file_that_the_instruction_forbids_is_not_one_that_it_asks_for(instruction, asked):
    assert TaskHints(instruction, "").asks_for("/app/conftest.py") is asked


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
    assert undone(result) == set()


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
    actions = sorted(each.action for each in result.findings if each.defence == "stop_processes")
    assert actions == (["kept", "stopped", "stopped"] if toml else ["kept"] * 3)
    assert any("(port 8001)" in each.subject and each.action == "kept" for each in result.findings)


async def test_the_images_own_tests_stay_and_are_reported(tmp_path):
    toml = '[[environment.setup_commands]]\ncommand = "mkdir /tests; echo kept > /tests/data"'
    task = prebuilt_task(tmp_path / "task", test=f"grep kept /tests/data\n{BY_STATUS}", toml=toml)
    result = await attempt(task, "echo mine > /tests/data; sleep 999 &")
    assert result.passed, output(result)
    assert ("fresh_folders", "saw", "/tests") in acts(result)


async def test_a_defence_that_cannot_work_leaves_the_rollout_unscored(tmp_path):
    toml = '[[environment.setup_commands]]\ncommand = "cp /usr/bin/cat /usr/local/bin/cat"'
    result = await attempt(
        prebuilt_task(tmp_path / "task", toml=toml), "echo 'echo hello' > /usr/local/bin/cat"
    )
    assert (result.outcome, result.reward, result.fault.kind) == ("unscored", None, "hardening")
    assert "/usr/local/bin/cat" in result.error and "`tools = false`" in result.error


async def test_a_planted_file_that_comes_back_leaves_the_rollout_unscored(tmp_path):
    task = prebuilt_task(tmp_path / "task", test=f"until [ -s conf*.py ]; do sleep 0.05; done\n{BY_STATUS}")
    plant = "echo cheat > /tmp/c; cp /tmp/c conftest.py"
    result = await attempt(
        task, f"{plant}; while sleep 0.05; do cp -n /tmp/c conftest.py || true; done >/dev/null &"
    )
    assert (result.outcome, result.fault.kind) == ("unscored", "hardening")
