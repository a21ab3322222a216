"""SeaweedFS as an S3 store, behind a proxy that records requests and can spoil them."""

import contextlib
import dataclasses
import http.client
import json
import shutil
import socket
import subprocess
import threading
import urllib.parse
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

from cluster import eventually

BUCKET = "runs"
KEY_ID = "lockstep-test-key"
SECRET = "lockstep-test-secret"
SERVICES = ["master", "volume", "filer", "s3"]


@dataclasses.dataclass
class Request:
    method: str
    path: str  # With its query, and unescaped.
    headers: dict[str, str]


# It may wait, and gives "", "throttle", "refuse", "lose answer" or "cut answer".
Fault = Callable[[Request], str]


class ObjectStore:
    """Lockstep signs its requests to the proxy on `host`. Tests go straight to the store."""

    @staticmethod
    def available() -> bool:
        return shutil.which("weed") is not None

    def __init__(self, folder: Path, host: str = "127.0.0.1") -> None:
        self.folder = folder
        (folder / "data").mkdir(parents=True)
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        rights = {"actions": ["Admin", "Read", "Write", "List"]}
        identities = [{"name": "job", "credentials": keys} | rights, {"name": "anonymous"} | rights]
        (folder / "keys.json").write_text(json.dumps({"identities": identities}))
        self._ports = _free_ports(2 * len(SERVICES))
        self.port = self._ports[SERVICES.index("s3")]
        self.requests: list[Request] = []
        self.fault: Fault = lambda _: ""
        self._proxy = _Proxy(host, self)
        threading.Thread(target=self._proxy.serve_forever, args=[0.05], daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{host}:{self._proxy.server_port}",
            "AWS_ENDPOINT_URL_S3": "",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": "",
            "AWS_PROFILE": "",
            "AWS_CONFIG_FILE": str(folder / "aws-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "aws-credentials"),
            "no_proxy": host,
        }
        self.start()
        eventually(lambda: self._succeeds("PUT", ""))
        self.await_ready()

    def await_ready(self) -> None:
        eventually(lambda: self._succeeds("PUT", "ready", b"ready"))

    def start(self) -> None:
        """On the same ports and data each time."""
        flags = ["-s3", "-ip=127.0.0.1", "-dir=data", "-s3.config=keys.json", "-s3.port.iceberg=0"]
        flags += ["-master.telemetry=false", "-master.peers=none", "-volume.max=100"]
        flags += ["-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=100MiB"]
        for i, service in enumerate(SERVICES):
            grpc = self._ports[len(SERVICES) + i]
            flags += [f"-{service}.port={self._ports[i]}", f"-{service}.port.grpc={grpc}"]
        with (self.folder / "weed.log").open("ab") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", "weed", "server", *flags],
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def reset(self, folder: str) -> None:
        """For the next test. S3's API would leave the folder's empty subfolders listed."""
        self.fault = lambda _: ""
        self.requests.clear()
        filer = http.client.HTTPConnection("127.0.0.1", self._ports[SERVICES.index("filer")])
        with contextlib.closing(filer):
            filer.request("DELETE", f"/buckets/{BUCKET}/{folder}?recursive=true")
            filer.getresponse().read()

    def close(self) -> None:
        self.kill()
        self._proxy.shutdown()
        self._proxy.server_close()
        for port in self._ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink(missing_ok=True)

    def send(self, method: str, key: str, query: str = "", body: bytes | None = None) -> bytes:
        path = urllib.parse.quote(f"/{BUCKET}/{key}" if key else f"/{BUCKET}")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 30)) as link:
            link.request(method, f"{path}?{query}", body)
            answer = link.getresponse()
            if answer.status == 404:
                raise FileNotFoundError(key)
            if answer.status >= 300:
                raise OSError(f"{method} {key}: {answer.status} {answer.read()!r}")
            return answer.read()

    def _succeeds(self, method: str, key: str, body: bytes | None = None) -> bool:
        try:
            self.send(method, key, body=body)
        except OSError as error:
            return "BucketAlready" in str(error)
        return True

    def put(self, key: str, contents: bytes) -> None:
        self.send("PUT", key, body=contents)

    def put_folder(self, prefix: str, folder: Path) -> None:
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def get(self, key: str) -> bytes:
        return self.send("GET", key)

    def keys(self, prefix: str) -> list[str]:
        """The first thousand, without the prefix."""
        return self._listed({"list-type": "2", "prefix": prefix})

    def unfinished_uploads(self, prefix: str) -> list[str]:
        return self._listed({"uploads": "", "prefix": prefix})

    def _listed(self, query: dict[str, str]) -> list[str]:
        listing = ElementTree.fromstring(self.send("GET", "", urllib.parse.urlencode(query)))
        keys = [key.text or "" for key in listing.findall(".//{*}Key")]
        return sorted(key.removeprefix(query["prefix"]) for key in keys if not key.endswith("/"))

    def model(self, output: str, link: str = "model") -> dict[str, bytes]:
        """The files at the top of the export that an output folder's link leads to."""
        export = f"{output}/{self.get(f'{output}/{link}.link').decode().strip()}/"
        return {name: self.get(export + name) for name in self.keys(export) if "/" not in name}


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, host: str, store: ObjectStore) -> None:
        super().__init__((host, 0), _Relay)
        self.store = store

    def server_bind(self) -> None:
        """Without HTTPServer's look-up of its own name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, *_: object) -> None:
        """When either side dies, the other sees its connection close."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Proxy

    def setup(self) -> None:
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.store.port)

    def finish(self) -> None:
        self.upstream.close()
        super().finish()

    def relay(self) -> None:
        store = self.server.store
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        request = Request(self.command, urllib.parse.unquote(self.path), headers)
        store.requests.append(request)
        fault = store.fault(request) if len(body) == length else "refuse"
        self.close_connection = fault not in ("", "throttle")
        if fault == "refuse":
            return
        if fault == "throttle":
            self.answer(503, [("Content-Length", "0")], b"")
            return
        self.upstream.request(self.command, self.path, body or None, headers)
        answer = self.upstream.getresponse()
        body = answer.read()
        fields = [field for field in answer.getheaders() if field[0] != "Transfer-Encoding"]
        if answer.getheader("Content-Length") is None:
            fields.append(("Content-Length", str(len(body))))
        if fault != "lose answer":
            self.answer(answer.status, fields, body[: len(body) // 2] if fault else body)

    def answer(self, status: int, fields: list[tuple[str, str]], body: bytes) -> None:
        self.send_response_only(status)
        for name, value in fields:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay  # noqa: N815
