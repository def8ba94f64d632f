"""Tasks from traces."""

import contextlib
import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import pytest_benchflow as bf
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.sources.traces.files import reconstruct_files
from pytest_benchflow.sources.traces.generate import task_from_trace
from pytest_benchflow.sources.traces.parse import Trace, TraceCall, read_traces
from pytest_benchflow.sources.traces.scrub import Scrubber
from tests.support.images import BASE_IMAGE
from tests.support.manual import command, shown

KEY = "sk-ant-" + "api03-Zx81" * 4
HOME = "/home/someone/shop"


def opentrace(prompt, *calls, **more):
    calls = [
        {"tool_call_id": str(n), "tool_name": name, "input": given} for n, (name, given) in enumerate(calls)
    ]
    steps = [{"role": "user", "content": prompt}, {"role": "agent", "tool_calls": calls}]
    return json.dumps({"schema_version": "0.3.0", "trace_id": "t", "steps": steps, **more}) + "\n"


def test_a_real_claude_code_log_and_its_atif_become_sound_tasks(live, capsys):
    def tool(name, file, **arguments):
        return {"tool": name, "arguments": {"file_path": f"{HOME}/{file}", **arguments}}

    keep = (
        'until grep -rqs "last-cal[l]" "$CLAUDE_CONFIG_DIR"/projects; do sleep 0.1; done; '
        'cp "$CLAUDE_CONFIG_DIR"/projects/*/*.jsonl /logs/artifacts/log.jsonl'
    )
    replies = [
        tool("Read", "price.py"),
        tool("Edit", "price.py", old_string="1", new_string="2"),
        tool("Edit", "price.py", old_string="absent", new_string="never"),
        tool("Write", "new dir/конф.py", content=f'KEY = "{KEY}"\nLOG = "/home/someone/log"\n'),
        tool("Write", ".env", content="A=b\n"),
        {"shell": "echo last-call"},
        {"shell": keep},
        "Done.",
    ]
    source = live.task(
        "source",
        instruction=f"Double the price in {HOME}/price.py, and save the key {KEY}.",
        dockerfile=f"WORKDIR {HOME}\nRUN echo 'PRICE = 1' > price.py",
    )
    with bf.ScriptedServer([{"replies": replies}]) as server:
        live.run(source, "--agent=claude", "--model=claude-sonnet-4-6", f"--bench-base-url={server.url}")
    shutil.rmtree(source)
    live.write("traces/a.jsonl", next(live.path.glob("jobs/*/*/artifacts/**/log.jsonl")).read_bytes())
    live.write("traces/b.json", next(live.path.glob("jobs/*/*/trainer/atif.json")).read_bytes())

    here = [f"--image={BASE_IMAGE}", f"--sandbox={live.sandbox}"]
    code, output = command(capsys, *shown("traces.md", "pytest-benchflow generate"), *here)
    assert code == 0 and "Tasks written: 2, from 2 traces" in output and ".env is not checked" in output
    task = next(live.path.glob("tasks/*/environment/files")).parents[1]
    assert (task / "environment/files/price.py").read_text() == "PRICE = 1\n"
    assert (task / "oracle/files/price.py").read_text() == "PRICE = 2\n"
    assert (task / "oracle/files/new dir/конф.py").read_text() == 'KEY = "[redacted]"\nLOG = "~/log"\n'
    assert bf.load_task(task).instruction.startswith("Double the price in /app/price.py, and save the key [r")
    everything = "".join(f"{p}{p.read_text()}" for p in (live.path / "tasks").rglob("*") if p.is_file())
    assert "Zx81" not in everything and "someone" not in everything
    assert command(capsys, "check", "tasks")[0] == 0
    live.run(*shown("traces.md", "pytest tasks")).assert_outcomes(passed=4)


def test_what_makes_no_sound_task_is_reported_and_not_written(live, capsys):
    write = ("Write", {"file_path": "/Users/x/p/a.txt", "content": "a"})
    live.write(
        "set/open.jsonl",
        opentrace("Good", write) + opentrace("Talk") + opentrace("Bad", write, outcome={"success": False}),
    )
    blocks = [
        {"type": "tool_use", "id": "1", "name": "Write", "input": {"file_path": "a", "content": "same  \n"}},
        {"type": "tool_result", "tool_use_id": "1"},
    ]
    lines = [
        {"type": "user", "message": {"content": "Add spaces"}},
        {"type": "assistant", "message": {"content": blocks[:1]}},
        {"type": "user", "message": {"content": blocks[1:]}, "toolUseResult": {"originalFile": "same\n"}},
    ]
    live.write("set/unsound.jsonl", ("\r\n".join(map(json.dumps, lines)) + '\r\n{"half').encode("utf-8-sig"))
    live.write("set/broken.jsonl", "{}\n{\n{}\n")
    code, output = command(capsys, "generate", "set", f"--image={BASE_IMAGE}", f"--sandbox={live.sandbox}")
    assert code == 0 and [path.name[:5] for path in (live.path / "tasks").iterdir()] == ["good-"]
    for reason in (
        "no file that it wrote",
        "its work failed",
        "nop scored 1",
        "broken.jsonl:2: is not valid",
    ):
        assert reason in output
    assert command(capsys, "generate", "pytest.ini")[0] == 1
    assert command(capsys, "generate", "missing")[0] == 2


@pytest.mark.parametrize(
    ("line", "final"),
    [
        ("cat > b <<'E'\n$x > a\nE\ncat <<\"E\" > c\nE", {"a": "1", "b": "$x > a\n", "c": ""}),
        ("python a 2>&1 >/dev/null", {"a": "1"}),
        ("sed -i s/1/2/ a", {}),
        ("cat > ../b <<'E'\nx\nE", {"a": "1"}),
    ],
)
def test_shell_commands_are_followed_or_doubted(line, final):
    calls = [
        TraceCall("Write", {"path": "a", "content": "1"}, True),
        TraceCall("Bash", {"command": line}, True),
    ]
    assert reconstruct_files(Trace("atif", calls=calls)).final == final


@pytest.mark.parametrize(
    "text",
    [
        "ghp_" + "hunter2A" * 4,
        "postgres://me:hunter2@db/x",
        '"password": "hunter2"',
        "export DB_PASSWORD=hunter2",
        'DB_PASSWORD="correct horse hunter2"',
        """{"passphrase": "it's my hunter2"}""",
        "/home/hunter2/.claude/projects/-home-hunter2-shop/memory",
        "api_key: hunter2hunter2",
        "Authorization: Bearer hunter2hunter2",
        "-----BEGIN RSA PRIVATE KEY-----\nhunter2\n-----END RSA PRIVATE KEY-----",
        "plain hunter2-from-the-host",
        *("/home/hunter2/x", "file:///Users/hunter2", r"C:\Users\hunter2\x", "/mnt/c/Users/hunter2/x"),
    ],
)
def test_secrets_and_homes_are_removed(text, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2-from-the-host")
    assert "hunter2" not in Scrubber("/work")(text)


def test_a_fault_in_an_indented_document_is_named_by_its_line(tmp_path):
    (tmp_path / "a.json").write_text('{\n "schema_version": "ATIF-v1.7",\n "steps": [oops]\n}\n')
    with pytest.raises(BenchError, match=r"a\.json:3: is not valid JSON"):
        read_traces(tmp_path / "a.json")


def test_ordinary_code_is_left_alone():
    code = (
        'token = next(tokens)\nmax_tokens = 10000000\npassword = os.environ["PW"]\nsite.org/home/page /work2'
    )
    code += '\nhref="/home/index.html"\n{"password": "Enter your password"}\ninput("password: ") or "a b c d"'
    assert Scrubber("/work")(code) == code


KEYS = "type message content steps tool_calls input arguments id name role source cwd file_path edits".split()  # noqa: SIM905
JUNK = st.recursive(
    st.none()
    | st.integers()
    | st.text(max_size=4)
    | st.sampled_from(["user", "Write", "../x", "/", "//a/b", "a/b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)
_INPUT = {"file_path": "/p/a", "content": "x"}
SEEDS = [
    json.loads(
        opentrace("Do", ("Write", _INPUT), ("Edit", {"path": "/p/a", "old_str": "x", "new_str": "y"}))
    ),
    {
        "schema_version": "ATIF-v1.7",
        "steps": [
            {"source": "user", "message": "Do"},
            {"tool_calls": [{"tool_call_id": "1", "function_name": "write_file", "arguments": _INPUT}]},
        ],
    },
    {
        "cwd": "/p",
        "messages": [
            {"role": "user", "content": "Do"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "Write", "input": _INPUT}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
        ],
    },
]


def damaged(value, data):
    if not isinstance(value, dict | list) or data.draw(st.integers(0, 9)) == 9:
        return data.draw(JUNK)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = damaged(value[key], data)
    return copy


@pytest.mark.parametrize("seed", SEEDS, ids=["opentraces", "atif", "messages"])
@settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_damaged_trace_is_a_task_or_a_typed_error(tmp_path, seed, data):
    file = tmp_path / "trace.json"
    file.write_text(json.dumps(seed))
    assert "oracle/files/a" in task_from_trace(*read_traces(file), "image").files
    file.write_text(json.dumps(damaged(seed, data)))
    with contextlib.suppress(BenchError):
        for trace in read_traces(file):
            assert not any(".." in name.split("/") for name in task_from_trace(trace, "image").files)


@pytest.mark.parametrize(
    ("lines", "checked"),
    [
        (["rm -rf src/"], []),
        (["ls && mv /app/src lib"], []),
        (["sed -i s/1/2/ src/*.py"], []),
        (["ruff format ."], []),
        (["rm -f *.pyc; pytest src > log; cp x ."], ["src/m.py"]),
        (["cd src && ls", "cat > b <<'E'\nx\nE"], ["src/m.py"]),
        (["cd src", "cd /app && ls", "cat > b <<'E'\nx\nE"], ["b", "src/m.py"]),
    ],
)
def test_folders_globs_and_cd_are_doubted_too(lines, checked):
    calls = [TraceCall("Write", {"path": "src/m.py", "content": "1"}, True)]
    calls += [TraceCall("Bash", {"command": line}, True) for line in lines]
    assert sorted(reconstruct_files(Trace("atif", calls=calls)).final) == checked
