"""Deliverables as text, for a judge. They are the agent's, so no file's content is a fault of ours."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import decode

MAX_FILE_BYTES = 64 * 2**20
MAX_UNPACKED_BYTES = 256 * 2**20
MAX_FILES = 200
#: For all the files of one question, which is about 150,000 tokens.
MAX_CHARACTERS = 600_000
#: Folders that hold tools' files rather than an agent's work.
NOT_DELIVERABLES = (".git", ".venv", "node_modules", "__pycache__")


def _pdf(path: Path) -> Iterator[str]:
    from pypdf import PdfReader

    return (page.extract_text() for page in PdfReader(path).pages)


def _rows(table: Any) -> Iterator[str]:
    return ("\t".join(cell.text for cell in row.cells) for row in table.rows)


def _word(path: Path) -> Iterator[str]:
    from docx import Document
    from docx.table import Table

    for block in Document(str(path)).iter_inner_content():
        yield from _rows(block) if isinstance(block, Table) else [block.text]


def _excel(path: Path) -> Iterator[str]:
    """A formula shows with its saved value, which files that programs write often lack."""
    from openpyxl import load_workbook

    with path.open("rb") as first, path.open("rb") as second:
        books = load_workbook(first, read_only=True), load_workbook(second, read_only=True, data_only=True)
        for formulas, values in zip(*(book.worksheets for book in books), strict=True):
            yield f"[Sheet {formulas.title}]"
            for cells, results in zip(formulas.values, values.values, strict=True):
                shown = [
                    cell if result in (cell, None) else f"{result} ({cell})"
                    for cell, result in zip(cells, results, strict=True)
                ]
                yield "\t".join("" if cell is None else str(cell) for cell in shown).rstrip()


def _shapes(shapes: Any) -> Iterator[str]:
    for shape in shapes:
        if shape.has_text_frame:
            yield shape.text_frame.text
        if getattr(shape, "has_table", False):
            yield from _rows(shape.table)
        yield from _shapes(getattr(shape, "shapes", ()))


def _powerpoint(path: Path) -> Iterator[str]:
    from pptx import Presentation

    for number, slide in enumerate(Presentation(str(path)).slides, 1):
        yield f"[Slide {number}]"
        yield from _shapes(slide.shapes)
        if slide.has_notes_slide and slide.notes_slide.notes_text_frame:
            yield f"[Notes] {slide.notes_slide.notes_text_frame.text}"


_READERS: dict[str, tuple[str, Callable[[Path], Iterator[str]]]] = {
    ".pdf": ("pypdf", _pdf),
    ".docx": ("docx", _word),
    ".xlsx": ("openpyxl", _excel),
    ".xlsm": ("openpyxl", _excel),
    ".pptx": ("pptx", _powerpoint),
}


def require_readers(names: Sequence[str]) -> None:
    for name in names:
        reader = _READERS.get(Path(name).suffix.lower())
        if reader and not find_spec(reader[0]):
            raise ConfigError(f"The judge cannot read {name}. Run: pip install 'pytest-benchflow[documents]'")


def read_document(path: Path) -> str:
    """The file's text, or in brackets why it has none."""
    require_readers([path.name])
    if path.stat().st_size > MAX_FILE_BYTES:
        return "[This file is too large to read.]"
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        text = decode(path.read_bytes(), "replace")
        return "[This is a binary file.]" if "\0" in text[:8192] else text
    parts, size = [], 0
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                    return "[This file is too large to read.]"
        for part in reader[1](path):
            parts.append(part)
            size += len(part) + 1
            if size > MAX_CHARACTERS:
                break
    except ImportError as error:
        raise ConfigError(
            f"The judge cannot read {path.name} ({error}). Reinstall 'pytest-benchflow[documents]'."
        ) from None
    except Exception:  # Each library has its own errors for a damaged file.
        return f"[This is not a valid {path.suffix} file.]"
    return "\n".join(parts)


def read_deliverables(root: Path, patterns: Sequence[str]) -> tuple[dict[str, str], bool]:
    """The texts of the files that match, or of all, by relative path; and whether any had to be cut."""
    files = _matching(root, patterns)
    texts = {file.relative_to(root).as_posix(): read_document(file) for file in islice(files, MAX_FILES)}
    cut, room = len(files) > MAX_FILES, MAX_CHARACTERS
    # Short files stay whole, and the long ones share what is left.
    for left, name in zip(
        range(len(texts), 0, -1), sorted(texts, key=lambda name: len(texts[name])), strict=True
    ):
        share = room // left
        room -= min(share, len(texts[name]))
        if len(texts[name]) > share:
            texts[name], cut = f"{texts[name][:share]}\n[The rest was cut for length.]", True
    return texts, cut


def _matching(root: Path, patterns: Sequence[str]) -> list[Path]:
    inside = root.resolve()
    return [
        file
        for file in sorted(root.rglob("*"))
        if file.is_file()
        and file.resolve().is_relative_to(inside)
        and _wanted(file.relative_to(root), patterns)
    ]


def _wanted(relative: Path, patterns: Sequence[str]) -> bool:
    if patterns:
        return any(
            relative.match(pattern) or Path(pattern) in (relative, *relative.parents) for pattern in patterns
        )
    return not any(part.startswith(".") or part in NOT_DELIVERABLES for part in relative.parts)
