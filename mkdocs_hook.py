"""The mkdocs hook that builds the site from pages which are written for GitHub.

On GitHub a page can link to any file of the repository, while mkdocs knows only `docs/`. So this adds the
README and CONTRIBUTING.md to the site, and a page under `repository/` for each other file or folder that is
linked to. A link to something that does not exist is left for mkdocs to report.
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from pymdownx.slugs import slugify

ROOT = Path(__file__).resolve().parent
DOCS = ROOT / "docs"
#: The pages outside `docs/`, with their names in the site.
OUTSIDE_PAGES = {ROOT / "README.md": "index.md", ROOT / "CONTRIBUTING.md": "contributing.md"}
IMAGE_SUFFIXES = (".png", ".jpg", ".gif", ".svg")
#: Either code, in which nothing is a link, or the path of a relative link.
CODE_OR_LINK = re.compile(r"(?P<ticks>`+).*?(?P=ticks)|(?<=\]\()(?P<path>[\w.][^\s():#]*)(?=[#)])", re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the pages outside `docs/`, and what any page links to outside it."""
    for path, name in OUTSIDE_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    targets = {
        _target(page, found["path"])
        for page in files.documentation_pages()
        for found in CODE_OR_LINK.finditer(page.content_string)
        if found["path"]
    }
    for target in sorted(filter(_is_added, targets)):
        if target.suffix in IMAGE_SUFFIXES:
            files.append(File.generated(config, _site_name(target), abs_src_path=str(target)))
        else:
            files.append(File.generated(config, _site_name(target), content=_listing(target)))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point a page's links at the site's files, and have its headings and tables read as on GitHub."""
    config.mdx_configs["toc"]["slugify"] = _github_slugs()
    if page.file.src_uri.startswith("repository/"):
        return markdown

    def rewrite(found: re.Match[str]) -> str:
        if found["path"]:
            return _site_name(_target(page.file, found["path"]))
        # In a table, GitHub needs a backslash before a bar in code. Python-Markdown would show it.
        in_table = markdown.startswith("|", markdown.rfind("\n", 0, found.start()) + 1)
        return found[0].replace("\\|", "|") if in_table else found[0]

    return CODE_OR_LINK.sub(rewrite, markdown)


def _target(page: File, link: str) -> Path:
    """The file or folder that a link leads to on GitHub."""
    assert page.abs_src_path
    return (Path(page.abs_src_path).parent / link).resolve()


def _is_added(target: Path) -> bool:
    """Whether a link's target gets a place under `repository/`."""
    is_in_site = target in OUTSIDE_PAGES or target.is_relative_to(DOCS)
    return not is_in_site and ROOT in target.parents and target.exists()


def _site_name(target: Path) -> str:
    """A target's path from the top of the site, where all the manual's pages lie."""
    if _is_added(target):
        return f"repository/{target.relative_to(ROOT)}{'' if target.suffix in IMAGE_SUFFIXES else '.md'}"
    return OUTSIDE_PAGES.get(target) or os.path.relpath(target, DOCS)


def _listing(target: Path) -> str:
    """A page that shows a file, or each file of a folder but hidden ones and Python's caches."""
    parts = ["---\nsearch: {exclude: true}\n---", f"# `{target.relative_to(ROOT)}`"]
    for file in [target] if target.is_file() else sorted(filter(Path.is_file, target.rglob("*"))):
        name = file.relative_to(target)
        if any(part.startswith(".") or part == "__pycache__" for part in name.parts):
            continue
        if file != target:
            parts.append(f"## `{name}`")
        text = file.read_text("utf-8", errors="replace")
        fence = "```" + max(re.findall("`+", text), key=len, default="")
        parts.append(
            "This file is not text." if "\0" in text else f"{fence}{file.suffix[1:]}\n{text}\n{fence}"
        )
    return "\n\n".join(parts)


def _github_slugs() -> Callable[[str, str], str]:
    """A function that names the anchors of one page. A repeated heading gets `-1`, `-2` and so on."""
    earlier: Counter[str] = Counter()

    def slug_of(heading: str, separator: str) -> str:
        slug: str = slugify(case="lower")(heading, separator)
        repeats = earlier[slug]
        earlier[slug] += 1
        return f"{slug}-{repeats}" if repeats else slug

    return slug_of
