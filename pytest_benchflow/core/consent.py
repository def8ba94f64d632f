"""The consents of `--bench-allow`, which let a task have the host's paths, secrets or privileges."""

from collections.abc import Collection

from pytest_benchflow.core.errors import ConfigError

HOST_PATHS = "host-paths"
HOST_SECRETS = "host-secrets"
PRIVILEGED = "privileged"
#: The files that `claude` and `codex login` keep in the home folder.
SAVED_LOGIN = "saved-login"
#: Another model may take over an agent's work, as after a refusal.
MODEL_FALLBACK = "model-fallback"
#: A replay may pass although its prompts, skills or tools are not the recorded ones.
REPLAY_DRIFT = "replay-drift"
#: `env:NAME` consents to one secret alone.
ONE_SECRET = "env:"


def check_consents(allow: Collection[str]) -> None:
    """Raise `ConfigError` if `allow` holds a word that is no consent."""
    known = (HOST_PATHS, HOST_SECRETS, PRIVILEGED, SAVED_LOGIN, MODEL_FALLBACK, REPLAY_DRIFT)
    for consent in allow:
        if consent not in known and not consent.startswith(ONE_SECRET):
            raise ConfigError(
                f"--bench-allow does not know {consent!r}. Use {', '.join(known)} or {ONE_SECRET}NAME."
            )


def grants(allow: Collection[str], consent: str) -> bool:
    """Whether `allow` gives `consent`. `host-secrets` covers every `env:NAME`."""
    return consent in allow or (consent.startswith(ONE_SECRET) and HOST_SECRETS in allow)


def require(allow: Collection[str], consent: str, request: str) -> None:
    """Raise unless the user gave `consent`. `request` starts the message, and says which file wants what."""
    if not grants(allow, consent):
        raise ConfigError(f"{request}. If you trust the task, pass --bench-allow={consent}.", kind="consent")
