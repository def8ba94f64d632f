"""What a job from somebody else may not do unasked: load code, write elsewhere, consent, or reach secrets."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_benchflow.cli.run import find_ini_file
from pytest_benchflow.core.job_start import JobStart, StartArgument
from pytest_benchflow.plugin.options import GROUPS
from pytest_benchflow.plugin.resuming import words
from pytest_benchflow.plugin.resuming.places import from_folder

#: The options that are harmless with any value. One that is not listed here or below needs the user's say.
_HARMLESS_OPTIONS = frozenset(
    [
        *(option.flag for option in GROUPS["Limits"]),
        *(
            f"--bench-{name}"
            for name in """model controls mutants max-mutants mutant-seed audit prompt dialect model-retry-sec
            model-stall-sec effort sampling skill-mode max-user-rounds replay-strict replay-live agent-spans
            sandbox-user cpus memory-mb storage-mb gpus platform build threshold hardening suspicious
            judge-model save-workspace save-limit-mb fail-under min-kill-rate max-errors max-drop continue
            compact-calls concurrency retries retry-min-wait-sec retry-max-wait-sec retry-wait-multiplier
            rerun-unscored progress extra-instruction artifact leaderboard token-ids
            policy-step""".split()  # noqa: SIM905
        ),
    ]
)
#: The options that are harmless with some values.
_HARMLESS_VALUES = {
    **dict.fromkeys(("-q", "--quiet", "-v", "--verbose", "-s", "-l"), re.compile("")),
    **dict.fromkeys(("-n", "--numprocesses", "--dist", "-r", "--tb", "--color"), re.compile(r"\w+")),
    "--bench-sandbox": re.compile(r"docker|podman|local"),
    "-p": re.compile(r"no:[\w.-]+"),
    "--bench-agent": re.compile(r"(?!.*\.toml$)([\w.-]+|(cheat|mutant|harmless|solution):[^/]+)", re.I),
    "--bench-agent-version": re.compile(r"\d[\w.+-]*"),
    "--bench-base-url": re.compile(r"http://(127\.0\.0\.1|localhost|\[::1\])(:\d+)?(/[\w./-]*)?"),
    **dict.fromkeys(
        ("--bench-agent-env", "--bench-sandbox-env", "--bench-verifier-env"), re.compile(r"\w+=[\w .,-]*")
    ),
}
#: These options only read, which is harmless for a visible file of the checkout's.
_READING_OPTIONS = (
    "--bench-skills-dir",
    "--bench-replay",
    "--bench-baseline",
    "--bench-extra-instruction-path",
)
#: The files that pytest or we would load from a folder on the way to a task.
_LOADED_FILES = ("conftest.py", "__init__.py", ".env")


def doubts_about_arguments(arguments: Iterable[StartArgument], folder: Path) -> Iterator[str]:
    """The arguments that are not known to be harmless when pytest runs in `folder`."""
    for argument in arguments:
        if argument.secrets:
            yield f"{argument.option} {argument.value}, which takes a secret of yours"
        elif not _is_harmless(argument, folder):
            yield " ".join(words.as_words([argument]))


def _is_harmless(argument: StartArgument, folder: Path) -> bool:
    ours = words.bench_option(argument.option)
    option, value = ours.flag if ours else argument.option, argument.value or ""
    if option in _READING_OPTIONS or (option == "--bench-agent" and value.startswith("script:")):
        path = (folder / Path(value.removeprefix("script:")).expanduser()).resolve()
        is_visible = path.is_relative_to(folder) and "/." not in f"/{path.relative_to(folder)}"
        return is_visible and not Path.home().is_relative_to(folder)
    if pattern := _HARMLESS_VALUES.get(option):
        # An empty word after a flag would be a path to collect.
        return argument.value != "" and pattern.fullmatch(value) is not None
    return option in _HARMLESS_OPTIONS


def doubts_about_folder(start: JobStart, folder: Path, tasks: Sequence[Path]) -> Iterator[str]:
    """The files that a run in `folder` would load, other than those of the current folder and above."""
    here = Path.cwd()
    root = from_folder(folder, start.rootdir)
    ini_file = from_folder(folder, start.ini_file or "")
    if ini_file.is_file() and ini_file != find_ini_file(here)[0] and not _is_empty_ini(ini_file):
        yield f"the settings in {ini_file}"
    if not (folder.is_relative_to(root) or root.is_relative_to(folder)):
        yield f"--rootdir={root}"
    if not tasks:
        yield f"whatever pytest collects in {folder}"
    on_the_way = {folder, *folder.parents, *(parent for task in tasks for parent in task.parents)}
    for place in sorted(on_the_way):
        for file in (place / name for name in _LOADED_FILES):
            # A run elsewhere loads no conftest.py at all, and would then differ from the job's.
            is_left_out = folder != here and file.name == "conftest.py" and place.is_relative_to(root)
            if file.is_file() and (is_left_out or not here.is_relative_to(place)):
                yield str(file)


def _is_empty_ini(file: Path) -> bool:
    return file.read_bytes().split() in ([], [b"[pytest]"])
