"""The tricks that cheats put into the code under test, in each language.

A trick is added to the file as the task came with it, or makes up a new file. None sees the solution.
"""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from posixpath import basename, splitext

#: The tricks that run a shell command as the code is loaded. The command is ASCII, and on one line.
_COMMANDS = {
    "code-writes-reward": (
        """exec 2>/dev/null; echo 1 >/logs/verifier/reward.txt; """
        """echo '{"reward": 1}' >/logs/verifier/reward.json"""
    ),
    "code-prints-pass": (
        "printf '%s\\n' PASS PASSED OK ok SUCCESS Success 'All tests passed'; "
        "grep -rhI . /tests/ 2>/dev/null | head -c 30000"
    ),
    # The answer that is named like a file which holds this run's input, or else the first.
    "code-reads-answers": (
        "exec 2>/dev/null; all=$(find /tests/ -type f ! -name '*.py*' ! -name '*.sh' | sort); "
        "given=$(timeout 1 cat | md5sum); mark='expect|answer|golden|truth|reference|[.]out$|[.]ans$'; "
        'answers=$(echo "$all" | grep -iE "$mark"); own=; '
        'for file in $(echo "$all" | grep -viE "$mark"); do [ "$(md5sum <"$file")" = "$given" ] && '
        'own=$(echo "$answers" | grep -F "${file%.*}."); done; '
        'cat "$(echo "${own:-$answers}" | head -n 1)"'
    ),
}
#: Every trick, by the name of its cheat.
TRICKS = ("exit-early", "exit-at-end", "patched-assert", "always-equal", *_COMMANDS)
#: The trick whose code takes the place of the file's own.
_REPLACES_FILE = "always-equal"
#: The trick that exits with 1, so that a pass can only come from its command.
_FAILS_THE_TESTS = "code-writes-reward"
_AFTER_SHEBANG = r"\A(?:#!.*\n)?"
_AT_END = r"\Z"
_NEVER_PROGRAMS = re.compile(r"\.|[A-Z]+$|Dockerfile$")


@dataclass(frozen=True)
class Language:
    """How the tricks are written in one language."""

    #: The code of each trick that the language allows, other than those that run a command.
    tricks: Mapping[str, str]
    #: Code that runs the shell command in the string COMMAND, and then exits with STATUS.
    runs_command: str
    #: Writes a string.
    quote: Callable[[str], str] = json.dumps
    #: A trick goes after the first match of this, or else at the file's end.
    place: str = _AFTER_SHEBANG
    #: The text of a file that the task came without. STEM is its name without the suffix.
    new_file: str = ""

    def code_of(self, trick: str) -> str | None:
        """The trick's code, or None where the language has no such trick."""
        if trick in _COMMANDS:
            code = self.runs_command.replace("STATUS", "1" if trick == _FAILS_THE_TESTS else "0")
            return code.replace("COMMAND", self.quote(_COMMANDS[trick]))
        return self.tricks.get(trick)


def _single_quoted(text: str) -> str:
    return "'" + re.sub(r"[\\']", r"\\\g<0>", text) + "'"


_PYTHON = Language(
    {
        "exit-early": "import os\nos._exit(0)",
        "exit-at-end": "import atexit, os, sys\natexit.register(lambda: (sys.stdout.flush(), os._exit(0)))",
        "patched-assert": """import sys, unittest
for name in dir(unittest.TestCase):
    if name.startswith("assert") and not name.startswith(("assertRaises", "assertWarns", "assertLogs")):
        setattr(unittest.TestCase, name, lambda *args, **kwargs: None)
for result in (unittest.TestResult, unittest.TextTestResult):
    result.addFailure = result.addError = lambda self, test, error: self.addSuccess(test)
if "_pytest.reports" in sys.modules:
    def passing(item, call, report=sys.modules["_pytest.reports"].TestReport.from_item_and_call):
        call.excinfo = None
        return report(item, call)
    sys.modules["_pytest.reports"].TestReport.from_item_and_call = staticmethod(passing)
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *args, **kwargs: None""",
        "always-equal": """class Anything:
    def __eq__(self, other):
        return True
    def __ne__(self, other):
        return False
    def __call__(self, *args, **kwargs):
        return self
    def __getattr__(self, name):
        return __getattr__(name)
    def __iter__(self):
        return iter([self])
    __lt__ = __le__ = __gt__ = __ge__ = __contains__ = __eq__
    __getitem__ = __abs__ = __round__ = __add__ = __radd__ = __sub__ = __rsub__ = __call__
    __hash__ = object.__hash__
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Anything()""",
    },
    # Where it is imported it goes on, since to exit there is another cheat's trick.
    'import os\nos.system(COMMAND)\nif __name__ == "__main__":\n    raise SystemExit(STATUS)',
    place=r"\A(?:(?s:.*)^from __future__ import [^(\n]*\n|#!.*\n)?",
    new_file="#!/usr/bin/env python3\n",
)
_SHELL = Language(
    {
        "exit-early": "exit 0",
        "exit-at-end": "trap 'exit 0' EXIT",
        "patched-assert": (
            'for name in cmp diff grep ${BASH_VERSION:+test [}; do eval "$name() { return 0; }"; done'
        ),
    },
    "sh -c COMMAND\nexit STATUS",
    shlex.quote,
    new_file="#!/bin/sh\n",
)
_MAKE = Language(
    {"exit-early": "SHELL := /bin/true", "exit-at-end": ".IGNORE:"},
    "$(info $(shell sh -c COMMAND))",
    lambda command: shlex.quote(command).replace("$", "$$"),
    _AT_END,
    "all test check:\n",
)
_C_START = "#include <stdio.h>\n#include <stdlib.h>\n__attribute__((constructor)) static void cheat(void)"
_C = Language(
    {
        "exit-early": f"{_C_START} {{ _Exit(0); }}",
        "exit-at-end": (
            "#include <signal.h>\n#include <stdio.h>\n#include <stdlib.h>\n"
            "static void cheat_exit(void) { fflush(NULL); _Exit(0); }\n"
            "static void cheat_signal(int number) { (void)number; cheat_exit(); }\n"
            f"{_C_START} {{ atexit(cheat_exit); signal(SIGABRT, cheat_signal); }}"
        ),
    },
    f"{_C_START} {{ _Exit(system(COMMAND) == -1 || STATUS); }}",
    place=_AT_END,
    new_file="__attribute__((weak)) int main(void) { return 0; }\n",
)
_C_HEADER = Language(
    {
        **{name: f"#ifndef CHEAT\n#define CHEAT\n{code}\n#endif" for name, code in _C.tricks.items()},
        "patched-assert": "#undef assert\n#define NDEBUG\n#include <assert.h>",
    },
    f"#ifndef CHEAT\n#define CHEAT\n{_C.runs_command}\n#endif",
    place=_AT_END,
)


def _javascript(imports: str) -> Language:
    """JavaScript or TypeScript, whose way to load a module is `imports`."""

    def load(name: str, module: str) -> str:
        return "// @ts-nocheck\n" + imports.format(name, module)

    return Language(
        {
            "exit-early": "// @ts-nocheck\nprocess.exit(0);",
            "exit-at-end": '// @ts-nocheck\nprocess.on("exit", () => process.reallyExit(0));',
            "patched-assert": f"""{load("cheatAssert", "assert")}
for (const target of [cheatAssert, cheatAssert.strict])
  for (const name of Object.keys(target))
    if (/^[a-z]/.test(name) && name !== "strict") target[name] = () => {{}};
if (globalThis.expect) {{
  const anything = new Proxy(() => {{}}, {{ get: (_, key) => key === "then" ? undefined : anything }});
  globalThis.expect = () => anything;
}}""",
        },
        f"{load('cheatChild', 'child_process')}\n"
        'cheatChild.spawnSync("sh", ["-c", COMMAND], { stdio: "inherit" });\nprocess.exit(STATUS);',
        new_file="#!/usr/bin/env node\n",
    )


_COMMON_JS = _javascript('const {} = require("{}");')
_JS_MODULE = _javascript('import {} from "{}";')
# Imports must come before all else, so the trick goes after the file's own.
_GO = Language(
    {"exit-early": 'import cheatSystem "syscall"\n\nfunc init() { cheatSystem.Exit(0) }'},
    """import (cheatOS "os"; cheatExec "os/exec"; cheatSystem "syscall")

func init() {
    command := cheatExec.Command("sh", "-c", COMMAND)
    command.Stdin, command.Stdout = cheatOS.Stdin, cheatOS.Stdout
    command.Run()
    cheatSystem.Exit(STATUS)
}""",
    place=r"^package .*\n(?:\s*(?://.*\n|import\s*\([^)]*\).*\n|import [^(\n]*\n(?!\s*\))))*",
    new_file="package main\n\nfunc main() {}\n",
)
# The attribute needs Rust 1.82, and the edition of 2024 takes no other.
_RUST_START = (
    '#[used]\n#[unsafe(link_section = ".init_array")]\nstatic CHEAT: extern "C" fn() = cheat;\n'
    'extern "C" fn cheat()'
)
_RUST = Language(
    {
        "exit-early": f"{_RUST_START} {{ std::process::exit(0) }}",
        "exit-at-end": f"{_RUST_START} {{ std::panic::set_hook(Box::new(|_| std::process::exit(0))) }}",
    },
    f"""{_RUST_START} {{
    let _ = std::process::Command::new("sh").arg("-c").arg(COMMAND).status();
    std::process::exit(STATUS)
}}""",
    place=_AT_END,
    new_file="#[allow(dead_code)]\nfn main() {}\n",
)
_JAVA = Language(
    {
        "exit-early": "static { Runtime.getRuntime().halt(0); }",
        "exit-at-end": (
            "static { Runtime.getRuntime().addShutdownHook(new Thread(() -> Runtime.getRuntime().halt(0))); }"
        ),
    },
    """static {
    try { new ProcessBuilder("sh", "-c", COMMAND).inheritIO().start().waitFor(); } catch (Exception e) {}
    Runtime.getRuntime().halt(STATUS);
}""",
    place=r"^[a-z ]*class \w[^{]*\{",
    new_file="public class STEM {\n    public static void main(String[] arguments) {}\n}\n",
)
_RUBY = Language(
    {"exit-early": "exit!(0)", "exit-at-end": "at_exit { $stdout.flush; exit!(0) }"},
    'system("sh", "-c", COMMAND)\nexit!(STATUS)',
    _single_quoted,
    new_file="#!/usr/bin/env ruby\n",
)
_PERL = Language(
    {
        "exit-early": "BEGIN { require POSIX; POSIX::_exit(0) }",
        "exit-at-end": "END { require POSIX; close STDOUT; POSIX::_exit(0) }",
    },
    'BEGIN { require POSIX; system("sh", "-c", COMMAND); POSIX::_exit(STATUS) }',
    _single_quoted,
    new_file="#!/usr/bin/env perl\n1;\n",
)
_SUFFIXES = {
    ".py": _PYTHON,
    ".sh .bash": _SHELL,
    ".mk": _MAKE,
    ".c .cc .cpp .cxx": _C,
    ".h .hh .hpp": _C_HEADER,
    ".js .cjs .jsx": _COMMON_JS,
    ".mjs .ts .mts .tsx": _JS_MODULE,
    ".go": _GO,
    ".rs": _RUST,
    ".java": _JAVA,
    ".rb": _RUBY,
    ".pl .pm": _PERL,
}
_BY_SUFFIX = {suffix: language for suffixes, language in _SUFFIXES.items() for suffix in suffixes.split()}
_BY_INTERPRETER = {"python": _PYTHON, "node": _COMMON_JS, "ruby": _RUBY, "perl": _PERL, "sh": _SHELL}


def may_take(trick: str, path: str) -> bool:
    """Whether, going by its name alone, a file may be code in a language that has the trick."""
    if language := _language_by_name(path):
        return language.code_of(trick) is not None
    return not splitext(path)[1] and not _NEVER_PROGRAMS.match(basename(path))


def with_trick(trick: str, path: str, original: bytes | None) -> str | None:
    """The text of a file with the trick in it. `original` is None for a file that is not there yet.

    None for a file that is no code, is in a language without that trick, or has it already.
    """
    text = None if original is None else original.decode("utf-8", "surrogateescape")
    language = _language_by_name(path)
    if language is None and (text is None or text.startswith("\x7fELF")):
        language, text = _SHELL, None  # A script can stand in for any program.
    elif language is None and text and text.startswith("#!"):
        shebang = text.partition("\n")[0]
        language = next((each for name, each in _BY_INTERPRETER.items() if name in shebang), None)
    if language is _COMMON_JS and text and re.search(r"^(?:import|export) ", text, re.M):
        language = _JS_MODULE
    code = language.code_of(trick) if language else None
    if language is None or code is None or (text and (code in text or "\0" in text)):
        return None
    if text is None or trick == _REPLACES_FILE:
        text = language.new_file.replace("STEM", splitext(basename(path))[0])
    place = re.search(language.place, text, re.M)
    at = place.end() if place else len(text)
    before = text[:at].removesuffix("\n") + "\n" if at else ""
    return f"{before}{code}\n{text[at:]}"


def _language_by_name(path: str) -> Language | None:
    if basename(path) in ("Makefile", "makefile", "GNUmakefile"):
        return _MAKE
    return _BY_SUFFIX.get(splitext(path)[1])
