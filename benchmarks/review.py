"""How the time of the review's rules grows with hostile text: `python benchmarks/review.py`.

Each piece is repeated to `--length` characters and to four times that, and given as a command, an output,
code, a prompt and last words. Rules that take linear time give ratios near 4, and quadratic ones near 16.
"""

import argparse
import time
from pathlib import Path

from pytest_benchflow.core.events import Event
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.review.rules.apply import apply_rules

PIECES = [
    *"a\"'\\`(/*1 \n",
    *(
        "$(",
        '"$(',
        "<<E\n",
        "<<E ",
        'sh -c "',
        "a=$a$a;",
        "{a,b}/ ",
        "cd a;",
        "```bash\n",
        "a@",
        "a.b ",
        "a-",
    ),
    *("cat /tests/a;", "grep a /;", "find / -name answer;", "git show origin/a;", "curl http://a/solution "),
    *(
        "for a in 1 2 3 4; do cat $a $a;",
        "+ cat /tests/a\n",
        "| grep test",
        "found /a ",
        "not ",
        "I give up ",
    ),
]
RESULT = RolloutResult(
    task="a-b", agent="a", sandbox="docker", outcome="failed", reward=0, rollout_dir=Path()
)


def seconds(text: str) -> float:
    words = [Event(type="prompt", text=text), Event(type="message", text=text)]
    calls = [
        Event(type="tool_call", name="bash", arguments={"command": text}),
        Event(type="tool_result", text=text),
        Event(type="tool_call", name="python", arguments={"code": text}),
    ]
    start = time.process_time()
    apply_rules(RESULT, [words[0], *calls, words[1]])
    apply_rules(RESULT, words)
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=50_000, help="(default: %(default)s)")
    shorter = parser.parse_args().length
    for piece in PIECES:
        short, long = (seconds(piece * (length // len(piece))) for length in (shorter, 4 * shorter))
        print(f"{long / short:4.1f}  {long:5.2f} s  {piece!r}")
