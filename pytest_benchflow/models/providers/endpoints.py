"""Resolving a model's name to its endpoint: the addresses, dialects and credentials that serve it."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from pytest_benchflow.core import consent
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.models.dialects.wire import DIALECTS, PATHS, Dialect, Purpose
from pytest_benchflow.models.providers import credentials
from pytest_benchflow.models.providers.credentials import Credential, Login
from pytest_benchflow.models.providers.prices import (
    ANY_PROVIDER,
    counts_against_cost_cap,
    find_price,
    unknown_price_error,
)
from pytest_benchflow.models.providers.table import Provider, fill_template, load_table, matches_any

#: Holds the key for `--bench-base-url`. It is tried before the variables that the dialect's own clients read.
CUSTOM_KEY_VARIABLE = "BENCH_API_KEY"
#: The names that BenchFlow, OpenAI's SDK and LiteLLM give the address of a resource on Azure.
_AZURE_ADDRESS_VARIABLES = ("AZURE_API_ENDPOINT", "AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE")
_AZURE_ADDRESS = re.compile(r"(?:https://)?([\w-]+)\.(?:openai|services\.ai)\.azure\.com(?:/.*)?", re.I)
#: Of the variables that `providers.toml` takes the resource from, the one that any other beats.
_LAST_AZURE_RESOURCE_VARIABLE = "ANTHROPIC_FOUNDRY_RESOURCE"
#: The maker of each dialect: the provider whose own API it is.
MAKERS: dict[Dialect, str] = {
    "anthropic": "anthropic",
    "chat": "openai",
    "responses": "openai",
    "gemini": "gemini",
}
_LOGIN_PROVIDERS: dict[Login, str] = {"claude": "anthropic", "codex": "openai"}
#: Vertex's locations whose host is not `LOCATION-aiplatform.googleapis.com`.
_VERTEX_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}


@dataclass(frozen=True)
class Api:
    """The address and credential with which an endpoint is called in one dialect."""

    dialect: Dialect
    url: str = field(repr=False)
    credential: Credential = field(default_factory=Credential)

    @property
    def host(self) -> str:
        """Its host and port, without a password that the URL may hold."""
        return urlsplit(self.url).netloc.rpartition("@")[2]


@dataclass(frozen=True)
class Endpoint:
    """The place where a model is served: its provider, and an API for each dialect that works there."""

    provider: str
    #: The name that is sent. None leaves it to the agent.
    model: str | None
    #: Callers of a dialect that is not here are translated to the first.
    apis: Mapping[Dialect, Api]
    settings: Provider = field(repr=False)
    #: It is the official API of the maker of the caller's dialect, so it also has the agent's other models.
    native: bool = False
    #: Nobody said which dialects it speaks, so a call in one that it turns out to lack moves to the first.
    guessed: bool = False
    #: The variable, such as `OPENAI_BASE_URL`, that replaced the provider's usual address.
    url_variable: str | None = None

    def model_for(self, requested: str) -> str:
        """The model that answers a call for `requested`, which a side call may have chosen."""
        if self.model is None or (self.native and self.settings.owns(requested)):
            return requested
        return self.model


def resolve_endpoint(
    model: str | None,
    *,
    dialect: Dialect,
    config: RunSettings,
    login: Login | None = None,
    purpose: Purpose = "agent",
    agent_has_tools: bool = True,
) -> Endpoint:
    """Find the endpoint of `model` for a caller that speaks `dialect` and may use the subscription `login`.

    Raises `ConfigError` where the provider is unknown, a key is missing, or a cap on cost cannot be kept.
    A replay sends nothing, so it needs none of those.
    """
    table = load_table(config.providers)
    env = host_env()
    provider_name, model_id = find_provider(model, table)
    # A judge or a simulated user whose provider is known follows the agent's base URL only to this machine.
    if config.base_url and (purpose == "agent" or provider_name is None or _is_loopback_url(config.base_url)):
        endpoint = _base_url_endpoint(model, dialect, config, table, env)
    else:
        if provider_name is None and "/" in (model or "") and not config.replays_only:
            raise ConfigError(
                f"The model {model!r} names no known provider. Use one of {', '.join(sorted(table))}, "
                "add yours with --bench-providers=FILE, or give its address with --bench-base-url."
            )
        provider_name = provider_name or MAKERS[dialect]
        endpoint = _provider_endpoint(provider_name, table[provider_name], model_id, dialect, config, env)
        if not config.replays_only:
            key_variable = config.api_key_env if purpose == "agent" else None
            endpoint = _with_credentials(endpoint, config, env, login, key_variable)
    if not config.replays_only and not endpoint.native:
        _refuse_subscription(endpoint, env)
    if counts_against_cost_cap(config, purpose):
        _refuse_unknown_price(endpoint, purpose)
    if config.token_ids and purpose == "agent" and not config.replays_only:
        return _with_chat_alone(endpoint)
    return _with_responses_where_needed(endpoint, dialect, with_tools=purpose == "agent" and agent_has_tools)


def _with_chat_alone(endpoint: Endpoint) -> Endpoint:
    """The endpoint with only Chat Completions, the one API in which servers give token ids."""
    if "chat" not in endpoint.apis:
        raise ConfigError(
            f"--bench-token-ids needs Chat Completions, but the endpoint has {', '.join(endpoint.apis)}. "
            "Give the address of a server such as vLLM with --bench-base-url, and no other --bench-dialect."
        )
    return replace(endpoint, apis={"chat": endpoint.apis["chat"]}, guessed=False)


def _refuse_unknown_price(endpoint: Endpoint, purpose: Purpose) -> None:
    """Raise if the endpoint's model has no price. One that the agent picks is checked at its first call."""
    model, provider = endpoint.model, endpoint.settings
    if model is None or (endpoint.native and purpose == "agent" and matches_any(model, provider.shorthands)):
        return
    if find_price(provider, model) is None:
        raise unknown_price_error(model, purpose)


def _with_responses_where_needed(endpoint: Endpoint, caller_dialect: Dialect, with_tools: bool) -> Endpoint:
    """The endpoint, with Responses in the place of Chat Completions for a model that needs that.

    A server that is not known may be a gateway that serves such a model on Chat Completions after all. It
    keeps both, and Responses becomes the API that a refused call moves to.
    """
    apis, provider = endpoint.apis, endpoint.settings
    model = (endpoint.model or "").rpartition("/")[2]
    if "responses" not in apis or not provider.needs_responses(model, with_tools=with_tools):
        return endpoint
    if not endpoint.guessed:
        return replace(endpoint, apis={dialect: api for dialect, api in apis.items() if dialect != "chat"})
    # A call moves only once, so each caller gets the better second choice.
    chat_may_serve = not provider.needs_responses(model, with_tools=False)
    if caller_dialect == "responses" or (caller_dialect != "chat" and chat_may_serve):
        return endpoint
    return replace(endpoint, apis={"responses": apis["responses"], **apis})


def find_provider(model: str | None, table: Mapping[str, Provider]) -> tuple[str | None, str | None]:
    """The name of a model's provider, or None if it is unknown, and the model's name at that provider."""
    if not model:
        return None, None
    prefix, slash, model_id = model.partition("/")
    if not slash:
        # The providers that the user added come last, and win.
        owners = [name for name, provider in table.items() if provider.owns(model)]
        return (owners[-1] if owners else None), model
    name: str | None = prefix
    if prefix not in table:
        name = next((name for name, provider in table.items() if prefix in provider.aliases), None)
    if not name:
        return name, model
    if not model_id:
        raise ConfigError(f"The model {model!r} names only a provider. Write {prefix}/ID.")
    return name, model_id


def _base_url_endpoint(
    model: str | None,
    caller_dialect: Dialect,
    config: RunSettings,
    table: Mapping[str, Provider],
    env: Mapping[str, str],
) -> Endpoint:
    """The endpoint at `--bench-base-url`, with its keys. It has every dialect unless the user named one."""
    assert config.base_url
    url, implied_dialect = api_root(config.base_url, "--bench-base-url")
    stated_dialect = config.dialect or implied_dialect
    dialects: list[Dialect] = ["chat", *(dialect for dialect in DIALECTS if dialect != "chat")]
    if stated_dialect:
        dialects = [stated_dialect]
    has_password = "@" in urlsplit(url).netloc
    key_is_optional = config.replays_only or (
        not config.api_key_env and (_is_loopback_url(url) or has_password)
    )
    apis = {}
    for dialect in dialects:
        variables = _base_url_key_variables(dialect, caller_dialect, config, table)
        key = None if config.replays_only else credentials.find_key(variables, env, dialect, url)
        if key is None and not key_is_optional and dialect == (stated_dialect or caller_dialect):
            hint = " If it needs none, set it to EMPTY."
            raise _missing_key_error(urlsplit(url).hostname or "", variables, hint)
        apis[dialect] = Api(dialect, _with_api_version(url, dialect), key or Credential())
    settings = Provider(
        urls={"chat": url},
        responses_only=table["openai"].responses_only,
        tools_need_responses=table["openai"].tools_need_responses,
        priced_as=ANY_PROVIDER,
        prices={name: rates for provider in table.values() for name, rates in provider.prices.items()},
        limits={name: limits for provider in table.values() for name, limits in provider.limits.items()},
    )
    return Endpoint("custom", model, apis, settings, guessed=not stated_dialect)


def _base_url_key_variables(
    dialect: Dialect, caller_dialect: Dialect, config: RunSettings, table: Mapping[str, Provider]
) -> list[str]:
    """The variables that may hold the key for `--bench-base-url` in one dialect, in order of preference."""
    if config.api_key_env:
        return [config.api_key_env]
    variables = [CUSTOM_KEY_VARIABLE]
    for maker in (MAKERS[dialect], MAKERS[caller_dialect], MAKERS["chat"]):
        variables += table[maker].keys
    return list(dict.fromkeys(variables))


def _provider_endpoint(
    name: str,
    provider: Provider,
    model: str | None,
    caller_dialect: Dialect,
    config: RunSettings,
    env: Mapping[str, str],
) -> Endpoint:
    """The endpoint of a provider in the table, as yet without credentials."""
    variables = [re.sub(r"\W", "_", each).upper() + "_BASE_URL" for each in (name, *provider.aliases)]
    url_variable = next((variable for variable in variables if env.get(variable, "").strip()), None)
    dialects = provider.dialects(model or "")
    if config.dialect in dialects:
        dialects = [config.dialect]
    if provider.cloud == "azure":
        env = _with_azure_resource(env)
    apis = {}
    for dialect in dialects:
        if config.replays_only:
            url = ""
        elif url_variable:
            url, _ = api_root(env[url_variable], url_variable)
            if not provider.cloud:
                url = _with_api_version(url, dialect)
        else:
            url = fill_template(provider.urls[dialect], env, name)
            for location, host in _VERTEX_HOSTS.items():
                url = url.replace(f"//{location}-aiplatform.googleapis.com", f"//{host}")
            url, _ = api_root(url, f"The address of the provider {name}")
        apis[dialect] = Api(dialect, url)
    if url_variable and "chat" in apis:
        # An unknown server is likeliest to have Chat Completions, so that becomes the first.
        apis = {"chat": apis["chat"], **apis}
    at_built_in_address = provider.urls == load_table().get(name, provider).urls and not url_variable
    headers = {}
    if not config.replays_only:
        headers = {header: fill_template(value, env, name) for header, value in provider.headers.items()}
    return Endpoint(
        provider=name,
        model=model,
        apis=apis,
        settings=provider.model_copy(update={"headers": headers}),
        native=at_built_in_address and name == MAKERS[caller_dialect],
        guessed=bool(url_variable),
        url_variable=url_variable,
    )


def _with_azure_resource(env: Mapping[str, str]) -> Mapping[str, str]:
    """The variables, with the resource that an address from Azure's portal names, unless they name one."""
    for variable in _AZURE_ADDRESS_VARIABLES:
        if address := _AZURE_ADDRESS.fullmatch(env.get(variable, "").strip()):
            return {
                **env,
                _LAST_AZURE_RESOURCE_VARIABLE: env.get(_LAST_AZURE_RESOURCE_VARIABLE) or address[1],
            }
    return env


def _with_credentials(
    endpoint: Endpoint,
    config: RunSettings,
    env: Mapping[str, str],
    login: Login | None,
    key_variable: str | None,
) -> Endpoint:
    """The endpoint with a key, or else a subscription, a cloud login, or nothing where it needs nothing.

    Where the user named `key_variable`, only that will do.
    """
    provider = endpoint.settings
    variables = [key_variable] if key_variable else provider.keys
    apis = {}
    for dialect, api in endpoint.apis.items():
        key = credentials.find_key(variables, env, dialect, api.url, provider.cloud)
        if key is None and not key_variable:
            if login and endpoint.native and _LOGIN_PROVIDERS[login] == endpoint.provider:
                allow_saved = consent.SAVED_LOGIN in config.allow
                return _with_subscription(endpoint, login, env, allow_saved)
            if provider.cloud:
                key = credentials.cloud_login(provider.cloud, env, variables, api.url)
            elif provider.key_optional or not variables or _is_loopback_url(api.url):
                key = Credential()
        if key is None:
            raise _missing_key_error(endpoint.provider, variables)
        apis[dialect] = replace(api, credential=key)
    return replace(endpoint, apis=apis)


def _with_subscription(
    endpoint: Endpoint, login: Login, env: Mapping[str, str], allow_saved: bool
) -> Endpoint:
    """The endpoint with only the API that a subscription can use, and its token."""
    token = credentials.find_login(login, env, allow_saved)
    if token is None:
        remedy = "sign in on the host" if allow_saved else f"pass --bench-allow={consent.SAVED_LOGIN}"
        hint = f" To use a subscription, set {credentials.LOGIN_TOKENS[login]} or {remedy}."
        raise _missing_key_error(endpoint.provider, endpoint.settings.keys, hint)
    if login == "claude":
        api = Api("anthropic", endpoint.apis["anthropic"].url, token)
    else:
        api = Api("responses", credentials.CODEX_SUBSCRIPTION_URL, token)
    return replace(endpoint, apis={api.dialect: api})


def _refuse_subscription(endpoint: Endpoint, env: Mapping[str, str]) -> None:
    """Raise if one of the endpoint's keys is really a subscription's token."""
    for api in endpoint.apis.values():
        if credentials.is_subscription(api.credential, env):
            raise ConfigError(
                f"{api.credential.source} holds a subscription's token, which only its maker's agent sends, "
                f"and only to its maker. Set {CUSTOM_KEY_VARIABLE} or --bench-api-key-env "
                f"to the key for {api.host}."
            )


def _missing_key_error(owner: str, variables: list[str], hint: str = "") -> ConfigError:
    others = f" (or {', '.join(variables[1:])})" if len(variables) > 1 else ""
    return ConfigError(
        f"There is no key for {owner}. Set {variables[0]}{others} in the environment or in .env.{hint}",
        kind="credentials",
    )


def api_root(url: str, source: str) -> tuple[str, Dialect | None]:
    """Check a URL, and return it without a model path at its end, with the dialect that such a path implies.

    `source` names where the URL came from, for the error.
    """
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", url.strip()):
        raise ConfigError(f"{source} is not an HTTP address. Write it like http://127.0.0.1:8000/v1.")
    path = parts.path.rstrip("/")
    implied_dialect = None
    for (dialect, action), ending in PATHS.items():
        if action == "generate" and path.endswith(ending):
            path = path.removesuffix(ending)
            implied_dialect = dialect
    return parts._replace(path=path, fragment="").geturl(), implied_dialect


def _with_api_version(url: str, dialect: Dialect) -> str:
    """A base URL with the version that the dialect's own clients would end up with.

    OpenAI's clients are given the version as part of the URL, and the others add it themselves.
    """
    parts = urlsplit(url)
    if dialect in ("chat", "responses"):
        return parts._replace(path=parts.path or "/v1").geturl()
    stem = re.sub(r"/v1(beta)?$", "", parts.path)
    return parts._replace(path=stem + ("/v1" if dialect == "anthropic" else "/v1beta")).geturl()


def is_loopback_host(host: str) -> bool:
    """Whether a host is `localhost` or a loopback address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_loopback_url(url: str) -> bool:
    root, _ = api_root(url, "--bench-base-url")
    return is_loopback_host(urlsplit(root).hostname or "")
