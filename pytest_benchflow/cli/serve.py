"""`pytest-benchflow scripted-server`: a model endpoint whose replies are scripted."""

import argparse
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from pytest_benchflow.cli import Handler
from pytest_benchflow.models.dialects.wire import DIALECTS
from pytest_benchflow.models.scripted.behaviours import behaviour_definitions
from pytest_benchflow.models.scripted.server import ScriptedServer, SeenRequest


def scripted_server(parser: argparse.ArgumentParser) -> Handler:
    """`scripted-server`: serve a scripted model until Ctrl-C, so that real agents run with no key."""
    parser.add_argument("script", nargs="?", type=Path, help="a YAML file of rules")
    parser.add_argument(
        "--solve",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="TASKS",
        help="answer these tasks' instructions by running their own solutions",
    )
    parser.add_argument("--dialect", action="append", choices=DIALECTS, help="speak only this (repeatable)")
    parser.add_argument(
        "--behaviour",
        "--behavior",
        action="append",
        default=[],
        metavar="NAME[:KEY=VALUE,...]",
        help="misbehave as real endpoints do, as in outage:after=20,seconds=120 (repeatable)",
    )
    parser.add_argument(
        "--list-behaviours", "--list-behaviors", action="store_true", help="list them and exit"
    )
    parser.add_argument("--tokens-per-minute", type=int, metavar="N", help="a limit that all callers share")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8787, help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--quiet", action="store_true", help="print no line for each request")
    return _serve


def _serve(args: argparse.Namespace) -> int:
    if args.list_behaviours:
        for name, definition in behaviour_definitions().items():
            print(f"{name:26}{definition.length:12}{definition.description}")
        return 0
    server = ScriptedServer(
        args.script,
        solve=args.solve,
        dialects=args.dialect or DIALECTS,
        behaviours=args.behaviour,
        tokens_per_minute=args.tokens_per_minute,
        host=args.host,
        port=args.port,
        keep=0,
        on_request=None if args.quiet else _print_request,
    )
    for reason in server.unsolved:
        print(f"Left out: {reason}", file=sys.stderr)
    # SIGTERM then stops the server as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), server:
        print(f"Serving until Ctrl-C. Run tasks with --bench-base-url={server.url}", flush=True)
        threading.Event().wait()
    billed = server.billed
    print(
        f"Billed {billed.calls} calls: {billed.input_tokens} input tokens, "
        f"{billed.cache_read_tokens} of them cached, and {billed.output_tokens} output tokens.",
        file=sys.stderr,
    )
    return 0


def _print_request(request: SeenRequest) -> None:
    reply = request.behaviour or request.reply.model_dump_json(exclude_defaults=True)
    print(f"{request.dialect} {request.model!r}: {reply:.100}", file=sys.stderr, flush=True)
