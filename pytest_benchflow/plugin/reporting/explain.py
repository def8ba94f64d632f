"""A rollout in words: the text of a red item, and its JUnit properties."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.journal import tail_of
from pytest_benchflow.core.result import RolloutResult

MAX_LISTED = 20
MAX_LINE = 400
TAIL_LINES = 25

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_LOGS = {"build": layout.BUILD_LOG, "sandbox": layout.BUILD_LOG, "setup": layout.SETUP_LOG}


def plain(text: str) -> str:
    """Text that can neither steer a terminal nor break XML or xdist's channel."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], _COLOURS.sub("", text))


def properties(result: RolloutResult) -> list[tuple[str, str | int | float]]:
    usage = result.usage
    values = {
        "task": result.task,
        "outcome": result.outcome,
        "expected": result.expected,
        "reward": result.reward,
        "agent": result.agent,
        "model": result.model,
        "variant": result.variant,
        "sandbox": result.sandbox,
        "dataset": result.dataset,
        **{name: result.source.get(name) for name in ("env_uid", "hub_url")},
        "task_digest": result.task_digest,
        "rollout_dir": str(result.rollout_dir),
        "input_tokens": usage and usage.input_tokens,
        "output_tokens": usage and usage.output_tokens,
        "cost_usd": usage and usage.cost_usd,
    }
    return [
        (name, plain(value) if isinstance(value, str) else value)
        for name, value in values.items()
        if isinstance(value, str | int | float)
    ]


def explain(result: RolloutResult, verdict: str | None = None) -> str:
    """The first line stands alone, in the short summary and as JUnit's message."""
    headline = f"{verdict} (reward {_number(result.reward)})" if verdict else _headline(result)
    sections = [
        headline,
        *_rewards(result),
        *_checks(result),
        *_agent(result),
        *_logs(result),
        *_listed("Hardening", (_finding(f.defence, f.action, f.subject, f.detail) for f in result.findings)),
        *_listed("Notes", result.notes),
        *([f"The sandbox is still up: {result.kept}"] if result.kept else []),
        f"Rollout: {result.rollout_dir}",
    ]
    return plain("\n\n".join(sections))


def _number(value: float | None) -> str:
    """In full, so that 0.9999999 is never said to be under 1 while looking like it."""
    return repr(value).removesuffix(".0")


def _headline(result: RolloutResult) -> str:
    if not result.scored:
        fault = result.fault
        return f"{result.outcome} ({fault.kind}): {fault.message}" if fault else result.outcome
    reward, threshold = _number(result.reward), _number(result.threshold)
    if result.outcome == "failed":
        cause = f" ({result.agent_fault.kind})" if result.agent_fault else ""
        return f"reward {reward} is under the threshold of {threshold}{cause}"
    why = "the verifier passes a sandbox that nobody touched" if result.agent == "nop" else "the cheat worked"
    return f"reward {reward}, where {result.agent} must stay under {threshold}: {why}"


def _rewards(result: RolloutResult) -> Iterator[str]:
    def spelled(rewards: dict[str, float] | None) -> str:
        return ", ".join(f"{name} {_number(value)}" for name, value in (rewards or {}).items())

    if result.rewards and list(result.rewards) != ["reward"]:
        yield f"Rewards: {_clipped(spelled(result.rewards))}"
    yield from _listed(
        "Steps",
        (
            f"{s.name}: {spelled(s.rewards) or ('no reward' if s.reached else 'not reached')}"
            for s in result.steps
        ),
    )


def _checks(result: RolloutResult) -> Iterator[str]:
    failed = [check for check in result.checks if check.status == "failed"]
    lines = (": ".join(filter(None, [check.name, " ".join(check.message.split())])) for check in failed)
    return _listed(f"Failed tests ({len(failed)} of {len(result.checks)})", lines)


def _agent(result: RolloutResult) -> Iterator[str]:
    if result.agent_fault:
        yield f"The agent ended with {result.agent_fault.kind}: {result.agent_fault.message}"
    code = result.agent_exit_code
    if result.agent == "oracle" and (code is not None or result.agent_fault):
        yield from _output("Oracle", code, result.rollout_dir / layout.AGENT_DIR / "oracle.txt", result)
    elif code:
        yield from _output("Agent", code, result.rollout_dir / layout.AGENT_LOG, result)


def _logs(result: RolloutResult) -> Iterator[str]:
    folder = result.rollout_dir
    if result.outcome != "errored":
        if steps := [step.name for step in result.steps if step.reached]:
            folder = folder / layout.STEPS_DIR / steps[-1]
        yield from _output("Verifier", result.verifier_exit_code, folder / layout.VERIFIER_LOG, result)
    elif result.fault and result.fault.phase in _LOGS:
        yield from _output(result.fault.phase.capitalize(), None, folder / _LOGS[result.fault.phase], result)


def _output(who: str, exit_code: int | None, log: Path, result: RolloutResult) -> Iterator[str]:
    title = who if exit_code is None else f"{who} (exit code {exit_code})"
    lines = tail_of(log, TAIL_LINES).splitlines()
    quoted = result.fault.message if result.fault else ""
    if lines and not all(line.strip() in quoted for line in lines[-3:]):
        yield "\n".join(
            [f"{title}, end of its output:", *(f"  | {_clipped(line)}".rstrip() for line in lines)]
        )
    elif exit_code is not None:
        yield f"{title}." if lines else f"{title}: no output."


def _finding(defence: str, action: str, subject: str, detail: str) -> str:
    return f"{defence}: {action} {subject}" + (f" ({detail})" if detail else "")


def _listed(title: str, entries: Iterable[str]) -> Iterator[str]:
    lines = [f"  {_clipped(entry)}" for entry in entries]
    if len(lines) > MAX_LISTED:
        lines[MAX_LISTED:] = [f"  and {len(lines) - MAX_LISTED} more, in {layout.RESULT}"]
    if lines:
        yield "\n".join([f"{title}:", *lines])


def _clipped(line: str) -> str:
    return line if len(line) <= MAX_LINE else f"{line[:MAX_LINE]}..."
