"""The files with which the catalog's npm agents start. A script that prints them takes each agent's place."""

import json
import tomllib

import pytest

from pytest_benchflow.agents import registry
from tests.support.agents import ROOT, ended, texts

#: Longer than the proxy waits for an endpoint.
HALF_AN_HOUR_SEC = 1800
LIMITS = {"context_window": "200000", "max_output_tokens": "64000", "reasoning": "true", "images": "true"}


@pytest.fixture
def launch(roll, make_task, monkeypatch):
    """Gives the JSON files that the shell words `paths` name, as an agent of the catalog finds them."""
    monkeypatch.setattr(registry, "_registered", {})

    async def launch(agent, *paths, dockerfile="", before="", **settings):
        table = tomllib.loads((ROOT / f"pytest_benchflow/agents/catalog/{agent}.toml").read_text())
        del table["install"]
        script = before + "; echo ,; ".join(f"cat {path}" for path in paths)
        registry.register_agent("printer", **table | {"protocol": "script", "command": ["sh", "-c", script]})
        result = await roll(make_task(dockerfile=dockerfile), "printer", script=[], model="m", **settings)
        assert texts(result, "message"), ended(result)
        launch.notes = "\n".join(result.notes)
        return json.loads(f"[{texts(result, 'message')[0]}]")

    return launch


async def test_pi_is_told_the_limits_and_trusts_no_project(launch):
    files = ("{home}/models.json", "{home}/settings.json")
    models, settings = await launch("pi", *files, agent_options=LIMITS, reasoning_effort="low")
    (model,) = models["providers"]["proxy"]["models"]
    told = [model[key] for key in ("contextWindow", "maxTokens", "reasoning", "input")]
    assert told == [200_000, 64_000, True, ["text", "image"]]
    assert (settings["defaultProjectTrust"], settings["defaultThinkingLevel"]) == ("never", "low")
    assert settings["httpIdleTimeoutMs"] > HALF_AN_HOUR_SEC * 1000
    assert "unknown:" not in launch.notes


async def test_opencode_has_one_provider_and_a_valid_limit_even_for_an_unknown_model(launch):
    files = "RUN mkdir /.opencode && echo {} > /app/opencode.json\nENV OPENCODE_CONFIG_CONTENT=theirs"
    inherited = 'echo "\\"$OPENCODE_CONFIG_CONTENT\\","; '
    content, config = await launch("opencode", "$OPENCODE_CONFIG", dockerfile=files, before=inherited)
    assert content == ""
    provider = config["provider"]["proxy"]
    assert provider["models"]["m"]["limit"] == {"context": 0, "output": 0}
    assert provider["models"]["m"]["modalities"]["input"] == ["text"]
    assert provider["options"]["headerTimeout"] > HALF_AN_HOUR_SEC * 1000
    assert config["enabled_providers"] == ["proxy"]
    assert {config["small_model"], *(agent["model"] for agent in config["agent"].values())} == {"proxy/m"}
    assert "unknown: context_window, max_output_tokens, reasoning, images" in launch.notes
    assert "settings from the task's /app/opencode.json, /.opencode." in launch.notes


async def test_openclaw_is_told_the_limits_of_the_providers_file_and_has_one_model(launch, write):
    providers = write("p.toml", "[vllm.limits.m]\ncontext_window = 40000\nimages = false")
    (config,) = await launch("openclaw", "$OPENCLAW_CONFIG_PATH", providers=providers)
    provider = config["models"]["providers"]["proxy"]
    assert provider["models"] == [
        {"id": "m", "name": "m", "contextWindow": 40_000, "maxTokens": 10_000, "input": ["text"]}
    ]
    assert provider["timeoutSeconds"] > HALF_AN_HOUR_SEC
    assert config["agents"]["defaults"]["modelPolicy"]["allow"] == ["proxy/m"]
    assert "also takes settings" not in launch.notes


@pytest.mark.parametrize("allow", [[], ["model-fallback"]], ids=["by default", "with fallback"])
async def test_gemini_gets_settings_that_only_root_can_change(launch, allow):
    system = "$GEMINI_CLI_SYSTEM_SETTINGS_PATH"
    # Gemini CLI skips the file unless it and its folder are root's, and nobody else can write to them.
    owners = f"""stat -c '"%u %a",' {system} $(dirname {system}); """
    *modes, settings, experiments = await launch(
        "gemini", system, "$GEMINI_EXP", before=owners, sandbox_user="worker", allow=allow
    )
    assert modes == ["0 644", "0 755"]
    assert settings["security"]["auth"]["selectedType"] == "gemini-api-key"
    assert settings["advanced"]["ignoreLocalEnv"]
    assert ("experimental" in settings) == (not allow)
    assert experiments["flags"][0]["intValue"] > HALF_AN_HOUR_SEC
