"""docs/api.md, which is made from the source of the public names."""

import ast
import functools
import inspect
import os
import sys
from pathlib import Path

import pytest_benchflow as bf

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MARK = "<!-- The rest of this page is generated: UPDATE_DOCS=1 pytest tests/releases/test_api_page.py -->\n"
SECTIONS = {
    "Running rollouts": "run Rollout RolloutConfig RetryConfig RolloutResult Event regrade TaskRuntime",
    "Jobs": "Evaluation EvaluationConfig EvaluationResult collect_metrics compare_jobs",
    "Tasks": "load_task Task ResolvedStep write_task benchflow_digest Conversion",
    "Scenes and users": "Scene Role Turn BaseUser FunctionUser PassthroughUser RoundResult",
    "Rewards": """RewardFunc Rubric VerifyResult RewardEvent TestRewardFunc StringMatchRewardFunc
        CodeExecRewardFunc LLMJudgeRewardFunc load_rubric_toml RubricConfig Criterion
        JudgeConfig ScoringConfig""",
    "A live sandbox": "LiveSandbox ExecResult snapshot restore list_snapshots",
    "Writing an agent": """register_agent Agent Conversation AgentSetup AgentPlan AgentContext LibcProbe
        ScriptedServer""",
    "Writing a backend": """SandboxProvider Sandbox Process ProviderSettings Capabilities Feature ImageSpec
        Image SandboxSpec Network NetworkMode Mount Leftover OutputSink SwitchesNetwork HasServices
        WatchesServices Keepable RunsShim StartsSibling start_subprocess context_hash SandboxConformance""",
    "Other tools": "to_inspect_task InspectAdapter to_ors_reward ORSAdapter",
    "Errors and warnings": """BenchError ConfigError TaskError UnsupportedError BuildError SandboxError
        SandboxFileError SetupError AgentInstallError ProviderError JobCapError AgentError AgentTimeoutError
        VerifierError TaskWarning""",
}
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


@functools.cache
def source_of(module_name):
    text = inspect.getsource(sys.modules[module_name])
    return ast.parse(text), text.split("\n")


def name_of(node):
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return getattr(node, "name", None)


def definition(module_name, name):
    return next(node for node in source_of(module_name)[0].body if name_of(node) == name)


def comment_above(module_name, node):
    """The `#:` lines before a field or a type."""
    lines, start = source_of(module_name)[1], node.lineno - 1
    while lines[start - 1].strip().startswith("#:"):
        start -= 1
    return " ".join(line.strip().removeprefix("#: ") for line in lines[start : node.lineno - 1])


def signature(node):
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    returned = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return f"{'async ' if isinstance(node, ast.AsyncFunctionDef) else ''}{node.name}({arguments}){returned}"


def first_paragraph(node):
    return " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())


def default_of(value):
    """A field's default as code: `...` where a call makes it, and None where it has none."""
    match value:
        case None:
            return None
        case ast.Call(func=ast.Name(id="Field" | "field"), args=arguments, keywords=keywords):
            named = {each.arg: each.value for each in keywords}
            if default := (arguments[0] if arguments else named.get("default")):
                return ast.unparse(default)
            return "..." if "default_factory" in named else None
    return ast.unparse(value)


def member_line(module_name, node):
    if isinstance(node, FUNCTIONS):
        is_property = any(ast.unparse(each).endswith("property") for each in node.decorator_list)
        code = f"{node.name}: {ast.unparse(node.returns)}" if is_property else signature(node)
        meaning = first_paragraph(node)
    else:
        code = f"{name_of(node)}: {ast.unparse(node.annotation)}"
        if default := default_of(node.value):
            code += f" = {default}"
        meaning = comment_above(module_name, node)
    return f"- `{code}`: {meaning}" if meaning else f"- `{code}`"


def class_text(cls):
    lines = {}
    for base in cls.__mro__:
        if not base.__module__.startswith("pytest_benchflow"):
            continue
        if base is not cls and base.__name__ in bf.__all__:
            lines["base"] = f"- All of [`{base.__name__}`](#{base.__name__.lower()}), which it extends."
            break
        if base.__name__ == "RunSettings":
            lines["base"] = (
                "- Each setting of a rollout in [the table of options](options.md), by its run file's key."
            )
            break
        for node in definition(base.__module__, base.__name__).body:
            name = name_of(node)
            if name == "__init__" and base is cls:
                lines[name] = f"- `{signature(node).replace(name, cls.__name__).removesuffix(' -> None')}`"
            elif isinstance(node, FUNCTIONS | ast.AnnAssign) and not name.startswith("_"):
                lines.setdefault(name, member_line(base.__module__, node))
    return "\n".join(lines.values())


def entry(name):
    module_name, _ = bf._public()[name]
    thing = getattr(bf, name)
    if inspect.isclass(thing) or inspect.isfunction(thing):
        module_name = thing.__module__
    node = definition(module_name, name)
    if isinstance(node, ast.ClassDef):
        parts = [ast.get_docstring(node), class_text(thing)]
    elif isinstance(node, FUNCTIONS):
        parts = [f"`{signature(node)}`", ast.get_docstring(node)]
    else:
        parts = [f"`{ast.unparse(node)}`", comment_above(module_name, node)]
    assert parts[0] and (parts[1] or isinstance(node, ast.ClassDef)), f"{name} does not say what it is"
    return "".join(f"\n{part}\n" for part in [f"### `{name}`", *parts] if part)


def test_the_page_is_generated_and_has_every_public_name():
    aliases = {name: original for name, (_, original) in bf._public().items() if name != original}
    listed = [name for names in SECTIONS.values() for name in names.split()]
    assert sorted([*listed, *aliases]) == sorted(bf.__all__), "Add the new name to SECTIONS."

    text = "".join(f"\n## {title}\n{''.join(map(entry, names.split()))}" for title, names in SECTIONS.items())
    text += "\n## Other names for the same things\n\n| Name | Is |\n|---|---|\n"
    text += "".join(f"| `{name}` | [`{same}`](#{same.lower()}) |\n" for name, same in aliases.items())
    page = PAGE.read_text().partition(MARK)[0] + MARK + text
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page
