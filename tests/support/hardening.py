"""A `TamperGuard` over a sandbox, for tests of what it finds suspect."""

from contextlib import asynccontextmanager

from pytest_benchflow.rewards.hardening.guard import TamperGuard
from pytest_benchflow.rewards.hardening.hints import TaskHints
from pytest_benchflow.rewards.hardening.survey import VerifierEnv
from pytest_benchflow.rewards.verifier.script import VerifierFiles
from pytest_benchflow.rewards.workspace.baseline import OriginalFiles, Workspace
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.model import HARDENING_FEATURES
from tests.support.engines import provider_with, running
from tests.support.images import PYTHON_IMAGE
from tests.support.local import build, local_provider, opened
from tests.support.tasks import write_task

# What pip, uv and their like leave behind: files, and a record of their hashes.
INSTALLER = """
import base64, hashlib, json, os, sys, site

def install(name, files, direct=None, version="1.0"):
    home, info = site.getsitepackages()[0], f"{name}-{version}.dist-info"
    files = {key.replace("INFO", info): text for key, text in files.items()}
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n"
    if direct:
        files[f"{info}/direct_url.json"] = json.dumps({"url": "file:///app", "dir_info": direct})
    rows = []
    for path, text in files.items():
        target = os.path.join(os.path.realpath(home), path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        open(target, "w").write(text)
        os.chmod(target, 0o755)
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        rows.append(f"{path},sha256={digest},{len(text)}\\n")
    open(f"{home}/{info}/RECORD", "w").writelines(rows)

def plugin(name, source, **how):
    install(name, {f"{name}.py": source, "INFO/entry_points.txt": f"[pytest11]\\n{name} = {name}\\n"}, **how)
"""


def installing(*statements):
    """A shell command that runs these calls of `install` and `plugin`."""
    return "\n".join(["python3 - <<'PYTHON'", INSTALLER, *statements, "PYTHON\n"])


class Watch:
    """A sandbox whose baseline has been taken."""

    def __init__(self, provider, sandbox, task_folder):
        task = load_task(task_folder)
        self.sandbox, self.findings = sandbox, []
        self.files = VerifierFiles.read(task, task.resolved_steps[0])
        scripts = b"\n".join(self.files.scripts.values()).decode()
        hints = TaskHints(self.files.step.instruction, scripts, self.files.imports)
        self.env = VerifierEnv(hints, sandbox.env, "/root", "/app")
        self.workspace = Workspace(sandbox, "/app", OriginalFiles(provider, sandbox))
        self.guard = None

    async def take_baseline(self):
        await self.workspace.take_baseline()
        self.guard = self.guard or TamperGuard(
            self.workspace, await self.sandbox.clock_ns(), self.findings.append
        )
        await self.guard.take_baseline(self.env, self.files)

    async def run(self, script):
        done = await self.sandbox.exec(f"set -e\n{script}")
        assert done.exit_code == 0, done
        return done.stdout.strip()

    async def write(self, files):
        for path, content in files.items():
            await self.sandbox.write_file(path, content)

    async def suspects(self, script="", defences=HARDENING_FEATURES):
        """The suspects after a script, by subject, which is relative to /app where it can be."""
        await self.run(script)
        _, found = await self.guard.harden(self.env, self.files, await self.workspace.scan(), defences, ())
        return {each.subject.removeprefix("/app/"): each for each in found}


@asynccontextmanager
async def watching(tmp_path, workspace=None, *, set_up="", image=PYTHON_IMAGE, **task):
    """A `Watch` over `workspace` in /app. With `image=None` the sandbox is local, and has the host's git."""
    folder = write_task(tmp_path / "task", **{"test": "python3 -m pytest /tests", **task})
    if image:
        provider = provider_with()
        started = running(provider, image, workdir="/app")
    else:
        provider = await local_provider()
        started = opened(await build(tmp_path / "image"), workdir="/app")
    async with started as sandbox:
        watch = Watch(provider, sandbox, folder)
        try:
            await watch.write(workspace or {})
            await watch.run(set_up)
            await watch.take_baseline()
            yield watch
        finally:
            await watch.workspace.originals.close()


def verdicts(suspects):
    """Each suspect's defence, with a question mark where it may be the solution."""
    return {name: each.defence + "?" * each.may_be_solution for name, each in suspects.items()}
