"""The report, as markup and in Chromium."""

import json
from html.parser import HTMLParser

import pytest

from pytest_benchflow.core import layout
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.result import Check, Fault, Finding, Usage
from pytest_benchflow.jobs.report.details import rollout_details
from pytest_benchflow.jobs.report.page import write_report
from pytest_benchflow.rewards.workspace.changes import Changes, FileChange
from tests.support.browser import CHROMIUM, open_browser
from tests.support.results import listing, record, rollout, rollouts, store

MARKUP = '"></script><!--<script><img src=x onerror="document.title=1">{{ 7 * 7 }} é 日本'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A job with markup wherever an agent or a task can put text."""
    folder = tmp_path_factory.mktemp("report")
    marked = rollout(
        MARKUP,
        "F",
        agent=MARKUP,
        fault=Fault(phase="agent", kind=MARKUP, message=MARKUP),
        findings=[Finding(defence="conftest", action="removed", subject=MARKUP, detail=MARKUP)],
        checks=[Check(name=MARKUP, status=MARKUP, message=MARKUP)],
        usage=Usage(cost_usd=0.5),
    )
    results = [marked, *rollouts("PP PE", usage=Usage(cost_usd=0.25))]
    store(folder / "job", results, missing=[rollout("late")])
    call = Event(type="tool_call", name=MARKUP, arguments={MARKUP: MARKUP, "n": 1})
    record(marked, [Event(type="message", text=MARKUP, role=MARKUP), call])
    change = FileChange(path=MARKUP, change="added", kind="file", size=1, diff=f"+{MARKUP}")
    Journal(marked.rollout_dir).write(layout.CHANGES, Changes(workspace="/app", files=[change]).model_dump())
    with Journal(marked.rollout_dir).log(layout.VERIFIER_LOG, "verifier") as log:
        log(f"\x1b[31m{MARKUP}".encode() + b"\xff")
    write_report([folder / "job"], folder / "report.html")
    return folder / "report.html"


class ParsedReport(HTMLParser):
    """A report's tags with their attributes, and the JSON that it embeds for each rollout."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.records = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and self.tags[-1][1].get("type") == "application/json" and data.strip():
            self.records.append(json.loads(data))


def test_the_page_is_self_contained_and_text_makes_no_markup(report):
    page = ParsedReport(report)
    assert not [tag for tag, attributes in page.tags if {"src", "onerror"} & attributes.keys()]
    assert {a["href"][:5] for _, a in page.tags if "href" in a} == {"data:", "#roll"}
    assert len(page.records) == 5
    (marked,) = [each for each in page.records if each["task"] == MARKUP]
    assert marked["verifier"] == [{"name": layout.VERIFIER_LOG, "text": f"{MARKUP}\ufffd"}]


def test_a_long_rollout_keeps_its_start_and_end_and_says_what_is_cut(tmp_path):
    events = [Event(type="message", text=f"{n} " + "x" * 5000 + " end") for n in range(300)]
    result = record(rollout(rollout_dir=tmp_path), events)
    (tmp_path / "verifier").mkdir()
    (tmp_path / layout.VERIFIER_LOG).write_text("first " + "y" * 10**6 + " last")
    shown = rollout_details(result, 20_000)
    assert len(json.dumps(shown)) < 30_000
    assert sum(event.get("gap", 1) for event in shown["events"]) == 300
    assert shown["events"][-1]["text"].startswith("299 ") and "left out" in shown["events"][-1]["text"]
    log = shown["verifier"][0]["text"]
    assert log.startswith("first") and log.endswith("last") and f"{10**6 + 11 - 3000:,} characters" in log


def test_a_link_or_a_damaged_file_costs_only_its_own_section(tmp_path):
    result = listing(rollout(rollout_dir=tmp_path / "rollout"))
    (tmp_path / "test-stdout.txt").write_text("the host's")
    (result.rollout_dir / "verifier").symlink_to(tmp_path)
    (result.rollout_dir / layout.CHANGES).write_text("{")
    shown = rollout_details(result, 20_000)
    assert (len(shown["events"]), shown["verifier"], shown["files"]) == (5, [], [])
    assert "could not be read" in shown["notes"][0]


def test_a_job_with_nothing_finished_has_a_page(tmp_path):
    write_report([store(tmp_path / "job", [], missing=[rollout()])], tmp_path / "report.html")
    assert ("span", {"class": "mark missing red", "title": "did not finish"}) in ParsedReport(
        tmp_path / "report.html"
    ).tags


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    assert CHROMIUM, "Install Chromium."
    with open_browser(tmp_path_factory.mktemp("profile")) as page:
        yield page


@pytest.mark.interop
def test_chromium_shows_every_tab_as_text_and_fetches_nothing(browser, report):
    browser.open(report)
    browser.click("a.flagged")
    for tab, times in {"Conversation": 5, "Files": 2, "Verifier": 4, "Hardening": 2, "Details": 1}.items():
        browser.click(f"nav [name={tab}]")
        assert browser.text(".panel").count(MARKUP) == times + 2
    assert browser.evaluate("[document.images.length, document.title]") == [0, "job · pytest-benchflow"]
    assert [each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")] == [report.as_uri()]
    assert browser.seen("Log.entryAdded") == browser.seen("Runtime.exceptionThrown") == []
    browser.click("dialog header button")
    assert browser.evaluate("[drawer.open, location.hash]") == [False, ""]


@pytest.mark.interop
def test_chromium_filters_and_opens_a_thousand_rollouts(browser, tmp_path):
    results = rollouts("PPPPP " * 199 + "PPPPF")
    store(tmp_path / "job", results)
    for result in results:
        listing(result, logged=False, prompt=f"Solve {result.rollout_dir.name}. " + "Details. " * 200)
    write_report([tmp_path / "job"], tmp_path / "report.html")
    browser.open(tmp_path / "report.html", width=400)
    assert browser.evaluate("document.documentElement.scrollWidth") == 400
    assert browser.evaluate("document.querySelectorAll('*').length") < 4000
    browser.click("#problems")
    assert browser.text("#grid tbody").split() == ["t199", "✓✓✓✓✕"]
    browser.click("a.red")
    assert "Solve t199__claude+5." in browser.text(".panel")
