"""The kinds of value that a manifest holds, each with its check."""

import ipaddress
import re
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

_HOST = re.compile(r"(\*\.)?(?:[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?:\.|$))+")
_MAX_FILE_NAME_BYTES = 255


def _normalise_host(text: str) -> str:
    host = text.strip().lower().rstrip(".")
    try:
        if "%" not in host:
            return str(ipaddress.ip_network(host) if "/" in host else ipaddress.ip_address(host))
    except ValueError:
        pass
    if not _HOST.fullmatch(host):
        raise ValueError(
            "should be a host name, `*.suffix`, an IP address or a CIDR range, with no port or path"
        )
    return host


def _refuse_parent_parts(path: str) -> str:
    if ".." in path.split("/") or "\0" in path:
        raise ValueError("should not contain `..`")
    return path


def _relative(path: str) -> str:
    if path.startswith("/") or "\\" in path or not PurePosixPath(path).parts:
        raise ValueError("should be a relative path with forward slashes")
    return _refuse_parent_parts(path)


def _check_folder_name(name: str) -> str:
    if (
        name in ("", ".", "..")
        or re.search(r"[/\\\x00-\x1f]", name)
        or len(name.encode()) > _MAX_FILE_NAME_BYTES
    ):
        raise ValueError("should be the name of one folder")
    return name


def _scalar_to_text(value: Any) -> Any:
    """Turn a number or a boolean, as YAML and TOML read an unquoted `8080` or `true`, back into text."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _check_variables(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be set: names need a character, and hold no `=` or NUL")
    return env


Text = Annotated[str, BeforeValidator(_scalar_to_text)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
PositiveInt = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
Command = Annotated[str, Field(pattern=r"\S")]
Env = Annotated[dict[str, Text], AfterValidator(_check_variables)]
Host = Annotated[str, AfterValidator(_normalise_host)]
Service = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
SandboxPath = Annotated[str, Field(min_length=1), AfterValidator(_refuse_parent_parts)]
RelativePath = Annotated[str, Field(strict=True), AfterValidator(_relative)]
FolderName = Annotated[str, AfterValidator(_check_folder_name)]
