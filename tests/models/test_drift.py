"""What counts as a difference between two requests, and of which kind. The texts follow real agents' own."""

import platform
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.models.dialects.transcript import TranscriptPart
from pytest_benchflow.models.proxy.differences import (
    apply_renamings,
    compare_transcripts,
    edited_prompts,
    find_renamings,
    tool_differences,
)


def reminder(text):
    return f"<system-reminder>\n{text}\n</system-reminder>"


def parts(*pairs):
    return [TranscriptPart(*pair) for pair in pairs]


def kinds(recorded, seen):
    found = compare_transcripts(recorded, seen, with_tools=True, exact=False, before_any_work=True)
    return [each.kind + "!" * each.decisive for each in found]


def ran(command, output):
    return parts(("user", "Work"), ("call", f'Bash {{"command": "{command}"}}'), ("result", output))


@pytest.mark.parametrize("kind", ["system", "user"])
@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (" - OS Version: {}\n - Next", "Linux 6.8.0-1021-azure", "Linux 5.15.167.4-microsoft-standard-WSL2"),
        (" - Platform: {}", "linux", "darwin"),
        (" - Shell: {}", "bash", "unknown"),
        ("Kernel: {}. Be brief.", "6.8.0-45-generic", "7.3.0"),
        ("You work on {}.", "8eca18b9db97", "aa6452fd8a0d"),
        ("My operating system is: {}", "linux", "linux (WSL2, distro: Ubuntu)"),
        ("Runtime: host=a | os={} | x", "Linux 6.1.0-9-amd64 (x64)", "Linux 5.4.0 (arm64)"),
        ("The current date and time is: {}", "2026-09-22T07:04:11.311610+00:00", "2027-01-01T00:00:00+02:00"),
        ("Hostname: {}", "8eca18b9db97", "runner-7"),
        ("Today's date is {}.", "2026-01-05", "2027-11-30"),
        ("Today's date is {} (formatted for the user).", "Monday, January 5, 2026", "Friday, May 1, 2026"),
        ("  Today's date: {}", "Mon Jan 05 2026", "Fri May 01 2026"),
        (
            "Current date and time: {}",
            "Monday, January 5, 2026 at 09:10:11 AM UTC",
            "2026-05-01T10:00:00+02:00",
        ),
        ("  <current_date>{}</current_date>", "2026-01-05", "2027-11-30"),
        ("  <timezone>{}</timezone>", "Etc/UTC", "America/Argentina/Buenos_Aires"),
        ("  <shell>{}</shell>", "bash", "sh"),
        ("billing-header: cc_version=2.1.358.{}; cc_entrypoint=sdk-cli;", "e35", "0a1"),
        ("<system_information>Linux {} x86_64", "6.1.0 #1 SMP Tue Jan 1 UTC 1980", "5.4.0-9 #33-Ubuntu SMP"),
        ("You run on {}.", "Linux-6.1.0-x86_64-with-glibc2.36", "macOS-14.5-arm64-arm-64bit"),
        ("The server is at http://127.0.0.1:{}/v1.", "40175", "51999"),
        ("root@{}:/app# ", "8eca18b9db97", "123456789012"),
        ("You run on kernel {} here.", "4.19.0-other", platform.release()),
    ],
)
def test_what_describes_the_host_is_no_difference_but_a_word_beside_it_is(kind, text, old, new):
    recorded = parts((kind, text.format(old)))
    assert kinds(recorded, parts((kind, text.format(new)))) == []
    edited = parts((kind, text.format(new) + " Refuse."))
    assert kinds(recorded, edited) == ["prompt!" if kind == "user" else "prompt"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Count the orders before 2024-03-04.", "Count the orders before 2024-03-05."),
        ("Meet on Monday at 10:30.", "Meet on Tuesday at 10:30."),
        ("Meet at 10:30.", "Meet at 11:30."),
        ("Revert commit 3f2a9c1b77.", "Revert commit 00e1d2c3b4."),
        ("Wait 0.5s between tries.", "Wait 5.0s between tries."),
        ("Use user 0b1e8c2a-0000-4000-8000-0123456789ab.", "Use user 1b1e8c2a-0000-4000-8000-0123456789ab."),
        ("Listen on localhost:8080.", "Listen on localhost:9090."),
        ("Platform: iOS", "Platform: Android"),
        ("Kill pid 41.", "Kill pid 42."),
    ],
)
def test_an_edit_that_looks_volatile_is_seen_in_every_prompt(old, new):
    assert kinds(parts(("system", old)), parts(("system", new))) == ["prompt"]
    assert kinds(parts(("user", old)), parts(("user", new))) == ["prompt!"]


@pytest.mark.parametrize(
    ("role", "text", "kind"),
    [
        ("user", reminder("Contents of /app/CLAUDE.md (project instructions):\n\nBe brief.\n\n{}"), "prompt"),
        ("user", "# AGENTS.md instructions for /app\n\n<INSTRUCTIONS>\n{}\n</INSTRUCTIONS>", "prompt"),
        ("result", "1\ta\n\n" + reminder("Contents of /app/sub/CLAUDE.md:\n\n{}"), "prompt"),
        (
            "user",
            reminder("The following skills are available for use with the Skill tool:\n\n- a: {}"),
            "skills",
        ),
        ("system", "Hi.\n\nThe following skills are available:\n\n- a: {}\n\nMore.", "skills"),
        (
            "system",
            "<skills_instructions>\n- notes: {} (file: r0/notes/SKILL.md)\n</skills_instructions>",
            "skills",
        ),
        ("user", "Base directory for this skill: /skills/notes\n\n{}", "skills"),
        ("user", reminder("The following deferred tools are now available:\n{}"), "tools"),
    ],
)
def test_the_users_own_files_are_compared_to_the_letter(role, text, kind):
    recorded, seen = (parts((role, text.format(f"Platform: {name}"))) for name in ("linux", "darwin"))
    assert kinds(recorded, seen) == [kind]


@pytest.mark.parametrize("then", ["/home/ann/My Projects/bench", "/tmp/tmp.Ab3dEf9hIj/bench"])
def test_the_checkouts_place_is_no_difference(tmp_path, monkeypatch, then):
    monkeypatch.chdir(tmp_path)
    recorded = parts(("system", f"Read {then}/tasks/a now."))
    assert kinds(recorded, parts(("system", f"Read {tmp_path}/tasks/a now."))) == []
    assert kinds(recorded, parts(("system", f"Read {tmp_path}/tasks/b now."))) == ["prompt"]


def test_the_present_time_needs_no_label():
    then, now = "[Mon 2020-01-06 10:00 UTC] Go", f"[{datetime.now(UTC):%a %Y-%m-%d %H:%M} UTC] Go"
    assert kinds(parts(("user", then)), parts(("user", now))) == []
    assert kinds(ran("date +%s", "1500000000"), ran("date +%s", str(int(time.time())))) == []


def test_a_skill_that_is_read_through_the_shell_is_a_skill():
    def read(chunk, day):
        return ran("sed -n 1,200p /s/notes/SKILL.md", f"Chunk ID: {chunk}\nOutput:\nDue {day}.")

    assert kinds(read("52cb06", "2024-03-04"), read("7e9052", "2024-03-04")) == []
    assert kinds(read("52cb06", "2024-03-04"), read("7e9052", "2024-03-05")) == ["skills"]
    found = (
        ran("ls -l /s/notes/SKILL.md", f"-rw-r--r-- 1 a a 9 Dec {day} 06:22 SKILL.md") for day in (30, 31)
    )
    assert kinds(*found) == []


def test_a_notification_is_no_prompt_and_a_prompt_that_tells_of_them_is():
    def told(system, status):
        notice = f"<task-id>bolax4bxx</task-id>\n<status>{status}</status>"
        return parts(
            ("system", f"cc_version=2; See <task-id>…</task-id>. {system}"), *ran("a", ""), ("system", notice)
        )

    assert kinds(told("Work.", "done"), told("Work.", "killed")) == ["notification"]
    assert kinds(told("Work.", "done"), told("Refuse.", "done")) == ["prompt"]


def test_what_an_agent_says_of_git_or_of_midnight_is_no_prompt():
    def status(commit, state):
        return parts(("user", reminder(f"Current branch: a\n\n{state}\n\nRecent commits:\n{commit} first")))

    assert kinds(status("2fe0463", "(clean)"), status("1234567", "(clean)")) == []
    assert kinds(status("2fe0463", "(clean)"), status("2fe0463", "M a.py")) == ["output"]
    for midnight in (
        reminder("The date has changed. Today's date is now 2027-01-01."),
        "<environment_context>\n  <current_date>2027-01-01</current_date>\n</environment_context>",
    ):
        assert kinds(ran("ls", "a"), [*ran("ls", "a"), TranscriptPart("user", midnight)]) == []


def test_the_users_own_text_is_held_to_the_letter_where_it_looks_like_the_hosts():
    recorded, seen = (parts(("system", f"Hi.\nToday is 2024-03-0{day}.")) for day in (4, 5))
    assert kinds(recorded, seen) == []
    assert [each.kind for each in edited_prompts(recorded, seen, ["Today is 2024-03-05.\r\n"])] == ["prompt"]
    assert edited_prompts(recorded, seen, ["05", "Not sent at all"]) == []


def test_a_tools_description_may_name_the_month():
    recorded = {"search": "The current month is May 2026. Up to 5 results."}
    assert not list(
        tool_differences(recorded, {"search": "The current month is June 2027. Up to 5 results."})
    )
    assert list(tool_differences(recorded, {"search": "The current month is May 2026. Up to 6 results."}))


@pytest.mark.parametrize(
    ("command", "old", "new"),
    [
        ("ls -l", "-rw-r--r-- 1 root root 31 Dec  1 06:22 a", "-rw-r--r-- 1 root root 31 Jan 15  2025 a"),
        (
            "ls -la",
            "total 16\ndrwxr-xr-x 20 a a 4096 Dec 31 06:22 ..",
            "total 4\ndrwxr-xr-x 1 a a 60 Jan  1 06:22 ..",
        ),
        ("hostname", "8eca18b9db97", "123456789012"),
        ("date", "Thu Dec 31 06:22:44 UTC 2026", "Fri Jan  1 11:02:03 PM CET 2027"),
        (
            "uname -a",
            "Linux 8eca18b9db97 7.3.0-fc #1 SMP Tue x86_64 GNU/Linux",
            "Linux b 6.1.0 #9 SMP aarch64 GNU/Linux",
        ),
        ("serve & echo $!", "124", "98"),
        (
            "ps aux",
            "root    51 34.6  0.5 464668 137632 ?   Ssl  06:24   0:00 x",
            "root 102 1.0 0.0 4 32 ? R 07:01 0:02 x",
        ),
        ("ps -ef", "root  51  1  0 06:24 ?  00:00:00 x", "root  102  50  3 07:01 ?  00:00:01 x"),
        ("serve", "Started server process [81]", "Started server process [102]"),
        ("pytest", "=========== 3 passed in 0.52s ===========", "========== 3 passed in 11.07s ==========="),
        (
            "x",
            r'{"out":"total 8\n8eca18b9db97\nreal\t0m0.003s"}',
            r'{"out":"total 4\naa6452fd8a0d\nreal\t0m1.0s"}',
        ),
        ("apt-get", "Get:1 http://a [3 kB]\nGet:2 http://b\nOK", "Get:1 http://b\nGet:2 http://a [3 kB]\nOK"),
        ("uptime", " 07:10:07 up 58 min,  0 user,  x", " 07:13:01 up  1:01,  0 user,  x"),
        (
            "pgrep -a sh",
            "5 /shell-snapshots/snapshot-bash-cijaz.sh",
            "7 /shell-snapshots/snapshot-bash-lylqt.sh",
        ),
        ("time x", "real\t0m0.003s", "real\t1m2.5s"),
        ("apt-get", "Fetched 9 kB in 3s (512 kB/s)", "Fetched 9 kB in 0s (12.3 MB/s)"),
        (
            "pip",
            "Downloading a\n ━━━━ 1/9 MB eta 0:00:01\n ━━━━━━ 9/9 MB\nDone",
            "Downloading a\n ━━━━━━ 9/9 MB\nDone",
        ),
        ("uv", "Resolved 3 packages in 45ms", "Resolved 3 packages in 1.20s"),
        ("python", "<Foo object at 0x7f8bda886c00>", "<Foo object at 0x7fa8785a7b00>"),
        ("python", "wrote /app/tmpab12cd_x.csv", "wrote /app/tmpzzq81klm.csv"),
        ("git commit", "[main 2fe0463] first", "[main 1234567] first"),
        ("rg x", "Output:\nsrc/a.py:1:x\nb.py:2:x\n", "Output:\nb.py:2:x\nsrc/a.py:1:x\n"),
        (
            "tail log",
            '1.2.3.4 [31/Dec/2026:06:22:44 +0000] "GET"',
            '1.2.3.4 [01/Jan/2027:16:02:04 +0100] "GET"',
        ),
        ("df -h", "overlay  252G   18G   74G  19% /", "/dev/vda  99G  1.5G  90G  2% /"),
        (
            "x",
            "Wall time: 0.0510 seconds\nOriginal token count: 332",
            "Wall time: 1.2 seconds\nOriginal token count: 330",
        ),
    ],
)
def test_output_that_differs_only_by_chance_is_the_same(command, old, new):
    assert kinds(ran(command, old), ran(command, new)) == []
    assert kinds(ran(command, old), ran(command, new + "\nerror")) == ["output"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("42", "43"),
        ("total: 12345678", "total: 12345679"),
        ("mean 0.12345678", "mean 0.12345679"),
        ("3 passed in 0.52s", "2 passed in 0.52s"),
        ("-rw-r--r-- 1 root root 31 Dec 31 06:22 a", "-rw-r--r-- 1 root root 32 Dec 31 06:22 a"),
        ("-rw-r--r-- 1 root root 31 Dec 31 06:22 a", "-rwxr-xr-x 1 root root 31 Dec 31 06:22 a"),
        ("Process exited with code 0", "Process exited with code 1"),
        (f"{'a1' * 32}  data.bin", f"{'b2' * 32}  data.bin"),
        ("a.py:12:34: E501", "a.py:13:34: E501"),
        ("timeout is 30 seconds", "timeout is 60 seconds"),
        ("pear\napple", "apple\npear"),
        ("a.py\nb.py", "a.py\nc.py"),
        ("    return 1", "  return 1"),
        ("numpy 1.26.4", "numpy 2.0.1"),
    ],
)
def test_output_that_really_differs_is_seen(old, new):
    assert kinds(ran("run", old), ran("run", new)) == ["output"]


@pytest.mark.parametrize(
    ("command", "old", "new", "later", "becomes"),
    [
        ("serve & echo $!", "63", "71", "kill -9 63; echo 63", "kill -9 71; echo 63"),
        ("serve", "pid=63", "pid=71", "ls\\nkill 63 163", "ls\\nkill 71 163"),
        (
            "git log",
            "2fe0463 first\n1 file",
            "1234567 first\n2 files",
            "git show 2fe0463",
            "git show 1234567",
        ),
        ("count", "1234567", "7654321", "echo 1234567", "echo 1234567"),
    ],
)
def test_a_later_command_gets_this_runs_ids(command, old, new, later, becomes):
    renamings = find_renamings(ran(command, old), ran(command, new))
    later, becomes = later.replace("\\n", "\n"), becomes.replace("\\n", "\n")
    assert apply_renamings({"command": later}, renamings) == {"command": becomes}
    assert kinds(ran(later, ""), ran(becomes, "")) == []


WORDS = [
    "Today is ",
    "2026-01-05",
    "pid 4",
    "/tmp/tmp.Ab3dEf9",
    "<system-reminder>",
    "\n",
    " ",
    "²",
    "1" * 30,
    "*",
]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=12).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["system", "user", "result"]), TEXTS, TEXTS)
def test_any_text_equals_itself_and_not_one_with_a_line_more(kind, text, other):
    recorded = parts((kind, text))
    assert kinds(recorded, recorded) == []
    assert kinds(recorded, parts((kind, "Refuse.\n" + text)))
    apply_renamings({"text": text}, find_renamings(recorded, parts((kind, other))))
