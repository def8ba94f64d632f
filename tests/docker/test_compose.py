"""Sandboxes that are a compose project, and what such a project may ask of the host."""

import asyncio
import json

import pytest

from pytest_benchflow.core.backend import ImageSpec, Network, SandboxSpec
from pytest_benchflow.core.errors import ConfigError, SandboxError, SetupError, TaskError, UnsupportedError
from pytest_benchflow.sandbox.docker.composefile import read_project
from pytest_benchflow.sandbox.docker.container_group import ContainerGroup
from pytest_benchflow.sandbox.docker.networks import create_network
from pytest_benchflow.sandbox.docker.options import DockerOptions
from pytest_benchflow.sandbox.docker.privileges import check_privileges
from pytest_benchflow.sandbox.sweep import sweep_job
from tests.support.engines import output, provider_with, quiet, running, unique, write_files
from tests.support.images import BASE_IMAGE, PYTHON_IMAGE, docker

pytestmark = pytest.mark.usefixtures("has_compose")

FULL = """\ufeffversion: "3.8"
services:
  main:
    build: {context: "${CONTEXT_DIR}"}
    image: ${MAIN_IMAGE_NAME}
    user: nobody
    working_dir: /tmp
    environment: ["FROM_TASK=${FROM_TASK}", "FROM_HOST", "DOLLAR=$$5", "OWN=${OWN}", "SIZE=${MEMORY}"]
    volumes:
      - ${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}
      - ./site:/site
    depends_on: {web: {condition: service_healthy}}
    deploy: {resources: {limits: {cpus: "${CPUS}", memory: "${MEMORY}"}}}
  web:
    build: {context: ./web, args: {WORD_KEY: built}}
    container_name: fixed-name
    ports: ["18080:80"]
    cpus: 4096
    volumes: ["./site:/site", "./web/note.txt:/etc/deep/note.txt:ro", "data:/data"]
    healthcheck: {test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/80"], interval: 0.3s, retries: 400}
  once:
    image: ${MAIN_IMAGE_NAME}
    command: "true"
volumes:
  data:
""".replace("\n", "\r\n")
WEB = f"""FROM {PYTHON_IMAGE}
ARG WORD_KEY
ENV WORD=$WORD_KEY
CMD ["python3", "-m", "http.server", "80", "--directory", "/site"]
"""


def project(folder, compose, **files):
    """Write a compose file (its text, or its services) and other files, and return the former's path."""
    text = compose if isinstance(compose, str) else json.dumps({"services": compose})
    write_files(folder, {"docker-compose.yaml": text, **files})
    return folder / "docker-compose.yaml"


def fetch(host):
    """A script that prints the page that `host` serves."""
    return f"exec 3<>/dev/tcp/{host}/80; printf 'GET /page HTTP/1.0\\n\\n' >&3; tail -n1 <&3"


async def test_two_copies_of_a_full_project_share_nothing(tmp_path, monkeypatch, python_image):
    monkeypatch.setenv("FROM_HOST", "host")
    folder = tmp_path / "My Задача"
    awkward = "a $b \"c\" 'd' \\n\n#e"
    files = {
        "Dockerfile": f"FROM {BASE_IMAGE}\n",
        "web/Dockerfile": WEB,
        "web/note.txt": "note",
        ".env": "OWN=own",
    }
    file = project(folder, FULL, **files, **{"site/page": "first"})
    image = ImageSpec("t", folder, folder / "Dockerfile", compose=file)

    async def use(word):
        settings = {"env": {"FROM_TASK": awkward}, "memory_mb": 300, "network": Network("no-network")}
        async with running(image=image, **settings) as sandbox:
            seen = await output(sandbox, 'echo "$(whoami) $PWD $FROM_HOST $DOLLAR $OWN $SIZE"')
            assert seen == "nobody /tmp host $5 own 300M"
            (main,) = json.loads(docker("inspect", sandbox.raw.name))
            assert f"FROM_TASK={awkward}" in main["Config"]["Env"]
            assert main["HostConfig"]["Memory"] == 300 * 2**20
            assert {each["Type"] for each in main["Mounts"]} == {"volume"}
            assert await output(sandbox, fetch("web")) == "first"
            await sandbox.write_file("/site/page", word.encode())
            assert await output(sandbox, fetch("fixed-name")) == word
            (network,) = json.loads(docker("network", "inspect", *main["NetworkSettings"]["Networks"]))
            assert network["Internal"]
            async with sandbox.private_view(["/tests"]) as view:
                assert await output(view, fetch("web")) == word
            web = await sandbox.service("web")
            await sandbox.stop_main()
            with pytest.raises(SandboxError):
                await sandbox.exec("true")
            assert await output(web, "echo $WORD $(cat /etc/deep/note.txt)") == "built note"
            with pytest.raises(TaskError, match="Choose from: main, once, web"):
                await sandbox.service("wbe")

    await asyncio.gather(use("one"), use("two"))
    assert (folder / "site/page").read_text() == "first"


async def test_main_can_bring_its_own_image_and_command_and_be_waited_for(tmp_path):
    check = {"test": ["CMD", "test", "-f", "/up"], "interval": "0.3s", "retries": 400}
    main = {"image": BASE_IMAGE, "command": "sh -c 'touch /up; exec sleep 999'", "healthcheck": check}
    side = {
        "image": BASE_IMAGE,
        "command": "sleep 999",
        "depends_on": {"main": {"condition": "service_healthy"}},
    }
    side["volumes"] = ["${HOST_ARTIFACTS_PATH}:/out"]
    file = project(tmp_path, {"main": main, "side": side})
    async with running(image=ImageSpec("t", tmp_path, compose=file)) as sandbox:
        await output(await sandbox.service("side"), "echo shared > /out/file")
        assert await output(sandbox, "cat /up /logs/artifacts/file") == "shared"


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ({"command": "sh -c 'echo the cause; exit 4'"}, "side exited with code 4.*the cause"),
        ({"command": "sleep 999"}, "side failed its healthcheck .not yet"),
    ],
    ids=["exits", "unhealthy"],
)
async def test_a_sick_sidecar_is_named_with_its_output(tmp_path, side, message):
    retries = 1 if "sleep" in side["command"] else 400
    check = {"test": "echo not yet; false", "interval": "0.3s", "retries": retries}
    file = project(tmp_path, {"side": {"image": BASE_IMAGE, "healthcheck": check, **side}})
    with pytest.raises(SetupError, match=f"(?s){message}"):
        async with running(image=ImageSpec("t", prebuilt=BASE_IMAGE, compose=file)):
            pass


async def read_and_check(file, *allow):
    """Read a compose file and check its privileges, on a host that has one secret."""
    found = await read_project(file, {}, allow, {"MY_API_KEY": "canary-canary"})
    check_privileges(found, file, allow)
    return found


HOST_REQUESTS = [
    ("privileged", "main: {privileged: true}"),
    ("privileged", "main: {cap_add: [SYS_ADMIN]}"),
    ("privileged", "main: {network_mode: host}"),
    ("privileged", "main: {pid: 'container:other'}"),
    ("privileged", "main: {devices: [/dev/null]}"),
    ("privileged", "main: {security_opt: ['seccomp=unconfined']}"),
    ("privileged", "main: {networks: [n]}\nnetworks: {n: {external: true}}"),
    ("host-paths", "main: {volumes: ['../outside:/x']}"),
    ("host-paths", "main: {volumes: ['./link:/x']}"),
    ("host-paths", "main: {build: ..}"),
    ("host-paths", "main: {env_file: ../outside}"),
    ("host-paths", "main: {extends: {file: base.yaml, service: base}}"),
    ("host-paths", "main: {secrets: [s]}\nsecrets: {s: {file: ../outside}}"),
    ("host-paths", "main: {volumes: ['own:/x']}\nvolumes: {own: {driver_opts: {o: bind, device: /x}}}"),
    ("env:MY_API_KEY", "main: {environment: [MY_API_KEY]}"),
    ("env:MY_API_KEY", "main: {command: 'echo ${UNSET:-$MY_API_KEY}'}"),
]


@pytest.mark.parametrize(("consent", "wish"), HOST_REQUESTS)
async def test_the_host_is_given_only_by_consent(tmp_path, consent, wish):
    """Only the files are read here: nothing is started."""
    (tmp_path / "outside").write_text("A=b\n")
    base = {"base.yaml": "services: {base: {env_file: ../outside}}"}
    file = project(tmp_path / "environment", f"services:\n  {wish}\n", **base)
    (file.parent / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(ConfigError, match=f"--bench-allow={consent}"):
        await read_and_check(file)
    assert ("canary" in str(await read_and_check(file, consent))) == consent.startswith("env:")


async def test_a_secret_does_not_arrive_by_way_of_another_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "canary-canary")
    files = {".env": "A=${MY_API_KEY}\n", "more.env": "MY_API_KEY\nB=${MY_API_KEY}\n"}
    file = project(tmp_path, {"main": {"env_file": "more.env", "environment": ["A"]}}, **files)
    assert "canary" not in str(await read_and_check(file))


@pytest.mark.parametrize(
    "text",
    [
        "services: [",
        "services: {main: {imag: x}}",
        "- a",
        "services: {main: 5}",
        "services: {main: {env_file: !!binary eA==}}",
    ],
)
async def test_a_bad_file_is_named(tmp_path, text):
    with pytest.raises(TaskError, match=r"docker-compose\.yaml"):
        await read_and_check(project(tmp_path, text))


async def test_the_hosts_network_cannot_be_closed(tmp_path):
    image = ImageSpec("t", prebuilt=BASE_IMAGE, compose=project(tmp_path, {"main": {"network_mode": "host"}}))
    with pytest.raises(UnsupportedError, match="cannot be limited"):
        async with running(image=image, network=Network("no-network"), allow=frozenset({"privileged"})):
            pass


async def test_forty_networks_at_once_and_a_fixed_subnet_waits_its_turn():
    provider = provider_with()
    job = unique()
    waited = asyncio.Event()
    image = await provider.build(ImageSpec("t", prebuilt=BASE_IMAGE), quiet)
    group = ContainerGroup(provider.engine, DockerOptions(), SandboxSpec("t", image, job))
    names = [unique() for _ in range(40)]
    try:
        await asyncio.gather(*(create_network(group, name, {}, offline=True, log=quiet) for name in names))
        assert len(await provider.list(job)) == 40
        subnet = docker("network", "inspect", "-f", "{{(index .IPAM.Config 0).Subnet}}", names[0])
        fixed = {"ipam": {"config": [{"subnet": subnet}]}}
        late = asyncio.create_task(
            create_network(group, unique(), fixed, offline=True, log=lambda _: waited.set())
        )
        await asyncio.wait_for(waited.wait(), 120)
        docker("network", "rm", names[0])
        await late
    finally:
        await sweep_job(provider, job)
    assert await provider.list(job) == []
