"""Finding the user's credential for an endpoint: an API key, a subscription's token or a cloud login."""

import asyncio
import base64
import getpass
import hashlib
import importlib
import os
import subprocess
import threading
import time
import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.models.dialects.wire import Dialect, Json, parse_object
from pytest_benchflow.models.providers.table import Cloud

#: A subscription that an agent can use in place of a key, named after the program that signs in to it.
Login = Literal["claude", "codex"]
#: Given a request's URL and body, the headers that authorise it. It may block.
Signer = Callable[[str, bytes], dict[str, str]]

#: The variable that holds each subscription's token.
LOGIN_TOKENS: dict[Login, str] = {"claude": "CLAUDE_CODE_OAUTH_TOKEN", "codex": "CODEX_ACCESS_TOKEN"}
CODEX_SUBSCRIPTION_URL = "https://chatgpt.com/backend-api/codex"
#: Long enough for the user to answer macOS, which may ask whether `security` may read the login.
_KEYCHAIN_TIMEOUT_SEC = 60

#: For each cloud, a module that its login needs, and the extra of ours that installs it.
_EXTRAS: dict[Cloud, tuple[str, str]] = {
    "google": ("google.auth.transport.requests", "vertex"),
    "aws": ("botocore.session", "bedrock"),
    "azure": ("azure.identity", "azure"),
}


@dataclass(frozen=True)
class Credential:
    """What authorises calls to an endpoint: headers, a signer or nothing. Its `repr` holds no secret."""

    #: Where it came from, for messages.
    source: str = "no key"
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    secret: str = field(default="", repr=False)
    signer: Signer | None = field(default=None, repr=False)
    #: It is a subscription's token, and no API key.
    subscription: bool = False
    #: The subscription's plan, such as `max`, where a saved login names it.
    plan: str | None = None

    async def authorise(self, url: str, body: bytes) -> Mapping[str, str]:
        """The headers that authorise one request."""
        if self.signer:
            return await asyncio.to_thread(self.signer, url, body)
        return self.headers


def find_key(
    names: Sequence[str], env: Mapping[str, str], dialect: Dialect, url: str, cloud: Cloud | None = None
) -> Credential | None:
    """The key in the first of the variables `names` that is set, in the header that the endpoint reads."""
    name = next((name for name in names if env.get(name, "").strip()), None)
    if name is None:
        return None
    key = _checked_key(env[name], name)
    bearer = {"authorization": f"Bearer {key}"}
    if cloud == "azure":
        headers = {"x-api-key" if dialect == "anthropic" else "api-key": key}
    elif dialect == "gemini" and not cloud:
        headers = {"x-goog-api-key": key}
    elif dialect == "anthropic" and not cloud and name != "ANTHROPIC_AUTH_TOKEN":
        headers = {"x-api-key": key}
        # Anthropic would take a bearer token for a subscription's. Other servers of its dialect differ in
        # which header they read, so they get both.
        if urlsplit(url).hostname != "api.anthropic.com":
            headers |= bearer
    else:
        headers = bearer
    return Credential(name, headers, key)


def is_subscription(credential: Credential, env: Mapping[str, str]) -> bool:
    """Whether a key is really a subscription's token, whichever variable it came in."""
    tokens = {env.get(name, "").strip() for name in LOGIN_TOKENS.values()} - {""}
    return credential.secret in tokens or credential.secret.startswith("sk-ant-oat")


def find_login(login: Login, env: Mapping[str, str], allow_saved: bool) -> Credential | None:
    """A subscription's token: from its variable or, with `allow_saved`, from where its program saved it."""
    source = LOGIN_TOKENS[login]
    token = env.get(source, "").strip()
    account = env.get("CODEX_ACCOUNT_ID")
    expires = plan = None
    if not token and allow_saved:
        source, saved = _saved_login(login, env)
        token = str(saved.get("accessToken") or saved.get("access_token") or "")
        account = saved.get("account_id")
        if isinstance(saved.get("subscriptionType"), str):
            plan = saved["subscriptionType"]
        if isinstance(saved.get("expiresAt"), int | float):
            expires = saved["expiresAt"] / 1000  # It is in milliseconds.
    if not token:
        return None
    claims = _jwt_claims(_checked_key(token, source))
    expires = expires or claims.get("exp")
    if isinstance(expires, int | float) and expires < time.time():
        raise ConfigError(f"The login in {source} has expired. Run `{login}` once on the host to renew it.")
    headers = {"authorization": f"Bearer {token}"}
    if login == "claude":
        headers["anthropic-beta"] = "oauth-2025-04-20"
    else:
        account = account or claims.get("https://api.openai.com/auth", {}).get("chatgpt_account_id")
        if account:
            headers["chatgpt-account-id"] = account
    return Credential(source, headers, token, subscription=True, plan=plan)


def cloud_login(cloud: Cloud, env: Mapping[str, str], keys: Sequence[str], url: str) -> Credential:
    """The login for `url` that the cloud's own library finds. An error suggests one of `keys` instead."""
    module, extra = _EXTRAS[cloud]
    instead = f", or set {keys[0]}" if keys else ""
    try:
        importlib.import_module(module)
    except ImportError:
        raise ConfigError(
            f"Signing in to {extra} needs an extra. Install pytest-benchflow[{extra}]{instead}."
        ) from None
    # The libraries cannot see `.env`, so they are passed its variables, in a form that `cache` can hash.
    variables = frozenset(
        (name, value) for name, value in env.items() if name.startswith(f"{cloud.upper()}_")
    )
    signer_makers: dict[Cloud, Callable[[frozenset[tuple[str, str]]], Signer]] = {
        "google": _google_signer,
        "aws": _aws_signer,
        "azure": partial(_azure_signer, scope=_entra_scope(url, env)),
    }
    try:
        return Credential(f"the {extra} login", signer=signer_makers[cloud](variables))
    except Exception as cause:  # Each library has a family of errors with no common base.
        raise ConfigError(f"No {extra} login was found ({cause}). Sign in{instead}.") from None


@cache
def _google_signer(variables: frozenset[tuple[str, str]]) -> Signer:
    auth: Any = importlib.import_module("google.auth")
    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    file = dict(variables).get("GOOGLE_APPLICATION_CREDENTIALS")
    if file and file != os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        # The library warns that this call is unsafe for untrusted files. This file is the user's own, and
        # no other call reads a file of any type.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            login, _ = auth.load_credentials_from_file(file, scopes=scopes)
    else:
        login, _ = auth.default(scopes=scopes)
    lock = threading.Lock()

    def sign(url: str, body: bytes) -> dict[str, str]:
        headers: dict[str, str] = {}
        with lock:
            login.before_request(auth.transport.requests.Request(), "POST", url, headers)
        return headers

    return sign


@cache
def _aws_signer(variables: frozenset[tuple[str, str]]) -> Signer:
    session = importlib.import_module("botocore.session")
    auth = importlib.import_module("botocore.auth")
    requests = importlib.import_module("botocore.awsrequest")
    env = dict(variables)
    client = session.Session(profile=env.get("AWS_PROFILE"))
    if env.get("AWS_ACCESS_KEY_ID"):
        client.set_credentials(
            env["AWS_ACCESS_KEY_ID"], env.get("AWS_SECRET_ACCESS_KEY", ""), env.get("AWS_SESSION_TOKEN")
        )
    login = client.get_credentials()
    if login is None:
        raise LookupError("no AWS keys, profile or role")
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or env.get("AWS_REGION_NAME")
    region = region or "us-east-1"

    def sign(url: str, body: bytes) -> dict[str, str]:
        request = requests.AWSRequest("POST", url, data=body)
        auth.SigV4Auth(login.get_frozen_credentials(), "bedrock", region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}

    return sign


def _entra_scope(url: str, env: Mapping[str, str]) -> str:
    """The scope of the Entra token that the host at `url` takes, unless `AZURE_SCOPE` names another.

    Foundry's is the one in Anthropic's SDK, and Azure OpenAI's the one in OpenAI's examples.
    """
    if scope := env.get("AZURE_SCOPE", "").strip():
        return scope
    parts = urlsplit(url)
    is_foundry = (parts.hostname or "").endswith(".ai.azure.com") or "anthropic" in parts.path.split("/")
    return "https://ai.azure.com/.default" if is_foundry else "https://cognitiveservices.azure.com/.default"


@cache
def _azure_signer(variables: frozenset[tuple[str, str]], scope: str) -> Signer:
    identity = importlib.import_module("azure.identity")
    principal = [dict(variables).get(f"AZURE_{name}") for name in ("TENANT_ID", "CLIENT_ID", "CLIENT_SECRET")]
    if all(principal):
        login = identity.ClientSecretCredential(*principal)
    else:
        login = identity.DefaultAzureCredential()
    get_token = identity.get_bearer_token_provider(login, scope)
    get_token()  # Fail now if there is no login, rather than at the first call.
    return lambda url, body: {"authorization": f"Bearer {get_token()}"}


def _saved_login(login: Login, env: Mapping[str, str]) -> tuple[str, Json]:
    """Where a program saved its login, and the object there that holds the token, which may be empty."""
    key = "claudeAiOauth" if login == "claude" else "tokens"
    # Claude Code writes its file only where it cannot use the Keychain, so a file beside that is older.
    if login == "claude" and (saved := _object_at(_read_keychain(env), key)):
        return "the Keychain", saved
    file = _login_file(login, env)
    return str(file), _object_at(read_text(file), key) if file.is_file() else {}


def _read_keychain(env: Mapping[str, str]) -> str:
    """What Claude Code saved in the macOS Keychain. It is empty without the item, or a Keychain."""
    service = "Claude Code-credentials"
    if folder := env.get("CLAUDE_CONFIG_DIR"):
        service += "-" + hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", folder))).hexdigest()[:8]
    try:
        account = env.get("USER") or getpass.getuser()
        command = ["security", "find-generic-password", "-a", account, "-w", "-s", service]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_KEYCHAIN_TIMEOUT_SEC
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(
            f"The Keychain did not give Claude's login in {_KEYCHAIN_TIMEOUT_SEC} s. "
            f"Allow it when macOS asks, or set {LOGIN_TOKENS['claude']}."
        ) from None
    except (OSError, KeyError, subprocess.CalledProcessError):
        return ""
    text = done.stdout.decode("utf-8", "replace").strip()
    with suppress(ValueError):  # `security` prints in hexadecimal what is not all printable ASCII.
        text = bytes.fromhex(text).decode()
    return text


def _login_file(login: Login, env: Mapping[str, str]) -> Path:
    if login == "claude":
        return Path(env.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude", ".credentials.json")
    return Path(env.get("CODEX_HOME") or Path.home() / ".codex", "auth.json")


def _object_at(text: str, key: str) -> Json:
    """The object under `key` in a JSON text. It is empty where there is none."""
    saved = (parse_object(text) or {}).get(key)
    return saved if isinstance(saved, dict) else {}


def _jwt_claims(token: str) -> Json:
    """What a JSON web token says of itself, unverified: the endpoint does the verifying."""
    try:
        return parse_object(base64.urlsafe_b64decode(token.split(".")[1] + "==")) or {}
    except (IndexError, ValueError):
        return {}


def _checked_key(key: str, source: str) -> str:
    """The key without surrounding spaces. Raises if it could not go in a header."""
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{source} holds a line break or a character outside ASCII. Copy the key again.")
    return key
