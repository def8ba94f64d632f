"""What goes into a bundle: the `[install]` table of an agent's definition."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator


class BundleRecipe(BaseModel):
    """The contents of a bundle: packages, a private Python or Node, and the user's own files.

    `{version}` and `{arch}` are filled in where a package's name holds them.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    #: Without `python`, only these wheels are unpacked, for the programs that they carry.
    pypi: tuple[str, ...] = ()
    npm: tuple[str, ...] = ()
    #: The version of the private runtime. A bundle has one at most.
    python: str | None = None
    node: str | None = None
    #: A folder on the host, which sandboxes see as `{bundle}/files`.
    files: Path | None = None
    #: "any" for static programs and plain files, which also run on musl.
    libc: Literal["glibc", "any"] = "glibc"

    @model_validator(mode="after")
    def _check_runtime(self) -> Self:
        if self.python and self.node:
            raise ValueError("a bundle holds one runtime. Keep `python` or `node`")
        if (self.python or self.node) and self.libc == "any":
            raise ValueError("the private runtimes need glibc. Remove `libc`")
        return self
