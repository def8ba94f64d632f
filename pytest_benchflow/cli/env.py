"""`pytest-benchflow env`: browse the hub of hosted environments."""

import argparse
from collections.abc import Iterator
from typing import Any

from pytest_benchflow.cli import Handler
from pytest_benchflow.core.files import to_json
from pytest_benchflow.jobs.tables import aligned, printable
from pytest_benchflow.sources.hosted.hub import Hub, HubName
from pytest_benchflow.sources.reading import as_dict, as_dicts, as_text

_DESCRIPTION_WIDTH = 100


def env(parser: argparse.ArgumentParser) -> Handler:
    """`env`: search the hub, describe an environment, or show its files."""
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="search the hub")
    listing.add_argument("--owner")
    listing.add_argument("--search", metavar="TEXT")
    listing.add_argument("--limit", type=int, default=20, metavar="N", help="default: %(default)s")
    show = actions.add_parser("show", help="describe an environment")
    inspect = actions.add_parser("inspect", help="list an environment's files, or print one")
    for each in (show, inspect):
        each.add_argument("environment", metavar="OWNER/NAME[@VERSION]")
    inspect.add_argument("path", nargs="?", help="a file or folder in it")
    for each in (listing, show, inspect):
        each.add_argument("--json", action="store_true", help="print what the hub said")
    return _browse


def _browse(args: argparse.Namespace) -> int:
    hub = Hub()
    answer: Any
    if args.action == "list":
        answer = hub.search(owner=args.owner, search=args.search, limit=args.limit)
        lines = aligned([["environment", "version", "description"], *map(_row, answer)])
    elif args.action == "show":
        name = hub.pinned(HubName.parse(args.environment))
        answer = {**hub.details(name), "env_uid": name.uid, "hub_url": name.url}
        about = as_text(as_dict(answer.get("metadata")).get("description") or answer.get("description"))
        lines = [name.uid, name.url, about, f"Run it: pytest --bench-source-env {name} --model MODEL"]
    else:
        answer = hub.inspect(HubName.parse(args.environment), args.path)
        lines = list(_contents(answer))
    shown = "".join(f"{printable(line.expandtabs())}\n" for line in lines)
    print(to_json(answer, indent=2).decode() if args.json else shown, end="")
    return 0


def _row(entry: dict[str, Any]) -> list[str]:
    """An environment's name, version and description, from one of the hub's search results."""
    version = entry.get("latest_version")
    owner = as_text(as_dict(entry.get("owner")).get("name"))
    return [
        f"{owner}/{as_text(entry.get('name'))}",
        as_text(version) or as_text(as_dict(version).get("semantic_version")) or "-",
        as_text(entry.get("description"))[:_DESCRIPTION_WIDTH],
    ]


def _contents(answer: dict[str, Any]) -> Iterator[str]:
    """The lines of a file's text, or of a folder's listing."""
    yield from as_text(answer.get("content")).splitlines()
    for entry in as_dicts(answer.get("entries")):
        path = as_text(entry.get("path"))
        yield f"{path}/" if entry.get("is_directory") else path
    if answer.get("truncated"):
        yield "[The hub left out the rest.]"
