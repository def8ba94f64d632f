"""The generator of docs/api.md, which it makes from the source of the public names."""

import ast
import copy
import functools
import importlib
import inspect
import itertools

import pytest_benchflow as bf

MARK = "<!-- The rest of this page is generated: UPDATE_DOCS=1 pytest tests/releases/test_api_page.py -->\n"
SECTIONS = {
    "Running rollouts": """run Rollout RolloutConfig RetryConfig rollout_config_from_yaml regrade branch
        TaskRuntime ModelLink""",
    "Results": """RolloutResult Event Fault Usage Check Finding Experiment StepRecord ProviderWait RoleRecord
        Fork MutantRecord PublishedTask Identity Origin ContinuedCalls BranchPoint ReplayDrift ModelCall""",
    "Training": "rollout_groups RolloutGroup TokenSequence training_rows WarmRuntimes TrlTasks",
    "What fixtures give": "Bench BlockingSandbox",
    "Jobs": """Evaluation EvaluationConfig Variant TaskFilter EvaluationResult collect_metrics JobMetrics
        Group Arm
        FailureGroup FailureReason compare_jobs Comparison Pairing Difference TrialEvidence PerRollout Ranking
        Standings RankedEntry RankedPair""",
    "Tasks": "load_task Task ResolvedStep write_task benchflow_digest resolve_source Conversion",
    "Agents and skills": """list_agents get_agent AgentDescription discover_skills parse_skill install_skill
        SkillInfo""",
    "Scenes and users": "Scene Role Turn BaseUser FunctionUser PassthroughUser RoundResult",
    "Rewards": """RewardFunc Rubric VerifyResult RewardEvent TestRewardFunc StringMatchRewardFunc
        CodeExecRewardFunc LLMJudgeRewardFunc load_rubric_toml RubricConfig Criterion
        JudgeConfig ScoringConfig""",
    "A live sandbox": """LiveSandbox ExecResult LiveProcess Entry User ProcessInfo snapshot restore
        list_snapshots""",
    "Writing an agent": """register_agent HostSession Agent Conversation AgentSetup Journal AgentPlan
        AgentContext Route LibcProbe ScriptedServer SeenRequest""",
    "Writing a backend": """SandboxProvider Sandbox Process ProviderSettings Capabilities Feature ImageSpec
        Image SandboxSpec Network NetworkMode Mount Leftover OutputSink SwitchesNetwork HasServices
        WatchesServices Keepable SavesImages KnowsBaseImages RunsShim StartsSibling
        start_subprocess context_hash SandboxConformance""",
    "Other tools": "to_inspect_task InspectAdapter to_ors_reward ORSAdapter",
    "Errors and warnings": "TaskWarning MutantWarning BenchError",
}
#: The subclasses of `BenchError`, which share one table after it.
ERRORS = """ConfigError TaskError UnsupportedError BuildError SandboxError SandboxFileError SetupError
    AgentInstallError ProviderError JobCapError AgentError AgentTimeoutError VerifierError"""
#: The classes that have a section but are not exported, because users only receive them. By module.
NOT_EXPORTED = {
    "agents.agent_info": "AgentDescription",
    "agents.environment": "ModelLink",
    "agents.host": "HostSession",
    "core.journal": "Journal",
    "core.result": """Fault Check Finding Experiment StepRecord ProviderWait RoleRecord Fork
        MutantRecord PublishedTask Origin ContinuedCalls BranchPoint""",
    "core.usage": "Usage",
    "core.identity": "Identity",
    "core.drift": "ReplayDrift",
    "jobs.compare": "Comparison Pairing",
    "jobs.config": "Variant TaskFilter",
    "jobs.differences": "Difference TrialEvidence PerRollout",
    "jobs.failure_groups": "FailureGroup",
    "jobs.failures": "FailureReason",
    "jobs.ranking": "Ranking Standings RankedEntry RankedPair",
    "jobs.statistics": "Group Arm",
    "models.proxy.model_proxy": "Route",
    "models.scripted.server": "SeenRequest",
    "plugin.blocking": "Bench BlockingSandbox",
    "sandbox.commands": "LiveProcess",
    "sandbox.records": "Entry User ProcessInfo",
}
#: What the page names, but describes only in a row of a table.
WITHOUT_A_SECTION = {
    """TaskSettings Package AgentSettings VerifierSettings SolutionSettings Environment Artifact Healthcheck
    StepSettings KeptService SimulatedUser Strategy""": "Parts of [a task's files](tasks.md), as loaded",
    "AgentSpec": "An agent's name, or [its class, object or function](own-agents.md)",
    "Failure": "Why a model call brought no whole reply: its `kind` and `message`",
    "TrlEnvironment": "What TRL plays an episode in. Only TRL calls it.",
    "Dataset": "The class of Hugging Face's `datasets`",
    "Reply": "One reply of [a script](replay.md#the-scripted-server)",
    "StoredJob": "A job's `name`, `path` and `results`",
    "GateResult": "The verdict of [gates](comparing.md#gates): their `problems`, `warnings` and `notes`",
    "Interval": "The `low` and `high` ends of a confidence interval",
    "HostProcess": "A [`Process`](#process)",
    "SIBLING_CAPABILITIES": "The names of Linux capabilities, in the module `sandbox.shim.handover`",
    "Endpoint": "Internal: where the model proxy sends an agent's calls",
}
#: The classes of which users need only these members.
ONLY_MEMBERS = {
    "Journal": "event note log",
    "Route": "token port model",
    "SandboxConformance": "",
    "RunSettings": "user pre_agent_hooks",
    "Conditions": "",
}
#: The members and the arguments that only the package itself uses.
INTERNAL_MEMBERS = {
    "Fault": "of",
    "LiveSandbox": "__init__ entrypoint_id exec_watched opened_ns relay_errors",
    "LLMJudgeRewardFunc": "preflight",
    "SandboxFiles": "put_records get_records list_names scan_changes",
    "ModelCall": "usage_by_attempt marked_response as_line",
    "ModelLink": "at",
    "Settings": "anchored",
}
INTERNAL_ARGUMENTS = {"caller", "_caller"}
#: The base classes whose members are described on another page.
DESCRIBED_ELSEWHERE = {
    "RunSettings": "Each setting of a rollout in [the table of options](options.md), by its run file's key.",
    "Conditions": "Each [setting](options.md) that can change a reward. Give a variant as a dict of these.",
}
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
WITH_A_SECTION = [name for names in SECTIONS.values() for name in names.split()]
ALIASES = {name: original for name, (_, original) in bf._public().items() if name != original}
MODULES = {name: module for name, (module, _) in bf._public().items()} | {
    name: f"pytest_benchflow.{module}" for module, names in NOT_EXPORTED.items() for name in names.split()
}


@functools.cache
def source_of(module_name):
    text = inspect.getsource(importlib.import_module(module_name))
    return ast.parse(text), text.split("\n")


def name_of(node):
    match node:
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return ast.unparse(target).removeprefix("self.")
    return getattr(node, "name", None)


def definition(module_name, name):
    """The module of ours that defines a name which this one uses, and the definition. Or two Nones."""
    tree = source_of(module_name)[0]
    for node in tree.body:
        if name_of(node) == name:
            return module_name, node
    for node in ast.walk(tree):
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("pytest_benchflow")
        if is_ours and name in (alias.name for alias in node.names):
            return definition(node.module, name)
    return None, None


def comment_above(module_name, node):
    """The `#:` lines before a field or a type."""
    lines, start = source_of(module_name)[1], node.lineno - 1
    while lines[start - 1].strip().startswith("#:"):
        start -= 1
    return " ".join(line.strip().removeprefix("#: ") for line in lines[start : node.lineno - 1])


class SelfContained(ast.NodeTransformer):
    """Rewrites a type or a default so that it can be read without the module that it is from."""

    def __init__(self, module_name):
        self.module_name = module_name

    def visit_Name(self, node):
        """Put the value in place of a constant's or a type alias's name."""
        module_name, found = definition(self.module_name, node.id)
        if node.id in MODULES or not isinstance(found, ast.Assign | ast.AnnAssign):
            return node
        if isinstance(found.value, ast.Call):
            return ast.Name(repr(getattr(importlib.import_module(module_name), node.id)))
        return SelfContained(module_name).visit(copy.deepcopy(found.value))

    def visit_Subscript(self, node):
        """Drop the validators of an `Annotated`."""
        if ast.unparse(node.value) == "Annotated":
            return self.visit(node.slice.elts[0])
        return self.generic_visit(node)

    def visit_Constant(self, node):
        """Keep a file's mode in octal."""
        is_octal = source_of(self.module_name)[1][node.lineno - 1].startswith("0o", node.col_offset)
        return ast.Name(oct(node.value)) if is_octal else node


def code_of(module_name, node):
    return ast.unparse(SelfContained(module_name).visit(copy.deepcopy(node)))


def type_of(module_name, annotation):
    """An annotation as code, without the quotes of a forward reference."""
    is_quoted = isinstance(annotation, ast.Constant) and isinstance(annotation.value, str)
    return annotation.value if is_quoted else code_of(module_name, annotation)


def public_arguments(node):
    """A function's arguments, without `self`, `cls` and the internal ones, each of which has a default."""
    arguments = copy.deepcopy(node.args)
    for internal in [each for each in arguments.args if each.arg in INTERNAL_ARGUMENTS]:
        del arguments.defaults[arguments.args.index(internal) - len(arguments.args)]
        arguments.args.remove(internal)
    for internal in [each for each in arguments.kwonlyargs if each.arg in INTERNAL_ARGUMENTS]:
        del arguments.kw_defaults[arguments.kwonlyargs.index(internal)]
        arguments.kwonlyargs.remove(internal)
    arguments.posonlyargs = [each for each in arguments.posonlyargs if each.arg not in ("self", "cls")]
    arguments.args = [each for each in arguments.args if each.arg not in ("self", "cls")]
    return arguments


def signature(module_name, node):
    prefix = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    arguments = code_of(module_name, public_arguments(node))
    return f"{prefix}{node.name}({arguments}) -> {type_of(module_name, node.returns)}"


def paragraphs(node):
    return [" ".join(each.split()) for each in (ast.get_docstring(node) or "").split("\n\n")]


def default_of(value):
    """A field's default: `...` where a call makes it, and None where it has none."""
    match value:
        case ast.Call(func=ast.Name(id="Field" | "field"), args=arguments, keywords=keywords):
            named = {each.arg: each.value for each in keywords}
            if "default_factory" in named:
                return ast.Name("...")
            return arguments[0] if arguments else named.get("default")
    return value


def bullet(code, meaning=""):
    return f"- `{code}`: {meaning}" if meaning else f"- `{code}`"


def member_line(module_name, node, *, whole_docstring):
    if isinstance(node, ast.AnnAssign):
        code = f"{name_of(node)}: {type_of(module_name, node.annotation)}"
        if default := default_of(node.value):
            code += f" = {code_of(module_name, default)}"
        return bullet(code, comment_above(module_name, node))
    meaning = " ".join(paragraphs(node)) if whole_docstring else paragraphs(node)[0]
    if any(ast.unparse(each).endswith("property") for each in node.decorator_list):
        return bullet(f"{node.name}: {type_of(module_name, node.returns)}", meaning)
    return bullet(signature(module_name, node), meaning)


def attribute_lines(cls, constructor):
    """The name and the line of each attribute that a constructor sets, and that has a `#:` comment."""
    for node in constructor.body:
        if ast.unparse(node).startswith("self.") and (name := name_of(node)):
            meaning = comment_above(cls.__module__, node)
            has_type = isinstance(node, ast.AnnAssign)
            code = f"{name}: {type_of(cls.__module__, node.annotation)}" if has_type else name
            if meaning:
                yield name, bullet(code, meaning)


def is_protocol(cls):
    return getattr(cls, "_is_protocol", False)


def own_lines(cls):
    """The name and the line of each member that a class itself defines."""
    module_name, class_node = definition(cls.__module__, cls.__name__)
    for node in class_node.body:
        if name_of(node) == "__init__":
            call = signature(module_name, node).replace("__init__", cls.__name__).removesuffix(" -> None")
            yield "__init__", bullet(call)
            yield from attribute_lines(cls, node)
        elif isinstance(node, FUNCTIONS | ast.AnnAssign):
            # Whoever implements a protocol needs all that its methods' docstrings ask for.
            yield name_of(node), member_line(module_name, node, whole_docstring=is_protocol(cls))


def is_shown(name, owner, cls):
    """Whether the section of `cls` lists the member `name`, which `owner` defines."""
    if owner.__name__ in ONLY_MEMBERS:
        return name in ONLY_MEMBERS[owner.__name__].split()
    if name in INTERNAL_MEMBERS.get(owner.__name__, "").split():
        return False
    if name == "__init__":
        return owner is cls and cls.__name__ in bf.__all__
    return not name.startswith("_")


def link(name):
    return f"[`{name}`](#{name.lower()})"


def members_text(cls):
    lines = {}
    for owner in (each for each in cls.__mro__ if each.__module__.startswith("pytest_benchflow")):
        if owner is not cls and owner.__name__ in bf.__all__:
            lines["base"] = f"- All of {link(owner.__name__)}, which it extends."
            break
        for name, line in own_lines(owner):
            if is_shown(name, owner, cls):
                lines.setdefault(name, line)
        if owner.__name__ in DESCRIBED_ELSEWHERE:
            lines["base"] = f"- {DESCRIBED_ELSEWHERE[owner.__name__]}"
            break
    return "\n".join(lines.values() if cls.__name__ in bf.__all__ else joined_fields(lines.values()))


def joined_fields(lines):
    """The lines, with each run of members that have no description joined into one."""
    for is_bare, run in itertools.groupby(lines, lambda line: line.count("`") == 2 and line.endswith("`")):
        if is_bare:
            yield "- " + ", ".join(line.removeprefix("- ") for line in run)
        else:
            yield from run


def section(name):
    module_name, node = definition(MODULES[name], name)
    if isinstance(node, ast.ClassDef):
        cls = getattr(importlib.import_module(module_name), name)
        meaning = ast.get_docstring(node)
        label = "*Protocol.* " if is_protocol(cls) else "" if name in bf.__all__ else "*Not exported.* "
        parts = [f"{label}{meaning}", members_text(cls)]
    elif isinstance(node, FUNCTIONS):
        meaning = ast.get_docstring(node)
        parts = [f"`{signature(module_name, node)}`", meaning]
    else:
        meaning = comment_above(module_name, node)
        parts = [f"`{ast.unparse(node)}`", meaning]
    assert meaning, f"{name} does not say what it is"
    return "".join(f"\n{part}\n" for part in [f"### `{name}`", *parts] if part)


def table(heads, rows):
    lines = [f"| {' | '.join(row)} |" for row in [heads, *rows]]
    return "\n".join(["", lines[0], "|---" * len(heads) + "|", *lines[1:], ""])


def error_row(name):
    error = getattr(bf, name)
    values = (name, error.__base__.__name__, error.phase, error.kind, error.retryable)
    return [*(f"`{value}`" for value in values), " ".join(paragraphs(definition(MODULES[name], name)[1]))]


def generate():
    """The text of the page after `MARK`."""
    text = "".join(
        f"\n## {title}\n{''.join(map(section, names.split()))}" for title, names in SECTIONS.items()
    )
    text += "\nIts subclasses have these defaults. An error may have its own `kind` and `retryable`.\n"
    text += table(["Error", "Extends", "Phase", "Kind", "Retryable", "Is"], map(error_row, ERRORS.split()))
    text += "\n## Other names on this page\n\nThese are not exported.\n"
    rows = [
        [", ".join(f"`{name}`" for name in names.split()), what] for names, what in WITHOUT_A_SECTION.items()
    ]
    text += table(["Name", "Is"], rows)
    text += "\n## Other names for the same things\n"
    return text + table(["Name", "Is"], [[f"`{name}`", link(same)] for name, same in ALIASES.items()])
