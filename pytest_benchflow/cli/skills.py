"""`pytest-benchflow skills`: list, install and evaluate skills."""

import argparse
from pathlib import Path

from pytest_benchflow.agents.skills import Skill, discover_skills
from pytest_benchflow.cli import Handler
from pytest_benchflow.cli.run import run
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.jobs.tables import aligned, printable

_USUAL_FOLDERS = (".claude/skills", ".agents/skills", "skills", "~/.claude/skills", "~/.agents/skills")
_EVALS = "evals/evals.json"
_DESCRIPTION_WIDTH = 100


def skills(parser: argparse.ArgumentParser) -> Handler:
    """`skills`: list skills, install them, or run their evals through pytest."""
    parser.set_defaults(rest=[])
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="show the skills in some folders")
    listing.add_argument(
        "folders", nargs="*", type=Path, metavar="DIR", help=f"default: {', '.join(_USUAL_FOLDERS)}"
    )
    listing.add_argument("--json", action="store_true")
    install = actions.add_parser("install", help="copy skills from a folder or a git repository")
    install.add_argument("source", help="a folder, org/repo/path@ref or a git address")
    install.add_argument("--skill", action="append", default=[], metavar="NAME", help="only this one")
    install.add_argument("--dir", type=Path, default=Path(_USUAL_FOLDERS[0]), help="default: %(default)s")
    evaluate = actions.add_parser("eval", help="run a skill's evals with and without it")
    evaluate.add_argument("folder", type=Path, metavar="DIR", help="a skill, or a folder of skills")
    run_pytest = run(evaluate)
    evaluate.usage = "%(prog)s DIR --agent AGENT [--model MODEL] [pytest's options]"

    def handle(args: argparse.Namespace) -> int:
        if args.action == "eval":
            # Failing without the skill is a result, so by default only a fault fails the command.
            args.rest = [*_eval_files(args.folder), "--bench-fail-under=0", *args.rest]
            return run_pytest(args)
        if args.rest:
            parser.error(f"unrecognized arguments: {' '.join(args.rest)}")
        return _list(args) if args.action == "list" else _install(args)

    return handle


def _has_evals(skill: Skill) -> bool:
    return (skill.path / _EVALS).is_file()


def _eval_files(folder: Path) -> list[str]:
    """The evals.json of each skill in `folder` that has one. Raises `ConfigError` if none has."""
    found = [str(skill.path / _EVALS) for skill in discover_skills(folder) if _has_evals(skill)]
    if not found:
        raise ConfigError(f"{folder}: holds no skill with {_EVALS}. Add that file beside a SKILL.md.")
    return found


def _find_skills(folders: list[Path]) -> list[Skill]:
    """The skills in `folders`, or in the usual folders if none is given, each once."""
    usual = [Path(name).expanduser() for name in _USUAL_FOLDERS]
    existing = [folder for folder in usual if folder.is_dir()]
    by_path = {}
    for folder in folders or existing:
        for skill in discover_skills(folder):
            by_path[skill.path.resolve()] = skill
    return list(by_path.values())


def _list(args: argparse.Namespace) -> int:
    found = _find_skills(args.folders)
    if args.json:
        entries = [
            {
                "name": skill.name,
                "evals": _has_evals(skill),
                "path": str(skill.path),
                "description": skill.description,
            }
            for skill in found
        ]
        print(to_json(entries, indent=2).decode(), end="")
    elif found:
        rows = [["name", "evals", "path", "description"]]
        for skill in found:
            evals = "yes" if _has_evals(skill) else "no"
            rows.append([skill.name, evals, str(skill.path), skill.description[:_DESCRIPTION_WIDTH]])
        print("\n".join(aligned(rows)))
    else:
        print("No skills were found.")
    return 0


def _install(args: argparse.Namespace) -> int:
    from pytest_benchflow.sources.skill_install import install_skills

    for folder in install_skills(args.source, args.dir, args.skill):
        print(printable(f"Installed {folder}"))
    return 0
