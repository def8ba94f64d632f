"""Choosing the logs that answer an attempt's model calls: its cut-off attempts', or another rollout's."""

from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.continuation import EarlierCalls, EarlierLogs
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.records import StoredConfig, read_record
from pytest_benchflow.core.result import RolloutResult, read_ungraded

#: The settings that change what a model answers, and that comparing two conversations does not show.
_MODEL_SETTINGS = ("model", "effort", "sampling", "extra_body", "token_ids", "policy_step")


def find_earlier_logs(folder: Path, given: EarlierCalls | None, *, continues: bool) -> EarlierLogs | None:
    """The logs for the attempt that has just claimed `folder`, if there are any.

    With `continues`, they include those of the rollout's own attempts that were cut off.
    """
    attempts = _attempts_of(folder)
    own = _with_same_model(_since_last_finished(attempts), folder) if continues else []
    if given is None:
        return EarlierLogs(own) if own else None

    if not given.folder.is_dir():
        raise ConfigError(f"{given.folder}: is no rollout's folder, so it has no log of model calls.")
    is_own = given.folder.resolve() == folder.resolve()
    sources = attempts if is_own else [given.folder, *_attempts_of(given.folder)]
    if given.branch:  # Its turns are those of the attempt that gave the result.
        sources = sources[:1]
    cut_off = _since_last_finished(sources)
    finished = sources[len(cut_off) : len(cut_off) + 1]
    # In its own folder, what was cut off since the rollout finished can only have been rebuilding it.
    chosen = (finished or cut_off) if is_own and not given.live else (cut_off or finished)
    result = _finished_result(chosen[0]) if chosen else None
    if not (given.live or is_own) and (ungraded := read_ungraded(given.folder)):
        chosen, result = [given.folder], ungraded
    return EarlierLogs(
        own=chosen if is_own else own if given.live else [],
        others=[] if is_own else chosen,
        other_rollout=None if is_own else "/".join(given.folder.resolve().parts[-2:]),
        live=given.live,
        branch_turn=given.branch.turn if given.branch else None,
        agent_fault=result.agent_fault if result else None,
    )


def _attempts_of(folder: Path) -> list[Path]:
    """The folders of a rollout's earlier attempts, the newest first."""
    numbered = [path for path in (folder / layout.ATTEMPTS_DIR).glob("*") if path.name.isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name), reverse=True)


def _since_last_finished(attempts: list[Path]) -> list[Path]:
    """The attempts that were cut off since the agent last finished its work, which is never continued."""
    return list(takewhile(lambda attempt: not _finished_result(attempt), attempts))


def _finished_result(attempt: Path) -> RolloutResult | None:
    """The result of an attempt whose agent finished, whether or not the verifier then gave a reward."""
    with suppress(ConfigError):
        result = RolloutResult.read(attempt)
        return result if result and result.outcome != "errored" else None
    return None


def _with_same_model(attempts: list[Path], folder: Path) -> list[Path]:
    """Those of the attempts that asked the same model in the same way as the one in `folder` does."""
    settings = _model_settings(folder) if attempts else None
    return [attempt for attempt in attempts if _model_settings(attempt) in (settings, None)]


def _model_settings(attempt: Path) -> list[object] | None:
    with suppress(ConfigError):
        settings = read_record(attempt / layout.CONFIG, StoredConfig).config
        return [settings.get(name) for name in _MODEL_SETTINGS]
    return None
