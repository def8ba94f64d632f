"""Installing agents on the host, from an index and an npm package of the tests' own."""

import asyncio
import functools
import hashlib
import http.server
import json
import os
import threading
import zipfile
from pathlib import Path

import pytest
import uv

from pytest_benchflow.agents.bundles.build import Bundle
from pytest_benchflow.agents.bundles.installers import installer_env
from pytest_benchflow.agents.bundles.recipe import BundleRecipe
from pytest_benchflow.core.errors import AgentInstallError
from tests.support.agents import OFFLINE, ended, texts


@pytest.fixture
def index(tmp_path, write, monkeypatch):
    """An index on loopback that pip.conf names, with `tiny` for two architectures. 2.0 has a wrong hash."""
    links = []
    for version, arch in [("1.0", "x86_64"), ("1.0", "aarch64"), ("2.0", "x86_64")]:
        wheel = write(f"index/tiny/tiny-{version}-py3-none-manylinux_2_17_{arch}.whl", b"")
        with zipfile.ZipFile(wheel, "w") as archive:
            info = f"tiny-{version}.dist-info"
            archive.writestr("tiny/arch", arch)
            archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n")
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
            archive.writestr(f"{info}/RECORD", "")
        digest = hashlib.sha256(wheel.read_bytes() if version == "1.0" else b"other").hexdigest()
        links.append(f'<a href="{wheel.name}#sha256={digest}">{wheel.name}</a>')
    write("index/tiny/index.html", "".join(links))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        config = write(
            "pip.conf", f"\ufeff[install]\r\nindex_url = http://127.0.0.1:{server.server_port}\r\n"
        )
        monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
        monkeypatch.setenv("PYTEST_BENCHFLOW_CACHE", str(tmp_path / "cache"))
        # This index has no uv to fetch.
        monkeypatch.setenv("PATH", str(Path(uv.find_uv_bin()).parent), prepend=os.pathsep)
        yield
        server.shutdown()


def tiny(version, arch="x86_64"):
    return Bundle("tiny", version, BundleRecipe(pypi=["tiny=={version}"]), arch)


async def test_many_rollouts_install_once_for_each_architecture_readable_by_all(index):
    log, umask = [], os.umask(0o077)
    try:
        mounts = await asyncio.gather(
            *(tiny("1.0", arch).install(None, log.append) for arch in ["x86_64", "aarch64"] * 4)
        )
    finally:
        os.umask(umask)
    assert [(mount.source / "tiny/arch").read_text() for mount in mounts] == ["x86_64", "aarch64"] * 4
    assert b"".join(log).count(b"Installing tiny") == 2
    assert all(path.stat().st_mode & 0o004 for path in (mounts[0].source, *mounts[0].source.rglob("*")))


@pytest.mark.parametrize(("version", "words"), [("2.0", "Hash mismatch"), ("9.9", "tiny==9.9")])
async def test_a_failed_install_says_why_and_leaves_nothing(index, version, words):
    with pytest.raises(AgentInstallError, match=f"(?s)tiny {version} could not be installed.*{words}"):
        await tiny(version).install(None, lambda _: None)
    assert not list(tiny(version).folder.parent.iterdir())


def test_pips_settings_and_the_ca_bundle_reach_every_installer(write, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_BENCHFLOW_CACHE", str(tmp_path / "cache"))
    config = write(
        "pip.conf",
        f"[global]\nindex-url = http://old\nproxy = http://gate:3128\ncert = {write('pip.pem', 'PIP')}\n",
    )
    environ = {
        "PIP_CONFIG_FILE": str(config),
        "PIP_INDEX_URL": "http://new/%20",
        "SSL_CERT_FILE": str(write("os.pem", "OS")),
    }
    env = installer_env(environ, write("ours.pem", "OURS"))
    assert (env["UV_INDEX_URL"], env["HTTPS_PROXY"]) == ("http://new/%20", "http://gate:3128")
    assert env["SSL_CERT_FILE"] == env["NODE_EXTRA_CA_CERTS"] == env["PIP_CERT"]
    assert (tmp_path / env["SSL_CERT_FILE"]).read_text().split() == ["OS", "OURS", "PIP"]


def test_the_key_follows_the_content_of_the_users_files(write):
    def key(content):
        return Bundle("mine", None, BundleRecipe(files=write("mine/agent.py", content).parent), "x86_64").key

    first = key("one")
    write("mine/.env", "KEY=secret")
    assert key("one") == first != key("two")


def test_the_key_follows_the_name_of_a_lone_file(write):
    old, new = (
        Bundle("mine", None, BundleRecipe(files=write(name, "same")), "x86_64") for name in ("a.py", "b.py")
    )
    assert old.key != new.key


async def test_an_npm_agent_runs_on_its_own_node_beside_the_images(roll, make_task, write, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "leaked")
    scripts = {"install": "exit 1"}
    write(
        "pkg/package.json",
        json.dumps({"name": "mine", "version": "1.0.0", "bin": "cli.js", "scripts": scripts}),
    )
    write(
        "pkg/cli.js",
        """#!/usr/bin/env node
        require("fs").writeFileSync("/app/hello.txt", "hello");
        console.log(parseInt(process.versions.node), `${require("child_process").execSync("node")}`.trim());
        console.log(require("./finished.json"));
        """,
    )
    write(
        "pkg/finish.js",
        "require('fs').writeFileSync(`${__dirname}/finished.json`, "
        "JSON.stringify(process.env.HOST_ONLY ?? process.argv[2]))",
    )
    agent = write(
        "mine.toml",
        'protocol = "script"\ncommand = "{node} {bundle}/node_modules/.bin/mine"\n'
        '[install]\nnode = 24\nnpm = ["./pkg"]\nafter_npm = "node_modules/mine/finish.js finished"\n',
    )
    old_node = "RUN cd /usr/local/bin && printf '#!/bin/sh\\necho v12' > node && chmod +x node"
    result = await roll(make_task(toml=OFFLINE, dockerfile=old_node), agent, sandbox_user="worker")
    assert (*ended(result), texts(result, "message")) == ("passed", None, ["24 v12\nfinished"])


async def test_on_musl_an_agent_that_needs_glibc_is_refused_before_it_starts(roll, make_task):
    task = make_task(dockerfile="RUN touch /etc/alpine-release /lib/ld-musl-$(uname -m).so.1")
    result = await roll(task, "claude", script=[])
    assert (*ended(result), result.n_prompts) == ("errored", "unsupported", 0)
    assert "has musl" in result.error
