"""Prime Intellect's hub of environments, read through its HTTP API."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.sources.reading import as_dict, as_dicts, as_text

API = "https://api.primeintellect.ai"
PAGES = "https://app.primeintellect.ai/dashboard/environments"
OWNER = "primeintellect"
TIMEOUT_SEC = 60

_PART = r"[A-Za-z0-9][A-Za-z0-9._+-]*"
_REFERENCE = re.compile(rf"(?:{OWNER}:(?:({_PART})/)?|({_PART})/)({_PART})(?:@({_PART}))?")
_REMEDY_BY_STATUS = {
    401: "Set PRIME_API_KEY to a valid key.",
    403: "Set PRIME_API_KEY to a key that may read it.",
    404: "Check the name, version and path with `pytest-benchflow env list`.",
}


@dataclass(frozen=True)
class HubName:
    """The owner, name and version of an environment on the hub."""

    owner: str
    name: str
    version: str = "latest"

    @classmethod
    def parse(cls, reference: str, version: str | None = None) -> Self:
        """Parse `owner/name[@version]` or `primeintellect:[owner/]name[@version]`."""
        found = _REFERENCE.fullmatch(reference)
        if not found or (version and not re.fullmatch(_PART, version)):
            raise ConfigError(
                f"{reference!r:.200} is not an environment. Give owner/name[@version], or a folder as ./PATH."
            )
        prefixed_owner, bare_owner, name, own_version = found.groups()
        if version and own_version not in (None, version):
            raise ConfigError(f"{reference} and the version {version} disagree. Give one version.")
        return cls(prefixed_owner or bare_owner or OWNER, name, own_version or version or "latest")

    def __str__(self) -> str:
        return f"{self.owner}/{self.name}@{self.version}"

    @property
    def uid(self) -> str:
        return f"{OWNER}:{self}"

    @property
    def url(self) -> str:
        return f"{PAGES}/{self.owner}/{self.name}"


class Hub:
    """A client of the hub's API.

    As for Prime's own command, `PRIME_API_BASE_URL` sets its address and `PRIME_API_KEY` signs in.
    """

    def __init__(self, ca_bundle: Path | None = None) -> None:
        env = host_env()
        base = env.get("PRIME_API_BASE_URL") or env.get("PRIME_BASE_URL") or API
        self._base = base.rstrip("/").removesuffix("/api/v1")
        self._key = env.get("PRIME_API_KEY")
        self._ca_bundle = ca_bundle

    def search(self, *, owner: str | None, search: str | None, limit: int) -> list[dict[str, Any]]:
        """The hub's entries for the environments that match."""
        answer = self._get("", owner=owner, search=search, limit=limit)
        return as_dicts(answer.get("data", answer.get("environments")))

    def details(self, name: HubName) -> dict[str, Any]:
        """The hub's record of one version of an environment, which says where its package is."""
        answer = self._get(f"{name.owner}/{name.name}/@{name.version}")
        return as_dict(answer.get("data", answer))

    def inspect(self, name: HubName, path: str | None) -> dict[str, Any]:
        """The hub's record of a file or folder in an environment's source."""
        answer = self._get(f"{name.owner}/{name.name}/@{name.version}/inspect", path=path)
        return as_dict(answer.get("data", answer))

    def pinned(self, name: HubName) -> HubName:
        """The name with a real version in place of `latest`, so that a result says what ran."""
        if name.version != "latest":
            return name
        details = self.details(name)
        in_wheel = re.search(rf"/\w+-({_PART}?)-[^/]+\.whl", as_text(details.get("wheel_url")))
        version = as_text(details.get("semantic_version"))
        if not version and in_wheel:
            version = in_wheel[1]
        if not re.fullmatch(_PART, version):
            raise ConfigError(
                f"The hub names no version of {name}. Give one with --bench-source-env-version."
            )
        return replace(name, version=version)

    def _get(self, path: str, /, **query: str | int | None) -> dict[str, Any]:
        import ssl

        import httpx2

        try:
            trust = ssl.create_default_context()
            if self._ca_bundle:
                trust.load_verify_locations(self._ca_bundle)
            response = httpx2.get(
                f"{self._base}/api/v1/environmentshub/{path}",
                params={key: value for key, value in query.items() if value is not None},
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=TIMEOUT_SEC,
                follow_redirects=True,
                verify=trust if self._ca_bundle else True,
            )
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
            raise ConfigError(
                f"The hub at {self._base} cannot be reached ({type(error).__name__}). Check the network.",
                retryable=True,
            ) from None
        if response.is_success and (answer := as_dict(response.text)):
            return answer
        remedy = _REMEDY_BY_STATUS.get(response.status_code, "Try again later.")
        what = "no JSON" if response.is_success else f"HTTP {response.status_code}"
        raise ConfigError(f"The hub gave {what} for {path or 'its list'}. {remedy}")
