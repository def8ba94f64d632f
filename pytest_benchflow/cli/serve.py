"""The commands that serve until Ctrl-C: `scripted-server` a scripted model, and `openenv` tasks."""

import argparse
import ipaddress
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from yarl import URL

from pytest_benchflow.cli import Handler
from pytest_benchflow.core.errors import ConfigError, UnsupportedError
from pytest_benchflow.core.registry import how_to_install
from pytest_benchflow.models.dialects.wire import DIALECTS
from pytest_benchflow.models.scripted.behaviours import behaviour_definitions
from pytest_benchflow.models.scripted.server import ScriptedServer, SeenRequest


def _add_address(parser: argparse.ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=port, help="0 takes a free one (default: %(default)s)")


@contextmanager
def _until_stopped() -> Iterator[None]:
    """A block that Ctrl-C or SIGTERM ends quietly."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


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
    _add_address(parser, 8787)
    parser.add_argument("--quiet", action="store_true", help="print no line for each request")
    return _serve_model


def _serve_model(args: argparse.Namespace) -> int:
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
    with _until_stopped(), server:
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


def openenv(parser: argparse.ArgumentParser) -> Handler:
    """`openenv`: serve tasks through OpenEnv's own server until Ctrl-C, with a sandbox for each session."""
    # Imported here, so that `scripted-server` starts without them.
    from pytest_benchflow.cli.sandboxes import add_sandbox_arguments
    from pytest_benchflow.trainers.episodes import DEFAULT_COMMAND_TIMEOUT_SEC, DEFAULT_MAX_OUTPUT_CHARS

    def add_number(name: str, kind: type, default: float, meaning: str) -> None:
        parser.add_argument(
            name, type=kind, default=default, metavar="N", help=f"{meaning} (default: %(default)g)"
        )

    parser.add_argument("tasks", nargs="+", type=Path, help="task folders, or folders of them")
    _add_address(parser, 8000)
    add_number("--max-sessions", int, 64, "sessions at once")
    add_number("--command-timeout-sec", float, DEFAULT_COMMAND_TIMEOUT_SEC, "kill a command after this long")
    add_number("--max-output-chars", int, DEFAULT_MAX_OUTPUT_CHARS, "cut a command's output to this length")
    parser.add_argument("--jobs-dir", "--bench-jobs-dir", default="jobs", metavar="DIR", help="default: jobs")
    parser.add_argument("--job", "--bench-job", metavar="NAME", help="the job that the episodes go into")
    parser.add_argument(
        "--suspicious",
        "--bench-suspicious",
        choices=("mark", "fail"),
        default="mark",
        help="whether a pass that is marked for review keeps its reward or gets 0 (default: %(default)s)",
    )
    add_sandbox_arguments(parser)
    return _serve_tasks


def _serve_tasks(args: argparse.Namespace) -> int:
    from pytest_benchflow.cli.sandboxes import sandbox_settings
    from pytest_benchflow.trainers.episodes import EpisodeRunner, EpisodeSettings

    if args.max_sessions < 1:
        raise ConfigError(f"--max-sessions: {args.max_sessions} lets no client in. Give 1 or more.")
    config = {"jobs_dir": args.jobs_dir, "job_name": args.job, "suspicious": args.suspicious}
    config |= sandbox_settings(args)
    settings = EpisodeSettings(args.tasks, args.command_timeout_sec, args.max_output_chars, config)
    try:
        from pytest_benchflow.trainers.openenv import make_server
    except ImportError as error:
        raise UnsupportedError(f"This needs OpenEnv ({error}). {how_to_install('openenv')}") from None
    with _until_stopped(), _listen(args.host, args.port) as listener, EpisodeRunner(settings) as runner:
        server = make_server(runner, args.max_sessions)
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            print("Whoever reaches this port can run commands in the sandboxes.", file=sys.stderr)
        url = URL.build(scheme="http", host=host, port=port)
        print(f"The episodes go into {settings.job_dir}\nServing until Ctrl-C at {url}", flush=True)
        server.run([listener])
    return 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port} ({error}). Change --host or --port.") from None
