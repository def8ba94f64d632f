"""Working behind a company's proxy and certificate authority."""

import re
import ssl
from collections.abc import Iterable
from pathlib import Path

from pytest_benchflow.core.backend import Mount
from pytest_benchflow.core.cache import cached_folder
from pytest_benchflow.core.dockerfile import read_instructions
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.sandbox.docker import labels

CA_FOLDER = f"{labels.MOUNTS_FOLDER}/ca"
CA_FILE = f"{CA_FOLDER}/bundle.pem"
_CA_NAMES = """SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO
    CARGO_HTTP_CAINFO CONDA_SSL_VERIFY AWS_CA_BUNDLE"""
#: The variables that make common tools trust the certificates in `ca_mount`.
CA_ENV = dict.fromkeys(_CA_NAMES.split(), CA_FILE)
CA_ENV |= {"APT_CONFIG": f"{CA_FOLDER}/apt.conf", "SYSTEM_WGETRC": f"{CA_FOLDER}/wgetrc"}

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.S)
_ON_LOOPBACK = re.compile(r"(^|//|@)(localhost|127\.[\d.]+|\[::1\])(:|/|$)", re.I)


def proxy_env(direct: Iterable[str] = ()) -> dict[str, str]:
    """The host's proxy variables for a container, in lower and upper case.

    `direct` are further hosts to reach without the proxy. A proxy on the host's loopback is left out, since a
    container cannot reach it.
    """
    host = host_env()
    values = {
        name: host.get(name) or host.get(name.upper(), "")
        for name in ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy")
    }
    env = {name: value for name, value in values.items() if value and not _ON_LOOPBACK.search(value)}
    if env:
        exempt = host.get("no_proxy") or host.get("NO_PROXY")
        env["no_proxy"] = ",".join(filter(None, (exempt, "localhost", "127.0.0.1", "::1", *direct)))
    return env | {name.upper(): value for name, value in env.items()}


async def ca_mount(bundle: Path) -> Mount:
    """A mount with the user's certificates, and the settings that point apt and wget at them.

    The public certificates follow the user's, since each variable in `CA_ENV` names a whole trust store.
    """
    certificates = "\n".join(_CERTIFICATE.findall(read_text(bundle)))

    async def fill(folder: Path) -> None:
        import certifi

        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
        except (ssl.SSLError, ValueError, TypeError):
            raise ConfigError(
                f"{bundle}: holds no valid certificate. Give a file in the PEM format."
            ) from None
        (folder / "bundle.pem").write_text(f"{certificates}\n{certifi.contents()}", "utf-8")
        (folder / "apt.conf").write_text(f'Acquire::https::CAInfo "{CA_FILE}";\n')
        (folder / "wgetrc").write_text(f"ca_certificate = {CA_FILE}\n")

    key = short_hash(certificates, 24)
    return Mount(f"ca-{key}", await cached_folder("ca", key, fill), CA_FOLDER)


def with_certificates(dockerfile: str, image: str) -> str:
    """The Dockerfile with each stage trusting the certificates that `image` holds."""
    env = " ".join(f"{name}={value}" for name, value in CA_ENV.items())
    trust = f"\nCOPY --from={image} /ca {CA_FOLDER}\nENV {env}"
    parts = []
    for instruction in read_instructions(dockerfile):
        parts.append(instruction.text)
        if instruction.name == "FROM":
            parts.append(trust)
        parts.append("\n")
    return "".join(parts)
