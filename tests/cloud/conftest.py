"""Each hosted backend, through its real SDK, against a stand-in on the loopback.

A backend whose credentials are exported runs against the service itself, unless BENCHFLOW_TEST_CLOUD=standin.
"""

import importlib
import os
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from pytest_benchflow.core.backend import ImageSpec
from pytest_benchflow.sandbox import registry
from pytest_benchflow.sandbox.shim.compiler import host_arch
from tests.support.backends import skip_without
from tests.support.images import PYTHON_IMAGE, ensure_image, has_docker

CREDENTIALS = {"daytona": "DAYTONA_API_KEY", "modal": "MODAL_TOKEN_SECRET"}


@dataclass
class Cloud:
    """A hosted backend under test, and its stand-in unless the real service is used."""

    name: str
    #: An image with bash and Python that the service can build from.
    base: str
    standin: object = None

    @property
    def provider(self):
        return registry.get_provider(self.name)


@pytest.fixture(scope="session")
def standins():
    """A function that gives a service's stand-in, which is started once for the session."""
    started = {}
    with ExitStack() as stack:

        def standin(name):
            if name not in started:
                module = importlib.import_module(f"tests.support.standin_{name}")
                started[name] = stack.enter_context(getattr(module, f"{name.title()}StandIn")())
            return started[name]

        yield standin


@pytest.fixture(scope="module", params=CREDENTIALS)
def cloud(request, standins, tmp_path_factory):
    name = request.param
    if os.environ.get(CREDENTIALS[name]) and os.environ.get("BENCHFLOW_TEST_CLOUD") != "standin":
        yield Cloud(name, "python:3.12-slim")
        return
    if not has_docker():
        skip_without("docker", "NO DOCKER ENGINE: the tests of the hosted backends did not run")
    if host_arch() != "x86_64":
        pytest.skip("NO x86-64 DOCKER ENGINE: the tests of the hosted backends did not run")
    standin = standins(name)
    own = {"MODAL_CONFIG_PATH": str(tmp_path_factory.mktemp("modal") / "none.toml"), "no_proxy": "127.0.0.1"}
    with pytest.MonkeyPatch.context() as patch:
        for variable in [each for each in os.environ if each.startswith(("DAYTONA_", "MODAL_"))]:
            patch.delenv(variable)
        for variable, value in {**standin.env, **standin.credentials, **own}.items():
            patch.setenv(variable, value)
        # No provider that holds a fake key may outlive the variables that keep it on the loopback.
        patch.setattr(registry, "_providers", {})
        yield Cloud(name, ensure_image(PYTHON_IMAGE), standin)


@pytest.fixture
def standin(cloud):
    """The service's stand-in. Every fault that a test sets must have struck by its end."""
    if cloud.standin is None:
        pytest.skip("needs the stand-in")
    yield cloud.standin
    unused = {operation: faults for operation, faults in cloud.standin.faults.items() if faults}
    cloud.standin.faults.clear()
    assert not unused


@pytest.fixture(scope="module")
def image_spec(cloud, tmp_path_factory):
    context = tmp_path_factory.mktemp("context")
    (context / "Dockerfile").write_text(f"FROM {cloud.base}\nWORKDIR /app\n")
    return ImageSpec("plain", context, context / "Dockerfile")
