"""The test class that runs every conformance check, for a backend's tests to inherit."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import pytest

from pytest_benchflow.core.backend import Image, ImageSpec, SandboxProvider, SandboxSpec
from pytest_benchflow.sandbox.conformance import commands, files, lifecycle
from pytest_benchflow.sandbox.conformance.check_context import PATIENCE_SEC, CheckContext, unique_name
from pytest_benchflow.sandbox.live import LiveSandbox, start_sandbox

_CheckFunction = Callable[[CheckContext], Awaitable[None]]
_Shared = tuple[asyncio.Runner, Image, LiveSandbox]


def _find_checks() -> dict[str, _CheckFunction]:
    """Return each `check_NAME` function by NAME, which is part of the node ids of users' tests."""
    checks = {}
    for module in (commands, files, lifecycle):
        for name, check in vars(module).items():
            if name.startswith("check_"):
                checks[name.removeprefix("check_")] = check
    return checks


_CHECKS = _find_checks()


class SandboxConformance:
    """A pytest base class with the tests that every sandbox backend must pass.

    Subclass it as `TestX`, with the fixtures `provider` and `image_spec`, of class scope or wider. The image
    needs bash and the usual tools, and must run as root. Checks of features that the backend does not declare
    are skipped.
    """

    @pytest.fixture(scope="class")
    @classmethod
    def shared_sandbox(cls, provider: SandboxProvider, image_spec: ImageSpec) -> Iterator[_Shared]:
        """Build the image, and start the one sandbox that the checks share, on an event loop of its own."""
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(provider.check())
            image = runner.run(provider.build(image_spec, lambda _: None))
            spec = SandboxSpec(
                unique_name(), image, unique_name(), lifetime_sec=3600, env={"FROM_SPEC": "spec"}
            )
            sandbox = runner.run(start_sandbox(provider, spec, lambda _: None))
            try:
                yield runner, image, sandbox
            finally:
                runner.run(sandbox.stop())

    @pytest.mark.parametrize("check", _CHECKS.values(), ids=list(_CHECKS))
    def test_conforms(
        self,
        check: _CheckFunction,
        provider: SandboxProvider,
        shared_sandbox: _Shared,
        tmp_path: Path,
    ) -> None:
        """Run one check, in new folders in the sandbox and on the host."""
        runner, image, sandbox = shared_sandbox
        context = CheckContext(provider, image, sandbox, f"/tmp/{unique_name()}", tmp_path)
        runner.run(sandbox.make_dir(context.folder))
        runner.run(asyncio.wait_for(check(context), 3 * PATIENCE_SEC))
