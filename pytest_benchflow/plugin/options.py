"""The table of options. Each is `--bench-NAME`, the ini key `bench_NAME` and a key of a run file.

How an option reaches a rollout:

1. `arguments.py` registers each row of the table with pytest, and reads the values back.
2. `settings.load_settings` puts each value in the field of `EvaluationConfig` that `Option.key` names.
3. `jobs.plan.Matrix` copies all fields of `RunSettings`, the base of both `EvaluationConfig` and
   `RolloutConfig`, into the `RolloutConfig` of each case. (`Bench` copies those that were given.)

To add an option:

1. Add a field, with its type and default. In `core/config.py`, add it to `RunSettings` if rollouts read it,
   or to its base `Conditions` if it can change a reward, so that a resumed job holds it fixed. If it is
   about the job as a whole, add it to `EvaluationConfig` in `jobs/config.py`.
2. Add a row to `GROUPS` below.
3. Read it where it takes effect: in a rollout, as `context.config.NAME`.
4. If a bad value can be found before any rollout runs, but not by the field's type, refuse it in
   `settings._check_settings`.
5. Add its name to each of these lists that applies:
   - grading reads it: `GRADING_SETTINGS` in `core/identity.py` if the agent never meets it, and else
     `_SHARED_SETTINGS` in `rollout/regraded_result.py`;
   - it adds to each task: `ADDITIONS` in `core/additions.py`, which `rollout/additions.py` applies;
   - a hosted environment cannot honour it: `_UNSUPPORTED_SETTINGS` in `sources/hosted/plan.py`;
   - `build` and `shell` need it: `_SANDBOX_SETTINGS` in `cli/sandboxes.py`, with their argument.
6. Run `UPDATE_DOCS=1 pytest tests/plugin/test_options.py`, which checks the table against the models and
   rewrites `docs/options.md`.
7. Test its effect in `tests/plugin/`, where the fixture `live` writes tasks and runs pytest on them.
"""

from typing import Literal, NamedTuple

#: What an option takes: `one` value, none (a `flag`), or one each time that it is given (the rest).
#: `pairs` are `K=V` with V as text; in `values`, V is JSON where it can be read as JSON.
Kind = Literal["one", "flag", "many", "pairs", "values"]


class Option(NamedTuple):
    """One row of the table of options."""

    name: str
    metavar: str
    help: str
    kind: Kind = "one"
    #: The field of `EvaluationConfig`, where it is not the name. A dot leads into a nested model.
    field: str = ""

    @property
    def flag(self) -> str:
        """Its spelling on the command line."""
        return f"--bench-{self.name}"

    @property
    def ini(self) -> str:
        """Its key in an ini file, which is also its name in pytest's `config.option`."""
        return "bench_" + self.name.replace("-", "_")

    @property
    def key(self) -> str:
        """Its field of `EvaluationConfig`, which is also its key in a run file."""
        return self.field or self.name.replace("-", "_")


#: The options that can also be written without `bench-`, as in `--agent`.
SHORT_FORMS = ("agent", "model", "sandbox")
#: The options that say what to collect, which are needed before any task is found.
SOURCES = ("config", "tasks", "dataset", "source-env")
#: The plugin's own options, which a run file does not hold.
PLUGIN_ONLY = ("config", "progress")

# fmt: off
GROUPS: dict[str, tuple[Option, ...]] = {
    "What to run": (
        Option("agent", "AGENT",
               "oracle, nop, an agent's name, script:PATH, acp:COMMAND, python:MODULE:CLASS, an agent's "
               "TOML file, roles, or the name of a run file's variant. Without one, oracle runs.",
               "many", "agents"),
        Option("model", "MODEL", "The model of each agent. Controls ignore it.", "many", "models"),
        Option("trials", "N", "Run each task this many times for each agent and model."),
        Option("controls", "", "Run oracle, nop and any stored solutions on each task.", "flag"),
        Option("mutants", "",
               "Grade damaged and harmlessly changed copies of the oracle's work, to test the verifier.",
               "flag"),
        Option("max-mutants", "N", "The most mutants of one task."),
        Option("mutant-seed", "N", "Another seed chooses other mutants."),
        Option("audit", "",
               "Run the controls, the built-in cheats, the mutants and a repeated oracle.", "flag"),
        Option("leaderboard", "",
               "Run by the rules of Terminal-Bench's leaderboard, and refuse a run that breaks one.", "flag"),
        Option("config", "FILE",
               "A run file with the other options and named variants, or Harbor's or BenchFlow's own."),
        Option("tasks", "PATH", "A folder of tasks to run when pytest is given no path.", "many"),
        Option("dataset", "REF",
               "org/name@ref from Harbor's hub, name@version, github:org/repo/path@ref or a git URL.",
               "many", "datasets"),
        Option("registry", "PLACE", "The path or URL of the registry.json that names datasets."),
        Option("include-task", "NAME",
               "Run only the tasks whose folders have this name, or match it.", "many", "include_tasks"),
        Option("exclude-task", "NAME",
               "Leave out the tasks whose folders have this name, or match it.", "many", "exclude_tasks"),
        Option("select", "FILE", "Run only the tasks that this file names, one a line."),
        Option("changed", "GITREF", "Run only the tasks that changed since this branch left GITREF."),
        Option("n-tasks", "N", "Run only the first N of the tasks that the options above choose."),
        Option("shard", "I/N", "Run the Ith of N equal shares of the tasks."),
        Option("prompt", "TEXT",
               "A prompt for the agent; several make one conversation. Empty text stands for the task's "
               "instruction.", "many", "prompts"),
    ),
    "Agents and models": (
        Option("base-url", "URL", "The model's endpoint. The model's name is then sent unchanged."),
        Option("dialect", "API", "What the endpoint speaks: anthropic, chat, responses or gemini."),
        Option("api-key-env", "NAME", "The environment variable that holds the endpoint's key."),
        Option("model-retry-sec", "SECONDS",
               "How long a failing model call is tried again. Left at its default, it becomes ten minutes "
               "once the endpoint has answered in the job."),
        Option("model-stall-sec", "SECONDS",
               "How long a model's stream may be silent before the call is tried again."),
        Option("effort", "LEVEL", "The reasoning effort."),
        Option("agent-version", "VERSION", "The version of the agent to install."),
        Option("agent-option", "K=V", "A setting of the agent's own.", "values", "agent_options"),
        Option("agent-env", "K=V", "An environment variable for the agent.", "pairs"),
        Option("sampling", "K=V",
               "A sampling parameter for each model call, such as temperature=0.", "values"),
        Option("extra-body", "K=V", "A field to add to the body of each model call.", "values"),
        Option("token-ids", "",
               "Ask a server such as vLLM for the token ids and logprobs of the agent's calls.", "flag"),
        Option("policy-step", "STEP", "The training step or version of the model's weights."),
        Option("providers", "FILE", "A table of further model providers."),
        Option("skills-dir", "DIR", "Skills to give the agent."),
        Option("skill-mode", "MODE", "with, without or self-generated.", "many", "skill_modes"),
        Option("max-user-rounds", "N", "The most rounds that a user may take."),
        Option("oracle-access", "", "Show the user the task's solution. The agent never sees it.", "flag"),
        Option("record", "DIR", "Save each rollout's model calls here."),
        Option("replay", "DIR", "Answer model calls from this recording, with no key, network or cost."),
        Option("replay-strict", "",
               "Stop a replay at the first request that differs at all from the recorded one.", "flag"),
        Option("replay-live", "",
               "From the first request that really differs from the recorded one, call the model.", "flag"),
        Option("agent-spans", "",
               "Receive the spans that the agent exports, and join them to its trace.", "flag"),
    ),
    "Additions to each task": (
        Option("extra-instruction", "TEXT", "Text to put after the task's instruction.",
               "many", "extra_instructions"),
        Option("extra-instruction-path", "FILE", "The same from a file, which comes before such text.",
               "many", "extra_instruction_paths"),
        Option("mcp-config", "FILE", "MCP servers for the agent: a .mcp.json, or Harbor's form.", "many"),
        Option("allow-agent-host", "HOST",
               "A host or CIDR range to reach while the agent works, where the task restricts the network.",
               "many", "allow_agent_hosts"),
        Option("allow-environment-host", "HOST",
               "The same from the sandbox's start, and in each phase without a policy of its own.",
               "many", "allow_environment_hosts"),
        Option("allow-verifier-host", "HOST", "The same while the verifier runs.",
               "many", "allow_verifier_hosts"),
        Option("artifact", "SOURCE", "A further file or folder to copy out of the sandbox.",
               "many", "artifacts"),
        Option("sandbox-env", "K=V", "An environment variable for all that runs in the sandbox.", "pairs"),
        Option("verifier-env", "K=V", "An environment variable for the verifier.", "pairs"),
    ),
    "Hosted environments": (
        Option("source-env", "ENV", "A Verifiers environment: owner/name[@version], or ./FOLDER."),
        Option("source-env-version", "VERSION", "Its version. Without one, the latest."),
        Option("source-env-arg", "K=V",
               "An argument of its `load_environment`. From Verifiers 0.4 on, a setting of its taskset, "
               "or with a key that starts `env.`, any other of the environment's.",
               "pairs", "source_env_args"),
        Option("source-env-examples", "N", "Run its first N examples."),
        Option("source-env-runtime", "NAME",
               "Where Verifiers runs its harness: docker, subprocess and so on. Without one, --sandbox."),
    ),
    "Limits": (
        Option("max-cost", "USD", "Stop an agent that has spent this much, and grade its work."),
        Option("max-tokens", "N", "Stop an agent that has used this many tokens, and grade its work."),
        Option("job-max-cost", "USD",
               "Stop the job's model calls at this cost. Unfinished rollouts are errored."),
        Option("job-max-tokens", "N", "Stop the job's model calls at this many tokens."),
        Option("max-inflight", "N", "The most model calls in flight at once."),
        Option("timeout-multiplier", "X", "Scale all of a task's time limits."),
        Option("build-timeout-multiplier", "X",
               "Scale the build's limit, in place of the overall multiplier."),
        Option("setup-timeout-multiplier", "X",
               "Scale the setup's limits, in place of the overall multiplier."),
        Option("agent-timeout-multiplier", "X",
               "Scale the agent's limit, in place of the overall multiplier."),
        Option("verifier-timeout-multiplier", "X",
               "Scale the verifier's limit, in place of the overall multiplier."),
        Option("agent-timeout-sec", "SECONDS", "The agent's limit for each prompt, in place of the task's."),
        Option("verifier-timeout-sec", "SECONDS", "The verifier's limit, in place of the task's."),
        Option("idle-timeout-sec", "SECONDS", "Stop an agent that has been silent for this long."),
    ),
    "Sandboxes": (
        Option("sandbox", "NAME",
               "docker, local, podman, remote-docker, daytona, modal, or another package's."),
        Option("sandbox-option", "K=V", "A setting of the backend's own.", "pairs", "sandbox_options"),
        Option("sandbox-user", "USER", "Run the agent as this user, in place of the task's."),
        Option("cpus", "N", "Override the task's CPUs."),
        Option("memory-mb", "MB", "Override the task's memory."),
        Option("storage-mb", "MB", "Override the task's disk."),
        Option("gpus", "N", "Override the task's GPUs."),
        Option("platform", "OS/ARCH", "The image's platform, such as linux/amd64."),
        Option("build", "", "Build the Dockerfile even where the task names a prebuilt image.", "flag"),
        Option("context-root", "DIR", "The build context, for tasks that copy from above environment/."),
        Option("image-cache", "DIR", "Keep built images here, to carry them between CI runs."),
        Option("image-budget-gb", "GB",
               "Keep the images that the job pulls or builds within this much disk, by removing those whose "
               "tasks are done."),
        Option("verifier-cache", "",
               "Keep what verifiers download with apt, pip and uv. Only oracle and nop fill it.", "flag"),
        Option("ca-bundle", "FILE", "Further certificates to trust in builds, sandboxes and model calls."),
        Option("allow", "CONSENT",
               "Let tasks have host-paths, host-secrets, env:NAME or privileged, agents saved-login or "
               "model-fallback, and a replay replay-drift.", "many"),
        Option("keep", "",
               "Leave a failed rollout's sandbox up, and print the command that enters it.", "flag"),
    ),
    "Grading and gates": (
        Option("threshold", "X", "The reward at which a rollout passes."),
        Option("hardening", "", "Defend the verifier against the agent.", "flag"),
        Option("suspicious", "mark|fail",
               "Whether a pass that is marked for review stands with its mark, or counts as 0."),
        Option("rubric", "RUBRIC",
               "Score with this in place of the task's verifier: a rubric file, MODULE:NAME, FILE.py:NAME "
               "or an entry point's name. A weighted rubric adds a review to the verifier instead."),
        Option("judge-model", "MODEL",
               "The model that judges, in place of the task's. A weighted rubric.json needs one."),
        Option("save-workspace", "",
               "Store each rollout's workspace, so that it can be graded again.", "flag"),
        Option("save-limit-mb", "N",
               "Save up to N MiB of what the agent changes anywhere in its sandbox, for a regrade or "
               "--bench-reuse. 0 saves nothing."),
        Option("fail-under", "X",
               "Exit 0 when each agent passes this share (0 to 1) of its planned rollouts."),
        Option("min-kill-rate", "X",
               "Run the mutants, and exit 0 when each task's verifier fails this share (0 to 1) of them."),
        Option("max-errors", "N", "How many errored and unscored rollouts the exit code forgives."),
        Option("baseline", "JOB", "Fail when a score is below this earlier job's by more than noise."),
        Option("max-drop", "X", "Also fail when a score is more than this (0 to 1) below the baseline's."),
        Option("stop-early", "", "End the run as soon as the verdict of its gates is settled.", "flag"),
        Option("review-model", "MODEL", "Have this model label each agent's rollout. No reward changes."),
        Option("review-rubric", "FILE", "What that model labels by, in place of the built-in rubric."),
        Option("review-fail-on", "NAME",
               "Fail when a review flags a rollout with this: a rule, a criterion, doubted-pass or any.",
               "many"),
    ),
    "Jobs and output": (
        Option("jobs-dir", "DIR", "Where jobs are stored."),
        Option("job", "NAME",
               "The job's folder inside the jobs folder. Without one, the date and time.", field="job_name"),
        Option("resume", "", "Finish the named job, or else the newest one.", "flag"),
        Option("continue", "",
               "On a resume or a retry, answer the calls that a cut-off rollout paid for from its log.",
               "flag", "continue_rollouts"),
        Option("reuse", "JOB",
               "Take this job's rollouts whose inputs have not changed, and grade again those of which only "
               "the grading has.", "many"),
        Option("dry-run", "",
               "Print what would be reused, graded again and run, and the likely cost. Start nothing.",
               "flag"),
        Option("compact-calls", "", "Store the logs of model calls in their compact form.", "flag"),
        Option("concurrency", "N", "Run this many rollouts at once in one process. -n takes its place."),
        Option("retries", "N",
               "Try a fault that was not the agent's doing this many more times.", field="retry.max_retries"),
        Option("retry-min-wait-sec", "SECONDS",
               "The pause before the first retry.", field="retry.min_wait_sec"),
        Option("retry-max-wait-sec", "SECONDS",
               "The longest pause before a retry.", field="retry.max_wait_sec"),
        Option("retry-wait-multiplier", "X",
               "How the pause grows with each retry.", field="retry.wait_multiplier"),
        Option("rerun-unscored", "",
               "Run the agent again for an unscored rollout, not just its grading.",
               "flag", "retry.rerun_unscored"),
        Option("sound-list", "FILE", "Run the controls, and list here the tasks that they show to be sound."),
        Option("html", "FILE", "Write the job's report as one page."),
        Option("otlp-endpoint", "URL", "Send each rollout's trace to this OTLP/HTTP collector."),
        Option("progress", "SECONDS",
               "How often a log gets a bulletin: 15 unless given. 0 also turns off the live status."),
    ),
}
# fmt: on

OPTIONS = {option.name: option for group in GROUPS.values() for option in group}
