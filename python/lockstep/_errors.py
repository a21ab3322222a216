import re

import grpc

from lockstep.v1.job_pb2 import Job

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def _printable(text: str) -> str:
    """A traceback goes to a terminal, which a server's or a dataset's text must not drive."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class Error(Exception):
    """Anything that this package raises, but for TimeoutError and OSError."""


class JobFileError(Error, ValueError):
    """A job has an unknown key or a value of the wrong kind."""


class RequestError(Error):
    """The coordinator refused a call, or could not be reached."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNKNOWN) -> None:
        super().__init__(_printable(message))
        self.code = code


class JobFailedError(Error):
    """The job failed or was cancelled."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        verb = "failed" if self.job.state == Job.FAILED else "was cancelled"
        return _printable(f"{self.job.id} {verb}. {self.job.message}")
