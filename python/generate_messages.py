"""A build hook: makes the package lockstep.v1 from api.binpb, the API's descriptors."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GenerateMessages(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        descriptors = Path(self.root) / "api.binpb"
        files = FileDescriptorSet.FromString(descriptors.read_bytes()).file
        # The source folder may be read-only.
        self._scratch = tempfile.TemporaryDirectory()
        output = Path(self._scratch.name)
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "--descriptor_set_in=api.binpb"]
        inputs = [file.name for file in files if file.name.startswith("lockstep/")]
        outputs = [f"--python_out={output}", f"--pyi_out={output}"]
        subprocess.run([*protoc, *outputs, *inputs], cwd=self.root, check=True)

        package = output / "lockstep/v1"
        (package / "__init__.py").write_text('"""The API\'s messages."""\n')
        # protoc declares an extension's number as if it were in a class.
        stub = package / "job_key_pb2.pyi"
        stub.write_text(re.sub(r"(?m)^(\w+): _ClassVar\[int\]", r"\1: int", stub.read_text()))
        build_data["force_include"][str(package)] = "lockstep/v1"
        header = (package / "job_pb2.py").read_text()
        (least,) = re.findall(r"Protobuf Python Version: ([0-9.]+)", header)
        build_data["dependencies"].append(f"protobuf>={least}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
