"""A mutant that survived, or a harmless change that failed, in words."""

import textwrap

from pytest_benchflow.core.result import RolloutResult


def explain_mutant(result: RolloutResult) -> str:
    """Return what was changed, its diff, and what the author can do. The first line stands alone."""
    mutant = result.mutant
    assert mutant is not None
    where = f" in the step {mutant.step}" if mutant.step else ""
    if result.survived:
        headline = f"survived{where} with reward {result.reward:g}: {mutant.summary}"
        remedy = (
            "If this work is wrong, add a check that fails it. If it is still right, add "
            f"{mutant.id} and the reason to the task's metadata.x-mutants.harmless."
        )
    else:
        headline = f"the verifier is too strict{where}: reward {result.reward:g} with {mutant.summary}"
        remedy = (
            "Make the verifier accept this. If the instruction forbids it, add "
            f"{mutant.id} and the reason to the task's metadata.x-mutants.forbidden."
        )
    return "\n".join(filter(None, [headline, textwrap.indent(mutant.diff, "  "), remedy]))
