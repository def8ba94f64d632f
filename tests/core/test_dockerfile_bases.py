"""Which images a Dockerfile is made from."""

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.dockerfile_bases import IMAGE_NAME, BaseReference, find_base_references

NATIVE = "linux/amd64"
STAGES = "FROM a AS One\nFROM unused AS two\nFROM b AS three\nFROM one\nCOPY --from=THREE / /\n"
CASES = {
    "one": ("# FROM no\nfrom \\\n python:3.12 as x\nRUN <<E\nFROM os\nE\n", ["python:3.12"]),
    "scratch": ("FROM scratch", []),
    "stages": (STAGES, ["a", "b"]),
    "stage by number": ("FROM a\nFROM b\nCOPY --from=0 / /", ["b", "a"]),
    "stage named as its image": ("FROM node AS node\nFROM node", ["node"]),
    "copy": ('FROM a\nCOPY --link --from="r.io:5/uv@sha256:1" /uv /', ["a", "r.io:5/uv@sha256:1"]),
    "mounts": ("FROM a\nRUN --mount=type=cache,dst=/c --mount=from=b,dst=/b echo --from=c", ["a", "b"]),
    "arguments": ('ARG V=3 N\nARG I="py:${V}"\nFROM $I-${N:-slim}${N:+x}', ["py:3-slim"]),
    "a stage's argument": ("ARG I=a\nFROM b AS s\nARG I=c\nFROM ${I:?}\nCOPY --from=s / /", ["a", "b"]),
    "the builder's arguments": ("FROM a:$TARGETARCH", ["a:amd64"]),
    "no value": ("ARG I\nFROM $I", []),
    "an option for a name": ("ARG I=--help\nFROM $I", []),
    "a circle": ("FROM a AS x\nCOPY --from=y / /\nFROM b AS y\nCOPY --from=x / /", ["b", "a"]),
}


@pytest.mark.parametrize(("text", "names"), CASES.values(), ids=CASES)
def test_names(text, names):
    assert [each.name for each in find_base_references(text, NATIVE)] == names


def test_the_builds_own_settings_count():
    assert find_base_references(STAGES, NATIVE, target="two") == [BaseReference("unused")]
    text = "ARG I=a\nFROM --platform=$BUILDPLATFORM $I AS s\nFROM b:$TARGETARCH\nCOPY --from=s / /"
    assert find_base_references(text, NATIVE, "linux/arm64", {"I": "c", "TARGETARCH": "no ARG"}) == [
        BaseReference("b:arm64", "linux/arm64"),
        BaseReference("c", NATIVE),
    ]


PIECES = [*"ab0=,'\"\\$}\n ", "FROM ", "ARG ", "COPY --from=", "RUN --mount=from=", " AS ", "${a", ":-", "<<"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_gives_only_names_that_are_safe_to_pull(text):
    assert all(IMAGE_NAME.fullmatch(each.name) for each in find_base_references(f"FROM a\n{text}", NATIVE))
