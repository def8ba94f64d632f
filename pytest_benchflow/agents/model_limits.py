"""Choosing the model limits that a defined agent is told, and noting those that nobody knows."""

import asyncio
import shutil
from collections.abc import Collection
from pathlib import Path

from pytest_benchflow.agents.bundles.installers import InstallerRunner
from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.core import layout
from pytest_benchflow.core.cache import cached_folder
from pytest_benchflow.core.errors import AgentInstallError
from pytest_benchflow.models.providers import limits
from pytest_benchflow.models.providers.endpoints import Endpoint
from pytest_benchflow.models.providers.table import ModelLimits

#: The release of LiteLLM whose list of models is used. It is pinned so that agents behave alike everywhere.
LITELLM_VERSION = "1.114.2"
_LIST_IN_WHEEL = "litellm/model_prices_and_context_window_backup.json"
#: In a smaller window, the room that agents keep for a reply by default would leave little for the work.
_ROOMY_WINDOW = 128_000
_NO_REASONING = (None, "off", "none")

#: What servers have reported to this process, by their address and model.
_reported: dict[tuple[str, str | None], ModelLimits] = {}


async def find_limits(
    setup: AgentSetup, endpoint: Endpoint, options: ModelLimits, wanted: Collection[str]
) -> ModelLimits:
    """The limits of the endpoint's model, each from the first source that knows it.

    `options` are those given as agent options. The search ends once all the `wanted` limits are known, and
    the result gets a note if some never are.
    """

    def unknown() -> list[str]:
        return [name for name in wanted if getattr(found, name) is None]

    stated = limits.merged(options, limits.from_providers_file(endpoint))
    found = stated
    if unknown() and not setup.config.replay:
        found = limits.merged(found, await _ask_server(setup, endpoint))
    if unknown() and limits.may_be_listed(endpoint) and (file := await fetch_model_list(setup)):
        found = limits.merged(found, await asyncio.to_thread(limits.from_litellm_list, endpoint, file))
    if "context_window" in unknown() and limits.may_be_listed(endpoint):
        found = limits.merged(found, await asyncio.to_thread(limits.from_price_list, endpoint))
    # Agents ignore an effort for a model that they take not to reason.
    if setup.role.reasoning_effort not in _NO_REASONING and stated.reasoning is None:
        found = found.model_copy(update={"reasoning": True})
    missing = unknown()
    if not stated.max_output_tokens:
        found = _with_room_for_input(found)
    if missing:
        setup.journal.note(_unknown_limits_note(endpoint, missing, found))
    return found


def _with_room_for_input(found: ModelLimits) -> ModelLimits:
    """Limit a reply to a quarter of the window, where it could otherwise take most of it.

    Agents ask for the whole limit in each call, and servers count that against the window.
    """
    window, output = found.context_window, found.max_output_tokens
    if window and (output > window // 2 if output else window < _ROOMY_WINDOW):
        return found.model_copy(update={"max_output_tokens": max(window // 4, 1)})
    return found


def _unknown_limits_note(endpoint: Endpoint, missing: list[str], found: ModelLimits) -> str:
    assumed = "The agent goes by its own defaults"
    if "max_output_tokens" in missing and found.max_output_tokens:
        quarter = f"Replies are limited to {found.max_output_tokens} tokens, a quarter of the context window"
        assumed = quarter if len(missing) == 1 else f"{quarter}, and the agent's defaults decide the rest"
    return (
        f"These limits of the model {endpoint.model} are unknown: {', '.join(missing)}. {assumed}. "
        f"Give each as in --bench-agent-option {missing[0]}=VALUE, or under `limits` in the file for "
        "--bench-providers."
    )


async def _ask_server(setup: AgentSetup, endpoint: Endpoint) -> ModelLimits:
    """What the endpoint reports. Once it has named a window, this process does not ask it again."""
    key = (next(iter(endpoint.apis.values())).url, endpoint.model)
    reported = _reported.get(key) or await asyncio.to_thread(
        limits.from_server, endpoint, setup.config.ca_bundle
    )
    if reported.context_window:
        _reported[key] = reported
    return reported


async def fetch_model_list(setup: AgentSetup) -> Path | None:
    """The cached copy of LiteLLM's list of models, or None, with a note, if it cannot be fetched.

    The list is taken out of LiteLLM's wheel, none of whose code is run or kept.
    """

    async def fill(draft: Path) -> None:
        wheel = draft / "wheel"
        options = ("--only-binary=:all:", "--python-platform=x86_64-manylinux_2_28", "--python-version=3.12")
        with setup.journal.log(layout.BUILD_LOG, "install") as log:
            log(b"Fetching LiteLLM's list of models, once.\n")
            tools = InstallerRunner(setup.config.ca_bundle, log)
            await tools.pip_install([f"litellm=={LITELLM_VERSION}"], wheel, *options, deps=False)
        (wheel / _LIST_IN_WHEEL).rename(draft / "models.json")
        await asyncio.to_thread(shutil.rmtree, wheel)

    try:
        return await cached_folder("model-lists", f"litellm-{LITELLM_VERSION}", fill) / "models.json"
    except (AgentInstallError, OSError):
        setup.journal.note(
            f"LiteLLM's list of model limits could not be fetched from your package index. "
            f"See {layout.BUILD_LOG}."
        )
        return None
