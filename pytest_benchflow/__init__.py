"""Run AI-agent benchmark tasks as pytest tests.

Every pytest run imports this, so the public names, which `__init__.pyi` lists, load on first use.

PYTEST_DONT_REWRITE
"""

from functools import cache as _cache

__version__ = "0.1.0"


@_cache
def _public() -> dict[str, tuple[str, str]]:
    """Each public name's module, and its name there."""
    import ast
    from pathlib import Path

    table: dict[str, tuple[str, str]] = {}
    for node in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body:
        match node:
            case ast.ImportFrom(module=str(module)):
                table.update({alias.name: (module, alias.name) for alias in node.names})
            case ast.Assign(targets=[ast.Name(id=alias)], value=ast.Name(id=name)):
                table[alias] = table[name]
    return table


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "__all__":
        return list(_public())
    if name.startswith("_") or name not in _public():
        message = f"module {__name__!r} has no attribute {name!r}"
        if name in ("SDK", "Runtime"):  # BenchFlow has these.
            message += ". Use `await run(RolloutConfig(...))`, or `TaskRuntime`"
        raise AttributeError(message)
    module, name = _public()[name]
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return sorted(_public())
