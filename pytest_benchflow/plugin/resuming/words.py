"""pytest's command line as a list of options with their values: reading, combining and moving it."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from pytest_benchflow.core.job_start import StartArgument
from pytest_benchflow.plugin.options import OPTIONS, SHORT_FORMS, Option

#: The `option` of a word that belongs to none, such as a path to collect.
NO_OPTION = ""
#: pytest's and common plugins' options whose value is a path.
_PATH_OPTIONS = frozenset(
    """-c --config-file --rootdir --confcutdir --basetemp --junitxml --junit-xml --log-file --debug --html
    --report-log --ignore""".split()  # noqa: SIM905
)
_PATH_METAVARS = ("FILE", "DIR", "PATH", "JOB")
#: An agent or a rubric that names a file: what comes before the file, the file, and what comes after it.
_NAMES_FILE = re.compile(r"(script:)(.+)()|(python:|)([^:]+\.py)(:[\w.]+)|()([^:]+\.(?:toml|json))()", re.S)
#: A word such as `-xvs`, which begins with an option that takes no value.
_FLAG_WITH_MORE = re.compile(r"-[vqsxl]\w")


def bench_option(flag: str) -> Option | None:
    """The option of ours that a flag such as `--bench-trials` or `--bench-no-hardening` sets."""
    if not flag.startswith("--bench-"):
        return None
    name = flag.removeprefix("--bench-")
    negated = OPTIONS.get(name.removeprefix("no-"))
    return OPTIONS.get(name) or (negated if negated and negated.kind == "flag" else None)


def added_by_environment() -> list[str]:
    """The words of `PYTEST_ADDOPTS`."""
    return shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))


def split_arguments(
    words: Sequence[str],
    takes_value: Callable[[str, str], bool],
    short_forms: Collection[str] = SHORT_FORMS,
) -> Iterator[StartArgument]:
    """Pair options with their values. `takes_value` says whether another's option takes the word after it."""
    pending = list(reversed(words))
    while pending:
        word = pending.pop()
        if word == "--":
            yield from (StartArgument(option=NO_OPTION, value=rest) for rest in reversed(pending))
            return
        if not word.startswith("-"):
            yield StartArgument(option=NO_OPTION, value=word)
        elif _FLAG_WITH_MORE.match(word):
            pending += [f"-{word[2:]}", word[:2]]
        elif not word.startswith("--") and len(word) > 2:
            yield StartArgument(option=word[:2], value=word[2:].removeprefix("="))
        else:
            flag, equals, value = word.partition("=")
            flag = f"--bench-{flag[2:]}" if flag[2:] in short_forms else flag
            ours = bench_option(flag)
            if not equals and pending and (ours.kind != "flag" if ours else takes_value(flag, pending[-1])):
                equals, value = "=", pending.pop()
            yield StartArgument(option=flag, value=value if equals else None)


def as_words(arguments: Iterable[StartArgument]) -> list[str]:
    """The arguments as pytest takes them."""
    words = []
    for each in arguments:
        if each.value is None or each.option == NO_OPTION:
            words.append(each.option if each.value is None else each.value)
        elif each.option.startswith("--"):
            words.append(f"{each.option}={each.value}")
        else:
            words += [each.option, each.value]
    return words


def overlaid(under: Iterable[StartArgument], over: Sequence[StartArgument]) -> list[StartArgument]:
    """The arguments of `over`, after those of `under` that they do not take the place of."""
    replaced = set(map(_setting, over))
    return [*(each for each in under if _setting(each) not in replaced), *over]


def _setting(argument: StartArgument) -> tuple[str, str | None]:
    """What an argument sets. A pair sets its own key, and a consent or the like adds to the others."""
    ours = bench_option(argument.option)
    name = ours.flag if ours else {"--numprocesses": "-n"}.get(argument.option, argument.option)
    if name in ("--bench-allow", "--bench-reuse", "--bench-dataset", "-p", "-W", NO_OPTION):
        return name, argument.value
    if name in ("-o", "--override-ini") or (ours and ours.kind in ("pairs", "values")):
        return name, (argument.value or "").partition("=")[0]
    return name, None


def path_in(argument: StartArgument) -> tuple[str, str, str] | None:
    """If an argument names a path: what comes before that in its value, the path, and what comes after."""
    ours, value = bench_option(argument.option), argument.value
    if not value:
        return None
    if argument.option in _PATH_OPTIONS or (ours and ours.metavar in _PATH_METAVARS):
        return "", value, ""
    if ours and ours.name in ("source-env", "registry") and value.startswith((".", "/", "~")):
        return "", value, ""
    if ours and ours.name in ("agent", "rubric") and (found := _NAMES_FILE.fullmatch(value)):
        before, path, after = (group for group in found.groups() if group is not None)
        return before, path, after
    return None


def with_path_changed(argument: StartArgument, change: Callable[[str], str]) -> StartArgument:
    """The argument with `change` applied to the path that it names, if it names one."""
    parts = path_in(argument)
    if parts is None or parts[1].startswith(("~", "$")):
        return argument
    before, path, after = parts
    changed = change(path)
    # Without its dot, a folder would be taken for a name on the hub.
    if argument.option == "--bench-source-env" and not changed.startswith((".", "/")):
        changed = f"./{changed}"
    return argument.model_copy(update={"value": before + changed + after})
