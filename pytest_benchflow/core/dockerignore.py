"""Reading a `.dockerignore`, which says what files a build does not see."""

import posixpath
import re
from pathlib import Path

from pytest_benchflow.core.errors import BuildError
from pytest_benchflow.core.files import read_text

_GLOB_PART = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^\]\\])+\]|.", re.S)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class IgnoreRules:
    """The patterns of a `.dockerignore`.

    Unlike git's, they start at the root, and a `!` pattern can bring back files from an ignored folder.
    """

    def __init__(self, text: str = "") -> None:
        self._rules: list[tuple[bool, re.Pattern[str]]] = []
        for line in text.split("\n"):
            pattern = line.strip()
            if pattern and not line.startswith("#"):
                glob = posixpath.normpath(pattern.removeprefix("!").strip()).lstrip("/")
                glob = re.sub(r"(\*\*/)+", "**/", glob)
                regex = "".join(_glob_part_to_regex(part) for part in _GLOB_PART.findall(glob))
                ignores = not pattern.startswith("!")
                self._rules.append((ignores, re.compile(f"{regex}(?:/.*)?", re.S)))
        #: Whether there is a `!` pattern, so that even an ignored folder may hold files that count.
        self.has_exceptions = not all(ignores for ignores, _ in self._rules)

    @classmethod
    def of(cls, context: Path, dockerfile: Path | None) -> "IgnoreRules":
        """Read a build's rules from `DOCKERFILE.dockerignore`, or else from the context's `.dockerignore`."""
        beside_dockerfile = [Path(f"{dockerfile}.dockerignore")] if dockerfile else []
        for file in (*beside_dockerfile, context / ".dockerignore"):
            if file.is_file():
                try:
                    return cls(read_text(file, BuildError))
                except re.error as error:
                    raise BuildError(f"{file}: has a bad pattern ({error.msg}). Correct it.") from None
        return cls()

    def ignores(self, name: str) -> bool:
        """Whether a path, relative to the context, is ignored. The last pattern that matches decides."""
        for ignores, rule in reversed(self._rules):
            if rule.fullmatch(name):
                return ignores
        return False


def _glob_part_to_regex(part: str) -> str:
    if part in _WILDCARDS:
        return _WILDCARDS[part]
    if len(part) > 2:  # A character class, such as [a-z].
        return "[" + part[1:].replace("[", r"\[")
    return re.escape(part[-1])  # One character, perhaps after a backslash.
