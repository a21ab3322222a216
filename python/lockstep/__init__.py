"""A client for a Lockstep coordinator.

with lockstep.Client() as client:
    job = client.submit("job.yaml", {"training.steps": 100})
    print(client.wait(job.id).model_dir)
"""

from lockstep.v1.job_pb2 import Job, JobEvent, LogLine, Node, StepMetrics
from lockstep.v1.job_spec_pb2 import JobSpec
from lockstep.v1.rollout_pb2 import Rollout

from ._client import Client
from ._errors import Error, JobFailedError, JobFileError, RequestError
from ._job_file import load_job

__all__ = [
    "Client",
    "Error",
    "Job",
    "JobEvent",
    "JobFailedError",
    "JobFileError",
    "JobSpec",
    "LogLine",
    "Node",
    "RequestError",
    "Rollout",
    "StepMetrics",
    "load_job",
]
