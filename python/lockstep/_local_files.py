"""Which of this machine's files a job needs, by the rules of cli/transfer/local_files.cc."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lockstep.v1.job_key_pb2 import job_key
from lockstep.v1.job_spec_pb2 import JobSpec

from ._errors import JobFileError

_MOST_FOLDER_DEPTH = 32
_OUTPUT_RECORD = "lockstep-output.json"
_MODEL_FOLDERS = ("", "additional_chat_templates", "adapter", "lockstep")
_OTHER_WEIGHTS = {".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".pt", ".pth"}
_BRANCH_NAMES = (
    _OUTPUT_RECORD,
    "checkpoints",
    "kernel-choices.txt",
    "lockstep-job",
    "metrics.jsonl",
    "policy-steps",
    "reference-gaps.bin",
)


def find_local_files(spec: JobSpec) -> dict[str, set[Path]]:
    """The files for each path of the job at which this machine has any."""
    by_path: dict[str, set[Path]] = {}
    for key, path in _paths_in(spec):
        if key == "output_dir" or "/lockstep-user-storage/" in path:
            continue
        if files := _files_for(key, Path(path), spec):
            by_path.setdefault(path, set()).update(files)
    return by_path


def top_folder_of(path: Path) -> Path:
    """The folder from which the files are named: the one above the part that is no glob."""
    return next(part for part in (path, *path.parents) if part.exists()).parent


def _paths_in(message: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for field, value in message.ListFields():
        if field.GetOptions().Extensions[job_key].is_path:
            if value.startswith("/"):
                yield prefix + field.name, value
        elif field.message_type is not None and field.message_type.name != "Struct":
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _paths_in(inner, f"{prefix}{field.name}.")


def _files_for(key: str, path: Path, spec: JobSpec) -> set[Path]:
    if key == "data.validation.path":
        return _data_files(path, spec, [])
    if key == "data.train.path":
        # One dataset's splits are told apart by their names.
        sources = {Path(one.path) for one in spec.data.validation if one.path.startswith("/")}
        validation = (file for one in sources - {path} for file in _data_files(one, spec, []))
        return _data_files(path, spec, validation)
    if not path.is_dir():
        return {path} if path.exists() else set()
    if key == "branch_from.output_dir":
        parts = (path / name for name in _BRANCH_NAMES)
        return {file for part in parts if part.exists() for file in _files_under(part)}
    is_random = key == "model.path" and spec.model.init == spec.model.INIT_RANDOM
    unwanted = _OTHER_WEIGHTS | (
        {".safetensors"} if key == "data.tokenizer" or is_random else set()
    )
    return {
        file
        for inner in _MODEL_FOLDERS
        for file in (path / inner).glob("[!.]*")
        if file.is_file() and file.suffix not in unwanted
    }


def _files_under(path: Path, depth: int = 0) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    if depth == _MOST_FOLDER_DEPTH:
        raise JobFileError(f"{path} is over {depth} folders deep. Look for a link that points up.")
    for name in sorted(os.listdir(path)):
        if not name.startswith("."):
            yield from _files_under(path / name, depth + 1)


def _matches(pattern: Path) -> list[Path]:
    """A name that exists is taken as it is."""
    if pattern.exists():
        return [pattern]
    paths = []
    for folder in filter(Path.is_dir, _matches(pattern.parent)):
        if (folder / pattern.name).exists():
            paths.append(folder / pattern.name)
        elif set(pattern.name) & set("*?["):
            names = fnmatch.filter(sorted(os.listdir(folder)), pattern.name)
            paths += [folder / n for n in names if pattern.name[0] == "." or n[0] != "."]
    return paths


def _identity(path: Path) -> tuple[int, int]:
    facts = path.stat()
    return facts.st_dev, facts.st_ino


def _companions(path: Path) -> list[Path]:
    """What a reader looks for beside a file."""
    if path.suffix in (".bin", ".idx"):
        return [path.with_suffix(".bin"), path.with_suffix(".idx")]
    if path.suffix == ".arrow":
        return [path.with_name("state.json"), path.with_name("dataset_info.json")]
    return []


def _data_files(pattern: Path, spec: JobSpec, validation: Iterable[Path]) -> set[Path]:
    """Leaves out the job's other files and second names, which an upload would disguise."""
    found = [file for match in _matches(pattern) for file in _files_under(match)]
    data_keys = ("data.train.path", "data.validation.path", "branch_from.output_dir")
    others = [Path(path).resolve() for key, path in _paths_in(spec) if key not in data_keys]
    others += [file.parent.resolve() for file in found if file.name == _OUTPUT_RECORD]
    others = [other for other in others if not pattern.resolve().is_relative_to(other)]
    seen = set(map(_identity, validation))
    files = set()
    for file in found:
        place = file.parent.resolve() / file.name
        if not any(map(place.is_relative_to, others)) and _identity(file) not in seen:
            seen.add(_identity(file))
            files.add(file)
    files = files or set(found)
    beside = [companion for file in files for companion in _companions(file)]
    return files | set(filter(Path.exists, [*beside, pattern / ".huggingface.yaml"]))
