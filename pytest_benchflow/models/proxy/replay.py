"""Recording a rollout's model calls, and answering a later run of it from the recording."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.files import read_text, to_json
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.core.result import FORMAT_VERSION
from pytest_benchflow.models.dialects import failures
from pytest_benchflow.models.dialects.transcript import TranscriptPart, outline
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, error_body
from pytest_benchflow.models.proxy.calls import ModelCall, Purpose
from pytest_benchflow.models.proxy.differences import RequestDifference, compare, renamed, renamings
from pytest_benchflow.models.proxy.faults import Rank, explain
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.route_state import RouteState

MAX_RECORDING_BYTES = 512 * 2**20


class ReplayError(BenchError):
    """The agent asked the model something that the recording does not hold."""

    phase, kind = "agent", "replay"


class Take(BaseModel):
    """One line of a recording: a call as its caller made it, and what the caller got."""

    schema_version: int = FORMAT_VERSION
    role: str
    purpose: Purpose
    dialect: Dialect
    model: str
    tools: list[str]
    #: A part that the file has given before appears as its number, counted from 0.
    parts: list[int | TranscriptPart]
    status: int
    reply: Json


def recording_path(folder: Path, key: str) -> Path:
    return folder / f"{slug(key, limit=150)}.jsonl"


def _request(ask: ModelRequest, journal: Journal) -> tuple[list[str], list[TranscriptPart]]:
    tools = sorted(str(tool.get("name") or tool.get("type")) for tool in ask.tools)
    return tools, [TranscriptPart(part.kind, journal.redactor.text(part.text)) for part in outline(ask)]


class Recorder:
    """Writes to a draft, so that a rollout that meets a fault leaves an earlier recording as it was."""

    def __init__(self, folder: Path, key: str, journal: Journal) -> None:
        self._path, self._journal = recording_path(folder, key), journal
        self._draft = folder / f".{secrets.token_hex(6)}.tmp"
        self._numbers: dict[str, int] = {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._draft.touch()
        except OSError as cause:
            raise ConfigError(
                f"{folder}: cannot hold recordings ({cause.strerror}). Give a folder."
            ) from None

    def add(self, lane: RouteState, ask: ModelRequest, status: int, reply: Json) -> None:
        tools, parts = _request(ask, self._journal)
        stored: list[int | TranscriptPart] = []
        for part in parts:
            digest = short_hash(f"{part.kind} {part.text}", 32)
            stored.append(self._numbers.get(digest, part))
            self._numbers.setdefault(digest, len(self._numbers))
        call = {"role": lane.role, "purpose": lane.purpose, "dialect": ask.dialect, "model": ask.model}
        line = {"schema_version": FORMAT_VERSION, **call, "tools": tools, "parts": stored}
        with self._draft.open("ab") as file:
            file.write(to_json(self._journal.redactor.value(line | {"status": status, "reply": reply})))

    def close(self, keep: bool) -> None:
        if keep and self._draft.exists() and self._draft.stat().st_size:
            self._draft.replace(self._path)
        self._draft.unlink(missing_ok=True)


@dataclass
class _ReplayEntry:
    line: int
    take: Take
    parts: list[TranscriptPart]
    side: bool = False
    used: bool = False


class Replayer:
    """Answers each call with the recorded one that it repeats, in whatever order they come."""

    def __init__(self, folder: Path, key: str, journal: Journal) -> None:
        self._path, self._journal = recording_path(folder, key), journal
        if not self._path.is_file():
            raise ConfigError(
                f"{self._path}: there is no such recording. "
                f"Run the same task, agent and model with --bench-record={folder} first.",
                kind="replay",
            )
        self._cues = _read(self._path)
        self._renamings: dict[str, str] = {}
        self._noted: set[str] = set()
        journal.note(f"The model's replies were replayed from {self._path.name}.")

    async def play(self, lane: RouteState, caller: Responder) -> None:
        ask = caller.ask
        rank = lane.watch.begin(ask)
        lane.watch.end(rank)
        cue = self._find(lane, ask)
        if cue is None:
            return await caller.error(
                400, error_body(ask.dialect, 400, "The recording has no such side call.")
            )
        status, reply = cue.take.status, renamed(cue.take.reply, self._renamings)
        call = ModelCall(model=ask.model, dialect=ask.dialect, request=ask.body, status=status, replayed=True)
        call.side, call.streamed = cue.side, ask.stream
        if status == 200:
            call.response, call.error = reply, failures.stopped_by(ask.dialect, reply)
            lane.watch.answered(rank)
        else:
            call.error = failures.classify(status, reply)
        if call.error:
            lane.watch.failed(rank, call.error, explain(call.error, status, "the recording", ""), False)
        lane.enter(call)
        return await (caller.whole(reply) if status == 200 else caller.error(status, reply))

    def close(self) -> None:
        if left := [cue for cue in self._cues if not cue.used and not cue.side]:
            self._journal.note(f"The replay left out {len(left)} recorded calls, from line {left[0].line}.")

    def _find(self, lane: RouteState, ask: ModelRequest) -> _ReplayEntry | None:
        """The cue for a call, or None for a side call that has none."""
        tools, parts = _request(ask, self._journal)
        own = [cue for cue in self._cues if (cue.take.role, cue.take.purpose) == (lane.role, lane.purpose)]
        shape = (ask.dialect, ask.model, bool(tools))
        side = lane.watch.rank(bool(tools), ask.model) < _mark_sides(own, lane)
        candidates = [
            cue for cue in own if not cue.used and (_shape(cue.take) == shape or not (side or cue.side))
        ]
        fits = [cue for cue in candidates if _turns(cue.parts) == _turns(parts)] or candidates[:1]
        judged = [(self._differences(lane, cue, ask, tools, parts), cue) for cue in fits]
        if not judged:
            if side:
                return None
            raise self._diverged(lane, f"{self._path} has no call left, and the agent made another")
        found, cue = min(judged, key=lambda pair: (sum(each.decisive for each in pair[0]), len(pair[0])))
        decisive = [each for each in found if each.decisive or lane.config.replay_strict]
        if decisive and not side:
            raise self._diverged(lane, f"against {self._path}:{cue.line}, {decisive[0]}")
        if decisive:
            return None
        for each in [] if side else found:
            if each.subject not in self._noted:
                self._noted.add(each.subject)
                self._journal.note(f"The replay went on although, against line {cue.line}, {each}.")
        cue.used = True
        self._renamings |= renamings(cue.parts, parts)
        return cue

    def _differences(
        self,
        lane: RouteState,
        cue: _ReplayEntry,
        ask: ModelRequest,
        tools: list[str],
        parts: list[TranscriptPart],
    ) -> list[RequestDifference]:
        take = cue.take
        found = compare(cue.parts, parts, with_tools=bool(tools), exact=lane.purpose != "agent")
        if (take.dialect, take.model) != (ask.dialect, ask.model):
            found.insert(
                0,
                RequestDifference(
                    "the model", f"{take.dialect} {take.model}", f"{ask.dialect} {ask.model}", True
                ),
            )
        if take.tools != tools:
            lost, new = (
                " ".join(sorted(set(a) - set(b))) for a, b in ((take.tools, tools), (tools, take.tools))
            )
            found.append(RequestDifference("the list of tools", lost, new, not (take.tools and tools)))
        return found

    def _diverged(self, lane: RouteState, how: str) -> ReplayError:
        number = 1 + sum(cue.used and not cue.side and cue.take.role == lane.role for cue in self._cues)
        return ReplayError(
            f"The replay diverged at call {number} of {lane.role}: {how}. "
            "If the change is meant, record again with --bench-record."
        )


def _mark_sides(cues: list[_ReplayEntry], lane: RouteState) -> Rank:
    """Tell the side calls among one role's cues. Gives the rank of its conversation."""
    chosen = lane.endpoint.model or ""
    for cue in cues:
        # Only --bench-base-url, which a replay does not need, keeps the provider in the model's name.
        if chosen and cue.take.model.partition("/")[2] == chosen:
            cue.take.model = chosen
    ranks = [lane.watch.rank(bool(cue.take.tools), cue.take.model) for cue in cues]
    top = max(ranks, default=(False, False))
    for cue, rank in zip(cues, ranks, strict=True):
        cue.side = rank < top
    return top


def _turns(parts: list[TranscriptPart]) -> int:
    return sum(part.kind in ("assistant", "call") for part in parts)


def _shape(take: Take) -> tuple[Dialect, str, bool]:
    return take.dialect, take.model, bool(take.tools)


def _read(path: Path) -> list[_ReplayEntry]:
    cues: list[_ReplayEntry] = []
    known: list[TranscriptPart] = []
    for number, line in enumerate(read_text(path, limit=MAX_RECORDING_BYTES).split("\n"), 1):
        if line.strip():
            try:
                take = Take.model_validate_json(line)
                known += [part for part in take.parts if not isinstance(part, int)]
                cues.append(
                    _ReplayEntry(number, take, [known[p] if isinstance(p, int) else p for p in take.parts])
                )
            except (ValidationError, IndexError):
                raise ConfigError(
                    f"{path}:{number}: is not a recorded call. Record it again.", kind="replay"
                ) from None
    return cues
