"""A stored job as JUnit XML without properties, for readers that hold it to the schema."""

import re
from collections import defaultdict
from xml.etree import ElementTree

from junit_xml import TestCase, TestSuite

from pytest_benchflow.core.journal import tail_of
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.reading import StoredJob, verifier_logs
from pytest_benchflow.jobs.statistics import Arm, arm_of, matching_arm, split_by_arm, unfinished

_NOT_XML = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_junit(job: StoredJob) -> str:
    """A suite for each arm, and a case for each rollout that was planned."""
    arms = split_by_arm(job.results)
    cases: dict[Arm, list[TestCase]] = defaultdict(list, {arm: list(map(_case, arms[arm])) for arm in arms})
    for slot in unfinished(job.results, job.planned):
        case = TestCase(slot.rollout, classname=slot.task)
        case.add_error_info("The rollout was planned and did not finish.", error_type="missing")
        cases[matching_arm(arm_of(slot), arms)].append(case)
    root = ElementTree.Element("testsuites", name=job.name)
    for arm, own in cases.items():
        suite = TestSuite(arm.label, own).build_xml_doc()
        # The schema knows no such attribute, and no more than three decimals.
        del suite.attrib["disabled"]
        suite.set("time", f"{float(suite.get('time')):.3f}")
        root.append(suite)
    for name in ("tests", "failures", "errors"):
        root.set(name, str(sum(int(suite.attrib[name]) for suite in root)))
    ElementTree.indent(root)
    return _NOT_XML.sub("", ElementTree.tostring(root, "unicode", xml_declaration=True)) + "\n"


def _case(result: RolloutResult) -> TestCase:
    case = TestCase(result.rollout_dir.name, classname=result.task, elapsed_sec=result.timing.get("total"))
    if result.outcome == result.expected:
        return case
    details = "\n\n".join(filter(None, [result.error, *map(tail_of, verifier_logs(result))]))
    if result.scored:
        side = "at or over" if result.passed else "under"
        message = f"Reward {result.reward:g} is {side} the threshold of {result.threshold:g}."
        case.add_failure_info(message, details, result.outcome)
    else:
        reason = (result.error or "").strip().partition("\n")[0][:200]
        case.add_error_info(f"{result.outcome}: {reason}", details, result.fault and result.fault.kind)
    return case
