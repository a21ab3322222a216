"""Calls that have deadlines, and that outlast a coordinator's restart."""

import contextlib
import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from lockstep.v1.job_pb2 import JobEvent, LogLine
from lockstep.v1.job_service_pb2 import DownloadModelRequest, ReadLogsRequest, WatchJobRequest

from ._errors import Error, RequestError

Reply = TypeVar("Reply", bound=Message)
Entry = TypeVar("Entry", JobEvent, LogLine)
FileName = str | os.PathLike[str]

_SERVICE = "/lockstep.v1.JobService/"
_RETRY_INTERVAL_SECONDS = 0.25
_SECONDS_TO_RETRY = 30
# Long enough for the coordinator's machine to reboot.
_SECONDS_TO_AWAIT_RETURN = 900
_OUTAGES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    # A server that shuts down cancels its calls.
    grpc.StatusCode.CANCELLED,
)
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.use_local_subchannel_pool", 1),
]


def _first_token(path: FileName) -> str:
    for line in map(str.strip, Path(path).read_text("utf-8-sig", "replace").splitlines()):
        if line and not line.startswith("#"):
            if line.isascii() and line.isprintable() and " " not in line:
                return line
            break
    raise Error(f"{path} does not start with a token. `lockstep credentials` makes them.")


class _Outage:
    def __init__(self) -> None:
        self._give_up = 0.0
        self._failed = -float("inf")

    def note_failure(self) -> float:
        """Returns when to give up."""
        # A call that lasted had a coordinator, so this outage is a new one.
        if time.monotonic() - self._failed > _SECONDS_TO_RETRY:
            self._give_up = time.monotonic() + _SECONDS_TO_AWAIT_RETURN
        self._failed = time.monotonic()
        return self._give_up


class Connection:
    def __init__(self, address: str, ca_file: FileName | None, token_file: FileName | None) -> None:
        host, _, port = address.rpartition(":")
        if not host or "/" in host or not port.isdecimal():
            raise Error(f"The address {address!r} must be HOST:PORT, such as 127.0.0.1:7420.")
        self._address = address
        self._reached = False
        self._closed = False
        if not ca_file and not token_file:
            self._channel = grpc.insecure_channel(f"dns:///{address}", _OPTIONS)
            return
        # A token travels only under TLS.
        credentials = grpc.ssl_channel_credentials(Path(ca_file).read_bytes() if ca_file else None)
        if token_file:
            credentials = grpc.composite_channel_credentials(
                credentials, grpc.access_token_call_credentials(_first_token(token_file))
            )
        self._channel = grpc.secure_channel(f"dns:///{address}", credentials, _OPTIONS)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def call(self, method: str, request: Message, reply: type[Reply], seconds: float = 20) -> Reply:
        """Every call of the API is safe to repeat."""
        send: Any = self._channel.unary_unary(_SERVICE + method)
        give_up = time.monotonic() + _SECONDS_TO_RETRY
        while True:
            try:
                answer: bytes = send(request.SerializeToString(), timeout=seconds)
            except grpc.RpcError as error:
                self._pause_or_raise(error, give_up)
            else:
                self._reached = True
                parsed: Reply = reply.FromString(answer)
                return parsed

    def send(
        self, method: str, messages: list[bytes], reply: type[Reply], timeout: float | None
    ) -> Reply:
        """Streams the messages, again after each outage, and waits for the reply."""
        start: Any = self._channel.stream_unary(_SERVICE + method)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        outage = _Outage()
        while (left := deadline - time.monotonic()) > 0:
            try:
                answer: bytes = start(iter(messages), timeout=min(left, 3600))
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                    self._pause_or_raise(error, outage.note_failure())
            else:
                self._reached = True
                parsed: Reply = reply.FromString(answer)
                return parsed
        raise TimeoutError(f"{method} has no answer after {timeout} seconds. The job goes on.")

    def send_once(self, method: str, messages: Iterator[bytes]) -> None:
        """Returns also after an outage, so ask the coordinator what it has got."""
        start: Any = self._channel.stream_unary(_SERVICE + method)
        try:
            start(messages, timeout=6 * 3600)
        except grpc.RpcError as error:
            self._pause_or_raise(error, float("inf"))

    def stream(
        self,
        method: str,
        request: WatchJobRequest | ReadLogsRequest,
        entry: type[Entry],
        timeout: float | None,
    ) -> Generator[Entry, None, None]:
        """After an outage it goes on from its cursor."""
        with contextlib.closing(self.replies(method, request, entry, timeout, 600)) as entries:
            for found in entries:
                request.after_cursor = found.cursor
                yield found

    def replies(
        self,
        method: str,
        request: WatchJobRequest | ReadLogsRequest | DownloadModelRequest,
        reply: type[Reply],
        timeout: float | None,
        seconds_a_call: float = 24 * 3600,
    ) -> Generator[Reply, None, None]:
        """After an outage it sends the request again, as that is by then."""
        start: Any = self._channel.unary_stream(_SERVICE + method)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        outage = _Outage()
        while (left := deadline - time.monotonic()) > 0:
            replies = start(request.SerializeToString(), timeout=min(left, seconds_a_call))
            try:
                for found in map(reply.FromString, replies):
                    self._reached = True
                    yield found
                return
            except grpc.RpcError as error:
                # The deadline was our own, and the job may just be quiet.
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    continue
                self._pause_or_raise(error, outage.note_failure())
            finally:
                replies.cancel()
        raise TimeoutError(f"{request.id} has not ended after {timeout} seconds. It goes on.")

    def _pause_or_raise(self, error: grpc.RpcError, give_up: float) -> None:
        if error.code() not in _OUTAGES or self._closed:
            raise RequestError(error.details() or error.code().name, error.code()) from None
        # A coordinator that was never there is reported at once.
        if not self._reached or time.monotonic() > give_up:
            raise RequestError(
                f"No answer from a coordinator at {self._address}. Check the address, ca_file and "
                f"token_file; `lockstep doctor` tries the way. gRPC says: {error.details()}",
                grpc.StatusCode.UNAVAILABLE,
            ) from None
        time.sleep(_RETRY_INTERVAL_SECONDS)
