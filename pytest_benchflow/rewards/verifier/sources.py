"""What the text of a verifier's scripts says of them: which reports they ask for, and whom they run as.

Nothing is run or fully parsed, so each answer is a good guess. It chooses what to doubt, and no verdict.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

#: An option that asks for a report, and its value, in a shell command or in a Python list or string.
REPORT_OPTION = re.compile(
    r"--(?:ctrf|junit-?xml|junitfile|json-report-file|log-junit|output-junit|gtest_output(?==xml:))"
    r"""(?:=xml:|=|["'], *| +)(?:f?["'])?([^\s"'`;|&<>),\]]*)"""
)
#: A word of a command that starts a test runner which always ends with a summary.
RUNNER = re.compile(
    r"(?<!-w )(?<!--with )(?<!--from )(?<![^\s/\"'])(?:py\.?test|(?<=-m )unittest)(?![^\s\"'])"
)

_SHELL_TOKEN = re.compile(
    r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<![^\s;])(?P<comment>#[^\n]*)"""
    r"""|<<<|<<-? *['"\\]?(?P<heredoc>[A-Za-z_]\w*)['"]?|(?P<end>&&|\|\||[;\n])|[\w./-]+|.""",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"""(?:export |local |readonly )?(\w+)=(["']?)([^\s"']*)\2$""")
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^${}]*))?\}|\$(\w+)")
_PLAIN_PATH = re.compile(r"[\w./+@-]+")
_WORD = re.compile(r"[\w-]+")
_PREFIXES = re.compile(
    r"""(?:(?:if|then|else|elif|do|!|\{|time|env|exec|timeout(?: +-\S+)* +[\w.$]+|\w+=[^\s(`]*) +)*"""
)
_LAUNCHER = re.compile(r"""(?:\S*/)?(?:py\.?test|python[\d.]*|uvx?|poetry|pdm|pipenv|coverage|xvfb-run)\b""")
_NO_SUMMARY = re.compile(r" (?:install|add|pip|-c|--version|-V|--help|-h|-qq+|no:terminal)(?: |$)| -q .*-q\b")
_REDIRECTION = re.compile(r">|\|(?! *tee )|&$")
_REDIRECTED_BLOCK = re.compile(
    r"(?:exec|\}|\)|done|fi) *[1&]?(?:>>?(?! *>\(tee |.*reward)|\|(?! *tee ))", re.I
)
_SELECTION = re.compile(r" (?:-k|-m(?! +(?:pytest|unittest))|--deselect|--ignore)\b|::")
_SHELL_USER_CHANGE = re.compile(
    r"(?<![\w.-])(?:su|runuser|setpriv|gosu|su-exec|chpst|setuidgid|doas|sudo(?=.* (?:-u|--user))) "
)
_PYTHON_USER_CHANGE = re.compile(
    r"""\bset(?:e|re|res)?uid\(|["'](?:su|runuser|setpriv|gosu|su-exec|sudo)["' ]"""
    r"|\b(?:run|Popen|call|check_call|check_output)\((?:[^()]|\([^()]*\)){0,500}\buser *="
)
_ABOUT_LOGS = re.compile(r"/logs|reward|ctrf|junit", re.IGNORECASE)
_OWN_WRITE = re.compile(r"(?:(?:then|else|\{) )*(?:(?:echo|printf|cat|fi|rm|exit)\b[^|]*|\w+=\S*)$")
_LONG_STRING = re.compile(r'""".*?"""|\'\'\'.*?\'\'\'', re.DOTALL)
_DEFINITION = re.compile(r"([ \t]*)(?:(?:async +)?def +(\w+)|class +(\w+[^:\n]*)|@(\S+))")


def shell_commands(script: str) -> list[str]:
    """Split a shell script into commands, without its comments.

    A pipeline stays whole, and a here-document stays with its command.
    """
    commands = [""]
    heredoc: tuple[int, str] | None = None
    at = 0
    while token := _SHELL_TOKEN.match(script, at):
        at = token.end()
        if token["heredoc"]:
            heredoc = (len(commands) - 1, token["heredoc"])
        if token[0] == "\n" and heredoc:
            end = re.compile(rf"^\t*{heredoc[1]}$|\Z", re.MULTILINE).search(script, at)
            assert end
            commands[heredoc[0]] += f"\n{script[at : end.start()]}"
            at, heredoc = end.end(), None
        if token["end"]:
            commands.append("")
        elif not token["comment"]:
            commands[-1] += " " if token[0] == "\\\n" else token[0]
    return [re.sub(r"[ \t]+", " ", command).strip() for command in commands if command.strip()]


@dataclass(frozen=True)
class VerifierSources:
    """A verifier's command, and its shell scripts and Python files by their paths in the tests' folder."""

    command: str
    shell: Mapping[str, bytes]
    python: Mapping[str, bytes]

    @cached_property
    def _reached(self) -> dict[str, list[str]]:
        """The commands of each file that the command names, or that such a file names, and so on.

        The command itself has the empty name. A Python file is one long command.
        """
        reached = {"": shell_commands(self.command)}
        pending = [""]
        while pending:
            for name in self.files_named_in("\n".join(reached[pending.pop()])):
                if name not in reached:
                    text = (self.shell.get(name) or self.python.get(name, b"")).decode("utf-8", "replace")
                    is_shell = name in self.shell
                    reached[name] = shell_commands(text) if is_shell else [re.sub(r"(?m)^ *#.*", "", text)]
                    pending.append(name)
        return reached

    @cached_property
    def _shell_commands(self) -> list[str]:
        return [each for name, found in self._reached.items() if name not in self.python for each in found]

    def files_named_in(self, text: str) -> list[str]:
        """The verifier's files that a text names, or imports."""
        words = set(_WORD.findall(text))
        named = []
        for name in (*self.shell, *self.python):
            base = posixpath.basename(name)
            stem = base.partition(".")[0]
            imported = rf"|(?:import|from|-m) +[\w.]*\b{re.escape(stem)}\b" if name in self.python else ""
            if stem in words and re.search(rf"(?<![\w-]){re.escape(base)}\b{imported}", text):
                named.append(name)
        return named

    def mentions(self, word: str) -> bool:
        """Whether the command, or any of the files, holds this text."""
        texts = (*self.shell.values(), *self.python.values())
        return word in self.command or any(word.encode() in text for text in texts)

    def requested_reports(self, cwd: str) -> list[str | None]:
        """The path of each report that is asked for. None for one that is not spelt out, or is taken away."""
        paths: list[str | None] = []
        for name, commands in self._reached.items():
            variables: dict[str, str] = {}
            folder = "$unknown" if name in self.python else cwd
            for index, command in enumerate(commands):
                expanded = _expand(command, variables)
                if assignment := _ASSIGNMENT.match(expanded):
                    variables[assignment[1]] = assignment[3]
                elif change := re.fullmatch(r"""\(? *(?:cd|pushd) ["']?([^"']*)["']?""", expanded):
                    folder = posixpath.join(folder, change[1])
                if command.startswith(("echo ", "printf ")):
                    continue
                for value in REPORT_OPTION.findall(expanded):
                    path = posixpath.normpath(posixpath.join(folder, value))
                    base = posixpath.basename(path)
                    gone = any(each.startswith(("rm ", "mv ")) and base in each for each in commands[index:])
                    paths.append(path if value and _PLAIN_PATH.fullmatch(path) and not gone else None)
        return list(dict.fromkeys(paths))

    @property
    def prints_summary(self) -> bool:
        """Whether pytest or unittest is plainly run, with its output neither redirected nor silenced."""
        pending, seen = [""], {"", *self.python}
        while pending:
            commands = self._reached[pending.pop()]
            if any(map(_REDIRECTED_BLOCK.match, commands)):
                continue
            for command in commands:
                bare = _without_prefixes(command)
                if _REDIRECTION.search(re.sub(r"2>&1|2> ?\S+|\w>=\d", "", bare)) or "$(" in bare[:40]:
                    continue
                if _LAUNCHER.match(bare) and RUNNER.search(bare) and not _NO_SUMMARY.search(bare):
                    return True
                named = set(self.files_named_in(bare)) - seen
                pending += named
                seen |= named
        return False

    @property
    def selects_tests(self) -> bool:
        """Whether a command picks some of the tests, as with pytest's `-k`."""
        return any(_SELECTION.search(each) for each in self._shell_commands if RUNNER.search(each))

    def defined_tests(self, tests_folder: str) -> set[str]:
        """The names of the test functions in the Python files that pytest is given."""
        runs = " ".join(each for each in self._shell_commands if RUNNER.search(each))
        named = self.files_named_in(runs)
        words = [word.strip("\"'").rstrip("/") + "/" for word in runs.split()]
        names: set[str] = set()
        for name, source in self.python.items():
            in_given_folder = any(
                word.startswith(root) and f"{root}{name}".startswith(word)
                for word in words
                for root in ("/tests/", f"{tests_folder}/")
            )
            if name in named or (in_given_folder and re.search(r"(^|/)test_[^/]*$|_test\.py$", name)):
                names.update(_test_functions(source.decode("utf-8", "replace")))
        return names

    def leads_to_tests(self, command: str, but_for: set[str]) -> bool:
        """Whether a command asks for a report or runs tests, itself or by a file that is not in `but_for`."""
        if REPORT_OPTION.search(command) or set(self.files_named_in(command)) - but_for:
            return True
        bare = _without_prefixes(command)
        return bool(RUNNER.search(bare)) and not re.search(
            r" (install|add|--version)\b|^(command|which) ", bare
        )

    @property
    def substitutes_processes(self) -> bool:
        """Whether a script writes to `>(a command)`, which may still be at work when the script ends."""
        return any(">(" in command or "coproc " in command for command in self._shell_commands)

    @property
    def only_test_sh_writes_reward(self) -> bool:
        """Whether the reward is written by redirections in `test.sh`, and by nothing that it starts."""
        commands = self._reached.get("test.sh", [])
        others = (text for name, text in (*self.shell.items(), *self.python.items()) if name != "test.sh")
        if any(b"reward" in text.lower() for text in others) or self.substitutes_processes:
            return False
        about_reward = [each for each in commands if "reward" in each.lower()]
        return bool(about_reward) and all(map(_OWN_WRITE.match, about_reward))

    @cached_property
    def _user_changes(self) -> list[str]:
        """The shell commands and Python files that run something as another user."""
        python = (source.decode("utf-8", "replace") for source in self.python.values())
        return [
            *filter(_SHELL_USER_CHANGE.search, self._shell_commands),
            *filter(_PYTHON_USER_CHANGE.search, python),
        ]

    @property
    def changes_user(self) -> bool:
        """Whether the verifier runs something as another user."""
        return bool(self._user_changes)

    @property
    def may_log_as_another_user(self) -> bool:
        """Whether what it runs as another user may be meant to write in the log folder."""
        if not self.changes_user:
            return False
        own = [each for each in self._shell_commands if each not in self._user_changes]
        if not self.mentions("reward"):
            return True  # A program of the image writes it.
        carriers = [r"[@*\d]", "BASH_SOURCE"]  # The variables that may hold such a path or command.
        for command in own:
            assignment = re.match(r"(?:\w+ )?(\w+)\+?=(.*)", command, re.DOTALL)
            if assignment and _refers_to_logs(assignment[2], carriers):
                carriers.append(assignment[1])
                if command.startswith("export ") and self._is_read_by_python(assignment[1]):
                    return True
            elif re.match(r"(cd|pushd|export -f) ", command) and _refers_to_logs(command, carriers):
                return True
        helpers = (text for name, text in (*self.shell.items(), *self.python.items()) if name != "test.sh")
        helpers_log = any(_ABOUT_LOGS.search(text.decode("utf-8", "replace")) for text in helpers)
        for change in self._user_changes:
            if change not in self._shell_commands:
                # Python that changes its own user takes the test runner, and so the report, along.
                if _ABOUT_LOGS.search(change) or re.search(r"^[ \t]*os\.set\w*uid\(", change, re.MULTILINE):
                    return True
                continue
            inside = _without_outer_redirections(change)
            runs_helper = self.files_named_in(inside) or re.search(r"/tests|/verifier|declare -f", inside)
            if _refers_to_logs(inside, carriers) or "test.sh" in inside or (runs_helper and helpers_log):
                return True
        return False

    def _is_read_by_python(self, variable: str) -> bool:
        return variable == "PYTEST_ADDOPTS" or any(variable.encode() in each for each in self.python.values())


def _expand(command: str, variables: Mapping[str, str]) -> str:
    """Put in the values of the variables that are known, and the defaults of the others."""
    return _VARIABLE.sub(lambda use: variables.get(use[1] or use[3]) or use[2] or use[0], command)[:10_000]


def _without_prefixes(command: str) -> str:
    """A command without the keywords, variables and wrappers before its program."""
    prefixes = _PREFIXES.match(command)
    return command[prefixes.end() if prefixes else 0 :]


def _without_outer_redirections(command: str) -> str:
    """A command without a last `> file` or `| tee file`, which the script's own user opens."""
    if "\n" in command:  # Its end may be that of a here-document.
        return command
    return re.sub(r"""(?: (?:[12&]?>>? ?|\| tee (?:-a )?)(?:[^\s"']+|"[^\s"']+")){1,3}\Z""", "", command)


def _refers_to_logs(text: str, variables: list[str]) -> bool:
    return bool(_ABOUT_LOGS.search(text) or re.search(rf"\$\{{?(?:{'|'.join(variables)})(?!\w)", text))


def _test_functions(source: str) -> Iterator[str]:
    """The tests that pytest would collect from a file. It is not parsed: its Python may be newer."""
    in_test_class = is_fixture = False
    method_indent = ""
    for line in _LONG_STRING.sub('""', source).splitlines():
        definition = _DEFINITION.match(line)
        if not definition:
            in_test_class &= not line[:1].isalpha()
            continue
        indent, function, class_header, decorator = definition.groups()
        if not indent:
            in_test_class = bool(class_header and re.search(r"^Test|TestCase\)", class_header))
            method_indent = ""
        method_indent = method_indent or indent
        is_collected = not indent or (in_test_class and indent == method_indent)
        if function and function.startswith("test") and is_collected and not is_fixture:
            yield function
        is_fixture = bool(decorator) and (is_fixture or "fixture" in decorator)
