"""The folder of `--bench-image-cache`, and the records of which bases an image was last made from."""

import io
import json
import os
import secrets
import tarfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.dockerfile_bases import BaseReference
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.sandbox.docker.bases import BaseImage, Bases, digests_by_name

#: Added to each archive that an engine saved. Loading passes over it.
_RECORD_NAME = "pytest-benchflow-bases.json"
_RECORD = TypeAdapter(list[tuple[BaseReference, BaseImage]])


def image_key(recipe_key: str, bases: Bases) -> str:
    """The key of the image that a recipe gives on these bases."""
    return f"{recipe_key}-{short_hash(json.dumps(digests_by_name(bases), sort_keys=True), 16)}"


class ImageArchives:
    """Images that are saved as files in `folder`, if there is one, under their recipe and their bases."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def file(self, recipe_key: str, bases: Bases) -> Path | None:
        """Where the image is or would be saved. The file is marked as used."""
        if self._folder is None:
            return None
        file = self._folder / f"{image_key(recipe_key, bases)}.tar"
        # Its modification time tells a user's CI which files are still wanted.
        with suppress(OSError):
            os.utime(file)
        return file

    def earlier_bases(self, recipe_key: str) -> list[Bases]:
        """The bases that a recipe was built on, on this machine or for an archive, with the latest first."""
        files = [cache_dir("image-bases") / recipe_key]
        files += self._folder.glob(f"{recipe_key}-*.tar") if self._folder else ()
        found = []
        for file in files:
            with suppress(OSError, ValueError, KeyError, tarfile.TarError):
                found.append((file.stat().st_mtime_ns, dict(_RECORD.validate_json(_read_record(file)))))
        return [bases for _, bases in sorted(found, key=lambda each: each[0], reverse=True)]

    def remember(self, recipe_key: str, bases: Bases) -> None:
        """Note on this machine which bases a recipe's image has."""
        write_atomically(cache_dir("image-bases") / recipe_key, _RECORD.dump_json([*bases.items()]))

    async def save(self, file: Path, bases: Bases, write: Callable[[Path], Awaitable[bool]]) -> bool:
        """Have `write` save an image, which appears as `file` whole or not at all. Returns whether it did."""
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"{file.parent}: cannot hold images ({error.strerror}). Give --bench-image-cache a folder."
            ) from None
        draft = file.with_name(f".{secrets.token_hex(6)}.tmp")
        record = _RECORD.dump_json([*bases.items()])
        entry = tarfile.TarInfo(_RECORD_NAME)
        entry.size = len(record)
        try:
            if not await write(draft):
                return False
            with tarfile.open(draft, "a") as archive:
                archive.addfile(entry, io.BytesIO(record))
            draft.replace(file)
        except (OSError, tarfile.TarError):
            return False
        finally:
            draft.unlink(missing_ok=True)
        return True


def _read_record(file: Path) -> bytes:
    if file.suffix != ".tar":
        return file.read_bytes()
    with tarfile.open(file, "r:") as archive:
        record = archive.extractfile(_RECORD_NAME)
        return record.read() if record else b""
