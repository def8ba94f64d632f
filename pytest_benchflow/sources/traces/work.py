"""The files that a trace started from and ended with. None of its commands is run."""

import posixpath
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from pytest_benchflow.sources.reading import tables, text
from pytest_benchflow.sources.traces.parse import Call, Trace

WORKDIR = "/app"

_PATH = ("file_path", "path", "filePath", "absolute_path")
_CONTENT = ("content", "file_text", "contents")
_OLD, _NEW = ("old_string", "old_str", "oldString"), ("new_string", "new_str", "newString")
_COMMAND = ("command", "cmd", "keystrokes")
_EDITOR = re.compile(r"write|edit|create|replace", re.I)
_SHELL = re.compile(r"bash|shell|exec|terminal", re.I)
#: `cat > FILE <<'END'` in either order. With a quoted marker the shell leaves the text alone.
_HEREDOC = re.compile(r"""cat (?:> ?([\w./-]+) << ?['"](\w+)['"]|<< ?['"](\w+)['"] > ?([\w./-]+))\n""")
_CHANGES_FILES = re.compile(
    r"\b(rm|mv|cp|tee|patch|truncate|black|prettier|gofmt|format|checkout|restore)\b"
    r"|\s-(i|-in-place|-fix|-write)\b|(?<![\d&])>(?!&| ?/dev/null)"
)
_CHANGES_FOLDERS = re.compile(
    r"\b(rm|mv|black|prettier|gofmt|format|restore)\b|\s-(i|-in-place|-fix|-write)\b"
)
_CD = re.compile(r"\s*cd\s+(.*)")


@dataclass
class TraceFiles:
    """Contents by path inside `root`."""

    root: str
    before: dict[str, str] = field(default_factory=dict)
    after: dict[str, str] = field(default_factory=dict)
    #: Why each other file that was changed cannot be checked.
    lost: dict[str, str] = field(default_factory=dict)
    #: Some agents' shells stay where a `cd` took them, and others do not.
    moved: bool = False

    def place(self, path: str) -> str | None:
        full = posixpath.normpath(posixpath.join(self.root, _posix(path)))
        inside = full.startswith(f"{self.root}/") and path.isprintable() and not path.startswith("~")
        return full[len(self.root) + 1 :] if inside else None

    def write(self, path: str, content: str | None) -> None:
        name = self.place(path)
        if name is None:
            self.lost[path] = "it is outside the working folder"
        elif content is None:
            self.lose(name, "the trace edits it and does not hold all of it")
        else:
            self.after[name] = content
            self.lost.pop(name, None)

    def lose(self, name: str, why: str) -> None:
        self.after.pop(name, None)
        self.lost[name] = why


def work_of(trace: Trace) -> TraceFiles:
    calls = [call for call in trace.calls if call.worked or _SHELL.search(call.name)]
    work = TraceFiles(_root(trace, calls))
    for call in calls:
        if _SHELL.search(call.name):
            _follow_command(work, call)
        elif path := _argument(call.arguments, _PATH):
            _follow_file_tool(work, call, path)
    work.after = {name: content for name, content in work.after.items() if work.before.get(name) != content}
    return work


def _follow_file_tool(work: TraceFiles, call: Call, path: str) -> None:
    name, arguments = work.place(path) or "", call.arguments
    if name and call.before is not None and name not in work.after and name not in work.lost:
        work.before.setdefault(name, call.before)
    if not _EDITOR.search(call.name) or arguments.get("command") == "view":
        return
    content = _argument(arguments, _CONTENT)
    if content is None:
        known = None if name in work.lost else work.after.get(name, work.before.get(name))
        content = known if call.before is None else call.before
        for edit in tables(arguments.get("edits")) or [arguments]:
            content = _edited(content, edit)
    work.write(path, content)


def _edited(content: str | None, edit: dict[str, Any]) -> str | None:
    old, new = _argument(edit, _OLD), _argument(edit, _NEW)
    if old == "" and not content:
        return new
    if content is None or not old or new is None or old not in content:
        return None
    return content.replace(old, new, -1 if edit.get("replace_all") or edit.get("replaceAll") else 1)


def _follow_command(work: TraceFiles, call: Call) -> None:
    value = next((call.arguments[key] for key in _COMMAND if key in call.arguments), "")
    command = text(value[-1] if isinstance(value, list) and value else value)
    while call.worked and (start := _HEREDOC.match(command)):
        body, ended, rest = f"\n{command[start.end() :]}\n".partition(f"\n{start[2] or start[3]}\n")
        if not ended:
            break
        path = start[1] or start[4]
        if work.moved and not path.startswith("/"):
            work.lose(work.place(path) or path, "it was written after a `cd`, so its folder is not known")
        else:
            work.write(path, f"{body}\n"[1:])
        command = rest.lstrip()
    doubted = [name for name in work.after if posixpath.basename(name) in command]
    doubted = doubted if _CHANGES_FILES.search(command) else []
    for part in re.split(r"[;&|\n]", command):
        if cd := _CD.match(part):
            place = posixpath.normpath(_posix(cd[1].strip("\"' ")))
            work.moved = place != work.root
        elif _CHANGES_FOLDERS.search(part):
            doubted += _reached(work, part.split()[1:])
    for name in doubted:
        work.lose(name, "a later shell command may have changed it")


def _reached(work: TraceFiles, words: list[str]) -> list[str]:
    """The written files that these words name by a folder or a glob."""
    paths = [posixpath.normpath(posixpath.join(work.root, word.strip("\"'") or "-")) for word in words]
    patterns = [each for path in paths for each in (path, f"{path}/*")]
    return [name for name in work.after if any(fnmatchcase(f"{work.root}/{name}", each) for each in patterns)]


def _root(trace: Trace, calls: list[Call]) -> str:
    """The trace's working folder, or else the one that holds all the files that it names."""
    paths = [_posix(_argument(call.arguments, _PATH) or "") for call in calls if _EDITOR.search(call.name)]
    folders = [posixpath.dirname(path) for path in paths if path.startswith("/")]
    # One scratch file would otherwise make the whole disk the working folder.
    folders = [folder for folder in folders if not f"{folder}/".startswith("/tmp/")] or folders
    root = posixpath.normpath(_posix(trace.cwd) or (posixpath.commonpath(folders) if folders else "/"))
    guessed_inside = not trace.cwd and root.startswith(f"{WORKDIR}/")
    return WORKDIR if guessed_inside or not root.startswith("/") or not root.strip("/") else root


def _posix(path: str) -> str:
    return "/" + path.replace("\\", "/") if re.match(r"[A-Za-z]:[\\/]", path) else path


def _argument(arguments: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((arguments[key] for key in keys if isinstance(arguments.get(key), str)), None)
