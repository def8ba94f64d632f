"""Fixtures for the tests of stored jobs: the command line, and a job that is really run."""

import asyncio
from typing import NamedTuple

import pytest

from pytest_benchflow.cli.main import main
from tests.support.results_job import run_job


class CommandOutput(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs `pytest-benchflow` with the given words in this process, and returns its exit code and output."""

    def run(*words):
        try:
            code = main(list(map(str, words)))
        except SystemExit as stop:
            code = stop.code
        return CommandOutput(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def real_job(base_image, tmp_path_factory):
    """The folder of a job that was run in real sandboxes, once for the session."""
    return asyncio.run(run_job(tmp_path_factory.mktemp("real")))
