"""A registry on loopback that holds one image, under any name."""

import gzip
import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def image_files(note):
    """A tar archive whose only file is /note."""
    layer, entry = io.BytesIO(), tarfile.TarInfo("note")
    entry.size = len(note)
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(note))
    return layer.getvalue()


def _blobs(note, arch):
    """The manifest, the settings and the layer of an image whose only file is /note."""
    layer = image_files(note)
    files = {"type": "layers", "diff_ids": [_digest(layer)]}
    config = json.dumps({"os": "linux", "architecture": arch, "config": {}, "rootfs": files}).encode()
    packed = gzip.compress(layer)

    def link(kind, data):
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": _digest(data)}

    parts = {"config": link("container.image.v1+json", config)}
    parts["layers"] = [link("image.rootfs.diff.tar.gzip", packed)]
    return json.dumps({"schemaVersion": 2, "mediaType": _MANIFEST, **parts}).encode(), config, packed


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        data = self.server.blobs.get(self.path.rpartition("/")[2], self.server.manifest)
        self.send_response(200)
        self.send_header("Content-Type", _MANIFEST)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Docker-Content-Digest", _digest(data))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def handle(self):
        # Clients try TLS first, and fall back once it is refused.
        if self.rfile.peek(1)[:1] != b"\x16":
            super().handle()


class Registry(ThreadingHTTPServer):
    """Serves, during a `with` block, an image whose only file, /note, holds `note`. `place` is HOST:PORT."""

    def __init__(self, note, arch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.place = f"127.0.0.1:{self.server_port}"
        self.requests = []
        self._arch = arch
        self.hold(note)

    def hold(self, note):
        """Serve another image under the same names."""
        self.manifest, *others = _blobs(note, self._arch)
        self.blobs = {_digest(blob): blob for blob in others}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
