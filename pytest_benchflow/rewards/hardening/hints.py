"""What a task's own text says about the programs that grade it, and about the files that it asks for."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property

from pytest_benchflow.rewards.workspace.paths import paths_in

_WORD = re.compile(r"[A-Za-z_][\w+]*(?:\.\d+)?")
_HYPHENATED = re.compile(r"[A-Za-z_][\w+.-]*")
_PYTEST_RUN = re.compile(r"(?<![\w/.-])(?:\S*/)?py\.?test(?![\w=<>./-])([^\n|;&>]*)")
_OWN_FILE = re.compile(r"/(tests|verifier)(/|$)")
#: An option, a log's path or a number, but no option that moves where pytest looks for its settings.
_PLAIN_OPTION = re.compile(r"-(?!c|-config|-rootdir|-confcutdir|-pyargs)|/logs/|\d+$")
_COMMENT = re.compile(r"^[ \t]*#(?!!).*$", re.M)
#: Atomic, since a list of paths could otherwise be split in exponentially many ways.
_FILE = r"(?>[`'\"*]{0,3}[\w/.-]{0,200}[./][\w/-]{1,200}[`'\"*]{0,3})"
_FILES = rf"(?<![\w/.-]){_FILE}(?:(?:,|,? (?:or|and|nor)) (?:the )?{_FILE}){{0,20}}"
_ALTER = r"(?:(?:modif|chang|edit|touch|alter|creat|add|overwrit|replac|delet|remov)\w*(?:,|,? or)? ){1,5}"
#: Only the plainest wordings. "Do not change the names in conftest.py" leaves the rest of it to the agent.
_PROHIBITION = (
    rf"(?:not|n['\u2019]t|never|without)\** (?:allowed to )?{_ALTER}"
    rf"(?:(?:the|an?|any|existing|files?):? ){{0,3}}{_FILES}"
    rf"|{_FILES} (?:files? )?(?:must|should|may) not be (?:modified|changed|edited|touched|altered)"
    rf"|(?:leave|keep) (?:the )?{_FILES} (?:files? )?(?:alone|un(?:changed|touched|modified)|as (?:it )?is)"
)


def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text) + _HYPHENATED.findall(text))


def _names(text: str, path: str) -> bool:
    """By its path, or by a name with an extension."""
    name = posixpath.basename(path)
    if name not in text:
        return False
    by_name = "." in name.strip(".0123456789") and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", text)
    return bool(by_name) or path in paths_in(text)


@dataclass(frozen=True)
class TaskHints:
    instruction: str
    #: The verifier's shell scripts, one after another.
    scripts: str
    #: The verifier's Python files start pytest themselves.
    nested_pytest: bool = False
    #: The top-level modules that the verifier's files import.
    imports: frozenset[str] = frozenset()

    @cached_property
    def commands(self) -> str:
        """The scripts without comments, each command on one line."""
        return _COMMENT.sub("", self.scripts).replace("\\\n", " ")

    @cached_property
    def called(self) -> frozenset[str]:
        """Words that the scripts use and the instruction does not. A program of such a name is the
        verifier's, and not the subject of the task."""
        return _words(self.commands) - _words(self.instruction)

    @cached_property
    def installed(self) -> frozenset[str]:
        """Words on the lines where the scripts install something."""
        words = _words("\n".join(re.findall(r"^.*\b(?:install|add)\b.*$", self.commands, re.M)))
        return words | {"uvx", "env"} if "uv" in words else words

    @cached_property
    def named_paths(self) -> list[str]:
        return paths_in(self.instruction)[:200]

    @cached_property
    def pytest_stays_in_tests(self) -> bool:
        """Whether every run of pytest is plainly given the verifier's own files, and nothing else."""
        runs = _PYTEST_RUN.findall(
            re.sub(r"^.*\b(install|add|echo)\b[^;&|\n]*$", "", self.commands, flags=re.M)
        )
        arguments = [[word.strip("\"'") for word in run.split()] for run in runs]
        return (
            bool(runs)
            and not self.nested_pytest
            and not self.use(r"\b(make|tox|nox|PYTEST_ADDOPTS)\b")
            and all(any(_OWN_FILE.match(word) for word in words) for words in arguments)
            and all(_OWN_FILE.match(word) or _PLAIN_OPTION.match(word) for run in arguments for word in run)
        )

    def asks_for(self, path: str) -> bool:
        """Whether the instruction names this file, and its last word on it is not to leave it alone."""
        for text, forbids in reversed(self._passages):
            if _names(text, path):
                return not forbids
        return False

    def speaks_of(self, word: str) -> bool:
        return re.search(rf"\b{re.escape(word)}\b", self.instruction, re.I) is not None

    @cached_property
    def _passages(self) -> list[tuple[str, bool]]:
        """The instruction in pieces, each with whether it forbids changing the files that it names."""
        pieces = re.split(f"({_PROHIBITION})", " ".join(self.instruction.split()), flags=re.I)
        return [(text, number % 2 == 1) for number, text in enumerate(pieces)]

    def use(self, pattern: str) -> bool:
        """Whether the scripts hold a match."""
        return re.search(pattern, self.commands, re.M) is not None
