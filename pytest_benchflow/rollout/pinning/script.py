"""Writing a step's work as a `solve.sh` and the `files/` that it copies.

Git keeps neither modes nor empty folders, and some hosts have no links, so the script makes all of those.
"""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.rollout.pinning.work import StepWork
from pytest_benchflow.tasks.solutions import FILES_DIR, SCRIPT
from pytest_benchflow.tasks.write import put_file

#: The shell functions, each written only if it is used. They need no more than POSIX tools.
_FUNCTIONS = {
    "put": r"""
# put MODE PATH [COPY]: write PATH from its copy under files/.
put() {
  mkdir -p "${2%/*}/"
  if [ -L "$2" ] || [ ! -f "$2" ] || [ ! -w "$2" ]; then rm -rf "$2"; fi
  cat "$files${3:-$2}" > "$2"
  if [ -O "$2" ]; then chmod "$1" "$2"; fi
}""",
    "folder": r"""
# folder PATH: make a folder, in place of any file or link.
folder() {
  if [ -L "$1" ] || [ ! -d "$1" ]; then rm -f "$1"; fi
  mkdir -p "$1"
}""",
    "symlink": r"""
# symlink TARGET PATH
symlink() {
  mkdir -p "${2%/*}/"
  rm -rf "$2"
  ln -s -- "$1" "$2"
}""",
    "apply": r"""
# apply SIZE PATH DIFF: change PATH by a diff under files/. It must then have SIZE bytes.
apply() {
  new=$(mktemp)
  awk 'NR == FNR {
         if (FNR < 3) next
         if (/^@@/) { split(substr($2, 2), old, ","); n = old[1] + (old[2] == "0") }
         else if (/^\+/) add[n] = add[n] substr($0, 2) "\n"
         else drop[n++] = /^-/
         next
       }
       { printf "%s", add[++line]; if (!drop[line]) print }
       END { printf "%s", add[line + 1] }' "$files$3" "$2" > "$new"
  extra=$(($(wc -c < "$new") - $1))  # 1 where the file has no final newline.
  if [ "$extra" -lt 0 ] || [ "$extra" -gt 1 ]; then echo "$3 does not fit $2." >&2; exit 1; fi
  head -c "$1" "$new" > "$2"
  rm "$new"
}""",
}
#: A name that git or an upload would act on, or that some host's file system would refuse.
_AWKWARD_NAME = re.compile(r'^\.git|^\.harborignore$|^__pycache__$|[<>:"\\|?*]|[. ]$', re.IGNORECASE)
_MAX_NAME_BYTES = 200


def write_work(folder: Path, work: StepWork, comments: Sequence[str]) -> None:
    """Write `solve.sh`, which starts with the `comments`, and its files into `folder`."""
    commands = [["rm", "-rf", path] for path in work.replaced]
    last_commands: list[list[str]] = []
    copies = _CopyNames()
    for path, change in sorted(work.changes.items()):
        if change.kind == "removed":
            commands.append(["rm", "-rf", path])
        elif change.kind == "link":
            commands.append(["symlink", change.target, path])
        elif change.kind == "folder":
            commands.append(["folder", path])
            if change.mode != 0o755:  # Last, since it may close the folder.
                last_commands.insert(0, ["chmod", f"{change.mode:o}", path])
        else:
            copy = copies.name(f"{path}.diff" if change.kind == "diff" else path)
            put_file(folder, FILES_DIR + copy, change.data)
            if change.kind == "diff":
                commands.append(["apply", str(change.size), path, copy])
            else:
                commands.append(["put", f"{change.mode:o}", path, *([copy] if copy != path else [])])
    used = {command[0] for command in commands}
    lines = [
        "#!/bin/sh",
        *(f"# {ascii(comment)[1:-1] if not comment.isprintable() else comment}" for comment in comments),
        "set -eu",
        *([f'files="$(cd "$(dirname "$0")" && pwd)/{FILES_DIR}"'] if used & {"put", "apply"} else []),
        *(text for name, text in _FUNCTIONS.items() if name in used),
        "",
        *(" ".join(map(_quoted, command)) for command in (*commands, *last_commands)),
    ]
    put_file(folder, SCRIPT, "\n".join(lines).rstrip() + "\n")


class _CopyNames:
    """The paths under `files/`: those in the sandbox, but for names that a checkout could not hold."""

    def __init__(self) -> None:
        #: The sandbox's path behind each one here, in lower case as macOS and Windows compare them.
        self._owners: dict[str, str] = {}

    def name(self, path: str) -> str:
        original = copy = ""
        for part in path.lstrip("/").split("/"):
            original += f"/{part}"
            if (
                _AWKWARD_NAME.search(part)
                or not part.isprintable()
                or len(os.fsencode(part)) > _MAX_NAME_BYTES
            ):
                part = f"_{slug(part).strip('.')}"
            if self._owners.setdefault(f"{copy}/{part}".casefold(), original) != original:
                part = f"{short_hash(original, 6)}-{part}"
            copy += f"/{part}"
        return copy


def _quoted(word: str) -> str:
    """A word for the shell, with each byte that cannot be printed written in octal."""
    if word.isprintable():
        return shlex.quote(word)
    pieces = []
    for character in word:
        if character.isprintable() or character == "\n":  # A substitution would drop a newline.
            pieces.append(character.replace("'", r"'\''"))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in character.encode("utf-8", "surrogateescape"))
            pieces.append(f"'\"$(printf '{octal}')\"'")
    return f"'{''.join(pieces)}'"
