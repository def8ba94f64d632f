"""A real model server, with a real small model, behind the proxy."""

import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import anthropic
import httpx2
import pytest

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.models.proxy.client import complete
from tests.support.models import proxied

pytestmark = [pytest.mark.interop, pytest.mark.timeout(1200)]
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def url():
    if not (shutil.which("micromamba") and shutil.which("uv")):
        pytest.skip("needs micromamba and uv")
    folder = cache_dir("interop", "llama.cpp")
    server, model = folder / "env/bin/llama-server", folder / "smollm2-135m.gguf"
    if not server.exists():
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder / "env", "-c", "conda-forge", "llama.cpp=*=cpu*"],
            check=True,
        )
    if not model.exists():
        needs = [f"--with={name}" for name in ("gguf", "huggingface_hub", "safetensors", "ml_dtypes")]
        script = [
            Path(__file__).with_name("to_gguf.py"),
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            folder / "draft",
        ]
        subprocess.run(
            ["uv", "run", "--system-certs", "--no-project", "--isolated", *needs, *script], check=True
        )
        (folder / "draft").rename(model)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        server,
        "--model",
        model,
        "--port",
        str(port),
        "--ctx-size",
        "1024",
        "--parallel",
        "1",
        "--threads",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not is_ready(port):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def is_ready(port):
    with suppress(httpx2.HTTPError):
        return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False


@pytest.mark.parametrize("dialect", ["chat", "anthropic", "responses"])
async def test_it_answers_anthropics_client_in_each_of_its_dialects(folder, url, dialect):
    settings = {"sampling": {"temperature": 0, "max_tokens": 12}, "dialect": dialect}
    async with (
        proxied(folder, model="smollm2", speaks="anthropic", base_url=url, **settings) as rig,
        anthropic.AsyncAnthropic(base_url=rig.url, api_key=rig.route.token) as client,
        client.messages.stream(
            model="m", max_tokens=99, messages=[{"role": "user", "content": QUESTION}]
        ) as stream,
    ):
        pieces = [text async for text in stream.text_stream]
    assert "Paris" in "".join(pieces)
    assert len(pieces) > 3
    assert rig.proxy.usage.input_tokens > 10 >= rig.proxy.usage.output_tokens - 2 > 0


async def test_its_token_ids_are_kept_and_its_overflow_is_the_agents(folder, url):
    settings = {"sampling": {"temperature": 0, "max_tokens": 12}, "extra_body": {"logprobs": True}}
    async with proxied(folder, base_url=url, **settings) as rig:
        assert "Paris" in await complete(rig.route, QUESTION)
        await rig.messages("word " * 2000)
        assert rig.proxy.unrecovered_fault("agent").kind == "agent-overflow"
    call = rig.calls[0]
    assert len(call.completion_token_ids) == len(call.logprobs) >= call.usage.output_tokens - 1


async def test_its_refusal_of_a_picture_is_repaired(folder, url):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    message = {"role": "user", "content": [picture, {"type": "text", "text": QUESTION}]}
    async with proxied(folder, base_url=url) as rig:
        assert (await rig.chat(message, tools=False, max_tokens=4)).status_code == 200
    assert any("in place of each picture" in note for note in rig.journal.notes)


async def test_it_gives_no_ids_of_the_prompt_and_so_cannot_be_trained_on(folder, url):
    settings = {"sampling": {"temperature": 0, "max_tokens": 12}, "token_ids": True}
    async with proxied(folder, base_url=url, **settings) as rig:
        await rig.chat(QUESTION, tools=False)
        assert "has no token ids for its prompt" in str(rig.proxy.unrecovered_fault("agent"))
