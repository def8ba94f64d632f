"""Daytona's API, as far as we use it, on the loopback. Its shapes come from the SDK's generated models.

Faults: "limit" (429), "full" (503), "quota", "forbidden", "lost" (done, and no answer), "cut" and "evict"
(of output), and "queued" and "doomed" (a sandbox that starts late, or never).
"""

import asyncio
import base64
import io
import json
import secrets
import tarfile

from aiohttp import web

from tests.support.standin import StandIn, docker

KEY = "dtn_standin"
WHEN = "2026-01-01T00:00:00Z"
REFUSALS = {"limit": (429, "RATE_LIMITED"), "full": (503, "NO_CAPACITY"), "quota": (429, "LIMIT_EXCEEDED")}
REFUSALS["forbidden"] = (403, "FORBIDDEN")


def error(status, code, source="DAYTONA_API"):
    return web.json_response({"message": code.lower(), "code": code, "source": source}, status=status)


def allowed(policy):
    """A network policy in the form of `Machine.networks`."""
    if not policy["block_all"]:
        return "public"
    return (*(policy.get("allow_domains") or ()), *policy.get("allow_cidrs", ()))


class DaytonaStandIn(StandIn):
    """Serves Daytona's HTTP API. The route named `x` is handled by the method `_x`."""

    async def serve(self):
        self._uploads = {}
        #: The sandbox that each idempotency key made.
        self._keys = {}
        #: The statuses that each sandbox reports before it is running.
        self._status = {}
        #: The network policies that are not applied yet.
        self._policies = {}
        app = web.Application(client_max_size=1 << 30)
        for method, path, operation in [
            ("POST", "/build-contexts", "upload"),
            ("PUT", "/blobs/{id}", "blob"),
            ("POST", "/build-contexts/{id}/complete", "complete"),
            ("POST", "/images", "image"),
            ("GET", "/images/{id}", "get_image"),
            ("GET", "/images/{id}/build-logs-url", "logs_url"),
            ("GET", "/build-logs/image/{id}", "build_logs"),
            ("POST", "/sandboxes", "create"),
            ("POST", "/sandboxes/gpu", "create"),
            ("GET", "/sandboxes/search", "search"),
            ("GET", "/sandboxes/batch-wait", "batch"),
            ("GET", "/sandboxes/{box}", "get"),
            ("DELETE", "/sandboxes/{box}", "delete"),
            ("POST", "/sandboxes/{box}/images", "capture"),
            ("GET", "/toolbox/{box}/docker/status", "engine"),
            ("PUT", "/sandboxes/{box}/labels", "labels"),
            ("*", "/sandboxes/{box}/network-policy", "network"),
            ("POST", "/toolbox/{box}/processes", "start"),
            ("GET", "/toolbox/{box}/processes", "processes"),
            ("POST", "/toolbox/{box}/processes/{id}/stdin", "stdin"),
            ("GET", "/toolbox/{box}/processes/{id}/logs", "output"),
            ("GET", "/toolbox/{box}/processes/{id}/wait", "wait"),
        ]:
            app.router.add_route(method, path, self._handler(operation))
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.credentials = {"DAYTONA_API_KEY": KEY}
        self.env = {
            "DAYTONA_V2_API_URL": self.url,
            "DAYTONA_V0_API_URL": self.url,
            "DAYTONA_OTEL_ENABLED": "0",
        }

    async def close(self):
        await self._runner.cleanup()

    def _handler(self, operation):
        async def handle(request):
            if (
                not request.path.startswith(("/blobs", "/toolbox"))
                and KEY not in request.headers["Authorization"]
            ):
                return error(401, "UNAUTHORIZED")
            if (fault := self.fault(operation)) in REFUSALS:
                return error(*REFUSALS[fault])
            machine = self.machines.get(request.match_info.get("box"))
            if "box" in request.match_info and not (machine and machine.alive):
                return error(404, "NOT_FOUND")
            answer = await getattr(self, f"_{operation}")(request, machine, fault)
            if fault == "lost":
                request.transport.abort()
            return web.json_response(answer) if isinstance(answer, dict) else answer

        return handle

    async def _upload(self, request, *_):
        body = await request.json()
        upload = self._uploads.setdefault(body["sha256"], body)
        parts = [{"part_number": 1, "bytes": body["bytes"], "url": f"{self.url}/blobs/{body['sha256']}"}]
        state = "ready" if "data" in upload else "uploading"
        return {"id": body["sha256"], "region_id": "here", "state": state, "parts": parts}

    async def _blob(self, request, *_):
        self._uploads[request.match_info["id"]]["data"] = await request.read()
        return {}

    async def _complete(self, *_):
        return {}

    async def _image(self, request, *_):
        upload = self._uploads[(await request.json())["context_upload_id"]]
        id = f"img_{upload['sha256'][:16]}"
        if id not in self.images:
            with tarfile.open(fileobj=io.BytesIO(upload["data"])) as archive:
                text = archive.extractfile(upload["dockerfile"]).read().decode()
            building = self.build(id, text, "-f", upload["dockerfile"], "-", stdin=upload["data"])
            self.images[id] = asyncio.create_task(building)
        return {"id": id, "status": "pending"}

    async def _get_image(self, request, *_):
        if not (build := self.images.get(id := request.match_info["id"])):
            return error(404, "IMAGE_NOT_FOUND")
        if "wait" in request.query:
            await asyncio.wait([build], timeout=30)
        problem = None
        status = "building"
        if build.done():
            problem, _ = build.result()
            status = "failed" if problem else "ready"
        return {
            **dict.fromkeys(("default", "deprecated", "format_outdated", "platform"), False),
            **{"id": id, "anonymous": True, "class": "linux", "origin": "dockerfile", "retention": "idle"},
            **{"region_id": "here", "region_ids": ["here"], "created_at": WHEN, "updated_at": WHEN},
            "format_version": 1,
            "status": status,
            "error": problem,
        }

    async def _logs_url(self, request, *_):
        return {"url": f"{self.url}/build-logs/image/{request.match_info['id']}"}

    async def _build_logs(self, request, *_):
        send, response = await self._events(request)
        problem, log = await asyncio.shield(self.images[request.match_info["id"]])
        if data := log.encode():
            chunk = {"start_offset": "0", "next_offset": str(len(data))}
            await send("log", {**chunk, "data_base64": base64.b64encode(data).decode()}, "id: end\n")
        await send(
            "done",
            {"status": "failed" if problem else "ready", "reason": "terminal", "output_complete": True},
        )
        return response

    async def _events(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(event, data, head=""):
            if request.transport and not request.transport.is_closing():
                await response.write(f"{head}event: {event}\ndata: {json.dumps(data)}\n\n".encode())

        return send, response

    async def _create(self, request, _, fault):
        body = await request.json()
        key = request.headers["Idempotency-Key"]
        if key not in self._keys:
            self._keys[key] = id = f"sbx_{secrets.token_hex(8)}"
            policy = body["lifecycle_policy"]
            start = (await docker("inspect", "-f", "{{.Config.Entrypoint}}", self.tag(body["image"])))[1]
            machine = await self.boot(
                *(id, body["image"], body["labels"], body.get("env") or {}, allowed(body["network_policy"])),
                engine="dockerd" in start,
                lifetime=policy["timeout_seconds"],
                idles=policy.get("idle_expiry_seconds") != -1,
                cpus=2 * body.get("cores_max", 0),
                memory_mb=body.get("memory_max_mib"),
                storage_mb=body.get("disk_max_mib"),
                gpus=[(kind.upper(), body["gpu"]) for kind in body.get("gpu_type") or ()],
            )
            if "dockerd" in start:
                await self.execute(machine, "engine", ["dockerd-entrypoint.sh", "dockerd"])
            self._status[id] = {"queued": ["queued"] * 2, "doomed": ["failed"]}.get(fault, [])
        return {**self._describe(self.machines[self._keys[key]]), "access_token": "token"}

    def _describe(self, machine):
        status = "running"
        if not machine.alive:
            status = "deleted"
        elif early := self._status.get(machine.id):
            status = early.pop(0)
        return {
            **{"id": machine.id, "name": machine.id, "class": "linux", "region_id": "here", "port_map": []},
            **{"cpu": 1, "cores_max": 1, "memory_mib": 1, "disk_mib": 1, "labels": machine.labels},
            "status": status,
            "toolbox_proxy_url": f"{self.url}/toolbox",
        }

    async def _search(self, request, *_):
        wanted = json.loads(request.query["labels"]).items()
        found = [self._describe(each) for each in self.machines.values() if wanted <= each.labels.items()]
        return {"sandboxes": found, "total": len(found), "total_relation": "eq"}

    async def _batch(self, request, *_):
        return {"sandboxes": [self._describe(self.machines[id]) for id in request.query["ids"].split(",")]}

    async def _get(self, _, machine, __):
        return self._describe(machine)

    async def _delete(self, _, machine, __):
        await self.end(machine)
        return {"id": machine.id, "status": "deleting"}

    async def _capture(self, _, machine, __):
        await self.capture(machine, id := f"img_{secrets.token_hex(8)}")
        return {"id": id, "status": "pending"}

    async def _engine(self, _, machine, __):
        if not (engine := machine.executions.get("engine")):
            return {"owner": "none", "state": "not_present"}
        silent, _ = await docker("exec", f"standin-{machine.id}", "docker", "version")
        if engine.code:
            return {"owner": "daemon", "state": "failed"}
        return {"owner": "daemon", "state": "starting" if silent else "ready"}

    async def _labels(self, request, machine, _):
        machine.labels = (await request.json())["labels"]
        return {"labels": machine.labels}

    async def _network(self, request, machine, _):
        """A change is pending until it is next asked about."""
        if request.method == "PUT":
            assert request.headers["If-Match"] == f'"{len(machine.networks)}"'
            self._policies[machine.id] = allowed(await request.json())
        elif machine.id in self._policies:
            await self.set_network(machine, self._policies.pop(machine.id))
        applied = len(machine.networks)
        desired = applied + 1 if machine.id in self._policies else applied
        state = {"applied_revision": applied, "desired_revision": desired}
        return web.json_response(state, headers={"ETag": f'"{applied}"'})

    def _process(self, name):
        fixed = {"createdAt": WHEN, "cwd": "/", "keepLogs": "on_exit_ttl", "kind": "exec", "stdin": "open"}
        return {**fixed, "id": name, "tag": name, "state": "running", "truncatedHead": False}

    async def _start(self, request, machine, _):
        body = await request.json()
        if body["name"] in machine.executions:
            return error(409, "NAME_CONFLICT", "DAYTONA_DAEMON")
        await self.execute(machine, body["name"], body["argv"], body.get("user"))
        return self._process(body["name"])

    async def _processes(self, _, machine, __):
        return {"items": [self._process(name) for name in machine.executions]}

    async def _stdin(self, request, machine, _):
        body = await request.json()
        await machine.executions[request.match_info["id"]].write(base64.b64decode(body["data"]), body["eof"])
        return web.Response(status=204)

    async def _output(self, request, machine, _):
        send, response = await self._events(request)
        execution = machine.executions[request.match_info["id"]]
        async for index, number, data in execution.follow(int(request.query.get("cursor", 0))):
            if not request.transport or request.transport.is_closing():
                return response
            if (fault := self.fault("chunk")) == "cut":
                request.transport.abort()
                return response
            if fault == "evict":
                await send(
                    "warning", {"cursor": str(index), "message": "", "firstAvailableCursor": str(index)}
                )
                continue
            frame = {"channel": "stdout" if number == 1 else "stderr", "cursor": str(index), "timestamp": 0}
            await send("log", {**frame, "data": base64.b64encode(data).decode()})
        await send("eof", {"cursor": "end"})
        return response

    async def _wait(self, request, machine, _):
        return {"exitCode": await machine.executions[request.match_info["id"]].wait(), "reason": "exited"}
