"""The GRPO example's vLLM sampler, against a mock of the server's documented endpoints."""

import importlib
import json
import sys
import threading
import unittest
from http.server import BaseHTTPRequestHandler, HTTPServer

from cluster import ROOT, Json
from cluster_case import main


class MockVllm(BaseHTTPRequestHandler):
    models = {"base"}

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer: Json = {}
        if self.path == "/v1/load_lora_adapter":
            self.models.add(body["lora_name"])
        elif self.path == "/v1/unload_lora_adapter":
            self.models.remove(body["lora_name"])
        elif self.path == "/v1/completions" and body["model"] in self.models:
            choices = [
                {"index": i * body["n"] + j, "token_ids": [*prompt, j]}
                | {"logprobs": {"token_logprobs": [-len(body["model"])] * (len(prompt) + 1)}}
                for i, prompt in enumerate(body["prompt"])
                for j in range(body["n"])
            ]
            answer = {"choices": choices[::-1]}
        else:
            self.send_error(404)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


class VllmSamplerTest(unittest.TestCase):
    def test_it_samples_from_the_newest_adapter_and_unloads_the_last(self) -> None:
        server = self.enterContext(HTTPServer(("127.0.0.1", 0), MockVllm))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)
        sys.path.insert(0, str(ROOT / "python/examples"))
        samplers = importlib.import_module("samplers")
        sampler = samplers.VllmSampler(f"http://127.0.0.1:{server.server_port}/", "base")
        sampler.load("/step-1")
        sampler.load("/step-10")
        self.assertEqual(MockVllm.models, {"base", "/step-10"})
        self.assertEqual(
            sampler.sample([[5], [6]], count=2, max_tokens=2, seed=1),
            [[([prompt, j], [-8, -8]) for j in range(2)] for prompt in (5, 6)],
        )


if __name__ == "__main__":
    main()
