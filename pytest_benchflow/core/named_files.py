"""The files that a user's Python code names and reads, such as its prompts, found without running it."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_FILE_NAME = re.compile(r"[^\n\0]{1,200}\.\w{1,8}")
_FOLDER_NAME = re.compile(r"[\w-][\w ./-]{0,200}")
#: All the files of such a folder count, since their names are often put together.
_FOLDER_OF_INPUTS = re.compile(r"prompts?|templates?|configs?")
#: A file, or a variable, whose name says that the code writes it.
_WRITTEN = re.compile(
    r"(^|[\W_])(logs?|calls|count(er)?|runs?|ran|seen|marker|out(put)?s?|traces?|history|cache|state|junit|"
    r"lock|pid|db|sqlite3?|tmp|env)([\W_]|$)",
    re.I,
)
_WRITING_CALLS = frozenset({"write_text", "write_bytes", "touch", "unlink", "FileHandler", "connect"})
_WRITING_MODE = re.compile(r"[rbt]*[wax+][bt+]*")


def looks_written(name: str) -> bool:
    """Whether the name of a file, or of a variable or a setting for one, marks it as a log or the like."""
    return _WRITTEN.search(name) is not None


def written_words(tree: ast.AST) -> set[str]:
    """The variables and the texts that say which files some code writes."""
    words = set()
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        has_mode = any(_WRITING_MODE.fullmatch(text) for each in arguments for text in _texts(each))
        if name in _WRITING_CALLS or (name == "open" and has_mode):
            is_method = isinstance(call.func, ast.Attribute) and name not in ("FileHandler", "connect")
            words |= {word for part in ([call.func] if is_method else call.args[:1]) for word in _words(part)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            names = {word for target in node.targets for word in _words(target)} - {"self"}
            if names & words or any(map(looks_written, names)):
                words.update(_texts(node.value))
    return words


def files_read_by(tree: ast.AST, folder: Path) -> list[Path]:
    """The files that code in `folder` names and does not write: there, in the current folder, or below."""
    texts = set(_texts(tree)) - written_words(tree)
    roots = {folder, Path.cwd()} - {Path("/")}
    names = [text for text in texts if _FILE_NAME.fullmatch(text) and not looks_written(Path(text).name)]
    files: set[Path] = set()
    for root in roots:
        below = _existing(root / text for text in texts if _FOLDER_NAME.fullmatch(text))
        folders = [each for each in below if each.is_dir() and not looks_written(each.name)]
        files.update(
            file for each in folders if _FOLDER_OF_INPUTS.fullmatch(each.name) for file in each.glob("*")
        )
        for name in names:
            if "*" not in name:
                files.update(_existing(each / name for each in (root, *folders)))
            elif "**" not in name and not name.startswith("/"):
                places = [root, *folders] if "/" in name else folders
                files.update(file for place in places for file in place.glob(name))
    inside = (file for file in files if any(file.is_relative_to(root) for root in roots))
    return sorted(file for file in inside if file.is_file() and not file.name.startswith("."))


def _existing(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        with suppress(OSError, ValueError):  # A text need not be a possible name.
            if path.exists():
                yield path


def _texts(tree: ast.AST) -> Iterator[str]:
    return (n.value for n in ast.walk(tree) if isinstance(n, ast.Constant) and isinstance(n.value, str))


def _words(tree: ast.AST) -> set[str]:
    names = (getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree))
    return {*filter(None, names), *_texts(tree)}
