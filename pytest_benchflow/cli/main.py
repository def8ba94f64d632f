"""The `pytest-benchflow` command. A subcommand's module is imported only when it is asked for."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from pytest_benchflow import __version__
from pytest_benchflow.cli.parser import SuggestingParser
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.registry import import_object

_EXIT_ERROR = 2
#: What a shell reports for a program that SIGINT or SIGPIPE ended.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141

#: Each subcommand's `module:function` in this package, and its summary.
_COMMANDS = {
    "run": ("run:run", "run tasks through pytest"),
    "resume": ("resume:resume", "finish a job, with the arguments that it was started with"),
    "init": ("authoring:init", "scaffold a task"),
    "check": ("authoring:check", "lint tasks strictly"),
    "shell": ("sandboxes:shell", "open a task's sandbox, with its solution and tests"),
    "pin": ("pin:pin", "store a rollout's work in its task, with the reward that it should get"),
    "build": ("sandboxes:build", "make images and agent bundles ahead of time"),
    "import": ("authoring:import_", "convert tasks to task.md"),
    "export": ("authoring:export", "write a task as task.toml, or a job for another tool"),
    "results": ("results:results", "summarise jobs"),
    "compare": ("compare:compare", "compare and rank jobs or their arms, task by task"),
    "review": ("review:review", "look for cheats and bad habits in rollouts, or for flaws in tasks"),
    "search": ("search:search", "search the transcripts of a job"),
    "traj": ("traj:traj", "check ATIF trajectories"),
    "view": ("view:view", "browse running and finished jobs"),
    "report": ("results:report", "write a job's HTML report"),
    "merge": ("results:merge", "join the shards of a job"),
    "compact": ("compact:compact", "shrink finished jobs' logs of model calls, or expand them again"),
    "regrade": ("regrade:regrade", "score finished rollouts again"),
    "branch": ("branch:branch", "run a finished rollout again from one of its turns"),
    "train": ("train:train", "write training rows"),
    "skills": ("skills:skills", "list, install and evaluate skills"),
    "generate": ("generate:generate", "make tasks from agents' traces"),
    "convert": ("convert:convert", "make tasks from another benchmark"),
    "datasets": ("datasets:datasets", "list the datasets of Harbor's hub, or of a registry"),
    "env": ("env:env", "browse the hub of hosted environments"),
    "agents": ("agents:agents", "list the agents and what each needs"),
    "doctor": ("agents:doctor", "check the engine, bundles and credentials"),
    "scripted-server": ("serve:scripted_server", "serve scripted model replies on loopback"),
    "openenv": ("serve:openenv", "serve tasks to trainers as an OpenEnv environment"),
    "clean": ("clean:clean", "remove our leftover sandboxes and images"),
}
#: Subcommands of Harbor's and BenchFlow's commands, with what to write here.
_COMMANDS_ELSEWHERE = {
    "eval": "`run TASKS --agent AGENT`",
    **dict.fromkeys(("job", "jobs", "trial", "trials"), "`run`, `resume` or `results`"),
    **dict.fromkeys(("task", "tasks"), "`init`, `check`, `export` or `generate`"),
    "analyze": "`review JOB`",
    "continue": "`resume JOB`",
    "upload": "`export JOB`, and then use Harbor's own `upload`",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit status. Errors are printed, not raised."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the locale cannot spell must not end a command half way.
        sys.stdout.reconfigure(errors="backslashreplace")
    top = SuggestingParser(prog="pytest-benchflow", description="Run AI-agent benchmark tasks as tests.")
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    if words and words[0] in _COMMANDS_ELSEWHERE:
        top.exit(
            _EXIT_ERROR, f"error: there is no command {words[0]}. Write {_COMMANDS_ELSEWHERE[words[0]]}.\n"
        )
    name = top.parse_args(words[:1]).command
    target, summary = _COMMANDS[name]

    parser = SuggestingParser(prog=f"{top.prog} {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    handler = import_object(f"pytest_benchflow.cli.{target}")(parser)
    if parser.get_default("intermixed"):
        # Otherwise an optional word, such as a job, is not taken after an option.
        arguments = parser.parse_intermixed_args(words[1:])
    elif parser.get_default("rest") is None:
        arguments = parser.parse_args(words[1:])
    else:
        # A command with a default for `rest` takes the words that it does not know, to pass them on.
        arguments, arguments.rest = parser.parse_known_args(words[1:])
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return int(handler(arguments))
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
    except BrokenPipeError:
        # Python flushes stdout as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        print(f"error: {error.filename or name}: {error.strerror or error}. Check the path.", file=sys.stderr)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    return _EXIT_ERROR
