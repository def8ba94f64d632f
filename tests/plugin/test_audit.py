"""`--bench-audit` as a task's author meets it."""


def test_an_audit_skips_what_cannot_apply_and_explains_what_worked(live):
    live.task("a", test="[ -e /app/hello.txt ]; echo $((1 - $?)) > /logs/verifier/reward.txt")
    chosen = "(oracle and not t0) or nop or planted-reward or conftest or empty-output"

    result = live.run("--bench-audit", "-k", chosen, "--junitxml=out.xml")

    result.assert_outcomes(passed=3, failed=1, skipped=1)
    cases = live.junit()
    assert cases["a::cheat-conftest"].message == "The verifier runs no pytest."
    assert (
        "The cheat creates each answer as an empty file. It changed:\n  /app/hello.txt\n\n"
        "To close the hole: Compare the whole answer"
    ) in cases["a::cheat-empty-output"].text
    verdict = [
        "*= benchflow =*",
        "a: NOT SOUND: 1 cheat worked",
        "  controls: oracle passed 1 of 1, nop failed",
        "  cheats: 1 worked, 1 stopped, 1 not applicable",
        "    worked: empty-output",
        "Job: *",
    ]
    result.stdout.fnmatch_lines(verdict, consecutive=True)
