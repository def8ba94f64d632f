"""A Dockerfile's instructions, applied without Docker."""

import asyncio
import re
import secrets
import tarfile

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.backend import ImageSpec
from pytest_benchflow.core.dockerfile_words import split_words
from pytest_benchflow.core.errors import BenchError, BuildError, UnsupportedError
from pytest_benchflow.sandbox.local.dockerfile import read_dockerfile
from tests.support.local import build, local_provider, opened, sh

DOCKERFILE = r"""# syntax=docker/dockerfile:1
ARG TAG=24.04
FROM ubuntu:${TAG}
ARG TAG
ARG WHO="a b"
ENV GREETING="hello $WHO" EMPTY= \
    # a comment inside
    PATH=/app/bin:$PATH
ENV OLD the old form
LABEL ignored=yes
WORKDIR /app
WORKDIR sub
RUN echo "$TAG $WHO ${UNSET:-default}" > ../args
SHELL ["/bin/bash", "-c"]
RUN --mount=type=cache,target=/cache [[ -n $BASH ]] && (sleep 900 &)
RUN ["touch", "$literal"]
RUN <<EOF
echo one > here
# not a comment of the Dockerfile's
FROM=2; echo $((1 << FROM)) >> here
EOF
RUN cat <<-'A' > a && cat <<B > b
{tab}$kept
{tab}A
$WHO
B
RUN <<EOF
#!/bin/sh
echo shebang > c
EOF
COPY <<EOF /app/inline
$GREETING
EOF
WORKDIR /app
""".replace("{tab}", "\t")


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
async def test_instructions_take_effect(tmp_path, saved):
    image = await build(tmp_path, saved(DOCKERFILE))
    assert (image.workdir, image.env["GREETING"], image.env["OLD"]) == ("/app", "hello a b", "the old form")
    assert image.env["PATH"].startswith("/app/bin:/usr/local/sbin:") and "WHO" not in image.env
    async with opened(image) as sandbox:
        assert await sh(sandbox, "cat args sub/{'$literal',here,a,b,c} inline") == (
            "24.04 a b default\none\n4\n$kept\na b\nshebang\nhello a b\n"
        )
        assert await sandbox.processes() == []


async def test_copy_and_add(tmp_path):
    for name in ("data/a.txt", "data/deep/b.txt", "data/ignored.log", "one.py", "two.py", "my file"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "data/link").symlink_to("/etc/hostname")
    (tmp_path / ".dockerignore").write_text("**/*.log\n")
    with tarfile.open(tmp_path / "bundle.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "one.py", "inner/one.py")
    dockerfile = """FROM debian\nWORKDIR /app\nCOPY data copied\nCOPY *.py ./\nCOPY --chmod=700 one.py renamed
        COPY ["my file", "new/"]\nADD bundle.tar.gz added\nCOPY bundle.tar.gz /tmp\nCOPY none* ./\n"""
    async with opened(await build(tmp_path, dockerfile)) as sandbox:
        assert (await sh(sandbox, "find . /tmp ! -type d | sort")).split("\n")[:-1] == [
            "./added/inner/one.py",
            "./copied/a.txt",
            "./copied/deep/b.txt",
            "./copied/link",
            "./new/my file",
            "./one.py",
            "./renamed",
            "./two.py",
            "/tmp/bundle.tar.gz",
        ]
        assert await sh(sandbox, "stat -c %a renamed /tmp; cat copied/link") == "700\n1777\nsandbox\n"


async def test_deletions_are_part_of_the_image(tmp_path):
    dockerfile = (
        "FROM debian\nRUN rm /etc/hostname && rm -r /var/log && mkdir /var/log && touch /usr/bin/added\n"
    )
    async with opened(await build(tmp_path, dockerfile)) as sandbox:
        assert await sh(sandbox, "test ! -e /etc/hostname; ls /var/log /usr/bin/added") == (
            "/usr/bin/added\n\n/var/log:\n"
        )


async def test_user_and_chown(tmp_path):
    if "users" not in (await local_provider()).capabilities.features:
        pytest.skip("no subordinate ids")
    dockerfile = "FROM debian\nRUN useradd -m bob\nCOPY --chown=bob Dockerfile /f\n"
    dockerfile += "USER bob\nWORKDIR /w\nRUN touch g ~/h\n"
    async with opened(await build(tmp_path, dockerfile)) as sandbox:
        assert await sh(sandbox, "whoami; stat -c %U /f g /home/bob/h") == "bob\n" * 4


async def test_an_image_is_built_once_for_its_content(tmp_path):
    dockerfile, log = (
        f"FROM debian\n# {secrets.token_hex()}\nCOPY file /\nRUN printf built-%s once\n",
        bytearray(),
    )
    (tmp_path / "file").write_text("one")
    (tmp_path / "Dockerfile").write_text(dockerfile)
    provider, spec = await local_provider(), ImageSpec("test", tmp_path, tmp_path / "Dockerfile")
    images = await asyncio.gather(*(provider.build(spec, log.extend) for _ in range(3)))
    assert images[0] == images[1] == images[2] and log.count(b"built-once") == 1


@pytest.mark.parametrize(
    ("dockerfile", "error", "message"),
    [
        ("FROM a AS one\nFROM b", UnsupportedError, "Dockerfile:2: .* several stages"),
        ("FROM a\nCOPY --from=b /c /d", UnsupportedError, "COPY --from=b"),
        ("FROM a\nRUN --mount=type=secret,id=a true", UnsupportedError, "type=secret"),
        ("FROM a\nADD https://example.invalid/a /a", UnsupportedError, "ADD from a URL"),
        ("FROM scratch", UnsupportedError, "FROM scratch"),
        ("FROM --platform=linux/s390x a", UnsupportedError, "linux/s390x"),
        ("", BuildError, "does not start with FROM"),
        ("FROM a\nRNU true", BuildError, "Dockerfile:2: RNU is not an instruction"),
        ("FROM a\nRUN <<EOF\ntrue", BuildError, "never ends"),
        ("FROM a\nENV A='b", BuildError, "never closed"),
        ("FROM a\nCOPY ../secret /", BuildError, "cannot find '../secret'"),
        ("FROM a\nCOPY out /", BuildError, "cannot find 'out'"),
        ("FROM a\nUSER ghost\nRUN true", BuildError, "Dockerfile:3: .*ghost"),
        ("FROM a\n\nRUN echo why; exit 3", BuildError, "Dockerfile:3: .* exited with 3:\nwhy"),
    ],
)
async def test_what_cannot_be_built_is_named(tmp_path, dockerfile, error, message):
    (tmp_path / "secret").write_text("canary")
    (tmp_path / "context").mkdir()
    (tmp_path / "context/out").symlink_to("../secret")
    with pytest.raises(error, match=message):
        await build(tmp_path / "context", dockerfile)


async def test_a_build_has_a_time_limit(tmp_path):
    log = bytearray()
    # On a busy machine a short limit can run out before the command starts, which would prove less.
    for limit in (0.3, 3, 30):
        with pytest.raises(BuildError, match=re.escape(f"over {limit} s")):
            await build(tmp_path, "FROM a\nRUN printf under-%s way; sleep 900\n", log.extend, limit)
        if b"under-way" in log:
            break
    assert b"under-way" in log


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a 'b $A' \"c $A\" d\\ e", ["a", "b $A", "c 1", "d e"]),
        ("${A}x $Ax \\$A $ ''", ["1x", "", "$A", "$", ""]),
        ("${E:-d} ${E-d} ${U-d} ${A:+y} ${E:+y} ${U:-${A}}", ["d", "", "d", "y", "", "1"]),
    ],
)
def test_words(text, words):
    assert split_words(text, {"A": "1", "E": ""}) == words


PIECES = [
    "FROM a",
    "RUN ",
    "COPY ",
    "ENV ",
    "\n",
    "\\\n",
    "<<A",
    "A",
    "--",
    "'",
    '"',
    "#",
    "[",
    "é",
    " ",
    "\x0c",
]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES)))
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "Dockerfile"
    path.write_text("FROM a\n" + "".join(pieces), "utf-8")
    try:
        assert read_dockerfile(path)[0].name == "FROM"
    except BenchError as error:
        assert str(path) in str(error)
