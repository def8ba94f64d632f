"""Reading reports, printed summaries and scripts, and comparing a run's results with the controls'."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.rewards.verifier.evidence import Evidence
from pytest_benchflow.rewards.verifier.printed import parse_summaries
from pytest_benchflow.rewards.verifier.reports import parse_report
from pytest_benchflow.rewards.verifier.results import Results
from pytest_benchflow.rewards.verifier.sources import VerifierSources, shell_commands

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
CTRF = "/logs/verifier/ctrf.json"


def counts(results):
    return results and (results.passed, results.failed, results.skipped)


def sources(script, **files):
    named = {name.replace("_sh", ".sh").replace("_py", ".py"): text.encode() for name, text in files.items()}
    shell = {name: text for name, text in named.items() if name.endswith(".sh")}
    python = {name: text for name, text in named.items() if name.endswith(".py")}
    return VerifierSources("/tests/test.sh", {"test.sh": script.encode(), **shell}, python)


JUNIT = """<?xml version="1.0" encoding="latin-1"?><testsuites><testsuite><testcase classname="a" name="b"/>
<testcase name="c"><error/><skipped/></testcase><testcase name="d"><skipped/></testcase><error/>
</testsuite></testsuites>"""


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (JUNIT, (1, 1, 1)),
        ("<testsuite/>", (0, 0, 0)),
        ('{"results": {"tests": []}}', (0, 0, 0)),
        (json.dumps({"results": {"tests": [{"status": "failed"}] * 3000 + [{}]}}), (0, 3000, 1)),
        ('{"exitcode": 1, "tests": [{"nodeid": "a", "outcome": "error"}]}', (0, 1, 0)),
        *((bad, None) for bad in ("", "1", "<html/>", JUNIT[:-5], '{"tests": []}', "[" * 100_000)),
        ('<!DOCTYPE t [<!ENTITY a "b">]><testsuite>&a;</testsuite>', None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_report_gives_its_counts(report, expected):
    assert counts(parse_report(report.encode())) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("==== 1 failed, 2 passed, 1 xfailed, 3 warnings, 1 error in 65.1s (0:01:05) ====", (2, 2, 1)),
        ("\x1b[32m\x1b[1m3 passed\x1b[0m\x1b[32m in 0.01s\x1b[0m\r\n1 failed in 1.00s", (3, 1, 0)),
        ("no tests ran in 0.01s", (0, 0, 0)),
        ("2/4 tests collected (2 deselected) in 0.01s", (0, 0, 0)),
        ("Ran 5 tests in 0.001s\n\nFAILED (failures=1, errors=1, skipped=1)", (2, 2, 1)),
        ("Ran 2 tests in 0.001s\n\nOK (expected failures=1)", (1, 0, 1)),
        ("test result: FAILED. 4 passed; 1 failed; 2 ignored; 0 measured; 0 filtered out", (4, 1, 2)),
        ("Test Suites: 1 failed, 1 total\nTests:       1 failed, 1 skipped, 5 passed, 7 total", (5, 1, 1)),
        ("=== RUN   TestA\n--- FAIL: TestA (0.00s)\nFAIL\nFAIL\tapp\t0.1s\nok  \tlib\t0.1s", (1, 2, 0)),
        ("1..3\nok 1 - a\nnot ok 2 - b\nnot ok 3 - c # TODO", (1, 1, 1)),
        ("0 upgraded, 2 newly installed\nok 1\nInstalled 6 packages in 4ms\n3 failed logins", None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_printed_summary_gives_its_counts(output, expected):
    assert counts(parse_summaries(output)) == expected


@pytest.mark.parametrize(
    ("script", "paths"),
    [
        (f"uvx \\\n -w pytest==8 \\\n pytest --ctrf {CTRF} /tests/t.py", [CTRF]),
        ('L="${OUT:-/logs/verifier}"\npytest --ctrf="$L/ctrf.json"', [CTRF]),
        (
            "cd /src && pytest --junit-xml=out/r.xml; pytest --junitxml r.xml",
            ["/src/out/r.xml", "/src/r.xml"],
        ),
        ('pytest --junitxml "$(mktemp)"', [None]),
        ("pytest --junitxml /tmp/r.xml; rm /tmp/r.xml", [None]),
        (f"# don't --ctrf {CTRF}\necho 'use --ctrf {CTRF}'", []),
        ("python3 /tests/run.py", ["/tmp/r.xml"]),
    ],
)
def test_the_reports_that_scripts_ask_for(script, paths):
    files = {"run_py": 'run(["pytest", "--junitxml", "/tmp/r.xml"])', "unused_sh": "pytest --ctrf /x"}
    assert sources(script, **files).requested_reports("/app") == paths


@pytest.mark.parametrize(
    ("script", "prints"),
    [
        ("if A=b timeout 60 python -m pytest -q /tests 2>&1 | tee log; then :; fi > reward.txt", True),
        ("uvx -w pytest==8 --with 'numpy>=2' pytest /tests", True),
        ("python3 -m unittest discover", True),
        ("bash /tests/inner.sh", True),
        ("bash /tests/inner.sh > log", False),
        ("pip install pytest; uv pip install pytest; python -m pip install pytest; pytest --version", False),
        ("uvx --with pytest ruff", False),
        ("pytest > log; pytest | grep x; out=$(pytest); pytest -qq; echo pytest # pytest", False),
        ("exec > log\npytest", False),
        ("{\npytest\n} &> log", False),
        ("cat > run <<EOF\nit's\npytest\nEOF\ntrue", False),
    ],
)
def test_whether_a_summary_must_come(script, prints):
    assert sources(script, inner_sh="pytest").prints_summary == prints


@pytest.mark.parametrize(
    ("script", "logs"),
    [
        ("su nobody -c 'python /app/main.py' > /logs/verifier/out", False),
        ("runuser -u nobody -- python /tests/plain.py", False),
        ("python /tests/drops.py", False),
        (f"su nobody -c 'pytest --ctrf {CTRF}'", True),
        ("su nobody -c 'echo 1 > /logs/verifier/reward.txt'", True),
        ("su nobody <<EOF\necho 1 > /logs/verifier/reward.txt\nEOF", True),
        ('exec sudo -u dev bash "$0"', True),
        ('as() { su dev -c "$*"; }', True),
        ('D=/logs/verifier; F=$D/x; su dev -c "touch $F"', True),
        (f"export PYTEST_ADDOPTS='--ctrf {CTRF}'; su dev -c pytest", True),
        ("cd /logs/verifier; su dev -c 'touch x'", True),
    ],
)
def test_whether_another_user_may_be_meant_to_write_logs(script, logs):
    files = {"plain_py": "print(1)", "drops_py": 'run(["/app/main"], user="nobody")' * ("drops" in script)}
    verifier = sources(f"{script}\necho 0 > /logs/verifier/reward.txt", **files)
    assert (verifier.changes_user, verifier.may_log_as_another_user) == (True, logs)


def test_only_tests_that_pytest_would_collect_are_defined():
    source = """
@pytest.fixture
def test_data(): ...
async def test_a():
    def test_inner(): ...
    text = '''
def test_in_a_string(): ...
'''
class TestB:
    def test_b(self):
        def test_nested(): ...
class Helper:
    def test_helper(self): ...
"""
    files = {"test_it_py": source, "test_other_py": "def test_c(): ..."}
    assert sources("pytest /tests/test_it.py", **files).defined_tests("/tests") == {"test_a", "test_b"}
    assert sources("pytest /tests", **files).defined_tests("/tests") == {"test_a", "test_b", "test_c"}


def named(text):
    """Evidence with a report. A capital letter is a test that passed, and a small one a test that failed."""
    tests = [(letter.lower(), "passed" if letter.isupper() else "failed") for letter in text]
    return Evidence(report=Results.of(tests))


def printed(summary, *failed):
    lines = [*(f"FAILED t.py::{name} - why" for name in failed), f"{summary} in 0.1s"]
    return Evidence(printed=parse_summaries("\n".join(lines)))


MISSING = Evidence(lacks_report=True)
FAILING, PASSING = printed("1 failed, 9 passed", "a"), printed("10 passed")


@pytest.mark.parametrize(
    ("work", "untouched", "oracle", "no_better"),
    [
        (named("Abc"), named("Abc"), named("ABC"), True),
        (named("Abc"), named("Abc"), None, True),
        (named("AbcZ"), named("Abc"), named("ABC"), True),  # It added a test of its own.
        (named(""), named("Abc"), named("ABC"), True),
        (named(""), MISSING, named("ABC"), True),
        (MISSING, named("Abc"), named("ABC"), True),
        (named("aBc"), named("Abc"), named("ABC"), False),
        (named("AbC"), named("Abc"), named("ABc"), False),  # It passes what the oracle does not.
        (named("XYz"), named("Abc"), named("ABc"), False),  # The names differ from run to run.
        (named("Ab"), named("Ab"), named("Ab"), False),  # The reward does not come from these tests.
        (named("A"), named("A"), None, False),
        (MISSING, MISSING, None, False),
        (MISSING, MISSING, MISSING, False),
        (Evidence(), named("Abc"), named("ABC"), False),  # No report is asked for.
        (FAILING, FAILING, PASSING, True),
        (printed("1 failed, 12 passed", "a"), FAILING, PASSING, True),
        (printed("10 skipped"), FAILING, None, True),
        (printed("9 passed, 1 skipped"), FAILING, None, False),  # The skipped test may be another.
        (printed("1 failed, 9 passed", "b"), FAILING, PASSING, False),  # It broke a test that is ignored.
        (printed("9 passed"), FAILING, PASSING, False),  # It may have removed an old test.
        (printed("1 failed", "a"), printed("5 failed", "a"), printed("1 passed"), False),  # Subtests.
    ],
)
def test_no_progress_is_claimed_only_where_that_is_safe(work, untouched, oracle, no_better):
    assert work.is_no_better_than(untouched, oracle) == no_better


def test_a_summary_shows_the_progress_that_a_report_of_merged_cases_hides():
    def run(report, summary):
        return Evidence(report=named(report).report, printed=printed(summary).printed)

    untouched, oracle = run("Ab", "9 failed, 1 passed"), run("AB", "10 passed")
    assert not run("Ab", "1 failed, 9 passed").is_no_better_than(untouched, oracle)
    assert run("A", "1 passed, 9 deselected").is_no_better_than(untouched, oracle)


STATUSES = st.lists(st.sampled_from(["passed", "failed", "skipped"]), min_size=4, max_size=4)


@seeded
@given(STATUSES, STATUSES, st.none() | STATUSES, st.booleans())
def test_work_that_mends_a_failing_test_is_never_called_no_better(work, untouched, oracle, has_report):
    def evidence(statuses):
        results = Results.of(zip("abcd", statuses, strict=True))
        if has_report:
            return Evidence(report=results)
        return Evidence(printed=results.model_copy(update={"passed_names": [], "skipped_names": []}))

    work[0], untouched[0] = "passed", "failed"
    assert not evidence(work).is_no_better_than(evidence(untouched), oracle and evidence(oracle))


PIECES = st.sampled_from(
    [
        *"'\"\\\n;#|&<>$(){}= \0",
        *("<<E\n", "pytest ", "--ctrf ", "su ", "/tests/test.sh", "reward", "def test_", "class Test", "@"),
        *("1 passed", " in 1s", "1..1", "ok 1", "FAIL\ta\t", "Ran 1 test in 1s", "OK", "9" * 5000),
        *(
            "<testsuite>",
            "<testcase>",
            "<error/>",
            "</testcase>",
            "</testsuite>",
            '{"results":{"tests":[{}]}}',
        ),
    ]
)


@seeded
@given(st.lists(PIECES | st.text(max_size=3), max_size=20).map("".join))
def test_any_text_can_be_read(text):
    for results in filter(None, (parse_summaries(text), parse_report(text.encode()))):
        assert Results.model_validate_json(results.model_dump_json()) == results
    assert all(shell_commands(text))
    verifier = sources(text, test_a_py=text)
    assert all(path is None or path.startswith("/") for path in verifier.requested_reports("/app"))
    assert all(name.startswith("test") for name in verifier.defined_tests("/tests"))
    assert {verifier.prints_summary, verifier.may_log_as_another_user} <= {True, False}
