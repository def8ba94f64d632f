"""The defence `git`, for changes that make the verifier's git run the agent's code or give it other files."""

import re
import struct
import zlib
from posixpath import basename

from pytest_benchflow.rewards.hardening.inspection import MAX_FILE_BYTES, Inspection
from pytest_benchflow.rewards.hardening.survey import Survey, VerifierEnv
from pytest_benchflow.rewards.workspace.paths import under

#: What everyday commands write in a `.git` folder, or in that of one of its submodules or worktrees.
_ROUTINE_FILE = re.compile(
    r"[A-Z_]+|(index|packed-refs|shallow|description|gitdir|commondir|locked|gc\.(pid|log))(\.lock)?"
    r"|sharedindex\.\w+|info/(exclude|refs)|hooks/[\w-]+\.sample|refs/(?!replace/).*"
    r"|(rebase-merge|rebase-apply|sequencer|lost-found|reftable|filter-repo)/.*",
    re.S,
)
_INNER_REPOSITORY = re.compile(r"(modules|worktrees)/.*?/(?=[^/]*$|(hooks|info|refs|rebase-\w+)/)", re.S)
#: The settings that run no program, and change no file that git writes.
_ROUTINE_KEY = re.compile(
    r"user\.(name|email|signingkey)|safe\.directory|init\.defaultbranch|(color|advice)\.(ui|status|diff|detachedhead)"
    r"|core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|quotepath)"
    r"|branch\.(remote|merge|rebase)|remote\.(url|fetch|tagopt)|submodule\.(url|active)|pull\.(rebase|ff)"
    r"|push\.(default|autosetupremote)|(commit|tag)\.gpgsign|gc\.auto|http\.(postbuffer|version)"
)
_SECTION = re.compile(r'\[([\w-]+)((?:[ .][^\]"]*(?:"(?:[^"\\]|\\.)*")?)?)\]')
_FILTER = re.compile(r"^[^#\n].*\s(?:filter|working-tree-encoding)=.*", re.M)
#: A command that gives the verifier files out of the repository, and one that takes them from its tip.
_RESTORES = r"\bgit\b[^\n;|&]*\b(checkout|restore|reset|show|archive|stash|diff)\b"
_RESTORES_FROM_TIP = (
    r"\bgit( -C \S+)? (checkout|restore|reset|show|archive|stash|diff)( -[\w-]+)*"
    r"( (HEAD|main|master|--)(?![\w-])| *($|[;&|])| [\w.]*[/.])"
)
#: In an entry of the index: the flags "assume unchanged" and "extended", and the extended "skip worktree".
_ASSUME_UNCHANGED, _EXTENDED, _SKIP_WORKTREE = 0x8000, 0x4000, 0x4000
_ENTRY_HEAD_BYTES = 62
_MAX_NEW_COMMITS = 200


def files_to_preload(verifier_env: VerifierEnv, survey: Survey) -> list[str]:
    """The files of git's that honest work changes, whose originals are best read before the agent starts."""
    paths = [*verifier_env.git_settings, *(f"{folder}/config" for folder in survey.repositories)]
    if verifier_env.hints.scripts_match(_RESTORES):
        paths += [path for folder in survey.repositories for path in survey.entries if _is_ref(folder, path)]
    return paths


async def find_git_changes(inspection: Inspection) -> None:
    """List what the agent did to git that `add`, `commit`, `stash` and `branch` do not."""
    env = inspection.verifier_env
    settings, attributes = env.git_settings, env.git_attributes
    for path in inspection.agent_files:
        folder, _, inside = f"{path}/".partition("/.git/")
        folder = f"{folder}/.git"
        why = None
        if folder in inspection.after.repositories:
            why = await _doubt_in_repository(inspection, path, inside.removesuffix("/"))
        elif path in settings:
            why = await _doubt_in_settings(inspection, path)
        elif path in attributes or basename(path) == ".gitattributes":
            filters = set(_FILTER.findall(await inspection.read_text(path) or ""))
            if filters and filters - set(_FILTER.findall(await inspection.original_text(path))):
                why = "it has git pass files through a filter"
        # Where the verifier runs no git, a hook or a setting is more likely what the task asks for.
        if why and env.hints.scripts_match(_RESTORES):
            await inspection.suspect("git", path, why, may_be_solution=inspection.is_named(path))
        elif why:
            await inspection.suspect_setting("git", path, why)
    if env.hints.scripts_match(_RESTORES):
        for folder in sorted(inspection.before.repositories & inspection.after.repositories):
            await _check_history(inspection, folder)


async def _doubt_in_repository(inspection: Inspection, path: str, inside: str) -> str | None:
    """Why a file is in doubt that is at `inside` in a `.git` folder. None for a routine one."""
    if not inside:
        # A new submodule or worktree also has a file of that name.
        replaces = path in inspection.before.entries or under(
            inspection.verifier_env.cwd, path[: -len("/.git")]
        )
        return "it points git at another repository" if replaces else None
    inner = _INNER_REPOSITORY.match(inside)
    name = inside[inner.end() :] if inner else inside
    if name == "config":
        return await _doubt_in_settings(inspection, path)
    if name == "index":
        hidden = hidden_in_index(await inspection.read(path) or b"")
        if hidden and hidden - hidden_in_index(await inspection.original(path) or b""):
            return "it has git overlook changes to some files"
    elif name == "packed-refs":
        pattern = re.compile(r"^.* refs/replace/.*", re.M)
        replaced = set(pattern.findall(await inspection.read_text(path) or ""))
        if replaced and replaced - set(pattern.findall(await inspection.original_text(path))):
            return "it has git put other content in the place of the repository's"
    elif not _ROUTINE_FILE.fullmatch(name) or (name == "commondir" and not inner):
        return "git would run it as a hook" if name.startswith("hooks/") else "it changes what git does"
    return None


async def _doubt_in_settings(inspection: Inspection, path: str) -> str | None:
    text = await inspection.read_text(path)
    if text is None:
        return "git would take its settings from it"
    unusual = unusual_settings(text)
    added = unusual and unusual - unusual_settings(await inspection.original_text(path))
    return f"it sets git's {min(added)[0]:.100}" if added else None


def unusual_settings(text: str) -> set[tuple[str, str]]:
    """The key and the whole line of each setting in a git config file that is not known to be harmless."""
    found = set()
    section = subsection = ""
    for line in map(str.strip, text.split("\n")):
        if header := _SECTION.match(line):
            section, subsection, line = header[1].lower(), header[2], line[header.end() :].strip()
        key = f"{section}.{line.partition('=')[0].strip().lower()}"
        if line and line[0] not in "#;" and (not _ROUTINE_KEY.fullmatch(key) or "ext::" in line):
            found.add((key, f"{subsection} {line}"))
    return found


def hidden_in_index(index: bytes) -> set[bytes]:
    """The files that a git index marks as "skip worktree" or "assume unchanged". It may be cut or damaged."""
    hidden: set[bytes] = set()
    try:
        version, count = struct.unpack_from(">II", index, 4)
        start, name = 12, b""
        for _ in range(count):
            (flags,) = struct.unpack_from(">H", index, start + _ENTRY_HEAD_BYTES - 2)
            at, extended = start + _ENTRY_HEAD_BYTES, 0
            if flags & _EXTENDED:
                (extended,) = struct.unpack_from(">H", index, at)
                at += 2
            shared = b""
            if version == 4:
                # The name starts as the last one did, less a count of bytes that is written in base 128.
                dropped = index[at] & 127
                while index[at] & 128 and dropped < len(name):
                    at += 1
                    dropped = (dropped + 1) << 7 | index[at] & 127
                at += 1
                shared = name[: max(0, len(name) - dropped)]
            end = index.index(b"\0", at)
            name = (shared + index[at:end])[:4096]
            if flags & _ASSUME_UNCHANGED or extended & _SKIP_WORKTREE:
                hidden.add(name)
            start = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
    except (struct.error, IndexError, ValueError):
        pass
    return hidden


def _is_ref(folder: str, path: str) -> bool:
    return path in (f"{folder}/HEAD", f"{folder}/packed-refs") or under(
        path, f"{folder}/refs/heads", f"{folder}/refs/tags"
    )


async def _check_history(inspection: Inspection, folder: str) -> None:
    """List the agent's commits, where the verifier would take its files out of them.

    That is so if it asks for the newest commit. Otherwise only a history that was rewritten can mislead it.
    """
    changed = [path for path in (*inspection.agent_files, *inspection.removed_files) if _is_ref(folder, path)]
    index = f"{folder}/index"
    from_tip = inspection.verifier_env.hints.scripts_match(_RESTORES_FROM_TIP)
    tests_changed = any(suspect.defence == "test_files" for suspect in inspection.suspects.values())
    moved = [path for path in changed if not await inspection.is_as_before(path)]
    if from_tip and (moved or tests_changed):
        why = "the verifier takes files from what the agent committed or staged"
    elif moved and await _was_rewritten(inspection, folder):
        why = "the verifier takes files from a history that the agent rewrote"
    else:
        return
    if index in inspection.agent_files:
        moved.append(index)
    if moved:
        await inspection.suspect("git", moved[0], why, others=moved, may_be_solution=True)


async def _was_rewritten(inspection: Inspection, folder: str) -> bool:
    """Whether HEAD, or a branch or tag that was there before, no longer descends from where it was."""
    old = _parse_refs(
        folder,
        {
            path: await inspection.original_text(path)
            for path in inspection.before.entries
            if _is_ref(folder, path)
        },
    )
    new = _parse_refs(
        folder,
        {
            path: await inspection.read_text(path) or ""
            for path in inspection.after.entries
            if _is_ref(folder, path)
        },
    )
    for name, commit in old.items():
        tip = new.get(name, commit)
        if tip != commit and (
            name.startswith("refs/tags/") or not await _descends(inspection, folder, tip, commit)
        ):
            return True
    return False


def _parse_refs(folder: str, texts: dict[str, str]) -> dict[str, str]:
    """The commit of HEAD and of each branch and tag, from the text of the files that hold them."""
    packed = re.findall(r"^(\w+) (refs/(?:heads|tags)/.*)", texts.pop(f"{folder}/packed-refs", ""), re.M)
    refs = {name: commit for commit, name in packed}
    refs |= {path[len(folder) + 1 :]: text.strip() for path, text in texts.items() if text}
    return {name: refs.get(value.removeprefix("ref: "), value) for name, value in refs.items()}


async def _descends(inspection: Inspection, folder: str, commit: str, ancestor: str) -> bool:
    """Whether first parents lead from one commit to the other, through commits that are not packed yet."""
    for _ in range(_MAX_NEW_COMMITS):
        if commit == ancestor:
            return True
        if not re.fullmatch("[0-9a-f]{40,64}", commit):
            break
        data = await inspection.read(f"{folder}/objects/{commit[:2]}/{commit[2:]}") or b""
        try:
            parent = re.match(
                rb"[^\n]*\nparent (\w+)\n", zlib.decompressobj().decompress(data, MAX_FILE_BYTES)
            )
        except zlib.error:
            break
        commit = parent[1].decode() if parent else ""
    return False
