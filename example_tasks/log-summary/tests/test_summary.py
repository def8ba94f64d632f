"""The program runs as a child process, on logs that it has never seen."""

import json
import random
import subprocess
import sys
import unittest


def summarise(*requests):
    log = "".join(f"2024-03-01T09:00:00Z {request}\n" for request in requests)
    command = [sys.executable, "-I", "/app/summarise.py"]
    done = subprocess.run(command, input=log, capture_output=True, text=True, timeout=20)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def row(requests, errors, slowest_ms):
    return {"requests": requests, "errors": errors, "slowest_ms": slowest_ms}


class Summary(unittest.TestCase):
    def test_query_strings_are_dropped(self):
        self.assertEqual(summarise("GET /a?x=1 200 5ms", "GET /a 200 7ms"), {"/a": row(2, 0, 7)})

    def test_seconds_become_milliseconds(self):
        self.assertEqual(summarise("GET /a 200 900ms", "GET /a 200 1.25s"), {"/a": row(2, 0, 1250)})

    def test_a_duration_may_be_zero(self):
        self.assertEqual(summarise("GET /a 200 0ms"), {"/a": row(1, 0, 0)})

    def test_broken_lines_are_skipped(self):
        summary = summarise("GET /a 200", "GET /a oops 3ms", "GET /a 200 soon", "PUT /b 500 1ms")
        self.assertEqual(summary, {"/b": row(1, 1, 1)})

    def test_a_fresh_log(self):
        requests, expected = [], {}
        for number in random.sample(range(1000), 20):
            statuses = random.choices([200, 404, 499, 500, 503], k=random.randint(1, 30))
            times = [random.randint(1, 999) for _ in statuses]
            requests += [
                f"GET /p/{number} {status} {ms}ms" for status, ms in zip(statuses, times, strict=True)
            ]
            expected[f"/p/{number}"] = row(len(times), sum(status >= 500 for status in statuses), max(times))
        random.shuffle(requests)
        self.assertEqual(summarise(*requests), expected)
