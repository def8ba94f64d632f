"""Engines other than the machine's own, and the ways to them."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.sandbox.docker.podman import TUN
from tests.support.backends import skip_without
from tests.support.engines import provider_with, write_files
from tests.support.images import BASE_IMAGE, PYTHON_IMAGE, RECIPE, docker, ensure_image
from tests.support.suite import wait_until

# The engine has its own mounts, processes and network. It sees none of our files and keeps its own in memory,
# and all of it ends when `cat` does. Its stdout is the socket that it listens on for TLS.
_ENGINE = """set -e
mount -t tmpfs none /run; mkdir /run/ours /run/data; mount --bind "$0" /run/ours
for hidden; do mount -t tmpfs none "$hidden"; done
mount -t tmpfs none /etc/docker
cd /run/ours
sh -c 'LISTEN_PID=$$ LISTEN_FDS=1 exec dockerd --data-root=/run/data --iptables=false \
    --host=unix:///run/ours/socket --host=fd:// --tlsverify \
    --tlscacert=ca.pem --tlscert=cert.pem --tlskey=key.pem' 3>&1 >&2 &
cat
"""


@dataclass(frozen=True)
class Host:
    """A backend with its options, and the command that reaches its engine without our code."""

    backend: str
    options: dict
    command: tuple

    @property
    def provider(self):
        return provider_with(self.backend, **self.options)

    @property
    def online(self):
        return self.options.get("network") != "none"

    def flags(self, prefix="--bench-"):
        """The command-line options that choose this backend."""
        options = (f"{prefix}sandbox-option={key}={value}" for key, value in self.options.items())
        return [f"{prefix}sandbox={self.backend}", *options]

    def run_command(self, *words):
        """Run the engine's own command, and return the words that it prints."""
        done = subprocess.run([*self.command, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()


def find_program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")


@contextmanager
def second_engine(certificates):
    """Run a second Docker engine with the suite's images. Gives its socket's path and its TLS URL."""
    if sys.platform != "linux" or os.geteuid() or not shutil.which("dockerd"):
        pytest.skip("NO SECOND ENGINE: starting one needs root and dockerd")
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        Path(folder, "log").open("wb") as log,
    ):
        shutil.copytree(certificates, folder, dirs_exist_ok=True)
        unshare = ["unshare", "--mount", "--propagation=slave", "--net", "--pid", "--fork", "--mount-proc"]
        argv = [*unshare, "sh", "-c", _ENGINE, folder, cache_dir(), "/tmp"]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=listener, stderr=log):
            host = f"--host=unix://{folder}/socket"
            try:
                wait_until(lambda: docker(host, "version", "-f", "{{.Server.Version}}", check=False))
            finally:
                print(Path(log.name).read_text())
            docker("save", f"--output={folder}/images", *map(ensure_image, (BASE_IMAGE, PYTHON_IMAGE)))
            docker(host, "load", f"--input={folder}/images")
            yield f"{folder}/socket", f"tcp://127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def sshd(folder):
    """Run an sshd on loopback. Gives its URL, to which a socket's path can be added, and an ssh config."""
    if not (program := find_program("sshd")):
        skip_without("ssh", "NO SSHD: remote-docker was not tested over ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
    server += "StrictModes no\nUsePAM yes\nPidFile none\nAuthenticationMethods publickey\n"
    client = f"Host Engine\nHostName 127.0.0.1\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
    client += f"UserKnownHostsFile {folder}/known\n"
    known = f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}"
    write_files(folder, {"sshd": server, "config": client, "known": known, "log": ""})
    with suppress(PermissionError):
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([program, "-D", "-f", folder / "sshd", "-E", folder / "log"]) as daemon:
        try:
            wait_until(lambda: daemon.poll() or "listening" in (folder / "log").read_text())
            assert daemon.poll() is None, (folder / "log").read_text()
            yield f"ssh://{getpass.getuser()}@Engine:{port}", str(folder / "config")
        finally:
            daemon.terminate()


@contextmanager
def podman_host(folder):
    """The Podman of whoever runs the tests, given the suite's images."""
    if not shutil.which("podman"):
        pytest.skip("NO PODMAN: the podman sandbox was not tested")
    # Run by root, it asks for higher limits than a machine that is itself confined can give.
    limits = '["nofile=4096:4096", "nproc=16384:16384"]'
    (folder / "containers.conf").write_text(f"[containers]\ndefault_ulimits = {limits}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        for image, flags in ((BASE_IMAGE, []), (PYTHON_IMAGE, ["--python"])):
            if subprocess.run(["podman", "image", "exists", image]).returncode:
                subprocess.run([sys.executable, RECIPE, "--docker=podman", *flags, image], check=True)
        online = os.access(TUN, os.R_OK | os.W_OK)
        yield Host("podman", {} if online else {"network": "none"}, ("podman",))
