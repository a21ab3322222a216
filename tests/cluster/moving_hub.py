"""A Hub on loopback whose `main` moves, and which can stall or go down."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cluster import ROOT

FIRST, SECOND = "1" * 40, "2" * 40


class MovingHub(ThreadingHTTPServer):
    """One model and one dataset, whose `main` is `head`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.head = FIRST
        self.commits_read: set[str] = set()
        self.is_down = False
        # While it is clear, a request is held with no answer.
        self.answers = threading.Event()
        self.answers.set()
        self.is_holding = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self) -> None:
        self.answers.set()
        self.shutdown()
        self.server_close()

    def environment(self, cache: Path) -> dict[str, str]:
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "*",
        }


class Handler(BaseHTTPRequestHandler):
    server: MovingHub

    def do_GET(self) -> None:
        if not self.server.answers.is_set():
            self.server.is_holding.set()
            self.server.answers.wait()
        if self.server.is_down:
            return  # The connection closes with no answer.
        model = ROOT / "tests/golden/llama"
        files = (
            {"train.jsonl": json.dumps({"text": "Some words. " * 50}).encode()}
            if "/datasets/" in self.path
            else {
                name: (model / name).read_bytes() for name in ["config.json", "model.safetensors"]
            }
        )
        *_, commit, name = self.path.split("/")
        if self.path.startswith("/api/"):
            sha = self.server.head if name == "main" else name
            body = json.dumps({"sha": sha, "siblings": [{"rfilename": f} for f in files]}).encode()
        else:
            self.server.commits_read.add(commit)
            body = files[name]
        self.send_response(200)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET
