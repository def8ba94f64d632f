"""A pytest plugin that signals its own run when the rollout of the task `victim` reaches a given moment.

`SEND_SIGNAL` holds a moment, a signal's name and a target: `worker`, `controller` or `group`. Without xdist
the first two are one process. The task must print `reached-MOMENT` for the moments of `PRINTED`. The file
`signalled` then holds the id of the process that ran it.
"""

import os
import signal
from contextvars import ContextVar
from pathlib import Path

import pytest

from pytest_benchflow.plugin.reporting.progress import RolloutWatcher
from pytest_benchflow.sandbox.docker.engine import Engine

#: `created` and `started` are Docker's, and at `finished` the result is stored and not yet reported.
MOMENTS = ("preflight", "build", "created", "started", "setup", "agent", "verifier", "teardown", "finished")
PRINTED = ("build", "agent", "verifier")

_title = ContextVar("title", default="")
#: Not read from the environment, which a run inherits from an xdist worker that starts it.
_in_worker = False


def _reach(moment: str) -> None:
    wanted, name, target = os.environ["SEND_SIGNAL"].split()
    if moment == wanted and _title.get().startswith("victim::") and not Path("signalled").exists():
        Path("signalled").write_text(str(os.getpid()))
        controller = os.getppid() if _in_worker else os.getpid()
        os.kill({"worker": os.getpid(), "controller": controller, "group": 0}[target], signal.Signals[name])


def pytest_configure(config) -> None:
    global _in_worker
    _in_worker = hasattr(config, "workerinput")
    phase, output, end, call = (
        RolloutWatcher.phase,
        RolloutWatcher.output,
        RolloutWatcher.__exit__,
        Engine.call,
    )

    def on_phase(self, name):
        _title.set(self._title)
        phase(self, name)
        if name not in PRINTED:
            _reach(name)

    def on_output(self, source, data):
        output(self, source, data)
        for moment in PRINTED:
            if f"reached-{moment}".encode() in data:
                _reach(moment)

    def on_end(self, *exception):
        end(self, *exception)
        _reach("finished")

    async def on_call(self, method, path, *rest, **query):
        reply = await call(self, method, path, *rest, **query)
        if method == "POST" and path.startswith("/containers/"):
            _reach({"create": "created", "start": "started"}.get(path.rpartition("/")[2], ""))
        return reply

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, spy in (("phase", on_phase), ("output", on_output), ("__exit__", on_end)):
        patch.setattr(RolloutWatcher, name, spy)
    patch.setattr(Engine, "call", on_call)
