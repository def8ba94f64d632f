"""A registry on loopback that holds one image, under any name."""

import gzip
import hashlib
import io
import json
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _blobs(note, arch):
    """The manifest, the settings and the layer of an image whose only file is /note."""
    layer, entry = io.BytesIO(), tarfile.TarInfo("note")
    entry.size = len(note)
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(note))
    files = {"type": "layers", "diff_ids": [_digest(layer.getvalue())]}
    config = json.dumps({"os": "linux", "architecture": arch, "config": {}, "rootfs": files}).encode()
    packed = gzip.compress(layer.getvalue())

    def link(kind, data):
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": _digest(data)}

    parts = {"config": link("container.image.v1+json", config)}
    parts["layers"] = [link("image.rootfs.diff.tar.gzip", packed)]
    return json.dumps({"schemaVersion": 2, "mediaType": _MANIFEST, **parts}).encode(), config, packed


@contextmanager
def registry(note, arch):
    """Serve an image whose only file, /note, holds `note`. Gives the registry's HOST:PORT."""
    manifest, *others = _blobs(note, arch)
    blobs = {_digest(blob): blob for blob in others}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data = blobs.get(self.path.rpartition("/")[2], manifest)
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

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
