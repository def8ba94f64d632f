"""An xdist scheduler that hands out rollouts one at a time, longest first."""

from collections.abc import Callable
from typing import Any

import xdist  # type: ignore[import-untyped]
from xdist.scheduler import LoadScheduling  # type: ignore[import-untyped]

from pytest_benchflow.jobs.order import Backlog

#: The releases whose worker loop this was tested against.
_KNOWN_XDIST = "3."


def take_over(session: Any, backlog: Callable[[], Backlog]) -> None:
    """Replace xdist's default scheduler before it begins. Any other, or an unknown xdist, is left alone."""
    old = session.sched
    if (
        type(old) is LoadScheduling
        and old.maxschedchunk is None
        and xdist.__version__.startswith(_KNOWN_XDIST)
    ):
        new = OneAtATime(session.config, backlog())
        for node in old.nodes:
            new.add_node(node)
        new.node2collection.update(old.node2collection)
        session.sched = new


class OneAtATime(LoadScheduling):  # type: ignore[misc]
    """A worker starts an item only when it holds the next, which then waits however long the first takes.

    So each index is sent twice. The worker runs the first and skips the second: see `Runner`.
    """

    collection: list[str] | None

    def __init__(self, config: Any, backlog: Backlog) -> None:
        super().__init__(config)
        self._backlog = backlog
        self._repeats: dict[Any, int] = {}

    @property
    def tests_finished(self) -> bool:
        return bool(self.collection_is_completed and not (self.collection and self.has_pending))

    @property
    def has_pending(self) -> bool:
        return bool(self.collection and (len(self._backlog) or any(self.node2pending.values())))

    def schedule(self) -> None:
        if self.collection is None:
            if not self._check_nodes_have_same_collection():
                return
            self.collection = next(iter(self.node2collection.values()))
        for node in self.nodes:
            self.check_schedule(node)

    def check_schedule(self, node: Any, duration: float = 0) -> None:
        if node.shutting_down or node not in self.node2collection or self.node2pending[node]:
            return
        if len(self._backlog):
            index = self._backlog.take()
            self.node2pending[node].append(index)
            node.send_runtest_some([index, index])
        else:
            node.shutdown()

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        if self._repeats.pop(node, None) is None:
            self._repeats[node] = item_index
            self._backlog.built(item_index)
            self.node2pending[node].remove(item_index)
            self.check_schedule(node)

    def mark_test_pending(self, item: str) -> None:
        assert self.collection is not None
        self._backlog.put_back(self.collection.index(item))
        self.schedule()

    def remove_node(self, node: Any) -> str | None:
        pending = self.node2pending.pop(node)
        if not pending:
            return None
        assert self.collection is not None
        self._backlog.built(pending[0])
        return str(self.collection[pending[0]])
