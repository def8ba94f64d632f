"""The names of the files and folders in a job's folder and a rollout's. They are part of the format."""

#: The version of the stored format, which each record states.
FORMAT_VERSION = 1

#: Marks a job's folder. pytest's collection never enters one, since it holds Python that agents wrote.
JOB = "job.json"
LEDGER = "ledger.json"
#: What one run's workers know of an endpoint, with its hash in place of the star. No part of the format.
ENDPOINT_STATUS = ".endpoint-*.json"
#: The controls that one run's workers share. No part of the format.
CONTROLS_DIR = ".controls"

RESULT = "result.json"
#: In place of the result, for a control that turned out not to apply to its task.
SKIPPED = "skipped.json"
#: The result so far, from when the agent has finished until its work has been graded.
UNGRADED = "ungraded.json"
#: What rules, and perhaps a model, made of the trajectory.
REVIEW = "review.json"
#: The calls of the model that made it, in the form of `MODEL_CALLS`.
REVIEW_CALLS = "review-calls.jsonl"
#: A model's labels by a weighted rubric, from which the reward was made. It has the form of `REVIEW`.
RUBRIC_REVIEW = "rubric-review.json"
CONFIG = "config.json"
PROMPTS = "prompts.json"
USER_ROUNDS = "user_rounds.jsonl"
MESSAGES = "messages.jsonl"
REWARD_EVENTS = "rewards.jsonl"
EVENTS = "trajectory/events.jsonl"
MODEL_CALLS = "trajectory/llm.jsonl"
SPANS = "trajectory/spans.jsonl"
ATIF = "trainer/atif.json"
BUILD_LOG = "build.log"
SETUP_LOG = "setup.log"
AGENT_LOG = "agent.log"
#: The workspace as a folder, where a judge or a reward function read it.
WORKSPACE_DIR = "workspace"
SKILLS_DIR = "skills"
CHECKPOINT = "checkpoint.tar"
TRACEBACK = "traceback.txt"
CHANGES = "changes.json"
WORKSPACE = "workspace.tar.gz"
#: All that the agent changed in its sandbox, for a regrade.
WORK = "work.tar.gz"
WORK_RECORD = "work.json"
GRADING_NOTES = "grading-notes.json"
SAVED_STATE = "workspace.json"
SOFT_CHECKS_DIR = "soft-checks"
VERIFIER_ATTEMPTS_DIR = "verifier-attempts"
#: `experiments/N-KIND/` holds the logs of one experiment.
EXPERIMENTS_DIR = "experiments"
AGENT_DIR = "agent"
ARTIFACTS_DIR = "artifacts"
VERIFIER_DIR = "verifier"
VERIFIER_LOG = "verifier/test-stdout.txt"
#: `steps/NAME/` holds a step's own verifier and artifacts folders.
STEPS_DIR = "steps"
#: `attempts/N/` holds all that an earlier attempt wrote.
ATTEMPTS_DIR = "attempts"
