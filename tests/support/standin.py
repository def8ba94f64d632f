"""What the loopback stand-ins for hosted services share: each sandbox is a real, labelled container."""

import asyncio
import re
import secrets
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from subprocess import PIPE, STDOUT

from tests.support.standin_engine import NESTING, RENAMED

LABEL = "benchflow-test.standin"


async def docker(*arguments, stdin=None):
    """Run a `docker` command, and return its exit code and all of its output."""
    process = await asyncio.create_subprocess_exec(
        "docker", *arguments, stdin=PIPE, stdout=PIPE, stderr=STDOUT
    )
    output, _ = await process.communicate(stdin or b"")
    return process.returncode, output.decode(errors="replace")


class Execution:
    """A process whose output can be read again from any point."""

    def __init__(self, process):
        self.process = process
        self.frames = []
        self.code = None
        self.written = 0
        self._changed = asyncio.Condition()
        self._task = asyncio.create_task(self._run())

    async def _run(self):
        await asyncio.gather(self._read(1, self.process.stdout), self._read(2, self.process.stderr))
        self.code = await self.process.wait()
        await self._announce()

    async def _read(self, number, pipe):
        while data := await pipe.read(1 << 18):
            self.frames.append((number, data))
            await self._announce()

    async def _announce(self):
        async with self._changed:
            self._changed.notify_all()

    async def follow(self, index=0):
        """Each frame from `index` on, as the next index, the stream's number and the data."""
        while index < len(self.frames) or self.code is None:
            async with self._changed:
                await self._changed.wait_for(lambda at=index: at < len(self.frames) or self.code is not None)
            if index < len(self.frames):
                index += 1
                yield index, *self.frames[index - 1]

    async def wait(self):
        await asyncio.shield(self._task)
        return self.code

    async def write(self, data, eof):
        self.written += len(data)
        with suppress(ConnectionError):
            self.process.stdin.write(data)
            await self.process.stdin.drain()
        if eof:
            self.process.stdin.close()


@dataclass
class Machine:
    """A sandbox that a stand-in has made, and what was asked of it."""

    id: str
    labels: dict
    #: What the SDK asked for, in words that are the same for every service.
    asked: dict
    #: Each policy in turn: "public", or the tuple of what may be reached.
    networks: list = field(default_factory=list)
    executions: dict = field(default_factory=dict)
    alive: bool = True


class StandIn:
    """A service on a thread of its own. It applies memory limits and lifetimes, and shuts the network.

    It does not filter by host: under an allowlist, nothing is in reach.
    """

    def __init__(self):
        self.session = secrets.token_hex(4)
        self.machines = {}
        self.images = {}
        self.calls = Counter()
        #: For each operation, what goes wrong with its next calls.
        self.faults = defaultdict(list)
        #: While a test keeps this clear, a new machine is recorded, but its request gets no further.
        self.may_boot = threading.Event()
        self.may_boot.set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.call(self.serve())
        return self

    def __exit__(self, *_):
        self.call(self._clear())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def call(self, work):
        """Run a coroutine on the stand-in's thread, and return its result."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(300)

    def fault(self, operation):
        """Count a call of `operation`, and return the fault that it is to have, if any."""
        self.calls[operation] += 1
        return self.faults[operation].pop(0) if self.faults[operation] else None

    def living(self, **labels):
        """The machines that are alive and have these labels."""
        return [
            each for each in self.machines.values() if each.alive and labels.items() <= each.labels.items()
        ]

    def tag(self, image):
        return f"benchflow-test/standin-{self.session}:{image}"

    async def build(self, image, dockerfile, *arguments, stdin=None):
        """Build an image, and return the error or None, and the log. Nothing is ever pulled."""
        self.calls["build"] += 1
        stages = re.findall(r"(?im)^FROM .* AS (\S+)", dockerfile)
        for base in set(re.findall(r"(?im)^FROM (\S+)", dockerfile)) - {*stages, "scratch"}:
            if (await docker("image", "inspect", base))[0]:
                return f"{base} was not found", ""
        code, log = await docker(
            "build", "--force-rm", "--network=none", "-t", self.tag(image), *arguments, stdin=stdin
        )
        return ("a step failed" if code else None), log

    async def boot(self, id, image, labels, env, network, command=(), engine=False, **asked):
        """Start a machine. With `engine`, it gets what it needs to run a Docker engine."""
        machine = self.machines[id] = Machine(id, labels, asked, [network])
        await asyncio.to_thread(self.may_boot.wait)
        options = [f"--name=standin-{id}", f"--label={LABEL}={self.session}", "--pull=never"]
        options += [f"--env={name}={value}" for name, value in env.items()]
        if engine:
            options += NESTING
        if asked["memory_mb"]:
            options += [f"--memory={asked['memory_mb']}m", f"--memory-swap={asked['memory_mb']}m"]
        code, output = await docker("run", "-d", *options, self.tag(image), *command)
        assert not code, output
        await self._connect(machine, "public", network)
        self._loop.call_later(asked["lifetime"], lambda: self._loop.create_task(self.end(machine)))
        return machine

    async def capture(self, machine, image):
        self.images[image] = made = asyncio.get_running_loop().create_future()
        damage = ["/usr/bin/dockerd"] if self.fault("disk") == "damaged" else []
        await docker("exec", f"standin-{machine.id}", "rm", "-rf", RENAMED, *damage)
        code, output = await docker("commit", f"standin-{machine.id}", self.tag(image))
        made.set_result((output if code else None, ""))

    async def set_network(self, machine, network):
        await self._connect(machine, machine.networks[-1], network)
        machine.networks.append(network)

    async def _connect(self, machine, old, new):
        if (old == "public") != (new == "public"):
            await docker(
                "network", "disconnect" if old == "public" else "connect", "bridge", f"standin-{machine.id}"
            )

    async def execute(self, machine, name, argv, user=None):
        place = ["-i", *([f"--user={user}"] if user else []), f"standin-{machine.id}"]
        process = await asyncio.create_subprocess_exec(
            "docker", "exec", *place, *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=1 << 18
        )
        machine.executions[name] = Execution(process)
        return machine.executions[name]

    async def end(self, machine):
        if machine.alive:
            await asyncio.shield(docker("rm", "-f", f"standin-{machine.id}"))
            machine.alive = False
            for execution in machine.executions.values():
                execution.process.stdin.close()
                await execution.wait()

    async def _clear(self):
        await asyncio.gather(*map(self.end, self.machines.values()))
        await self.close()
        if self.images:
            await docker("rmi", *map(self.tag, reversed(self.images)))
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
