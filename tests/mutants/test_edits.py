"""The edits that make mutants and harmless changes, without a sandbox."""

import ast
import json

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.rewards.mutations.damage import damage_file
from pytest_benchflow.rewards.mutations.edits import ChangedFile, as_text, names_file
from pytest_benchflow.rewards.mutations.harmless import forbidding_words, harmless_edit
from pytest_benchflow.rewards.mutations.order import in_seeded_order
from pytest_benchflow.rollout.mutants.rebuilding import without_installs
from pytest_benchflow.rollout.path_kinds import is_by_product

SEEDED = settings(derandomize=True, max_examples=100, deadline=None, database=None)
PROGRAM = '''import logging

def total(rows):
    """Add up 2 columns."""
    found = []  # 3 at most
    for row in rows:
        if row["größe"] >= 10 and row["kind"] == "sale":
            found.append(row)
    logging.info("%d rows", len(found) + 7)
    return found
'''


def damaged(file, instruction=""):
    """The text of each mutant that edits the file, with its kind."""
    edits = damage_file(file, instruction)
    return [(edit.kind, edit.splices[0].applied_to(file.text)) for edit in edits if edit.splices]


def test_code_is_damaged_in_its_logic_and_not_in_comments_or_logging():
    texts = [text for _, text in damaged(ChangedFile("/app/a.py", PROGRAM), "Count each `sale`.")]
    changed = {line.strip() for text in texts for line in set(text.split("\n")) - set(PROGRAM.split("\n"))}
    assert {
        'if row["größe"] >= 11 and row["kind"] == "sale":',
        'if row["größe"] > 10 and row["kind"] == "sale":',
        'if row["größe"] >= 10 or row["kind"] == "sale":',
        'if row["größe"] >= 10 and row["kind"] != "sale":',
        'if row["größe"] >= 10 and row["kind"] == "salex":',
        "pass",
    } == changed
    assert all(ast.parse(text) for text in texts)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "def shout(text):\n    return text.upper()\n"),
        ("a.js", "function shout(text) {\n  return text.toUpperCase()\n}\n"),
        ("a.go", 'func Name() string {\n\treturn "Hello"\n}\n'),
        ("a.rs", "fn area(a: u32) -> u32 {\n    a*a\n}\n"),
        ("a.sh", "case $1 in\n  up) tr a-z A-Z ;;\nesac\n"),
        ("a.sh", "if x; then\n  echo yes\nfi\n"),
    ],
)
def test_the_shortest_feature_has_a_mutant(name, text):
    first, body, last, *_ = text.split("\n")
    [(_, mutant)] = damaged(ChangedFile(f"/app/{name}", text), "Print the answer.")
    assert first in mutant
    assert last in mutant
    assert body not in mutant


def test_a_shells_arithmetic_is_damaged_and_its_paths_are_not():
    mutants = damaged(ChangedFile("/app/a.sh", 'ls -l /a/* "$(( $1 * $2 ))" $(($1+$2))\n'))
    assert {text.strip() for kind, text in mutants if kind == "operator"} == {
        'ls -l /a/* "$(( $1 + $2 ))" $(($1+$2))',
        'ls -l /a/* "$(( $1 * $2 ))" $(($1-$2))',
    }


def test_only_the_lines_that_the_oracle_wrote_are_damaged():
    original = "int a = 5;\nint b = 0;\nint c = 7;\nint d = 0;\n"
    file = ChangedFile("/app/a.c", original.replace("= 0", "= 2"), original)
    mutants = damaged(file)
    assert all("int a = 5;" in text and "int c = 7;" in text for _, text in mutants)
    assert ("hunk", "int a = 5;\nint b = 0;\nint c = 7;\nint d = 2;\n") in mutants


def test_an_output_is_emptied_cut_and_changed_in_each_field():
    assert set(damaged(ChangedFile("/app/out.json", '{"n": 4,\n"ok": true}\n'))) == {
        ("empty", ""),
        ("cut", '{"n": 4,\n'),
        ("field", '{"nx": 4,\n"ok": true}\n'),
        ("field", '{"n": 4,\n"okx": true}\n'),
        ("value", '{"n": 5,\n"ok": true}\n'),
        ("value", '{"n": 4,\n"ok": false}\n'),
    }


def test_an_id_outlasts_a_change_elsewhere_in_the_file():
    def ids(text):
        return {edit.id for edit in damage_file(ChangedFile("/app/a.py", text), "")}

    assert ids(PROGRAM) < ids(f"LIMIT = 5\n{PROGRAM}")


def test_the_order_is_seeded_spread_over_the_files_and_only_grows_with_the_limit():
    files = [ChangedFile("/app/long.py", PROGRAM * 30), ChangedFile("/app/short.csv", "a,b\n1,2\n")]
    edits = [edit for file in files for edit in damage_file(file, "")]
    first = in_seeded_order(edits, 0, 6)
    assert first == in_seeded_order(reversed(edits), 0, 30)[:6] != in_seeded_order(edits, 1, 6)
    assert sum(edit.subject == "/app/short.csv" for edit in first) == 3


PIECES = [*"\n \"'\\,:{}1aé#\ufeff", "\r\n", "2.5", " == ", "//"]
CONTENTS = st.one_of(st.binary(max_size=60).map(as_text), st.lists(st.sampled_from(PIECES)).map("".join))
NAMES = st.sampled_from(["a.py", "a.c", "a.sh", "a.sql", "a.json", "a.jsonl", "a.csv", "a.tsv", "a.txt", "a"])


@SEEDED
@given(NAMES, CONTENTS, st.none() | CONTENTS)
def test_any_file_gives_edits_that_change_it_and_have_their_own_ids(name, text, original):
    file = ChangedFile(f"/app/{name}", text, original)
    texts_by_id = {}
    for edit in damage_file(file, "a 2.5"):
        for splice in edit.splices:
            assert texts_by_id.setdefault(edit.id, splice.applied_to(text)) == splice.applied_to(text) != text


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
)


@SEEDED
@given(VALUES, st.sampled_from(["json-key-order", "final-newline"]), st.sampled_from(["", "\ufeff"]))
def test_a_harmless_change_leaves_any_json_its_value(value, kind, mark):
    text = mark + json.dumps({"a": value, "b": 1})
    [splice] = harmless_edit(kind, [ChangedFile("/app/a.json", text)], "/app").splices
    assert splice.applied_to(text) != text
    assert json.loads(splice.applied_to(text).encode()) == json.loads(text.encode())


@pytest.mark.parametrize(
    ("kind", "instruction", "is_forbidden"),
    [
        ("final-newline", "The file must end with a newline.", True),
        ("json-key-order", "Keys must be sorted.", True),
        ("comment", "The program must be under 5000 bytes.", True),
        ("extra-file", "Do not create any other files.", True),
        ("extra-file", "Write the answer to a file.", False),
    ],
)
def test_an_instruction_can_forbid_a_harmless_change(kind, instruction, is_forbidden):
    assert bool(forbidding_words(kind, instruction)) == is_forbidden


def test_a_log_is_work_only_where_the_instruction_asks_for_it():
    assert is_by_product("/app/__pycache__/a.pyc", "")
    assert is_by_product("/app/run.log", "Write /app/result.log.")
    assert not is_by_product("/app/result.log", "Write /app/result.log.")


@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("apt-get update && apt-get install -y curl \\\n  jq\nls", " true && true\nls"),
        ("curl -LsSf https://astral.sh/uv/0.9.5/install.sh | sh", " true"),
        ("pip install pytest==8.4.1 >/dev/null", " true >/dev/null"),
        ("pip install -e .", None),
        ("pip install /app/dist/a.whl", None),
        ("pip install -r requirements.txt", None),
        ("pip install --index-url http://localhost:8080 mine", None),
        ("echo apt-get install curl", None),
    ],
)
def test_a_warm_verifier_loses_only_its_installs_from_a_public_index(script, left):
    assert without_installs(script.encode()).decode() == (left or script)


def test_three_mutants_from_all_over_a_long_output_stand_for_each_column():
    file = ChangedFile("/app/out.csv", "id,n\n" + "".join(f"a{row},{row}\n" for row in range(90)))
    edits = in_seeded_order(damage_file(file, ""), 0, 1000)
    for topic in ("rows", "column 0", "column 1"):
        thirds = [file.line_at(each.splices[0].start) * 3 // 92 for each in edits if each.topic == topic]
        assert sorted(thirds) == [0, 1, 2]
    assert {each.kind for each in edits[:6]} == {"leave-out", "empty", "cut", "line", "field", "value"}


@pytest.mark.parametrize(
    ("path", "text", "spared", "instruction"),
    [
        ("/app/a_pb2.py", "# Generated. DO NOT EDIT!\nsize = 12\n", "12", None),
        ("/app/a.py", "run(workers=14)\n", "14", "Use 14 workers."),
        ("/app/a.py", "pick = random.randint(5, 90)\n", "90", None),
        ("/app/a.c", 'fputs("Usage", stderr);\nreturn 2;\n', "return 2;", "Its exit code must be 2."),
        ("/etc/site.conf", "listen 80;\ngzip on;\n", "gzip on;", "Turn on gzip."),
    ],
)
def test_what_seldom_makes_work_wrong_is_spared_unless_it_is_asked_for(path, text, spared, instruction):
    def is_damaged(instruction):
        mutants = damaged(ChangedFile(path, text), instruction)
        return any(spared not in each for kind, each in mutants if kind in ("number", "value"))

    assert not is_damaged("Listen on port 80.")
    assert instruction is None or is_damaged(instruction)


def test_a_file_whose_name_is_a_plain_word_is_named_only_as_a_path():
    assert not names_file("Write a program in /app/program.py.", "/app/program")
    assert names_file("Build `program`.", "/app/program")
