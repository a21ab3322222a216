"""Uploads and downloads, which go on where they broke off."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import grpc
from google.protobuf.message import Message

from lockstep.v1 import job_service_pb2 as api
from lockstep.v1.job_spec_pb2 import JobSpec

from ._connection import Connection
from ._errors import Error, RequestError
from ._local_files import find_local_files, top_folder_of

# Gets a path, how many of its bytes have gone or come, and how many it has.
Progress: TypeAlias = Callable[[str, int, int], object]

_PIECE_BYTES = 1 << 20
_MOST_FRUITLESS_TRIES = 60


def _repeat_until_done(attempt: Callable[[], bool], progress: Message) -> None:
    """A call is ABORTED while the coordinator's bucket is away, for some seconds each time."""
    reached, reason, fruitless = b"", "", 0
    while fruitless < _MOST_FRUITLESS_TRIES:
        try:
            if attempt():
                return
        except RequestError as error:
            if error.code != grpc.StatusCode.ABORTED:
                raise
            reason = str(error)
            time.sleep(0.25)
        now = progress.SerializeToString(deterministic=True)
        reached, fruitless = now, fruitless + 1 if now == reached else 0
    raise RequestError(f"The transfer gets no further. {reason}", grpc.StatusCode.ABORTED)


def _read_pieces(path: Path, offset: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while piece := file.read(_PIECE_BYTES):
            yield piece


def _describe(path: Path, name: str) -> api.File:
    if not path.is_file():
        raise Error(f"{path} is not a regular file. Name a file on disk.")
    digest, size = hashlib.sha256(), 0
    for piece in _read_pieces(path):
        digest.update(piece)
        size += len(piece)
    return api.File(name=name, size=size, sha256=digest.hexdigest())


class _FolderUpload:
    """The files for one path of a job."""

    def __init__(self, path: str, files: set[Path], progress: Progress) -> None:
        self._path = path
        self._top = top_folder_of(Path(path))
        self._progress = progress
        self._files = [_describe(file, str(file.relative_to(self._top))) for file in sorted(files)]
        self._failure: Exception | None = None

    def run(self, connection: Connection) -> str:
        """The path's place in the coordinator's folder."""
        request = api.CreateFolderRequest(files=self._files)
        answer = api.CreateFolderResponse()

        def ask_and_send() -> bool:
            asking = [request.SerializeToString()]
            answer.CopyFrom(connection.send("CreateFolder", asking, api.CreateFolderResponse, None))
            if not answer.id:
                connection.send_once("UploadFiles", self._messages(dict(answer.missing)))
            if self._failure is not None:
                raise self._failure
            return bool(answer.id)

        _repeat_until_done(ask_and_send, answer)
        return str(answer.id / Path(self._path).relative_to(self._top))

    def _messages(self, missing: Mapping[str, int]) -> Iterator[bytes]:
        files = {file.sha256: file for file in self._files if file.sha256 in missing}
        total = sum(file.size for file in self._files)
        done = total - sum(file.size - missing[file.sha256] for file in files.values())
        # gRPC takes these on a thread of its own, where an exception would be lost.
        try:
            for sha256, file in files.items():
                offset = missing[sha256]
                path = self._top / file.name
                if path.stat().st_size != file.size:
                    raise Error(f"{path} changed meanwhile. Upload it again.")
                for data in _read_pieces(path, offset) if offset < file.size else [b""]:
                    piece = api.FilePiece(sha256=sha256, offset=offset, data=data)
                    yield api.UploadFilesRequest(piece=piece).SerializeToString()
                    offset += len(data)
                    done += len(data)
                    self._progress(self._path, done, total)
        except Exception as error:
            self._failure = error


def upload(connection: Connection, spec: JobSpec, progress: Progress | None) -> api.Uploads:
    """Sends the coordinator those of the job's local files that it lacks."""
    uploads = api.Uploads()
    for path, files in find_local_files(spec).items():
        folder = _FolderUpload(path, files, progress or (lambda *_: None))
        uploads.paths[path] = folder.run(connection)
    return uploads


def _check_listed(file: api.File) -> None:
    is_digest = len(file.sha256) == 64 and set(file.sha256) <= set("0123456789abcdef")
    if not is_digest or {"", ".", ".."} & set(file.name.split("/")) or Path(file.name).anchor:
        raise Error(f"The coordinator lists the file {file.name!r}, which no folder can hold.")


class _FolderDownload:
    """Files wait in `scratch` under their SHA-256 until all have come and been checked."""

    def __init__(
        self, request: api.DownloadModelRequest, scratch: Path, report: Callable[[int, int], object]
    ) -> None:
        self._request = request
        self._scratch = scratch
        self._report = report
        self._files: list[api.File] = []
        self._digests: dict[str, hashlib._Hash] = {}

    def receive(self, connection: Connection) -> bool:
        reply = api.DownloadModelResponse
        for message in connection.replies("DownloadModel", self._request, reply, None):
            if message.HasField("piece"):
                self._append(message.piece)
                continue
            # A call that is made again starts with the list again.
            self._files = list(message.files)
            for file in self._files:
                _check_listed(file)
                (self._scratch / file.sha256).touch()
                self._digests.setdefault(file.sha256, hashlib.sha256())
        return bool(self._files)

    def _append(self, piece: api.FilePiece) -> None:
        received, data = self._request.received, piece.data
        sizes = {file.sha256: file.size for file in self._files}
        if piece.sha256 not in sizes or piece.offset != received[piece.sha256]:
            raise Error("The coordinator sent a piece out of turn. Try again.")
        with (self._scratch / piece.sha256).open("ab") as output:
            output.write(data)
        self._digests[piece.sha256].update(data)
        received[piece.sha256] += len(data)
        self._report(sum(received.values()), sum(sizes.values()))

    def put_in_place(self, to: Path) -> None:
        placed: dict[str, Path] = {}
        for file in self._files:
            if self._digests[file.sha256].hexdigest() != file.sha256:
                raise Error(
                    f"{file.name!r} does not have the checksum that it was exported with. Submit "
                    "the job again, which only repeats a damaged export."
                )
            path = self._scratch / "model" / file.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if (first := placed.setdefault(file.sha256, path)) == path:
                (self._scratch / file.sha256).rename(path)
            else:
                shutil.copyfile(first, path)
            with path.open("ab") as written:
                os.fsync(written.fileno())
        (self._scratch / "model").rename(to)


def download(
    connection: Connection, request: api.DownloadModelRequest, to: Path, progress: Progress | None
) -> None:
    """`to` appears whole, or not at all."""
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise FileExistsError(f"{to} exists, and is not an empty folder.")
    to.parent.mkdir(parents=True, exist_ok=True)
    report = progress or (lambda *_: None)
    with tempfile.TemporaryDirectory(prefix=f"{to.name}.partial-", dir=to.parent) as scratch:
        folder = _FolderDownload(request, Path(scratch), lambda *sizes: report(str(to), *sizes))
        _repeat_until_done(lambda: folder.receive(connection), request)
        folder.put_in_place(to)
