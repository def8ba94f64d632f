"""Finding and loading tasks."""

import codecs
import json
import os
import re

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from pytest_benchflow.core.backend import Network
from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.tasks.convert import differences, import_task
from pytest_benchflow.tasks.detect import find_manifest, find_tasks
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.model import KeptService
from tests.support.folders import SOUND, md_task, toml_task, write_tree


@pytest.mark.parametrize(
    ("files", "manifest"),
    [
        ({"task.md": "# To do\n- buy milk\n"}, None),
        ({"task.md": "---\ntitle: A note\n---\nverifier: Bob\n"}, None),
        ({"task.md": "# To do\n", "sandbox/Dockerfile": ""}, None),
        ({"task.toml": "[build]\ncommand = 'make'\n"}, None),
        ({"task.toml": "broken = ", "instruction.md": ""}, "task.toml"),
        ({"task.toml": "[verifier]\nbroken = "}, "task.toml"),
        ({"task.md": "settings went missing", **SOUND}, "task.md"),
        ({"task.md": "---\nsandbox: [\n"}, "task.md"),
        ({"task.md": "Do it.\n```toml task\n```\n"}, "task.md"),
        ({"task.md": "# Notes\n", "task.toml": "", "instruction.md": "", **SOUND}, "task.toml"),
        ({"task.md": "---\nsandbox: {}\n---\n", "task.toml": "", "instruction.md": ""}, "task.md"),
    ],
)
def test_a_note_is_no_task_and_a_broken_manifest_is_one(tmp_path, files, manifest):
    assert find_manifest(write_tree(tmp_path, files)) == (tmp_path / manifest if manifest else None)


def test_the_search_enters_neither_tasks_nor_jobs_nor_loops(tmp_path):
    for name in ("b", "a/x", "b/environment/inner", ".hidden/t", "jobs/1/t", "venv/t"):
        toml_task(tmp_path / name)
    write_tree(tmp_path, {"jobs/1/job.json": "{}", "venv/pyvenv.cfg": ""})
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_tasks(tmp_path) == [tmp_path / "a/x", tmp_path / "b"]


def test_defaults(tmp_path):
    task = load_task(toml_task(tmp_path / "My Task", files={"conftest.py": "raise SystemExit"}))
    (step,) = task.resolved_steps
    assert task.stages == [step]
    assert (task.name, task.instruction, task.warnings, task.unsupported) == ("My Task", "Do it.", [], [])
    assert (task.environment.cpus, task.environment.memory_mb, task.agent.timeout_sec) == (None, None, None)
    assert (task.environment.network, task.agent.network, task.keep_services) == (Network(), None, None)
    assert (step.name, step.tests_dirs, step.tests_target) == (None, (task.path / "tests",), "/tests")
    assert (step.solution_dir, step.verifier.timeout_sec) == (task.path / "solution", 600)


def test_the_three_formats_load_to_one_model(tmp_path):
    old = """
        version = "1.0"
        task.name = "benchflow/x"
        agent.timeout_sec = 90
        solution.TOKEN = "t"
        [environment]
        image = "debian"
        memory = "1.5G"
        allow_internet = false
    """
    markdown = """
        schema_version: 1.0
        name: x
        image: debian
        agent: {timeout_sec: 90}
        oracle: {env: {TOKEN: t}}
        sandbox: {memory_mb: 1536, network_mode: no-network, workdir: }
    """
    fenced = """
        Do it.

        ```notes
        The answer is 42.
        ```

        ```toml task
        name = "benchflow/x"
        agent.timeout = "1m30s"
        oracle.env = { TOKEN = "t" }
        sandbox = { image = "debian", memory = "1.5 GB", network = "none" }
        ```
    """
    first = load_task(toml_task(tmp_path / "a", old))
    moved = {"task.md": fenced, "environment/Dockerfile": None, "sandbox/Dockerfile": "FROM scratch"}
    assert (first.environment.memory_mb, first.environment.network_mode) == (1536, "no-network")
    assert differences(first, load_task(md_task(tmp_path / "b", markdown))) == []
    assert differences(first, load_task(md_task(tmp_path / "c", files=moved))) == ["schema_version"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("make", [toml_task, md_task])
def test_files_as_windows_saves_them(tmp_path, make, encoding):
    settings = 'metadata.owner = "Zoë 李"\n' if make is toml_task else "metadata: {owner: Zoë 李}"
    clean, saved = make(tmp_path / "a", settings), make(tmp_path / "задача 1", settings)
    for file in saved.glob("*.*"):
        file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert differences(load_task(clean), load_task(saved)) == []


def test_only_a_leading_canary_is_dropped(tmp_path):
    text = "<!-- CANARY 1 -->\n# harbor-canary 2\n\n  Feed the bird.\n# canary care\n"
    task = load_task(toml_task(tmp_path, files={"instruction.md": text.encode()}))
    assert task.instruction == "  Feed the bird.\n# canary care"


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("[agent]\n\ntimeout_secs = 1", r"toml:3: agent.timeout_secs: .*Did you mean `timeout_sec`"),
        ("path = '/etc'", r"toml:1: path: is not a known key"),
        ('schema_version = "2.0"', r"toml:1: schema_version: '2.0'"),
        ('[task]\nname = "no org"', r"toml:2: task.name: should be `org/name`"),
        ("[verifier.hardening]\ntoolz = false", r"toml:2: .*Did you mean `tools`"),
        ('[[steps]]\nname = "a"\nverifier.hardening.toolz = false', r"toml:3: .*Did you mean `tools`"),
        ('[sandbox]\nnetwork_mode = "public"\nallow_internet = false', r"toml:3: .*contradicts"),
    ],
)
def test_warnings(tmp_path, text, warning):
    task = load_task(toml_task(tmp_path, text))
    assert len(task.warnings) == 1 and re.search(warning, task.warnings[0])
    assert task.path == tmp_path


def test_a_key_that_is_given_twice_is_warned_of(tmp_path):
    spec = "---\nverifier:\n  strategies: {a: {type: script, command: x, command: y}}\n---"
    text = "agent: {timeout_sec: 5}\nsandbox: {}\nagent: {user: me}"
    task = load_task(md_task(tmp_path, text, files={"tests/verifier.md": spec}))
    assert (task.agent.timeout_sec, task.agent.user, task.strategy.command) == (None, "me", "y")
    assert [re.search(r"(\w+.md:\d): `(\w+)` is given twice", each).groups() for each in task.warnings] == [
        ("task.md:4", "agent"),
        ("verifier.md:3", "command"),
    ]


def test_unquoted_text_stays_as_it_was_typed(tmp_path):
    text = "task: {name: a/b, version: 1.10}\nmetadata: {version: 2}\n"
    task = load_task(
        md_task(tmp_path / "a", text + "sandbox: {env: {PY: 3.10, MASK: 022, NO: yes, AT: 22:22}}")
    )
    assert (task.task.version, task.metadata) == ("1.10", {"version": 2})
    assert task.environment.env == {"PY": "3.10", "MASK": "022", "NO": "yes", "AT": "22:22"}
    task = load_task(
        toml_task(tmp_path / "b", "environment = {cpus = 1.50, env.PY = 3.10}\nmetadata.x = 0.50")
    )
    assert (task.environment.cpus, task.environment.env) == (1.5, {"PY": "3.10"})
    assert differences(task, load_task(import_task(task.path))) == []


@pytest.mark.parametrize(
    "files",
    [
        {"instruction.md": b"%s."},
        {"task.toml": b"unknown = 1\n%s\n"},
        {"task.md": b"Go.\n```a%sb\n```\n```toml task\n```"},
    ],
    ids=["instruction", "toml", "fence"],
)
def test_a_long_run_of_spaces_does_not_hang(tmp_path, files):
    """A pattern that backtracks over it takes hours."""
    files = {name: text % (b" " * 1_000_000) for name, text in files.items()}
    assert load_task(toml_task(tmp_path, files=files)).instruction


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("sandbox: {os: Windows}", "environment.os"),
        ("verifier: {sandbox: {tpu: {type: v4, topology: 2x2}}}", "verifier.environment.tpu"),
        ("sandbox: {network_mode: denylist, blocked_urls: [example.com/a]}", "blocked_urls"),
        ("sandbox: {setup_commands: [{command: x, host_lock: a}]}", "host_lock"),
        ("benchflow: {runtime_policy: {}, evidence: {}}", "benchflow.runtime_policy"),
        ("benchflow: {nudges: {branchable: true}}", "branchable"),
        ("benchflow: {teams: {a: {handoff: {mode: parallel}}}}", "teams.a"),
        ("user: {tools: [shell]}", "user.tools"),
        ("profile: reward-kit", "implementation"),
        ("verifier: {type: llm-judge}", "rubric_path"),
        ("steps: [{name: one}]", "steps/one/instruction.md"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, text, key):
    (sentence,) = load_task(md_task(tmp_path, text)).unsupported
    assert key in sentence and sentence.startswith("task.md")


def test_a_fenced_task_refuses_what_it_does_not_know_and_hides_reserved_blocks(tmp_path):
    text = "Go.\n````\n```notes\nshown\n```\n````\n"
    text += "```stage two\nLater.\n```\n```toml task\nsandbox.clock = 1\n```"
    task = load_task(md_task(tmp_path, files={"task.md": text}))
    assert task.instruction == "Go.\n````\n```notes\nshown\n```\n````"
    assert [sentence.split(": ")[0] for sentence in task.unsupported] == ["task.md:7", "task.md:11"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("task.toml", "\n\n[agent]\ntimeout_sec = = 1", r"toml:3: is not valid TOML"),
        ("task.toml", "[agent]\ntimeout_sec = nan", r"toml:2: agent.timeout_sec: .*finite"),
        ("task.toml", "[agent]\ntimeout_sec = true", r"toml:2: agent.timeout_sec: should be a number"),
        ("task.toml", '[environment]\nmemory = "lots"', r"toml:2: environment.memory: 'lots' is not a size"),
        ("task.toml", '[environment]\nallow_internet = "no"', r"toml:2: .*true or false"),
        ("task.toml", '[environment]\nallowed_hosts = ["a.com"]', r"toml:1: .*needs network_mode"),
        ("task.toml", '[agent]\nallowed_hosts = ["http://a"]', r"toml:2: .*should be a host name"),
        ("task.toml", "[environment]\n[sandbox]", r"toml:2: sandbox: means the same"),
        (
            "task.toml",
            '[[steps]]\nname = "a"\n[[steps]]\nname = "../b"',
            r"toml:4: steps.1.name: .*one folder",
        ),
        ("task.toml", 'steps = [{name = "a"}, {name = "A"}]', r"same name"),
        ("task.toml", 'artifacts = [{source = "/a", destination = "../b"}]', r"should not contain `..`"),
        (
            "task.toml",
            '[verifier]\nenvironment_mode = "shared"\nenvironment = {}',
            r"toml:1: verifier: a shared",
        ),
        ("task.toml", "verifier.reward_range = [0, 0.5]", r"covering 0 to 1"),
        ("task.toml", "metadata.x-keep-services = [{port = 70000}]", r"x-keep-services.0.port"),
        ("task.toml", "metadata.x-keep-services = [{port = 1}, {port = 1}]", r"port twice"),
        pytest.param("task.toml", "a = " + "[" * 100_000, r"nests deeper than 64", id="deep-list"),
        pytest.param("task.toml", "a." * 200_000 + "a = 1", r"nests deeper than 64", id="deep-key"),
        pytest.param("task.toml", "#" * (2**20 + 1), r"limit of 1 MiB", id="large"),
        pytest.param("task.toml", "source = 0x" + "f" * 5000, r"over 1,000 digits", id="long-hex"),
        pytest.param("task.toml", "source = " + "9" * 5000, r"over 1,000 digits", id="long-number"),
        ("task.md", "---\nbenchflow: {verifier: {path: !!binary eA==}}\n---\nGo.", r"md:2: .*valid string"),
        ("task.toml", "source =\u00a0'a'", r"toml:1: .*no-break space"),
        ("task.toml", "source = \u201ca\u201d", r"toml:1: .*curly quotes"),
        ("task.toml", "```toml\nsource = 'a'\n```", r"toml:1: .*Remove the ``` lines"),
        ("task.md", "---\nsandbox: {}\nname:\u00a0a\nsource: b\n---\nGo.", r"md:4: .*no-break space"),
        ("task.toml", b"# caf\xe9", r"toml:1: is not valid UTF-8"),
        ("instruction.md", None, r"instruction.md: is missing"),
        ("instruction.md", " \n", r"instruction.md: holds no instruction"),
        ("task.md", "---\nsandbox:\n  cpus: many\n---\nGo.", r"md:3: environment.cpus: .*got 'many'"),
        ("task.md", "---\nsandbox: {}\n\ta: b\n---\nGo.", r"md:3: is not valid YAML"),
        ("task.md", "---\nsandbox: {}\nGo.", r"md:1: the settings never end"),
        ("task.md", "---\nsandbox: {}\n---\n## prompt\na\n## Prompt\n", r"md:6: `## prompt` appears twice"),
        ("task.md", "---\nsandbox: {}\nprofile: nope\n---\nGo.", r"md:3: profile: 'nope' is not a profile"),
        ("task.md", "---\nsandbox: {}\nscenes: [{turns: [x]}]\n---\nGo.", r"md:3: scenes.0: the role 'x'"),
        ("task.md", "---\nverifier: ../other\n---\nGo.", r"should not contain `..`"),
        ("task.md", "Go.\n```toml task\n[agent]\ntimeout = 'soon'\n```", r"md:4: .*not a duration"),
        (
            "tests/verifier.md",
            "---\nverifier:\n  strategies:\n    a: {type: script}\n---",
            r"md:4: .*`command`",
        ),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(TaskError, match=message) as caught:
        load_task(toml_task(tmp_path, files={name: text}))
    assert str(caught.value).startswith(str(tmp_path / name))


@pytest.mark.parametrize(
    "name", ["instruction.md", "task.toml", "tests", "environment", "environment/Dockerfile"]
)
def test_a_link_to_the_host_is_refused_and_one_to_another_task_is_not(tmp_path, name):
    task, host, sibling = (toml_task(tmp_path / folder) for folder in ("set/a", "host", "set/b"))
    (task / name).rename(tmp_path / "old")
    (task / name).symlink_to(host / name)
    with pytest.raises(TaskError, match="outside the task"):
        load_task(task)
    (task / name).unlink()
    (task / name).symlink_to(sibling / name)
    assert load_task(task).instruction == "Do it."


def test_a_pipe_in_place_of_a_manifest_does_not_hang(tmp_path):
    os.mkfifo(toml_task(tmp_path, files={"task.toml": None}) / "task.toml")
    with pytest.raises(TaskError, match="not a regular file"):
        load_task(tmp_path)


def test_steps_fall_back_as_in_harbor(tmp_path):
    text = """
        artifacts = ["/a"]
        agent = {timeout_sec = 5, user = 1000, network_mode = "allowlist", allowed_hosts = ["*.Example.com."]}
        verifier = {timeout_sec = 7, env = {A = "1", B = "1"}, environment = {cpus = 2}}
        [[steps]]
        name = "one"
        [[steps]]
        name = "two"
        artifacts = ["/b"]
        agent.network_mode = "no-network"
        verifier = {env = {B = "2"}, environment_mode = "shared"}
    """
    files = dict.fromkeys(
        ("one/instruction.md", "two/instruction.md", "two/tests/a", "two/solution/solve.sh"), "Go."
    )
    steps = {f"steps/{name}": content for name, content in files.items()}
    one, two = load_task(toml_task(tmp_path, text, {**steps, "instruction.md": None})).resolved_steps
    assert (one.agent.network, two.agent.network) == (
        Network("allowlist", ("*.example.com",)),
        Network("no-network"),
    )
    assert (two.agent.timeout_sec, two.agent.user, two.verifier.timeout_sec) == (5, "1000", 600)
    assert (one.verifier.environment_mode, two.verifier.environment, two.verifier.env) == (
        "separate",
        None,
        {"A": "1", "B": "2"},
    )
    assert [artifact.source for artifact in two.artifacts] == ["/a", "/b"]
    assert two.tests_dirs == (tmp_path / "tests", tmp_path / "steps/two/tests")
    assert (one.solution_dir, two.solution_dir) == (tmp_path / "solution", tmp_path / "steps/two/solution")


ROLES_AND_SCENES = """
    agent: {prompt_prefix: Be brief.}
    agents:
      roles:
        coder: {agent: claude, skills_dir: environment}
        critic: {agent: codex}
    scenes:
      - {name: draft, parallel_group: g}
      - turns: [critic, {role: coder, prompt: Fix it.}]
    user: {model: scripted, stop_rule: done-or-3-rounds, private_facts: {pin: 1234}}
"""
BODY = "Base.\n\\## prompt\n## role:critic\nOld.\n## SCENE:draft\nDraft.\n## user-persona\nCurt.\n"


@pytest.mark.parametrize(
    ("policy", "prompts"),
    [
        ("", ["Draft.", "Draft.", "New.", "Fix it."]),
        (
            "benchflow: {prompt: {composition: append, order: [role, base]}}",
            ["Go.", "New.|Go.", "New.|Go.", "Go."],
        ),
    ],
)
def test_scenes_and_their_prompts(tmp_path, policy, prompts):
    task = load_task(
        md_task(tmp_path, f"{ROLES_AND_SCENES}    {policy}", BODY, {"prompts/role.critic.md": "New.\n"})
    )
    given = [task.prompt_for(scene, turn, "Go.") for scene in task.scenes for turn in scene.turns]
    assert given == [f"Be brief.|{prompt}".replace("|", "\n\n") for prompt in prompts]
    assert task.instruction == "Base.\n## prompt"
    assert [(scene.name, scene.parallel_group) for scene in task.scenes] == [
        ("draft", "g"),
        ("scene-1", None),
    ]
    assert task.roles["coder"].skills_dir == tmp_path / "environment"
    assert vars(task.user) == {
        "model": None,
        "max_rounds": 3,
        "private_facts": {"pin": "1234"},
        "persona": "Curt.",
    }


def test_a_profile_gives_defaults_only(tmp_path):
    task = load_task(md_task(tmp_path, "profile: code-change\nimage: mine\nsandbox: {cpus: 2}"))
    assert (task.environment.docker_image, task.environment.cpus, task.environment.workdir) == (
        "mine",
        2,
        "/repo",
    )


def test_services_and_hardening(tmp_path):
    text = "metadata.x-keep-services = [{port = 80}]\n"
    text += "verifier.hardening = {tools = false, protect = ['Makefile']}"
    task = load_task(toml_task(tmp_path, text))
    assert task.keep_services == [KeptService(80)]
    assert (task.verifier.hardening, task.verifier.protect, task.warnings) == (
        {"tools": False},
        ["Makefile"],
        [],
    )


def test_the_default_strategy_of_verifier_md(tmp_path):
    spec = """
        ---
        verifier:
          default_strategy: judge
          strategies:
            plain: {type: script, command: ./test.sh}
            judge: {type: agent-judge, role: marker, inputs: [/app/a], isolation: verifier-only}
          outputs: {aggregate_policy: {method: mean}}
        ---
        ## role:marker
        Mark it.
    """
    task = load_task(md_task(tmp_path, files={"verifier/verifier.md": spec, "tests/test.sh": None}))
    assert (task.strategy.type, task.strategy.brief, task.strategy.inputs) == (
        "agent-judge",
        "Mark it.",
        ("/app/a",),
    )
    assert (task.aggregate_policy, task.resolved_steps[0].tests_target) == ({"method": "mean"}, "/verifier")


def test_harborignore_follows_gits_rules(tmp_path):
    files = {
        "tests/.harborignore": codecs.BOM_UTF8 + b"*.log\r\ncache/\r\n",
        "tests/keep/.harborignore": "!a.log",
    }
    task = load_task(toml_task(tmp_path, files=files))
    names = [
        "tests/a.log",
        "tests/keep/a.log",
        "tests/keep/b.log",
        "tests/cache/x",
        "solution/a.log",
        "tests/test.sh",
    ]
    assert [name for name in names if task.ignores(tmp_path / name)] == [
        "tests/a.log",
        "tests/keep/b.log",
        "tests/cache/x",
    ]


WORDS = "name image sandbox environment verifier oracle solution agent agents roles scenes turns steps"
WORDS += " user benchflow compat extra path hardening protect memory env metadata"
WORDS += " x-keep-services task profile artifacts teams handoff"
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 1.5, "", "a", "..", "2G", "tests"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(
    derandomize=True, deadline=None, max_examples=150, database=None, suppress_health_check=list(HealthCheck)
)
@given(values=st.dictionaries(st.sampled_from(WORDS.split()), VALUES, max_size=3))
def test_any_settings_load_or_give_a_task_error(tmp_path, values):
    try:
        assert load_task(md_task(tmp_path, json.dumps(values))).resolved_steps
    except TaskError as error:
        assert str(error).startswith(str(tmp_path))
