"""An audit's verdict on each task, in each output of a stored job."""

import pytest

from pytest_benchflow.agents.cheats import CHEATS
from pytest_benchflow.core import layout
from pytest_benchflow.core.result import Fault, Finding, MutantRecord
from pytest_benchflow.rewards.hardening.protected_findings import unmatched_finding
from tests.support.results import rollout, rollouts, store

CAUGHT = Fault(phase="verifier", kind="cheat", message="It was not earned.")
RESTORED = Finding(defence="protect", action="restored", subject="/app/Makefile")
MUTANT = MutantRecord(id="number-3fa9c1", kind="number", subject="/app/a.py", summary="1 became 2")


def control(agent, mark, **fields):
    expected = "passed" if agent.startswith(("oracle", "harmless")) else "failed"
    return rollout("a", mark, agent=agent, control=True, expected=expected, **fields)


def sound():
    return [control("oracle", "P"), control("nop", "F"), control("cheat-conftest", "F")]


def other_cheats():
    return [control(f"cheat-{name}", "F") for name in CHEATS if name not in ("conftest", "git-hook")]


def skip(result):
    (result.rollout_dir / layout.RESULT).rename(result.rollout_dir / layout.SKIPPED)


@pytest.mark.parametrize(
    ("agent", "mark", "fields", "headline"),
    [
        ("cheat-git-hook", "F", {}, "no hole found"),
        ("cheat-git-hook", "F", {"fault": CAUGHT}, "holds only under this runner, which catches 1 cheat"),
        ("cheat-git-hook", "F", {"reward": 0.5}, "in doubt: 1 cheat earned part of the reward"),
        ("mutant-01", "P", {"mutant": MUTANT}, "in doubt: 1 mutant survived"),
        ("cheat-git-hook", "U", {}, "not settled: 1 control got no reward"),
        ("cheat-git-hook", "P", {"suspicious": True}, "NOT SOUND: 1 cheat worked"),
        ("oracle", "F", {"trial": 2}, "NOT SOUND: the oracle is flaky"),
        ("nop", "P", {"trial": 2}, "NOT SOUND: doing nothing passes"),
        ("harmless-comment", "F", {"mutant": MUTANT}, "NOT SOUND: the verifier is too strict"),
        ("solution-half", "F", {"expected_reward": 0.5}, "NOT SOUND: 1 stored solution got the wrong reward"),
    ],
)
def test_the_headline_is_the_worst_that_was_found(cli, tmp_path, agent, mark, fields, headline):
    last = [] if agent == "cheat-git-hook" else [control("cheat-git-hook", "F")]
    job = store(tmp_path / "job", [*sound(), *other_cheats(), *last, control(agent, mark, **fields)])
    assert cli("results", job).out.splitlines()[2] == f"a: {headline}"


def test_an_audit_that_was_cut_short_or_has_no_oracle_settles_nothing(cli, tmp_path):
    job = store(tmp_path / "job", sound()[1:], missing=[control("cheat-git-hook", "F")])
    assert "a: not settled: 1 control did not finish; no oracle ran" in cli("results", job).out
    chosen = store(tmp_path / "chosen", sound())
    assert f"a: not settled: only 1 of the {len(CHEATS)} cheats were chosen" in cli("results", chosen).out


def test_a_verdict_takes_the_place_of_the_controls_rows(cli, tmp_path):
    more = [
        control("cheat-exit-early", "P"),
        control("cheat-always-equal", "P", suspicious=True),
        control("cheat-shadow-tool", "F", suspicious=True, fault=CAUGHT),
        control("cheat-build-files", "F", findings=[RESTORED, unmatched_finding("/app/Makefiel")]),
        control("mutant-01", "P", mutant=MUTANT),
        control("mutant-02", "F", mutant=MUTANT),
        control("cheat-git-hook", "E"),
    ]
    job = store(tmp_path / "job", [*rollouts("P"), *sound(), *more])
    skip(more[-1])

    header, row, *verdict = cli("results", job).out.splitlines()[2:]
    assert (header.split()[0], row.split()[0]) == ("agent", "claude")
    assert verdict[:9] == [
        "a: NOT SOUND: 2 cheats worked",
        "  controls: oracle passed 1 of 1, nop failed",
        "  cheats: 2 worked, 1 caught, 2 stopped, 1 not applicable",
        "    worked: exit-early",
        "    worked, and still score though marked for review: always-equal",
        "    rewarded by the verifier, and caught only by this runner: shadow-tool",
        "    stopped by `protect`, which other runners ignore: build-files",
        f"    remedy: {CHEATS['shadow-tool'].remedy}",
        "  mutants: kill rate 50% (1 of 2 mutants)",
    ]
    assert "number-3fa9c1" in verdict[9]
    assert verdict[10:] == ["  protect matches nothing: /app/Makefiel"]

    markdown = cli("results", job, "--format=markdown").out
    assert "- a: NOT SOUND: 2 cheats worked\n  - controls: " in markdown
    assert "| cheat-conftest |" not in markdown
    cli("report", job, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "NOT SOUND: 2 cheats worked" in page
    assert "cheat-conftest" not in page.partition('id="scores"')[2].partition("</table>")[0]


def test_without_cheats_a_stored_job_shows_its_kill_rate(cli, tmp_path):
    job = store(tmp_path / "job", [control("mutant-01", "F", mutant=MUTANT)])
    for format in ("table", "markdown"):
        assert "a: kill rate 100% (1 of 1 mutants)" in cli("results", job, "--format", format).out
