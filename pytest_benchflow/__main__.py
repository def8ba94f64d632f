"""`python -m pytest_benchflow`, which is the `pytest-benchflow` command."""

import sys

from pytest_benchflow.cli.main import main

sys.exit(main())
