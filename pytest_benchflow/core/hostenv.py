"""The host's environment variables, together with those of a `.env` file."""

import io
import os
from pathlib import Path

from pytest_benchflow.core.files import read_text


def host_env() -> dict[str, str]:
    """Return the environment's variables, with those of the nearest `.env` file as defaults.

    The search for the file goes no higher than the repository or the home folder. `os.environ` stays as it
    is, so that the user's other tests never see the file.
    """
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = folder / ".env"
        if file.is_file():
            from dotenv import dotenv_values

            values = dotenv_values(stream=io.StringIO(read_text(file)))
            defaults = {name: value for name, value in values.items() if value is not None}
            return {**defaults, **os.environ}
        if (folder / ".git").exists() or folder == Path.home():
            break
    return dict(os.environ)
