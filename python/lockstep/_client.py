import os
import time
import uuid
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path

import grpc

from lockstep.v1 import job_service_pb2 as api
from lockstep.v1.job_pb2 import Job, JobEvent, LogLine, Node, StepMetrics

from . import _transfer
from ._connection import Connection, FileName
from ._errors import JobFailedError, RequestError
from ._job_file import JobSource, load_job
from ._rollouts import RolloutSource, step_messages


class Client:
    """A coordinator's API. Any thread may call any method.

    What is not given comes from LOCKSTEP_COORDINATOR, LOCKSTEP_CA_FILE and LOCKSTEP_TOKEN_FILE.
    A call that is refused raises RequestError. One that loses a coordinator which it had reached
    tries again for 30 seconds; watch, wait, logs, step, uploads and downloads do for 15 minutes,
    and repeat nothing.
    """

    def __init__(
        self,
        coordinator: str | None = None,
        *,
        ca_file: FileName | None = None,
        token_file: FileName | None = None,
    ) -> None:
        self._connection = Connection(
            coordinator or os.environ.get("LOCKSTEP_COORDINATOR") or "127.0.0.1:7420",
            ca_file or os.environ.get("LOCKSTEP_CA_FILE"),
            token_file or os.environ.get("LOCKSTEP_TOKEN_FILE"),
        )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs go on."""
        self._connection.close()

    def submit(
        self,
        job: JobSource,
        overrides: Mapping[str, object] | None = None,
        *,
        request_id: str | None = None,
        validate_only: bool = False,
        after: str = "",
        upload: bool = False,
        progress: _transfer.Progress | None = None,
    ) -> Job:
        """Queues what load_job makes of `job`. The same `request_id` gives the same job again.

        With `upload`, its local files are sent along, and its output lies in the coordinator's
        storage. `progress` is then called with a path, its bytes that have gone, and all of them.
        """
        request = api.CreateJobRequest(
            spec=load_job(job, overrides),
            request_id=request_id or uuid.uuid4().hex,
            validate_only=validate_only,
            after=after,
        )
        if upload:
            request.uploads.SetInParent()
            request.uploads.MergeFrom(_transfer.upload(self._connection, request.spec, progress))
        # The coordinator may have to fetch the model's config and tokenizer.
        return self._connection.call("CreateJob", request, Job, seconds=600)

    def download(
        self,
        job_id: str,
        to: FileName,
        *,
        adapter: bool = False,
        best: bool = False,
        step: int = 0,
        progress: _transfer.Progress | None = None,
    ) -> Path:
        """Fetches a job's model, or a kept step's, into the new folder `to`, and checks it."""
        request = api.DownloadModelRequest(id=job_id, adapter=adapter, best=best, step=step)
        _transfer.download(self._connection, request, Path(to).resolve(), progress)
        return Path(to)

    def step(
        self,
        job_id: str,
        step: int,
        rollouts: Iterable[RolloutSource],
        *,
        figures: Mapping[str, float] | None = None,
        timeout: float | None = None,
    ) -> StepMetrics:
        """Trains a policy job's step, counted from 1. The result names the new `weights_dir`.

        `figures`, such as the mean reward, join the step's metrics. The same rollouts get the same
        answer again, so a call can be repeated after a TimeoutError.
        """
        messages = step_messages(job_id, step, rollouts, figures or {})
        return self._connection.send("StepJob", messages, StepMetrics, timeout)

    def watch(
        self, job_id: str, *, after_cursor: int = 0, timeout: float | None = None
    ) -> Generator[JobEvent, None, None]:
        """Past events and then new ones, until the job ends or TimeoutError is raised."""
        request = api.WatchJobRequest(id=job_id, after_cursor=after_cursor)
        return self._connection.stream("WatchJob", request, JobEvent, timeout)

    def wait(self, job_id: str, *, timeout: float | None = None, check: bool = True) -> Job:
        """The job as it ended. With `check`, one that did not succeed raises JobFailedError."""
        if (job := self.get(job_id)).state not in (Job.SUCCEEDED, Job.FAILED, Job.CANCELLED):
            for _ in self.watch(job_id, timeout=timeout):
                pass
            job = self.get(job_id)
        if check and job.state != Job.SUCCEEDED:
            raise JobFailedError(job)
        return job

    def cancel(self, job_id: str) -> Job:
        """A running job finishes its step and saves first, so it may still be STOPPING."""
        return self._connection.call("CancelJob", api.CancelJobRequest(id=job_id), Job)

    def wait_all(self, *ids: str, timeout: float | None = None, check: bool = True) -> list[Job]:
        """The same as `wait`, for jobs' and sweeps' ids. It checks only once all have ended."""
        deadline = None if timeout is None else time.monotonic() + timeout
        ended = []
        for job in self._select(ids):
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            ended.append(self.wait(job.id, timeout=left, check=False))
        for job in ended:
            if check and job.state != Job.SUCCEEDED:
                raise JobFailedError(job)
        return ended

    def cancel_all(self, *ids: str) -> list[Job]:
        """The same as `cancel`, for jobs' and sweeps' ids. A sweep's ended jobs stay as they are.

        A refusal is raised once the other jobs have been cancelled.
        """
        jobs = {job.id: job for job in self._select(ids)}
        refusals = []
        # Those that wait go first, or they would start on the others' devices.
        for job in sorted(jobs.values(), key=lambda job: job.state != Job.QUEUED):
            try:
                jobs[job.id] = self.cancel(job.id)
            except RequestError as error:
                if error.code == grpc.StatusCode.UNAVAILABLE:
                    raise
                if job.id in ids or error.code != grpc.StatusCode.FAILED_PRECONDITION:
                    refusals.append(error)
        if refusals:
            raise RequestError("\n".join(map(str, refusals)), refusals[0].code)
        return list(jobs.values())

    def _select(self, ids: Iterable[str]) -> list[Job]:
        """Each job once, in the order given. An unknown id fails the whole selection."""
        selected: dict[str, Job] = {}
        for one in ids:
            jobs = self.jobs(sweep=one) if one.startswith("sweep-") else [self.get(one)]
            if not jobs:
                raise RequestError(f'There is no sweep "{one}".', grpc.StatusCode.NOT_FOUND)
            selected |= {job.id: job for job in jobs}
        return list(selected.values())

    def pause(self, job_id: str) -> Job:
        return self._connection.call("PauseJob", api.PauseJobRequest(id=job_id), Job)

    def resume(self, job_id: str) -> Job:
        return self._connection.call("ResumeJob", api.ResumeJobRequest(id=job_id), Job)

    def delete(self, job_id: str) -> None:
        """Forgets a job that has ended. Its output folder stays, unless it was uploaded."""
        self._connection.call("DeleteJob", api.DeleteJobRequest(id=job_id), api.DeleteJobResponse)

    def get(self, job_id: str) -> Job:
        return self._connection.call("GetJob", api.GetJobRequest(id=job_id), Job)

    def jobs(
        self, *, states: Iterable[Job.State] = (), name: str = "", sweep: str = ""
    ) -> list[Job]:
        """Oldest first, and without their specs."""
        request = api.ListJobsRequest(states=states, name=name, sweep=sweep)
        return list(self._connection.call("ListJobs", request, api.ListJobsResponse).jobs)

    def logs(
        self, job_id: str, *, follow: bool = False, after_cursor: int = 0
    ) -> Generator[LogLine, None, None]:
        request = api.ReadLogsRequest(id=job_id, follow=follow, after_cursor=after_cursor)
        return self._connection.stream("ReadLogs", request, LogLine, None)

    def nodes(self, *, show_absent: bool = False) -> list[Node]:
        request = api.ListNodesRequest(show_absent=show_absent)
        return list(self._connection.call("ListNodes", request, api.ListNodesResponse).nodes)

    def usage(self) -> list[api.UserUsage]:
        request = api.ListUsageRequest()
        return list(self._connection.call("ListUsage", request, api.ListUsageResponse).users)

    def changes(self, *, after_cursor: int = 0) -> Generator[api.Change, None, None]:
        """Who changed what, oldest first."""
        request = api.ListChangesRequest(after_cursor=after_cursor)
        while page := self._connection.call(
            "ListChanges", request, api.ListChangesResponse
        ).changes:
            yield from page
            request.after_cursor = page[-1].cursor
