"""Reading a Dockerfile for a hosted builder."""

import os
import tarfile

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.backend import ImageSpec
from pytest_benchflow.core.dockerfile import read_instructions
from pytest_benchflow.core.errors import BuildError
from pytest_benchflow.sandbox.cloud.recipe import ImageRecipe
from pytest_benchflow.sandbox.daytona.context import DOCKERFILE, OUR_FOLDER, pack_context


@pytest.fixture
def recipe(tmp_path):
    def recipe(text):
        (tmp_path / "context").mkdir(exist_ok=True)
        (tmp_path / "context/Dockerfile").write_text(text)
        return ImageRecipe.of(ImageSpec("task", tmp_path / "context"))

    return recipe


@pytest.mark.parametrize(
    ("text", "user", "entrypoint"),
    [
        ("FROM a", None, None),
        ('FROM a\nuser "b:c"\nENTRYPOINT x \\\n# note\n  y', "b:c", ("/bin/sh", "-c", "x   y")),
        ('FROM a\nSHELL ["bash", "-lc"]\nENTRYPOINT x', None, ("bash", "-lc", "x")),
        ('FROM a\nENTRYPOINT [""]', None, ()),
        ('FROM a AS one\nUSER b\nENTRYPOINT ["x"]\nFROM c', None, None),
        ('FROM --platform=p a AS One\nUSER b\nENTRYPOINT ["x"]\nFROM c\nFROM one', "b", ("x",)),
        ("FROM a\nRUN cat <<-'A' <<B\nUSER x\n\tA\nUSER y\nB\nUSER z", "z", None),
        ("FROM a\nRUN echo '<<A' $((1<<b))\nUSER z", "z", None),
        ("# escape=`\nFROM a\nRUN x `\nUSER y\nWORKDIR c:\\\nUSER z", "z", None),
    ],
)
def test_the_last_stage(recipe, text, user, entrypoint):
    assert (recipe(text).final.user, recipe(text).final.entrypoint) == (user, entrypoint)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["FROM", "RUN", "COPY", "<<A", "A", "\\", "\n", " ", "#", "[", '"', "--x"])))
def test_the_steps_text_reads_as_the_same_steps(pieces):
    steps = list(read_instructions("".join(pieces)))
    assert list(read_instructions("\n".join(step.text for step in steps))) == steps


@pytest.mark.parametrize(
    ("uid", "home", "user", "env"),
    [("7", "/home/a", "a", {}), ("7", "/else", "a", {"HOME": "/else"}), ("8", "/", "8:9", {})],
)
def test_an_inherited_user(recipe, uid, home, user, env):
    facts = f"\n/w\n{home}\nName:\tcat\nUid:\t{uid}\t{uid}\nGid:\t9\t9\na:x:7:9::/home/a:/bin/sh\n"
    image = recipe("FROM a").describe("ref", facts)
    assert (image.user, image.workdir, image.env) == (user, "/w", env)


def test_bad_input_is_named(recipe):
    with pytest.raises(BuildError, match="Dockerfile: has no FROM"):
        recipe("# nothing")
    with pytest.raises(BuildError, match="not an image's name"):
        ImageRecipe.of(ImageSpec("task", prebuilt="a\nRUN b"))
    with pytest.raises(BuildError, match="needs /bin/sh"):
        recipe("FROM a").describe("ref", "")


def test_the_archive_depends_on_content_alone_and_hides_our_folder(recipe, tmp_path):
    made = recipe("FROM a\nCOPY --chown=1 ./ *.py * sub/ /app/\nCOPY --from=b . /b")
    (tmp_path / "shim").write_bytes(b"")
    for name in ("one", "two"):
        os.utime(made.dockerfile, (0, ord(name[0])))
        pack_context(made, tmp_path / "shim", (), tmp_path / name)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()
    with tarfile.open(tmp_path / "one") as archive:
        assert archive.extractfile(DOCKERFILE).read().decode().split("\n")[1:3] == [
            f'COPY --chown=1 ["{OUR_FOLDER}/context/", "*.py", "{OUR_FOLDER}/context/*", "sub/", "/app/"]',
            "COPY --from=b . /b",
        ]
