"""Removing secrets and home paths from a trace's text, by matching what they look like."""

import re
from pathlib import PurePosixPath

from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.redact import MARK, Redactor
from pytest_benchflow.sources.traces.files import WORKDIR

_PRIVATE_FILE = re.compile(
    r"\.env(\..+)?|.+\.(env|pem|key|p12|pfx)|id_(rsa|dsa|ecdsa|ed25519)|credentials(\.json)?"
    r"|\.(netrc|npmrc|pypirc|pgpass|git-credentials)"
)
_PRIVATE_FOLDERS = {".git", ".ssh", ".aws", ".gnupg", ".kube", ".claude", ".codex"}
_SECRET_NAME = (
    r"(?i:secret|passw(?:or)?d|passphrase|token|credentials?|(?:api|access|private|auth)[_-]?key)\w{0,20}"
)
#: Each match is replaced by its first group, followed by the mark of redaction.
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        r"()-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?s:.*?)(?:-----END [A-Z ]{1,50}-----|\Z)",
        r"()(?<![A-Za-z0-9])(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_"
        r"|pypi-|AIza|gsk_|xai-)(?=[\w-]{0,60}[A-Z0-9])[\w-]{20,}",
        r"()\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
        r"()(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",
        r"(://[^/\s:@]{0,100}:)[^/\s]{1,200}(?=@)",
        r"(hooks\.slack\.com/services/)[\w/]+",
        r"(\b(?:Bearer|Basic) )(?=[\w.+/=~-]{0,60}\d)[\w.+/=~-]{12,}",
        rf"""({_SECRET_NAME}["']?\]? {{0,4}}[:=] {{0,4}}["'])(?![$<{{])[^\s"']{{6,}}(?=["'])""",
        # A phrase, unless it is a label such as "Enter your password".
        r"""(?i)((?:passw(?:or)?d|passphrase|secret)["']?\]? {0,4}[:=] {0,4}(["']))"""
        r"(?![^\n\"']{0,200}(?:passw|passphrase|secret))\w(?:(?!\2).){5,200}(?=\2)",
        rf"({_SECRET_NAME}(?: {{0,4}}[:=] {{0,4}}| is | ))"
        r"(?=[\w+/!@#%-]{0,60}\d)(?!\d+\b)[\w+/=!@#%-]{8,}+(?![(\[])",
        r"((?:SECRET|PASSWORD|PASSWD|TOKEN|_KEY)=)[\w+/=!@#%-]{6,}+(?![(\[.])",
    )
]
_HOME = re.compile(
    r"(?:(?<![\w.~-])(?:/mnt/[a-z]|/var)?/(?:home|Users)/|\b[A-Za-z]:[\\/]{1,2}Users[\\/]{1,2})"
    r"(?![\w-]+\.(?:html?|php|css|[jt]sx?|png|svg)\b)\w[\w.@-]*(?<!\.)"
)
#: Claude Code names a project's folders after its path, with dashes for slashes.
_DASHED_HOME = re.compile(r"(?<=[/\\])(?:[A-Za-z]-)?-(?:home|Users)-[\w.-]+")


def is_private(name: str) -> bool:
    """Whether a file is one that credentials are kept in."""
    path = PurePosixPath(name)
    return bool(_PRIVATE_FILE.fullmatch(path.name) or _PRIVATE_FOLDERS.intersection(path.parts))


class Scrubber:
    """A callable that removes secrets and home paths from text.

    It also removes the values of this machine's secret variables, and replaces the trace's working folder
    `root` with the task's.
    """

    def __init__(self, root: str) -> None:
        self._host_secrets = Redactor()
        self._host_secrets.add_env(host_env())
        # A root such as `/C:/work` came from Windows, and the text has it as `C:\work`.
        windows = root[1:].replace("/", "\\") if root[2:3] == ":" else root
        self._root = re.compile(rf"(?<![\w.~-])(?:{re.escape(root)}|{re.escape(windows)})(?![\w-]|\.\w)")

    def __call__(self, text: str) -> str:
        text = self._host_secrets.text(text)
        for pattern in _SECRETS:
            text = pattern.sub(rf"\1{MARK}", text)
        text = self._root.sub(WORKDIR, text)
        text = _HOME.sub("~", text)
        return _DASHED_HOME.sub("-app", text)
