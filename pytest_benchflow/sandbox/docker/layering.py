"""Fitting a compose project to one sandbox: nothing shared with other rollouts, nor with the host's disk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core.errors import TaskError, UnsupportedError
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.sandbox.docker.composefile import KEEP_ALIVE, LOG_FOLDERS, MAIN, is_inside
from pytest_benchflow.sandbox.docker.container import limits
from pytest_benchflow.sandbox.docker.container_group import SHIM, ContainerGroup
from pytest_benchflow.sandbox.docker.corporate import proxy_env
from pytest_benchflow.sandbox.docker.engine import Json
from pytest_benchflow.sandbox.docker.gate import is_gated

#: Published ports would clash between rollouts, and nothing on the host needs them.
_DROPPED = ("ports", "build", "env_file", "label_file", "develop", "logging", "profiles")
_LIMITS = {"cpus": "cpus", "memory": "mem_limit", "pids": "pids_limit"}


@dataclass
class Layout:
    """What must be made for a fitted project."""

    #: What the project says of each network, by the name that it is to have.
    networks: dict[str, Json] = field(default_factory=dict)
    #: The volumes that stand in for the task's folders, and the folder to copy into each.
    folders: dict[str, Path | None] = field(default_factory=dict)
    #: Single files, as the service, the source and the target.
    files: list[tuple[str, Path, str]] = field(default_factory=list)
    #: Whether the shim is the first process of `main`, as in a sandbox of one container.
    shim_first: bool = False


class Fitting:
    """Changes `project` in place."""

    def __init__(self, site: ContainerGroup, project: Json, file: Path) -> None:
        self.layout = Layout()
        self._site = site
        self._project = project
        self._file = file
        self._services: dict[str, Json] = project["services"]
        self._gated = is_gated(site.spec)
        self._offline = site.spec.network.mode == "no-network" and not self._gated

    def fit(self, shim: Json, mounts: Sequence[Json], env: Mapping[str, str]) -> Layout:
        self._project["name"] = f"benchflow-{self._site.id}"
        for key, volume in self._project.setdefault("volumes", {}).items():
            if not volume.get("external"):
                volume.update(name=self._named(key), labels=self._site.labels)
        self._share_logs()
        if "no_proxy" in env:
            env = {**env, **proxy_env(self._host_names())}
        for name, service in self._services.items():
            self._connect(name, service)
            self._limit(service)
            self._replace_binds(name, service)
            self._attach(
                service, [shim, *mounts] if name == MAIN else [shim, *mounts[len(self._site.spec.mounts) :]]
            )
            for key in _DROPPED:
                service.pop(key, None)
            own = {key: value for key, value in service.get("environment", {}).items() if value is not None}
            service["environment"] = {**env, **own}
            service["labels"] = {**service.get("labels", {}), **self._site.labels}
            service["pull_policy"] = "never"
            service["logging"] = {"driver": "json-file", "options": {"max-size": "4m"}}
        for key, network in self._project.get("networks", {}).items():
            if network.get("external"):
                self._refuse_unless_public(f"network {key} is external")
            else:
                self.layout.networks[self._named(key)] = network
                self._project["networks"][key] = {"name": self._named(key), "external": True}
        self._fit_main(self._services[MAIN])
        return self.layout

    def _named(self, key: str) -> str:
        return f"{self._project['name']}_{key}"

    def _host_names(self) -> Iterator[str]:
        for name, service in self._services.items():
            yield from filter(None, (name, service.get("hostname"), service.get("container_name")))
            for joined in service.get("networks", {}).values():
                yield from (joined or {}).get("aliases", ())

    def _refuse_unless_public(self, reason: str) -> None:
        if self._gated or self._offline:
            raise UnsupportedError(
                f"{self._file}: {reason}, so its network cannot be limited. Remove that key."
            )

    def _connect(self, name: str, service: Json) -> None:
        mode = service.get("network_mode")
        if mode in ("bridge", "default") and self._offline:
            service["network_mode"] = "none"
        elif mode and mode not in ("bridge", "default", "none") and not mode.startswith("service:"):
            self._refuse_unless_public(f"service {name} has network_mode: {mode}")
        if fixed := service.pop("container_name", None):
            for key, joined in service.get("networks", {}).items():
                service["networks"][key] = {
                    **(joined or {}),
                    "aliases": [*(joined or {}).get("aliases", ()), fixed],
                }
        if self._site.options.dns and service.get("networks"):
            service.setdefault("dns", [str(self._site.options.dns)])
        if self._gated:
            service["cap_drop"] = sorted({*service.get("cap_drop", ()), "NET_RAW"})
        # A restart would begin a new network namespace with no firewall, or a new `main` with no agent.
        if self._gated or name == MAIN:
            service["restart"] = "no"
            service.get("deploy", {}).pop("restart_policy", None)

    def _limit(self, service: Json) -> None:
        for key, value in service.get("deploy", {}).get("resources", {}).pop("limits", {}).items():
            if key in _LIMITS and float(value):
                service[_LIMITS[key]] = value
        if float(service.get("cpus", 0)):
            service["cpus"] = self._site.cpus(float(service["cpus"]))
        if pids := limits(self._site).get("PidsLimit"):
            service.setdefault("pids_limit", pids)

    def _share_logs(self) -> None:
        """A log folder that a sidecar mounts becomes a volume, which `main` has at the usual place."""
        used = {v.get("source") for n, s in self._services.items() if n != MAIN for v in s.get("volumes", ())}
        main = self._services[MAIN]
        main["volumes"] = [each for each in main.get("volumes", ()) if each.get("source") not in LOG_FOLDERS]
        main["volumes"] += [
            {"type": "bind", "source": s, "target": t} for s, t in LOG_FOLDERS.items() if s in used
        ]

    def _replace_binds(self, name: str, service: Json) -> None:
        """The task's own files are copied in, so the engine may be remote and no rollout changes the task."""
        for kind, home in (("secrets", "/run/secrets"), ("configs", "/")):
            for use in [*service.get(kind, ())]:
                if file := self._project[kind][use["source"]].get("file"):
                    service[kind].remove(use)
                    self.layout.files.append(
                        (name, Path(file), str(Path(home, use.get("target") or use["source"])))
                    )
        kept = []
        for mount in service.get("volumes", ()):
            source = mount.get("source", "")
            if mount["type"] != "bind" or not (source in LOG_FOLDERS or is_inside(source, self._file.parent)):
                kept.append(mount)
            elif Path(source).is_file():
                if service.get("read_only"):
                    raise TaskError(
                        f"{self._file}: read-only service {name} binds one file. Bind its folder."
                    )
                self.layout.files.append((name, Path(source), mount["target"]))
            else:
                volume = self._named(f"bind-{short_hash(source)}")
                self.layout.folders[volume] = Path(source) if Path(source).is_dir() else None
                kept.append(self._volume(volume, mount["target"], mount.get("read_only", False)))
        service["volumes"] = kept

    def _attach(self, service: Json, mounts: Sequence[Json]) -> None:
        service["volumes"] += [self._volume(each["Source"], each["Target"], True) for each in mounts]

    def _volume(self, name: str, target: str, read_only: bool) -> Json:
        self._project["volumes"][name] = {"name": name, "external": True}
        return {
            "type": "volume",
            "source": name,
            "target": target,
            "read_only": read_only,
            "volume": {"nocopy": True},
        }

    def _fit_main(self, main: Json) -> None:
        host = limits(self._site)
        if "NanoCpus" in host:
            main["cpus"] = host["NanoCpus"] / 1e9
        if "Memory" in host:
            main["mem_limit"] = host["Memory"]
        if "StorageOpt" in host:
            main["storage_opt"] = host["StorageOpt"]
        if gpus := self._site.spec.gpus:
            reserved = (
                main.setdefault("deploy", {}).setdefault("resources", {}).setdefault("reservations", {})
            )
            reserved["devices"] = [{"count": gpus, "capabilities": ["gpu"]}]
        main.setdefault("ipc", "shareable")
        main["environment"] |= self._site.spec.env
        # Compose waits on `main` before we can attach to it, so a `main` that serves others must start alone.
        awaited = any(MAIN in each.get("depends_on", ()) for each in self._services.values())
        own_start = main.get("command") != KEEP_ALIVE or main.get("entrypoint") is not None or "pid" in main
        self.layout.shim_first = not (awaited or own_start or "healthcheck" in main)
        if self.layout.shim_first:
            main.update(
                entrypoint=[SHIM], command=["serve"], user="0:0", stdin_open=True, tty=False, init=False
            )
            main.update(healthcheck={"disable": True}, logging={"driver": "none"})
