"""Modal's API, as far as we use it, on the loopback. Like Modal, it ignores USER.

Faults: "limit", "full" and "forbidden" (refusals), "lost" (done, and no answer), and "cut" (of output).
"""

import asyncio
import hashlib
import re
import secrets
import socket
import tempfile
from pathlib import Path

from aiohttp import web
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal_proto import api_pb2 as api, task_command_router_pb2 as router

from tests.support.standin import StandIn

SECRET = "as-standin"
REFUSALS = {
    "limit": Status.RESOURCE_EXHAUSTED,
    "full": Status.UNAVAILABLE,
    "forbidden": Status.PERMISSION_DENIED,
}
#: The names that faults have on both stand-ins.
OPERATIONS = {
    "SandboxCreate": "create",
    "ImageGetOrCreate": "image",
    "TaskExecStart": "start",
    "TaskExecStdinWrite": "stdin",
    "SandboxTerminate": "delete",
    "TaskSnapshotFilesystem": "capture",
    "SandboxSetOutboundPolicy": "network",
}


def allowed(policy):
    """An outbound policy in the form of `Machine.networks`."""
    if not policy.routes or not policy.routes[-1].any.HasField("redirect"):
        return "public"
    return tuple(host for route in policy.routes for host in (*route.tls.domains, *route.ip.cidrs))


def tags(pairs):
    return {pair.tag_name: pair.tag_value for pair in pairs}


class ModalStandIn(StandIn):
    """Serves Modal's gRPC API. Each call is handled by the method of its name."""

    async def serve(self):
        self._files = {}
        self._mounts = {}
        self._names = {}
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server = Server([self])
        await self._server.start(sock=listener)
        app = web.Application(client_max_size=1 << 30)
        app.router.add_put("/{id}", self._blob)
        self._blobs = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._blobs.setup()
        await web.TCPSite(self._blobs, "127.0.0.1", 0).start()
        self.credentials = {"MODAL_TOKEN_ID": "ak-standin", "MODAL_TOKEN_SECRET": SECRET}
        self.env = {
            "MODAL_SERVER_URL": self.url,
            "MODAL_STREAMS_URL": self.url,
            "MODAL_DISABLE_API_PROXY": "1",
        }

    async def close(self):
        self._server.close()
        await self._blobs.cleanup()

    def __mapping__(self):
        """The handlers by path, which grpclib asks of a service."""
        mapping = {}
        for module in (api, router):
            for service in module.DESCRIPTOR.services_by_name.values():
                for method in service.methods:
                    if hasattr(self, name := method.name.removesuffix("V2")):
                        reply = method.output_type._concrete_class
                        kind = (
                            Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY
                        )
                        mapping[f"/{service.full_name}/{method.name}"] = Handler(
                            self._handler(name, reply), kind, method.input_type._concrete_class, reply
                        )
        return mapping

    def _handler(self, name, reply):
        async def handle(stream):
            request = await stream.recv_message()
            if (
                not name.startswith(("TaskExec", "TaskSnapshot"))
                and stream.metadata.get("x-modal-token-secret") != SECRET
            ):
                raise GRPCError(Status.UNAUTHENTICATED, "wrong token")
            if (fault := self.fault(OPERATIONS.get(name, name))) in REFUSALS:
                raise GRPCError(REFUSALS[fault], fault)
            if name == "TaskExecStdioRead":
                return await self.TaskExecStdioRead(request, stream)
            answer = await asyncio.shield(getattr(self, name)(request)) or {}
            if fault == "lost":
                return await stream.cancel()
            known = reply.DESCRIPTOR.fields_by_name
            return await stream.send_message(reply(**{key: answer[key] for key in answer if key in known}))

        return handle

    def _machine(self, id):
        return self.machines[id.removeprefix("ta-")]

    async def AppGetOrCreate(self, _):
        return {"app_id": "ap-standin"}

    async def EnvironmentGetOrCreate(self, _):
        return {
            "environment_id": "en-standin",
            "metadata": {"settings": {"image_builder_version": "2025.06"}},
        }

    async def AuthTokenGet(self, _):
        return {"token": "e30.eyJleHAiOjk5OTk5OTk5OTl9.x"}

    async def MountBatchedCheckExistence(self, request):
        return {"missing_sha256_hex_hashes": set(request.sha256_hex_hashes) - set(self._files)}

    async def BlobCreate(self, _):
        id = secrets.token_hex(8)
        return {
            "blob_ids": [id],
            "upload_urls": {"items": [f"http://127.0.0.1:{self._blobs.addresses[0][1]}/{id}"]},
        }

    async def _blob(self, request):
        data = self._files[request.match_info["id"]] = await request.read()
        return web.Response(headers={"ETag": hashlib.md5(data).hexdigest()})

    async def MountPutFile(self, request):
        self._files[request.sha256_hex] = self._files.get(request.data_blob_id, request.data)
        return {"exists": True}

    async def MountGetOrCreate(self, request):
        files = sorted((file.filename, file.sha256_hex, file.mode) for file in request.files)
        id = f"mo-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"
        self._mounts[id] = files
        return {"mount_id": id}

    async def ImageGetOrCreate(self, request):
        id = f"im-{hashlib.sha256(request.image.SerializeToString()).hexdigest()[:16]}"
        if list(request.image.dockerfile_commands) == ["FROM base"]:
            id = request.image.base_images[0].image_id
        if id not in self.images:
            self.images[id] = asyncio.create_task(self._build(id, request.image))
        problem, log = await self.images[id]
        status = (
            api.GenericResult.GENERIC_STATUS_FAILURE if problem else api.GenericResult.GENERIC_STATUS_SUCCESS
        )
        return {
            "image_id": id,
            "result": {"status": status, "exception": f"{problem}\n{log}" if problem else ""},
        }

    async def _build(self, id, image):
        text = re.sub(r"(?im)^USER .*", "", "\n".join(image.dockerfile_commands))
        for base in image.base_images:
            text = text.replace(f"FROM {base.docker_tag}", f"FROM {self.tag(base.image_id)}", 1)
        with tempfile.TemporaryDirectory() as folder:
            for name, digest, mode in self._mounts.get(image.context_mount_id, ()):
                file = Path(folder, name.lstrip("/"))
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self._files[digest])
                file.chmod(mode)
            return await self.build(id, text, "-f", "-", folder, stdin=text.encode())

    async def ImageFromId(self, request):
        if request.image_id not in self.images:
            raise GRPCError(Status.NOT_FOUND, "no such image")
        return {"image_id": request.image_id}

    async def SandboxCreate(self, request):
        """It keeps no answers to repeat, so only the name stands between a retry and a second sandbox."""
        box = request.definition
        is_old_api = isinstance(request, api.SandboxCreateRequest)
        if box.name in self._names:
            raise GRPCError(Status.ALREADY_EXISTS, "the name is taken")
        self._names[box.name] = id = f"sb-{secrets.token_hex(11 if is_old_api else 13)}"
        sources = () if is_old_api else request.secret_sources
        env = {name: value for source in sources for name, value in source.env.contents.items()}
        blocked = box.network_access.network_access_type == api.NetworkAccess.BLOCKED
        gpus = box.ranked_gpus or [box.resources.gpu_config]
        await self.boot(
            *(id, box.image_id, tags(request.tags), env, () if blocked else allowed(box.outbound_policy)),
            box.entrypoint_args,
            engine=box.runtime == "vm",
            lifetime=box.timeout_secs,
            idles=bool(box.idle_timeout_secs),
            cpus=box.resources.milli_cpu_max / 1000,
            memory_mb=box.resources.memory_mb_max,
            gpus=[(gpu.gpu_type, gpu.count) for gpu in gpus if gpu.count],
            sealed=blocked,
        )
        return {"sandbox_id": id, "task_id": f"ta-{id}"}

    async def SandboxGetByName(self, request):
        return {"sandbox": {"sandbox": {"id": self._names[request.name]}}}

    async def SandboxGetTaskId(self, request):
        return {"task_id": f"ta-{request.sandbox_id}"}

    async def TaskGetCommandRouterAccess(self, _):
        return {"url": self.url, "jwt": "token"}

    SandboxGetCommandRouterAccess = TaskGetCommandRouterAccess

    async def SandboxListPage(self, request):
        return {"sandboxes": [{"sandbox": {"id": each.id}} for each in self.living(**tags(request.tags))]}

    async def SandboxTagsGet(self, request):
        labels = self._machine(request.sandbox_id).labels
        return {"tags": [{"tag_name": name, "tag_value": value} for name, value in labels.items()]}

    async def SandboxTagsSet(self, request):
        self._machine(request.sandbox_id).labels = tags(request.tags)

    async def SandboxTerminate(self, request):
        await self.end(self._machine(request.sandbox_id))

    async def SandboxSetOutboundPolicy(self, request):
        machine = self._machine(request.sandbox_id)
        if machine.asked["sealed"]:
            raise GRPCError(Status.INVALID_ARGUMENT, "the network was blocked at the start")
        await self.set_network(machine, allowed(request.outbound_policy))

    async def TaskSnapshotFilesystem(self, request):
        await self.capture(self._machine(request.task_id), id := f"im-{secrets.token_hex(8)}")
        return {"image_id": id}

    async def TaskExecStart(self, request):
        machine = self._machine(request.task_id)
        if request.exec_id not in machine.executions:
            await self.execute(machine, request.exec_id, request.command_args)

    async def TaskExecStdinWrite(self, request):
        execution = self._machine(request.task_id).executions[request.exec_id]
        await execution.write(request.data[execution.written - request.offset :], request.eof)

    async def TaskExecStdioRead(self, request, stream):
        wanted = 1 if request.file_descriptor == router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT else 2
        position = 0
        async for _, number, data in self._machine(request.task_id).executions[request.exec_id].follow():
            if number != wanted:
                continue
            position += len(data)
            if position > request.offset:
                if self.fault("chunk") == "cut":
                    return await stream.cancel()
                await stream.send_message(router.TaskExecStdioReadResponse(data=data))
        return None

    async def TaskExecWait(self, request):
        return {"code": await self._machine(request.task_id).executions[request.exec_id].wait()}
