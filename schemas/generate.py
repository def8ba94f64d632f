"""Write the JSON Schema of each file that we store: `python schemas/generate.py`."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pytest_benchflow.core import layout
from pytest_benchflow.core.atif import Trajectory
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.job import JobRecord
from pytest_benchflow.core.job_start import JOB_START, JobStart
from pytest_benchflow.core.model_call import ModelCall
from pytest_benchflow.core.records import Message, Prompts, RewardEvent, StoredConfig, UserRound
from pytest_benchflow.core.result import FORMAT_VERSION, Experiment, RolloutResult
from pytest_benchflow.core.review import Review
from pytest_benchflow.jobs.compare import Comparison
from pytest_benchflow.jobs.leaderboard.standings import JobStandings
from pytest_benchflow.jobs.metrics import JobSummary
from pytest_benchflow.jobs.review.findings import ReviewFindings
from pytest_benchflow.models.proxy.ledger import Spending
from pytest_benchflow.models.proxy.recording import RecordedCall
from pytest_benchflow.rewards.workspace.changes import Changes
from pytest_benchflow.rewards.workspace.saved import ArtifactManifest, SavedState, SavedWork
from pytest_benchflow.rollout.grading_notes import GradingNotes

FOLDER = Path(__file__).parent / f"v{FORMAT_VERSION}"

#: Each schema's name, the file that it describes (one line of it, for JSON Lines), and its model.
SCHEMAS: dict[str, tuple[str, Any]] = {
    "job": (layout.JOB, JobRecord),
    "start": (JOB_START, JobStart),
    "ledger": (layout.LEDGER, Spending),
    "result": (layout.RESULT, RolloutResult),
    "config": (layout.CONFIG, StoredConfig),
    "prompts": (layout.PROMPTS, Prompts),
    "event": (layout.EVENTS, Event),
    "model-call": (layout.MODEL_CALLS, ModelCall),
    "spans": (layout.SPANS, dict[str, Any]),
    "atif": (layout.ATIF, Trajectory),
    "user-round": (layout.USER_ROUNDS, UserRound),
    "message": (layout.MESSAGES, Message),
    "reward-event": (layout.REWARD_EVENTS, RewardEvent),
    "changes": (layout.CHANGES, Changes),
    "work": (layout.WORK_RECORD, SavedWork),
    "workspace": (layout.SAVED_STATE, SavedState),
    "grading-notes": (layout.GRADING_NOTES, GradingNotes),
    "review": (layout.REVIEW, Review),
    "experiment": (f"{layout.EXPERIMENTS_DIR}/*/experiment.json", Experiment),
    "artifact-manifest": (f"{layout.ARTIFACTS_DIR}/manifest.json", ArtifactManifest),
    "recording": ("a line of a recording", RecordedCall),
    "summary": ("results --format=json", JobSummary),
    "leaderboard": ("results --leaderboard --format=json", JobStandings),
    "review-findings": ("review --format=json", ReviewFindings),
    "comparison": ("compare --format=json", Comparison),
}
#: The definitions whose published name is not that of their class.
PUBLISHED_NAMES = {"AtifAgent": "Agent", "TranscriptPart": "Part"}


def schema(name: str) -> dict[str, Any]:
    file, model = SCHEMAS[name]
    text = json.dumps(TypeAdapter(model).json_schema(mode="serialization"))
    for class_name, published_name in PUBLISHED_NAMES.items():
        text = re.sub(rf"\b{class_name}\b", published_name, text)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$id": f"urn:pytest-benchflow:schema:v{FORMAT_VERSION}:{name}",
        **json.loads(text),
        "title": file,
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for each in SCHEMAS:
        (FOLDER / f"{each}.schema.json").write_bytes(to_json(schema(each), indent=2))
