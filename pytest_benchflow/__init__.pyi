"""The public names. `__init__.py` reads this table, and imports each on first use."""

from pytest_benchflow.agents.agent_info import get_agent as get_agent, list_agents as list_agents
from pytest_benchflow.agents.protocol import (
    Agent as Agent,
    AgentContext as AgentContext,
    AgentPlan as AgentPlan,
    AgentSetup as AgentSetup,
    Conversation as Conversation,
    LibcProbe as LibcProbe,
)
from pytest_benchflow.agents.registry import register_agent as register_agent
from pytest_benchflow.core.backend import (
    Capabilities as Capabilities,
    Feature as Feature,
    HasServices as HasServices,
    Image as Image,
    ImageSpec as ImageSpec,
    Keepable as Keepable,
    KnowsBaseImages as KnowsBaseImages,
    Leftover as Leftover,
    Mount as Mount,
    Network as Network,
    NetworkMode as NetworkMode,
    OutputSink as OutputSink,
    Process as Process,
    ProviderSettings as ProviderSettings,
    Sandbox as Sandbox,
    SandboxProvider as SandboxProvider,
    SandboxSpec as SandboxSpec,
    SavesImages as SavesImages,
    SwitchesNetwork as SwitchesNetwork,
    WatchesServices as WatchesServices,
)
from pytest_benchflow.core.config import RetryConfig as RetryConfig, RolloutConfig as RolloutConfig
from pytest_benchflow.core.errors import (
    AgentError as AgentError,
    AgentInstallError as AgentInstallError,
    AgentTimeoutError as AgentTimeoutError,
    BenchError as BenchError,
    BuildError as BuildError,
    ConfigError as ConfigError,
    JobCapError as JobCapError,
    ProviderError as ProviderError,
    SandboxError as SandboxError,
    SetupError as SetupError,
    TaskError as TaskError,
    UnsupportedError as UnsupportedError,
    VerifierError as VerifierError,
)
from pytest_benchflow.core.events import Event as Event
from pytest_benchflow.core.model_call import ModelCall as ModelCall
from pytest_benchflow.core.records import RewardEvent as RewardEvent
from pytest_benchflow.core.result import RolloutResult as RolloutResult
from pytest_benchflow.core.scenes import Role as Role, Scene as Scene, Turn as Turn
from pytest_benchflow.core.token_sequences import TokenSequence as TokenSequence
from pytest_benchflow.core.users import (
    BaseUser as BaseUser,
    FunctionUser as FunctionUser,
    PassthroughUser as PassthroughUser,
    RoundResult as RoundResult,
)
from pytest_benchflow.exports.inspect import (
    InspectAdapter as InspectAdapter,
    to_inspect_task as to_inspect_task,
)
from pytest_benchflow.exports.ors import ORSAdapter as ORSAdapter, to_ors_reward as to_ors_reward
from pytest_benchflow.exports.training import training_rows as training_rows
from pytest_benchflow.jobs.benchflow_rollout_file import rollout_config_from_yaml as rollout_config_from_yaml
from pytest_benchflow.jobs.compare import compare_jobs as compare_jobs
from pytest_benchflow.jobs.config import EvaluationConfig as EvaluationConfig
from pytest_benchflow.jobs.evaluation import Evaluation as Evaluation, EvaluationResult as EvaluationResult
from pytest_benchflow.jobs.groups import RolloutGroup as RolloutGroup, rollout_groups as rollout_groups
from pytest_benchflow.jobs.metrics import JobMetrics as JobMetrics, collect_metrics as collect_metrics
from pytest_benchflow.models.scripted import ScriptedServer as ScriptedServer
from pytest_benchflow.plugin.items import MutantWarning as MutantWarning, TaskWarning as TaskWarning
from pytest_benchflow.rewards.rubrics.builtins import (
    CodeExecRewardFunc as CodeExecRewardFunc,
    StringMatchRewardFunc as StringMatchRewardFunc,
    TestRewardFunc as TestRewardFunc,
)
from pytest_benchflow.rewards.rubrics.judge import LLMJudgeRewardFunc as LLMJudgeRewardFunc
from pytest_benchflow.rewards.rubrics.rubric import (
    RewardFunc as RewardFunc,
    Rubric as Rubric,
    VerifyResult as VerifyResult,
)
from pytest_benchflow.rewards.rubrics.rubric_file import (
    Criterion as Criterion,
    JudgeConfig as JudgeConfig,
    RubricConfig as RubricConfig,
    ScoringConfig as ScoringConfig,
    load_rubric_toml as load_rubric_toml,
)
from pytest_benchflow.rollout.branching import branch as branch
from pytest_benchflow.rollout.regrade import regrade as regrade
from pytest_benchflow.rollout.run import Rollout as Rollout, run as run
from pytest_benchflow.rollout.runtime import TaskRuntime as TaskRuntime
from pytest_benchflow.rollout.warm import WarmRuntimes as WarmRuntimes
from pytest_benchflow.sandbox.conformance import SandboxConformance as SandboxConformance
from pytest_benchflow.sandbox.context import context_hash as context_hash
from pytest_benchflow.sandbox.live import (
    ExecResult as ExecResult,
    LiveSandbox as LiveSandbox,
    SandboxFileError as SandboxFileError,
)
from pytest_benchflow.sandbox.shim.handover import RunsShim as RunsShim, StartsSibling as StartsSibling
from pytest_benchflow.sandbox.snapshots import (
    list_snapshots as list_snapshots,
    restore as restore,
    snapshot as snapshot,
)
from pytest_benchflow.sandbox.subprocesses import start_subprocess as start_subprocess
from pytest_benchflow.sources.adapters.protocol import Conversion as Conversion
from pytest_benchflow.sources.skill_info import (
    SkillInfo as SkillInfo,
    discover_skills as discover_skills,
    install_skill as install_skill,
    parse_skill as parse_skill,
)
from pytest_benchflow.tasks.digest import benchflow_digest as benchflow_digest
from pytest_benchflow.tasks.load import load_task as load_task
from pytest_benchflow.tasks.model import ResolvedStep as ResolvedStep, Task as Task
from pytest_benchflow.tasks.source import resolve_source as resolve_source
from pytest_benchflow.tasks.write import write_task as write_task
from pytest_benchflow.trainers.trl import TrlTasks as TrlTasks

__version__: str

BenchmarkMetrics = JobMetrics
Job = Evaluation
JobConfig = EvaluationConfig
JobResult = EvaluationResult
RunResult = RolloutResult
Seat = AgentContext
TaskRuntimeConfig = RolloutConfig
Trial = Rollout
TrialConfig = RolloutConfig
TrialRole = Role
TrialScene = Scene
trial_config_from_yaml = rollout_config_from_yaml
