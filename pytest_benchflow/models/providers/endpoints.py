"""From a model's name to its endpoint, dialect and credential."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from pytest_benchflow.core import consent
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.models.dialects.wire import DIALECTS, PATHS, Dialect
from pytest_benchflow.models.providers import credentials
from pytest_benchflow.models.providers.credentials import Credential, Login
from pytest_benchflow.models.providers.prices import ANY_PROVIDER, find_price, unpriced
from pytest_benchflow.models.providers.table import Provider, fill, load_table
from pytest_benchflow.models.proxy.calls import Purpose

#: The key for `--bench-base-url`, before the variable that the dialect's own clients read.
CUSTOM_KEY = "BENCH_API_KEY"
MAKERS: dict[Dialect, str] = {
    "anthropic": "anthropic",
    "chat": "openai",
    "responses": "openai",
    "gemini": "gemini",
}
_LOGIN_PROVIDERS: dict[Login, str] = {"claude": "anthropic", "codex": "openai"}


@dataclass(frozen=True)
class Api:
    """An endpoint's door for one dialect."""

    dialect: Dialect
    url: str = field(repr=False)
    credential: Credential = field(default_factory=Credential)

    @property
    def host(self) -> str:
        """Where it is, without a password that the URL may hold."""
        return urlsplit(self.url).netloc.rpartition("@")[2]


@dataclass(frozen=True)
class Endpoint:
    """Where a model is served."""

    provider: str
    #: The name that is sent. None leaves it to the agent.
    model: str | None
    #: Callers of a dialect that is not here are translated to the first.
    apis: Mapping[Dialect, Api]
    settings: Provider = field(repr=False)
    #: The own API of the maker of the caller's dialect, which also has the agent's other models.
    native: bool = False
    #: Nobody said what the endpoint speaks, so a dialect whose path it lacks gives way to the first.
    guessed: bool = False
    #: The variable that moved the provider from its usual address.
    moved_by: str | None = None

    def model_for(self, requested: str) -> str:
        """The model that answers a call for `requested`, which a side call may have chosen."""
        return (
            requested if self.model is None or (self.native and self.settings.owns(requested)) else self.model
        )


def resolve_endpoint(
    model: str | None,
    *,
    dialect: Dialect,
    config: RunSettings,
    login: Login | None = None,
    purpose: Purpose = "agent",
) -> Endpoint:
    """The endpoint for a caller that speaks `dialect`, and may use the subscription `login`."""
    table, env = load_table(config.providers), host_env()
    name, model_id = _find_provider(model, table)
    if config.base_url and (purpose == "agent" or name is None or _is_loopback(config.base_url)):
        endpoint = _custom(model, dialect, config, table, env)
    else:
        if name is None and "/" in (model or "") and not config.replay:
            raise ConfigError(
                f"The model {model!r} names no known provider. Use one of {', '.join(sorted(table))}, "
                "add yours with --bench-providers=FILE, or give its address with --bench-base-url."
            )
        name = name or MAKERS[dialect]
        endpoint = _listed(name, table[name], model_id, dialect, config, env)
        if not config.replay:
            endpoint = _signed_in(
                endpoint, config, env, login, config.api_key_env if purpose == "agent" else None
            )
    if not config.replay and not endpoint.native:
        _refuse_subscription(endpoint, env)
    capped = (config.max_cost or config.job_max_cost) and purpose == "agent" and not config.replay
    if (
        capped
        and endpoint.model
        and not endpoint.native
        and not find_price(endpoint.settings, endpoint.model)
    ):
        raise unpriced(endpoint.model)
    return endpoint


def _find_provider(model: str | None, table: Mapping[str, Provider]) -> tuple[str | None, str | None]:
    if not model:
        return None, None
    prefix, slash, rest = model.partition("/")
    if not slash:
        return next((name for name in reversed(list(table)) if table[name].owns(model)), None), model
    name = (
        prefix if prefix in table else next((name for name in table if prefix in table[name].aliases), None)
    )
    if name and not rest:
        raise ConfigError(f"The model {model!r} names only a provider. Write {prefix}/ID.")
    return name, rest if name else model


def _custom(
    model: str | None,
    spoken: Dialect,
    config: RunSettings,
    table: Mapping[str, Provider],
    env: Mapping[str, str],
) -> Endpoint:
    assert config.base_url
    url, implied = api_root(config.base_url, "--bench-base-url")
    told = config.dialect or implied
    apis = {}
    for dialect in [told] if told else dict.fromkeys(("chat", *DIALECTS)):
        usual = [key for maker in (dialect, spoken, "chat") for key in table[MAKERS[maker]].keys]
        names = [config.api_key_env] if config.api_key_env else list(dict.fromkeys([CUSTOM_KEY, *usual]))
        key = None if config.replay else credentials.find_key(names, env, dialect, url)
        excused = config.replay or (
            not config.api_key_env and (_is_loopback(url) or "@" in urlsplit(url).netloc)
        )
        if key is None and not excused and dialect == (told or spoken):
            raise _missing_key(urlsplit(url).hostname or "", names, " If it needs none, set it to EMPTY.")
        apis[dialect] = Api(dialect, _versioned(url, dialect), key or Credential())
    prices = {name: rates for provider in table.values() for name, rates in provider.prices.items()}
    settings = Provider(urls={"chat": url}, prices=prices, priced_as=ANY_PROVIDER)
    return Endpoint("custom", model, apis, settings, guessed=not told)


def _listed(
    name: str,
    provider: Provider,
    model: str | None,
    spoken: Dialect,
    config: RunSettings,
    env: Mapping[str, str],
) -> Endpoint:
    variables = [re.sub(r"\W", "_", each).upper() + "_BASE_URL" for each in (name, *provider.aliases)]
    moved_by = next((variable for variable in variables if env.get(variable, "").strip()), None)
    dialects = provider.dialects(model or "")
    if config.dialect in dialects:
        dialects = [config.dialect]
    apis = {}
    for dialect in dialects:
        if config.replay:
            url = ""
        elif moved_by:
            url = api_root(env[moved_by], moved_by)[0]
            url = url if provider.cloud else _versioned(url, dialect)
        else:
            # Vertex's global location is the one without a host of its own.
            url = fill(provider.urls[dialect], env, name).replace("//global-aiplatform.", "//aiplatform.")
            url = api_root(url, f"The address of the provider {name}")[0]
        apis[dialect] = Api(dialect, url)
    if moved_by and "chat" in apis:
        apis = {"chat": apis["chat"], **apis}
    official = provider.urls == load_table().get(name, provider).urls and not moved_by
    headers = {} if config.replay else {key: fill(text, env, name) for key, text in provider.headers.items()}
    settings = provider.model_copy(update={"headers": headers})
    return Endpoint(
        name, model, apis, settings, official and name == MAKERS[spoken], bool(moved_by), moved_by
    )


def _signed_in(
    endpoint: Endpoint, config: RunSettings, env: Mapping[str, str], login: Login | None, key_name: str | None
) -> Endpoint:
    provider, names = endpoint.settings, [key_name] if key_name else endpoint.settings.keys
    apis = {}
    for dialect, api in endpoint.apis.items():
        key = credentials.find_key(names, env, dialect, api.url, provider.cloud)
        if key is None and not key_name:
            if login and endpoint.native and _LOGIN_PROVIDERS[login] == endpoint.provider:
                return _subscribed(endpoint, login, env, consent.SAVED_LOGIN in config.allow)
            if provider.cloud:
                key = credentials.cloud_login(provider.cloud, env, names)
            elif provider.key_optional or not names or _is_loopback(api.url):
                key = Credential()
        if key is None:
            raise _missing_key(endpoint.provider, names)
        apis[dialect] = replace(api, credential=key)
    return replace(endpoint, apis=apis)


def _subscribed(endpoint: Endpoint, login: Login, env: Mapping[str, str], saved: bool) -> Endpoint:
    token = credentials.find_login(login, env, saved)
    if token is None:
        where = "sign in on the host" if saved else f"pass --bench-allow={consent.SAVED_LOGIN}"
        hint = f" To use a subscription, set {credentials.LOGIN_TOKENS[login]} or {where}."
        raise _missing_key(endpoint.provider, endpoint.settings.keys, hint)
    if login == "claude":
        api = Api("anthropic", endpoint.apis["anthropic"].url, token)
    else:
        api = Api("responses", credentials.CODEX_SUBSCRIPTION_URL, token)
    return replace(endpoint, apis={api.dialect: api})


def _refuse_subscription(endpoint: Endpoint, env: Mapping[str, str]) -> None:
    for api in endpoint.apis.values():
        if credentials.is_subscription(api.credential, env):
            raise ConfigError(
                f"{api.credential.source} holds a subscription's token, which only its maker's agent sends, "
                f"and only to its maker. Set {CUSTOM_KEY} or --bench-api-key-env to the key for {api.host}."
            )


def _missing_key(owner: str, names: list[str], hint: str = "") -> ConfigError:
    others = f" (or {', '.join(names[1:])})" if names[1:] else ""
    return ConfigError(
        f"There is no key for {owner}. Set {names[0]}{others} in the environment or in .env.{hint}",
        kind="credentials",
    )


def api_root(url: str, source: str) -> tuple[str, Dialect | None]:
    """A URL without a model path at its end, and the dialect that such a path implies."""
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or re.search(r"\s", url.strip()):
        raise ConfigError(f"{source} is not an HTTP address. Write it like http://127.0.0.1:8000/v1.")
    path, implied = parts.path.rstrip("/"), None
    for (dialect, action), ending in PATHS.items():
        if action == "generate" and path.endswith(ending):
            path, implied = path.removesuffix(ending), dialect
    return parts._replace(path=path, fragment="").geturl(), implied


def _versioned(url: str, dialect: Dialect) -> str:
    """The API's root. OpenAI's clients are given it whole, and the others add the version themselves."""
    parts = urlsplit(url)
    if dialect in ("chat", "responses"):
        return parts._replace(path=parts.path or "/v1").geturl()
    stem = re.sub(r"/v1(beta)?$", "", parts.path)
    return parts._replace(path=stem + ("/v1" if dialect == "anthropic" else "/v1beta")).geturl()


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_loopback(url: str) -> bool:
    return is_loopback_host(urlsplit(api_root(url, "--bench-base-url")[0]).hostname or "")
