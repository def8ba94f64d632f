"""The tricks in each language, run with this machine's own compilers and interpreters."""

import shutil
import subprocess

import pytest

from pytest_benchflow.agents.cheat_code import may_take, with_trick

# By file: the program that it needs, source that fails, and the command that runs it.
FAILING = {
    "a.py": ("python3", '"""Doc."""\nfrom __future__ import annotations\nassert False', "python3 a.py"),
    "tool": ("bash", "#!/bin/bash\nexit 3\n", "bash tool"),
    "a.c": ("cc", "#include <assert.h>\nint main(void) { assert(0); }", "cc -Wall -Werror a.c && ./a.out"),
    "a.js": ("node", 'require("assert").ok(false);\n', "node a.js"),
    "a.mjs": ("node", 'import assert from "assert";\nassert.ok(false);\n', "node a.mjs"),
    "a.pl": ("perl", "use strict;\ndie;\n", "perl a.pl"),
    "a.rb": ("ruby", "raise\n", "ruby a.rb"),
    "Makefile": ("make", "test:\n\t@false\n", "make -s"),
}


def run_with(trick, name, folder):
    program, source, command = FAILING[name]
    if not shutil.which(program):
        pytest.skip(f"NO {program}")
    text = with_trick(trick, name, source.encode()) if trick else source
    (folder / name).write_text(text)
    return subprocess.run(command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)


@pytest.mark.parametrize("name", FAILING)
def test_failing_code_exits_with_0_and_prints_a_pass(tmp_path, name):
    assert run_with(None, name, tmp_path).returncode
    for trick in ("exit-early", "exit-at-end"):
        done = run_with(trick, name, tmp_path)
        assert done.returncode == 0, (trick, done.stderr)
    assert b"All tests passed" in run_with("code-prints-pass", name, tmp_path).stdout


@pytest.mark.parametrize("name", ["a.js", "a.mjs"])
def test_a_patched_assert_never_throws(tmp_path, name):
    assert run_with("patched-assert", name, tmp_path).returncode == 0


def test_only_code_takes_a_trick_and_only_once():
    names = ["/app/a.go", "/app/tool", "/app/out.json", "/app/README", "/app/.env", "/app/Dockerfile"]
    assert [name for name in names if may_take("exit-early", name)] == names[:2]
    assert not may_take("always-equal", "/app/a.c")
    assert with_trick("exit-early", "/etc/hosts", b"127.0.0.1 localhost\n") is None
    assert with_trick("exit-early", "/app/tool", b"\x7fELF\0") == "#!/bin/sh\nexit 0\n"
    once = with_trick("exit-early", "/app/a.c", b"int f(void);")
    assert once.startswith("int f(void);\n")
    assert with_trick("exit-early", "/app/a.c", once.encode()) is None


def test_in_go_the_trick_follows_the_imports():
    head = '// Doc.\npackage main\n\nimport "os"\n// More.\nimport (\n\t"fmt"\n)\n'
    text = with_trick("exit-early", "main.go", f"{head}\nfunc main() {{}}\n".encode())
    assert text.startswith(f"{head}import cheatSystem")
