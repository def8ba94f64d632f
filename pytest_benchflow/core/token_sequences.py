"""An episode as sequences of token ids, joined from those that the model's server gave for each call.

Nothing here has a tokenizer. A call continues a sequence only if its prompt begins with all of that sequence,
id for id. So each sampled token follows exactly the tokens that the server had seen when it sampled it.
"""

from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core.call_log import logged_calls
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.model_call import ModelCall

#: The failures that can come with a whole reply, which the agent was given all the same.
_FAILURES_WITH_A_REPLY = ("overflow", "refusal")


class NoTokenIdsError(ConfigError):
    """A rollout whose log lacks some of the token ids that its model saw or sampled."""


@dataclass(frozen=True)
class TokenSequence:
    """The tokens of one or more model calls, each of whose prompts extends the call before it.

    `token_ids`, `loss_mask` and `logprobs` have the same length.
    """

    role: str
    model: str
    #: Whether it is outside the agent's main conversations, as a call for a title is.
    side: bool = False
    #: The places of its calls in `RolloutResult.model_calls()`.
    calls: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list, repr=False)
    #: 1 for a token that was sampled in one of these calls, and 0 for one that the model was shown.
    loss_mask: list[int] = field(default_factory=list, repr=False)
    #: Each sampled token's log probability, as the server gave it. It is 0.0 where the mask is 0.
    logprobs: list[float] = field(default_factory=list, repr=False)


def read_token_sequences(rollout_dir: Path) -> list[TokenSequence]:
    """The sequences of a rollout's agents, in the order of their first calls. Raises `NoTokenIdsError`."""
    sequences: list[TokenSequence] = []
    for number, line in enumerate(logged_calls(rollout_dir, strict=True)):
        call = ModelCall.model_validate(line)
        if not was_sampled_for_agent(call):
            continue
        if problem := token_problem(call):
            raise NoTokenIdsError(
                f"{rollout_dir}: model call {number} {problem}. Run the rollout with token_ids=True "
                "(--bench-token-ids), against a server such as vLLM or SGLang."
            )
        prompt, sampled = call.prompt_token_ids or [], call.completion_token_ids or []
        continued = [sequence for sequence in sequences if _is_continued_by(sequence, call)]
        if not continued:
            sequences.append(TokenSequence(call.role, call.model, call.side))
        sequence = max(continued, key=lambda each: len(each.token_ids), default=sequences[-1])
        shown = prompt[len(sequence.token_ids) :]
        sequence.calls.append(number)
        sequence.token_ids.extend(shown + sampled)
        sequence.loss_mask.extend([0] * len(shown) + [1] * len(sampled))
        sequence.logprobs.extend([0.0] * len(shown) + (call.logprobs or []))
    return sequences


def was_sampled_for_agent(call: ModelCall) -> bool:
    """Whether the model gave an agent a whole reply, of at least one token."""
    is_whole = call.ok or bool(call.response and call.error and call.error.kind in _FAILURES_WITH_A_REPLY)
    return call.purpose == "agent" and is_whole and _counted_tokens(call) != 0


def token_problem(call: ModelCall) -> str | None:
    """What a call's token ids lack, as words that follow the call's name. None where they are whole."""
    if not call.completion_token_ids:
        return "has no token ids"
    if not call.prompt_token_ids:
        return "has no token ids for its prompt"
    sampled = len(call.completion_token_ids)
    if sampled < (counted := _counted_tokens(call) or 0):
        return f"has the ids of only {sampled} of its {counted} sampled tokens"
    if len(call.logprobs or ()) != sampled:
        return f"has {len(call.logprobs or ())} logprobs for its {sampled} sampled tokens"
    return None


def _counted_tokens(call: ModelCall) -> int | None:
    """How many tokens the server says that it sampled, where that count is of one choice alone."""
    match call.response:
        case {"usage": {"completion_tokens": int(count)}, "choices": [_]}:
            return count
    return None


def _is_continued_by(sequence: TokenSequence, call: ModelCall) -> bool:
    is_same_caller = (sequence.role, sequence.model, sequence.side) == (call.role, call.model, call.side)
    return is_same_caller and (call.prompt_token_ids or [])[: len(sequence.token_ids)] == sequence.token_ids
