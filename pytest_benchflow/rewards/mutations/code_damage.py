"""Small damage to source code: an operator, a number, a name that the instruction gives, or a statement."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, String, is_token_subtype

from pytest_benchflow.rewards.mutations.data_damage import NUMBER, other_number
from pytest_benchflow.rewards.mutations.edits import (
    ChangedFile,
    WorkEdit,
    as_bytes,
    as_text,
    gives_value,
    mentions,
    quoted,
)

#: Each operator's pattern, and what takes its place. Spaces tell `a < b` from `<stdio.h>` and `List<T>`.
_OPERATORS = {
    r"(?<![=!<>])==(?!=)": "!=",
    r"(?<![=!<>])===": "!==",
    r"!==": "===",
    r"!=(?!=)": "==",
    r"(?<!<)<=(?!>)": "<",
    r"(?<!>)>=": ">",
    r"(?<= )<(?= )": ">",
    r"(?<= )>(?= )": "<",
    r"\+=": "-=",
    r"-=": "+=",
    r"(?<=[\w)\]] )\+(?= )": "-",
    r"(?<=[\w)\]] )-(?= )": "+",
    r"(?<=[\w)\]] )\*(?= [\w(])": "+",
    r"(?<=[\w)\]] )//?(?= [\w(])": "*",
    r"(?<=[\w)\]])\+(?=[\w(])": "-",
    r"(?<=[\w)\]])-(?=[\w(])": "+",
    r"(?<=[\w)\]])\*(?=[\w(])": "+",
    r"(?<=[\w\]])\+\+|\+\+(?=\w)": "--",
    r"&&": "||",
    r"\|\|": "&&",
    r"(?<![\w!])!(?=[\w(])": "",
    r"\bnot ": "",
    r"\bNOT ": "",
    r"\band\b": "or",
    r"\bor\b": "and",
    r"\bAND\b": "OR",
    r"\bOR\b": "AND",
    r"\bDESC\b": "ASC",
    r"\bDISTINCT ": "",
    r"\bTrue\b": "False",
    r"\bFalse\b": "True",
    r"\btrue\b": "false",
    r"\bfalse\b": "true",
    r"\bmin(?=\()": "max",
    r"\bmax(?=\()": "min",
}
_SHELL_OPERATORS = {
    r"(?<= )==?(?= )": "!=",
    r"(?<= )!=(?= )": "=",
    r"(?<= )-eq\b": "-ne",
    r"(?<= )-ne\b": "-eq",
    r"(?<= )-[gl]t\b": "-eq",
    r"(?<= )-z\b": "-n",
    r"(?<= )! ": "",
    r"(?<= )-ge\b": "-gt",
    r"(?<= )-le\b": "-lt",
    # In `$(( ))`, whose end is the next `))` on the line.
    r"(?<![-+])[-*/](?![-+*=])(?=[^(\n]*\)\))": "+",
    r"(?<!\+)\+(?![+=])(?=[^(\n]*\)\))": "-",
}
#: Lines that only report progress, import, set up, draw lots or tidy. Damage to them seldom makes work wrong.
_INCIDENTAL = re.compile(
    r"\s*(import |from \S+ import |#\s*include|use |using |package |set -|PREFIX |if __name__)"
    r"|.*(\blog(ger|ging)?\.\w+\(|stderr|>&2|console\.(error|warn)|[sS]leep|seed|\brandom\.)"
    r"|\s*(super\(\)\.__init__\(\)|rm .*(?i:te?mp))"
)
_ASKS_ABOUT_ERRORS = re.compile(r"\bexit(s| code| status)|\b(raises?|invalid|malformed|usage)\b", re.I)
_ERROR_MESSAGE = re.compile(r"stderr|>&2|cerr|\b(usage|error)\b.*[\"']", re.I)
_GIVES_UP = re.compile(r"\s*(return|(\w+\.)?exit)\b")
_SHELL_STRUCTURE = re.compile(
    r"\s*(if|then|else|elif|fi|for|while|until|do|done|case|esac)\b|.*([{}\\]|;;|<<.*)$"
)
_SHELL_BRANCH = re.compile(r"[^()]+\).+;;$")
_PRINTS = re.compile(r"\s*(print|echo|puts|console\.log|System\.out|fmt\.Print)")
_ASKS_FOR_PRINTING = re.compile(r"\b(print|output|stdout|display|show|say|echo|report)", re.I)
#: The languages that still run without a `return`, and whose lines need no semicolon.
_LOOSE_LANGUAGES = ("javascript", "ruby", "lua", "r", "julia")
#: Words that a line of code shares with an instruction by chance, as `_terms` gives them.
_COMMON_TERMS = {
    *("and", "not", "for", "the", "int", "len", "new", "get", "set", "str", "with", "from", "thi", "else"),
    *("return", "print", "true", "false", "none", "null", "file", "data", "string", "function", "while"),
}
_DECLARATION = re.compile(r"(let|var|const) ")
_WORD = re.compile(r"[A-Za-z_][\w./-]{2,}")
#: A word in a string that is neither an escape nor a placeholder.
_PLAIN_WORD = re.compile(r"(?<![\\%])\b[A-Za-z]{2,}")
#: In the masked text, what stands for each character of a string.
_IN_STRING = "\x01"


def damage_code(file: ChangedFile, instruction: str) -> Iterator[WorkEdit]:
    """Yield the edits to the lines of code that the oracle wrote. Comments and messages are left alone."""
    code = _masked(file)
    tree = _python_tree(file)
    lines = {index for index in file.written_lines if not _INCIDENTAL.match(file.lines[index][:500])}
    if not _ASKS_ABOUT_ERRORS.search(instruction):
        lines -= _error_handling_lines(file, tree)
    if not (file.original or (_ASKS_FOR_PRINTING.search(instruction) and "/hooks/" not in file.path)):
        lines = {index for index in lines if not _PRINTS.match(file.lines[index]) or ">" in file.lines[index]}
    lines -= _demonstration_lines(tree, instruction)
    options = _option_positions(file, tree, instruction)

    terms = _terms(instruction) - _COMMON_TERMS
    related = {index for index in lines if not terms.isdisjoint(_terms(file.lines[index][:500]))}

    def matches(pattern: str | re.Pattern[str]) -> Iterator[re.Match[str]]:
        found = (match for match in re.finditer(pattern, code) if match.start() not in options)
        return (match for match in found if file.line_at(match.start()) in lines)

    for pattern, replacement in (_SHELL_OPERATORS if file.language == "bash" else _OPERATORS).items():
        for match in matches(pattern):
            yield file.edit(
                "operator", match.span(), replacement, asked=file.line_at(match.start()) in related
            )
    for match in matches(NUMBER):
        asked = gives_value(instruction, match[0])
        is_first_item = code[match.start() - 1 : match.end() + 1] == "[0]"
        if not asked and (is_first_item or file.language == "protobuf"):  # Any other is as good, or crashes.
            continue
        changed = "0" if match[0] == "1" else other_number(match[0])  # A 2 would be as true as a 1.
        # Other numbers than 0 and 1 that the instruction does not give mostly tune the program.
        topic = "" if asked or match[0] in ("0", "1") else "constants"
        yield file.edit("number", match.span(), changed, topic=topic, asked=asked)
    for match in matches(f"{_IN_STRING}+"):
        yield from _damage_string(file, match.span(), instruction)
    statements = _python_statements(file, tree) if tree else _statement_lines(file, code)
    for span, replacement in statements:
        if (index := file.line_at(span[0])) in lines:
            what = f"{quoted(file.text[span[0] : span[1]])} left out"
            yield file.edit("line", span, replacement, what, asked=index in related)


def _terms(text: str) -> set[str]:
    """A text's words in lower case and without a final `s`, with names such as `maxWords` taken apart."""
    return {word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]{3,}|[A-Z]{4,}", text)}


def _masked(file: ChangedFile) -> str:
    """The text with spaces in place of its comments, and `_IN_STRING` in place of its strings."""
    assert file.language
    masked = list(file.text)
    for start, token, text in get_lexer_by_name(file.language).get_tokens_unprocessed(file.text):
        is_comment = is_token_subtype(token, Comment) or token is String.Doc
        if is_comment or is_token_subtype(token, String):
            masked[start : start + len(text)] = re.sub(".", " " if is_comment else _IN_STRING, text)
    return "".join(masked)


def _damage_string(file: ChangedFile, span: tuple[int, int], instruction: str) -> Iterator[WorkEdit]:
    """Change a string that the instruction gives, such as a field's name or a date, or that is returned."""
    start, end = span
    value = file.text[start:end].strip("\"'`")
    if len(value) < 3 or not mentions(instruction, value):
        word = _PLAIN_WORD.search(file.text, start, end)
        is_returned = file.lines[file.line_at(start)].lstrip().startswith("return ")
        if word and is_returned and file.language != "python":
            yield file.edit("field", word.span(), f"{word[0]}x")
        return
    start = file.text.index(value, start)
    if number := re.search(r"\d+$", value):
        changed = value[: number.start()] + other_number(number[0])
    elif _WORD.fullmatch(value):
        changed = f"{value}x"
    else:
        return
    yield file.edit("field", (start, start + len(value)), changed, topic=value, asked=True)


def _python_tree(file: ChangedFile) -> ast.Module | None:
    if file.language == "python" and "\r" not in file.text.replace("\r\n", ""):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(file.text)
    return None


def _error_handling_lines(file: ChangedFile, tree: ast.Module | None) -> set[int]:
    """The indices of the lines in `except` blocks, and of those that give up after a message of error."""
    handlers = [node for node in ast.walk(tree) if isinstance(node, ast.ExceptHandler)] if tree else []
    lines = _lines_covered_by(handlers)
    for index, (above, line) in enumerate(pairwise(file.lines), 1):
        if _GIVES_UP.match(line) and _ERROR_MESSAGE.search(above[:500]):
            lines.add(index)
    return lines


def _demonstration_lines(tree: ast.Module | None, instruction: str) -> set[int]:
    """The indices of the lines under `if __name__`, in a module that is asked for by a function's call."""
    body = tree.body if tree else []
    if not any(isinstance(node, ast.FunctionDef) and f"{node.name}(" in instruction for node in body):
        return set()
    blocks = [node for node in body if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
    return _lines_covered_by(blocks)


def _lines_covered_by(nodes: Iterable[ast.stmt | ast.ExceptHandler]) -> set[int]:
    return {index for node in nodes for index in range(node.lineno - 1, node.end_lineno or node.lineno)}


def _option_positions(file: ChangedFile, tree: ast.Module | None, instruction: str) -> set[int]:
    """Where Python's plain defaults and keyword arguments start, such as the `4` of `workers=4`.

    These mostly tune a program. Left out are those that the instruction gives, and those that set an order.
    """
    values: list[ast.expr | None] = []
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.arguments):
            values += [*node.defaults, *node.kw_defaults]
        elif isinstance(node, ast.keyword) and node.arg not in ("reverse", "ascending", "start"):
            values.append(node.value)
    return {
        _position(file, value.lineno, value.col_offset)
        for value in values
        if isinstance(value, ast.Constant) and not gives_value(instruction, str(value.value))
    }


def _position(file: ChangedFile, line_number: int | None, byte_offset: int | None) -> int:
    """The position in the text of a place that `ast` gives."""
    assert line_number is not None
    before = as_text(as_bytes(file.lines[line_number - 1])[:byte_offset])
    return file.line_starts[line_number - 1] + len(before)


def _python_statements(file: ChangedFile, tree: ast.Module) -> Iterator[tuple[tuple[int, int], str]]:
    """The statements that the program would still run without: calls, updates, `return` and the like."""
    for node in ast.walk(tree):
        is_call = isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant)
        is_update = isinstance(node, ast.Assign) and isinstance(
            node.targets[0], ast.Subscript | ast.Attribute
        )
        is_result = isinstance(node, ast.Return) and node.value and ast.unparse(node.value) != "None"
        if (
            is_call
            or is_update
            or is_result
            or isinstance(node, ast.AugAssign | ast.Raise | ast.Delete | ast.Continue)
        ):
            assert isinstance(node, ast.stmt)
            start = _position(file, node.lineno, node.col_offset)
            yield (start, _position(file, node.end_lineno, node.end_col_offset)), "pass"


def _statement_lines(file: ChangedFile, code: str) -> Iterator[tuple[tuple[int, int], str]]:
    """The lines that hold a whole statement, in a language that is not parsed here."""
    for index in sorted(file.written_lines):
        start, end = file.line_span(range(index, index + 1))
        line = code[start:end].strip()
        if file.language == "bash" and _SHELL_BRANCH.match(line):
            yield (start, end), ""
        elif not line.strip(_IN_STRING) or any(
            line.count(left) != line.count(right) for left, right in ("()", "{}")
        ):
            continue
        elif file.language == "bash":
            is_continued = index > 0 and file.lines[index - 1].rstrip().endswith("\\")
            if not is_continued and not _SHELL_STRUCTURE.match(line):
                yield (start, end), ":\n"
        elif (
            file.language in ("sql", "sparql")
            or (file.language in _LOOSE_LANGUAGES and line.startswith("return "))
            or (line.endswith(";") and line != "return 0;" and not _DECLARATION.match(line))
        ):
            yield (start, end), ""
