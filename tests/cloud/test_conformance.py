"""The conformance suite on each hosted backend."""

import pytest

from pytest_benchflow.sandbox.conformance import SandboxConformance


class TestHosted(SandboxConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls, cloud):
        return cloud.provider
