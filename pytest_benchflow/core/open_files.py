"""The process's limit on open files, which bounds how many rollouts it can hold."""

from contextlib import suppress

_MAX_LIMIT = 65536
#: What to ask for where the system states no hard limit, as macOS does.
_LIMIT_WHERE_UNSTATED = 10240
#: The files that the process needs for itself.
_RESERVED_FILES = 64
_FILES_PER_SANDBOX = 4
#: The most that a model call in flight holds.
_SOCKETS_PER_MODEL_CALL = 4


def raise_open_file_limit() -> int:
    """Raise the limit on open files as far as the system allows, and return it. macOS starts with 256."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _LIMIT_WHERE_UNSTATED if hard == resource.RLIM_INFINITY else min(hard, _MAX_LIMIT)
    if soft == resource.RLIM_INFINITY:
        return wanted
    if soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def rollouts_that_fit(limit: int, *, models: bool) -> int:
    """Return how many rollouts fit at once in `limit` open files. `models` says whether they call a model."""
    per_rollout = _FILES_PER_SANDBOX
    if models:
        per_rollout += _SOCKETS_PER_MODEL_CALL
    return max(1, (limit - _RESERVED_FILES) // per_rollout)
