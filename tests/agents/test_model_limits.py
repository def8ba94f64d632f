"""Finding a model's limits: from the user, from its server, and from the public lists."""

import contextlib
import http.server
import json
import threading

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.agents import model_limits
from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import AgentInstallError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.scenes import Role
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.providers.limits import reported_limits
from pytest_benchflow.models.providers.table import ModelLimits

ALL = tuple(ModelLimits.model_fields)


def listing(**entry):
    return {"/v1/models": {"data": [{"id": "other", "max_model_len": 7}, {"id": "m", **entry}]}}


VLLM = listing(owned_by="vllm", max_model_len=32768)
OPENROUTER = listing(
    context_length=400_000,
    top_provider={"context_length": 200_000, "max_completion_tokens": 64_000},
    architecture={"input_modalities": ["text", "image"]},
    supported_parameters=["tools", "reasoning"],
)
# These two have the shapes that llama.cpp's server and Ollama 0.24.0 gave.
LLAMA_CPP = {
    "/v1/models": {"data": [{"id": "a.gguf", "owned_by": "llamacpp", "meta": {"n_ctx_train": 8192}}]},
    "/props": {"default_generation_settings": {"n_ctx": 2048}, "modalities": {"vision": False}},
}
OLLAMA = {
    "/v1/models": {"data": [{"id": "m:latest", "owned_by": "library"}]},
    "/api/show": {"capabilities": ["completion", "thinking"], "model_info": {"llama.context_length": 8192}},
    "/api/generate": {"done": True, "done_reason": "load"},
    "/api/ps": {"models": [{"name": "m:latest", "context_length": 4096}]},
}


@pytest.fixture
def serve(monkeypatch):
    """Serves JSON by path, and gives the URL. `serve.asked` gets each request's path and key."""
    monkeypatch.setattr(model_limits, "_reported", {})

    def serve(answers):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("content-length", 0)))
                serve.asked.append((self.path, self.headers["authorization"]))
                answer = answers.get(self.path)
                self.send_response(404 if answer is None else 200)
                self.end_headers()
                self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

            do_POST = do_GET

        server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/v1"

    serve.asked = []
    with contextlib.ExitStack() as stack:
        yield serve


@pytest.fixture
def find(tmp_path):
    """Gives a model's four limits as a tuple, and leaves the result's notes in `find.notes`."""

    async def find(model="m", *, options=None, effort=None, wanted=ALL, **settings):
        config = RolloutConfig(task_path=tmp_path, **settings)
        journal = Journal(tmp_path)
        setup = AgentSetup(None, config, Role("agent", "pi", model, effort), journal)
        endpoint = resolve_endpoint(model, dialect="chat", config=config)
        found = await model_limits.find_limits(setup, endpoint, ModelLimits(**options or {}), wanted)
        find.notes = journal.notes
        return tuple(found.model_dump().values())

    return find


@pytest.mark.parametrize(
    ("answers", "limits"),
    [
        (VLLM, (32768, 8192, None, None)),
        (OPENROUTER, (200_000, 64_000, True, True)),
        (LLAMA_CPP, (2048, 512, None, False)),
        (OLLAMA, (4096, 1024, True, False)),
        (listing(context_window=131072, max_completion_tokens=131072), (131072, 32768, None, None)),
        (listing(max_context_length=262144, capabilities={"vision": True}), (262144, None, None, True)),
        (listing(max_model_len="large"), (None,) * 4),
        ({"/v1/models": b"<html>"}, (None,) * 4),
        ({}, (None,) * 4),
    ],
    ids=["vllm", "openrouter", "llama.cpp", "ollama", "groq", "mistral", "wrong type", "not json", "404"],
)
async def test_a_server_tells_its_own_limits(serve, find, answers, limits):
    assert await find(base_url=serve(answers)) == limits
    assert bool(find.notes) == (None in limits or answers is OLLAMA)


async def test_a_server_is_asked_once_with_its_key_and_never_in_a_replay(serve, find, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_API_KEY", "sk-fake")
    url = serve(VLLM)
    assert await find(base_url=url, replay=tmp_path) == (None,) * 4
    assert await find(base_url=url) == await find(base_url=url) == (32768, 8192, None, None)
    assert serve.asked == [("/v1/models", "Bearer sk-fake")]


async def test_an_option_wins_over_the_providers_file_and_that_over_the_server(serve, find, write):
    file = write("p.toml", "[vllm.limits.m]\ncontext_window = 9000\nmax_output_tokens = 8000\nimages = false")
    settings = {"base_url": serve(OPENROUTER), "providers": file}
    assert await find(options={"context_window": 10_000}, **settings) == (10_000, 8000, True, False)


async def test_nothing_is_asked_where_the_user_gave_all_that_the_agent_takes(serve, find):
    await find(base_url=serve(VLLM), options={"context_window": 9000}, wanted=["context_window"])
    assert (serve.asked, find.notes) == ([], [])


@pytest.mark.parametrize(
    ("model", "limits"),
    [
        ("anthropic/claude-sonnet-4-6", (1_000_000, 128_000, True, True)),
        ("claude-opus-5-6", (1_000_000, 128_000, True, True)),
        ("gpt-4o", (128_000, 16384, False, True)),
        ("gemini/gemini-2.5-pro", (1_048_576, 65536, True, True)),
        ("deepseek/deepseek-chat", (131072, 8192, False, False)),
        ("bedrock/us.anthropic.claude-sonnet-4-6", (1_000_000, 64000, True, True)),
        ("groq/openai/gpt-oss-120b", (131072, 65536, True, False)),
        # The list gives its whole window as its longest reply.
        ("moonshot/kimi-k2.5", (262144, 65536, True, True)),
        ("vllm/gpt-4o", (None,) * 4),
        ("sglang/gpt-4o", (None,) * 4),
    ],
)
async def test_a_known_model_has_its_listed_limits(find, tmp_path, model, limits):
    assert await find(model, replay=tmp_path) == limits


async def test_behind_a_gateway_a_model_has_its_makers_limits_unless_the_gateway_says(serve, find):
    assert await find("openai/gpt-4o", base_url=serve({})) == (128_000, 16384, False, True)
    smaller = serve(listing(id="gpt-4o", max_model_len=20_000))
    assert await find("gpt-4o", base_url=smaller) == (20_000, 5000, False, True)


async def test_an_unknown_limit_is_noted_with_what_is_assumed_and_the_remedy(serve, find):
    await find(base_url=serve(VLLM))
    (note,) = find.notes
    assert "model m are unknown: max_output_tokens, reasoning, images" in note
    assert "limited to 8192 tokens" in note
    assert "--bench-agent-option max_output_tokens=" in note


async def test_an_effort_means_that_the_model_reasons(serve, find):
    url = serve(VLLM)
    assert (await find(base_url=url, effort="high"))[2] is True
    assert (await find(base_url=url, effort="off"))[2] is None


async def test_without_the_list_the_window_comes_from_the_prices(find, tmp_path, monkeypatch):
    async def refuse(*arguments):
        raise AgentInstallError("No route to the index.")

    monkeypatch.setattr(model_limits, "cached_folder", refuse)
    assert await find("gpt-4o", replay=tmp_path) == (128_000, None, None, None)
    assert "could not be fetched" in find.notes[0]


KEYS = st.sampled_from(
    ["data", "id", "owned_by", "max_model_len", "top_provider", "capabilities", "models", "name", "meta"]
)
ANSWERS = st.recursive(
    st.sampled_from(["m", "library", "llamacpp", None, True, -1, 1.5, 4096]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(ANSWERS, st.booleans())
def test_any_answer_gives_limits_that_it_holds_or_none(answer, is_ollama):
    for body in (answer, {"data": [{"id": "m", **answer}]} if isinstance(answer, dict) else [answer]):
        limits = reported_limits(lambda *request, body=body: body, "m", is_ollama=is_ollama)
        assert limits.context_window in (None, 4096)
