"""Reconstructing the files that a trace started from and ended with. None of its commands is run."""

import posixpath
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from pytest_benchflow.sources.reading import as_dicts, as_text
from pytest_benchflow.sources.traces.parse import Trace, TraceCall

WORKDIR = "/app"

#: The names that different agents' tools give to the same arguments.
_PATH_KEYS = ("file_path", "path", "filePath", "absolute_path")
_CONTENT_KEYS = ("content", "file_text", "contents")
_OLD_TEXT_KEYS = ("old_string", "old_str", "oldString")
_NEW_TEXT_KEYS = ("new_string", "new_str", "newString")
_COMMAND_KEYS = ("command", "cmd", "keystrokes")
_EDITING_TOOL = re.compile(r"write|edit|create|replace", re.I)
_SHELL_TOOL = re.compile(r"bash|shell|exec|terminal", re.I)
#: `cat > FILE <<'END'` in either order. With a quoted marker the shell leaves the text alone.
_HEREDOC = re.compile(r"""cat (?:> ?([\w./-]+) << ?['"](\w+)['"]|<< ?['"](\w+)['"] > ?([\w./-]+))\n""")
#: A command that may change the files that it names.
_CHANGES_FILES = re.compile(
    r"\b(rm|mv|cp|tee|patch|truncate|black|prettier|gofmt|format|checkout|restore)\b"
    r"|\s-(i|-in-place|-fix|-write)\b|(?<![\d&])>(?!&| ?/dev/null)"
)
#: A command that may also change files which it names only by their folder or a glob.
_CHANGES_FOLDERS = re.compile(
    r"\b(rm|mv|black|prettier|gofmt|format|restore)\b|\s-(i|-in-place|-fix|-write)\b"
)
_CD = re.compile(r"\s*cd\s+(.*)")


@dataclass
class TraceFiles:
    """The files of a trace's working folder, `root`, as far as the trace shows them."""

    root: str
    #: The content of each file before the agent changed it, by its path relative to `root`.
    initial: dict[str, str] = field(default_factory=dict)
    #: The last content of each file that the agent wrote.
    final: dict[str, str] = field(default_factory=dict)
    #: Why each other file that was changed cannot be checked.
    unchecked: dict[str, str] = field(default_factory=dict)
    #: Whether the last `cd` left `root`. Relative paths are then in doubt, since some agents' shells stay
    #: where a `cd` took them, and others do not.
    left_root: bool = False

    def relative_name(self, path: str) -> str | None:
        """The path relative to `root`, or None if it does not lie inside."""
        full = posixpath.normpath(posixpath.join(self.root, _as_posix_path(path)))
        inside = full.startswith(f"{self.root}/") and path.isprintable() and not path.startswith("~")
        return full[len(self.root) + 1 :] if inside else None

    def write(self, path: str, content: str | None) -> None:
        """Record that a file was written. `content` is None where the trace does not show the result."""
        name = self.relative_name(path)
        if name is None:
            self.unchecked[path] = "it is outside the working folder"
        elif content is None:
            self.mark_unchecked(name, "the trace edits it and does not hold all of it")
        else:
            self.final[name] = content
            self.unchecked.pop(name, None)

    def mark_unchecked(self, name: str, why: str) -> None:
        self.final.pop(name, None)
        self.unchecked[name] = why


def reconstruct_files(trace: Trace) -> TraceFiles:
    """Follow the trace's edits and shell commands, to find the files that it changed."""
    calls = [call for call in trace.calls if call.succeeded or _SHELL_TOOL.search(call.name)]
    files = TraceFiles(_working_folder(trace, calls))
    for call in calls:
        if _SHELL_TOOL.search(call.name):
            _follow_command(files, call)
        elif path := _text_argument(call.arguments, _PATH_KEYS):
            _follow_file_tool(files, call, path)
    files.final = {
        name: content for name, content in files.final.items() if files.initial.get(name) != content
    }
    return files


def _follow_file_tool(files: TraceFiles, call: TraceCall, path: str) -> None:
    name = files.relative_name(path) or ""
    arguments = call.arguments
    if name and call.content_before is not None and name not in files.final and name not in files.unchecked:
        files.initial.setdefault(name, call.content_before)
    if not _EDITING_TOOL.search(call.name) or arguments.get("command") == "view":
        return
    content = _text_argument(arguments, _CONTENT_KEYS)
    if content is None:
        content = call.content_before
        if content is None and name not in files.unchecked:
            content = files.final.get(name, files.initial.get(name))
        for edit in as_dicts(arguments.get("edits")) or [arguments]:
            content = _apply_edit(content, edit)
    files.write(path, content)


def _apply_edit(content: str | None, edit: dict[str, Any]) -> str | None:
    """The content after one search-and-replace edit, or None if that cannot be worked out."""
    old, new = _text_argument(edit, _OLD_TEXT_KEYS), _text_argument(edit, _NEW_TEXT_KEYS)
    if old == "" and not content:
        return new
    if content is None or not old or new is None or old not in content:
        return None
    if edit.get("replace_all") or edit.get("replaceAll"):
        return content.replace(old, new)
    return content.replace(old, new, 1)


def _follow_command(files: TraceFiles, call: TraceCall) -> None:
    """Record the files that a shell command writes from heredocs, and stop checking those it may change."""
    value = next((call.arguments[key] for key in _COMMAND_KEYS if key in call.arguments), "")
    if isinstance(value, list) and value:
        value = value[-1]  # The script of `["bash", "-c", SCRIPT]`.
    command = as_text(value)
    if call.succeeded:
        command = _follow_heredocs(files, command)
    maybe_changed = []
    if _CHANGES_FILES.search(command):
        maybe_changed = [name for name in files.final if posixpath.basename(name) in command]
    for part in re.split(r"[;&|\n]", command):
        if cd := _CD.match(part):
            target = posixpath.normpath(_as_posix_path(cd[1].strip("\"' ")))
            files.left_root = target != files.root
        elif _CHANGES_FOLDERS.search(part):
            maybe_changed += _files_matching(files, part.split()[1:])
    for name in maybe_changed:
        files.mark_unchecked(name, "a later shell command may have changed it")


def _follow_heredocs(files: TraceFiles, command: str) -> str:
    """Record the heredocs that a command starts with, and return the rest of the command."""
    while opening := _HEREDOC.match(command):
        # The pattern has one pair of groups for each order of the path and the marker.
        path = opening[1] or opening[4]
        marker = opening[2] or opening[3]
        # The added line breaks let the marker match on the first line and on the last.
        body, ended, rest = f"\n{command[opening.end() :]}\n".partition(f"\n{marker}\n")
        if not ended:
            break
        if files.left_root and not path.startswith("/"):
            name = files.relative_name(path) or path
            files.mark_unchecked(name, "it was written after a `cd`, so its folder is not known")
        else:
            files.write(path, f"{body}\n".removeprefix("\n"))
        command = rest.lstrip()
    return command


def _files_matching(files: TraceFiles, words: list[str]) -> list[str]:
    """The written files that these words name by a folder or a glob."""
    paths = [posixpath.normpath(posixpath.join(files.root, word.strip("\"'") or "-")) for word in words]
    patterns = [each for path in paths for each in (path, f"{path}/*")]
    return [
        name for name in files.final if any(fnmatchcase(f"{files.root}/{name}", each) for each in patterns)
    ]


def _working_folder(trace: Trace, calls: list[TraceCall]) -> str:
    """The trace's working folder, or else the one that holds all the files that it names."""
    paths = [
        _as_posix_path(_text_argument(call.arguments, _PATH_KEYS) or "")
        for call in calls
        if _EDITING_TOOL.search(call.name)
    ]
    folders = [posixpath.dirname(path) for path in paths if path.startswith("/")]
    # One scratch file would otherwise make the whole disk the working folder.
    folders = [folder for folder in folders if not f"{folder}/".startswith("/tmp/")] or folders
    if trace.cwd:
        root = posixpath.normpath(_as_posix_path(trace.cwd))
    elif folders:
        root = posixpath.normpath(posixpath.commonpath(folders))
    else:
        return WORKDIR
    guessed_inside_workdir = not trace.cwd and root.startswith(f"{WORKDIR}/")
    is_usable = root.startswith("/") and root.strip("/") != ""
    return root if is_usable and not guessed_inside_workdir else WORKDIR


def _as_posix_path(path: str) -> str:
    """A Windows path with a drive as `/C:/work`. Any other path stays as it is."""
    return "/" + path.replace("\\", "/") if re.match(r"[A-Za-z]:[\\/]", path) else path


def _text_argument(arguments: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    """The first of these arguments that is given as text, or None."""
    return next((arguments[key] for key in keys if isinstance(arguments.get(key), str)), None)
