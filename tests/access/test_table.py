"""Every RPC and HTTP route, as each role, as a stranger, and as other Unix users."""

import re
from collections.abc import Sequence

import grpc
from access_case import ANY_PORT, MEMBER, OUTSIDER, AccessCase, acting_as
from cluster import ROOT
from cluster_case import main

# By token. The job is "owner"'s, and "other" is another user.
ADMINS = {"admin", "submitter"}
OWNERS = ADMINS | {"owner"}
USERS = OWNERS | {"other"}
READERS = USERS | {"reader"}
ANYONE = READERS | {"agent", "no token", "wrong token"}

# No proxy, and no connection that another channel made.
DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
JOBS = "/lockstep.v1.JobService/"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
RPCS = {
    "/grpc.health.v1.Health/Check": ANYONE,
    "/grpc.health.v1.Health/Watch": ANYONE,
    REFLECTION: READERS,
    "/lockstep.internal.ClusterService/Attach": {"agent"},
    JOBS + "GetJob": READERS,
    JOBS + "ListJobs": READERS,
    JOBS + "WatchJob": READERS,
    JOBS + "DiagnoseJob": READERS,
    JOBS + "ListNodes": READERS,
    JOBS + "ListUsage": READERS,
    JOBS + "ListChanges": READERS,
    JOBS + "CreateJob": USERS,
    JOBS + "CreateSweep": USERS,
    JOBS + "CreateFolder": USERS,
    JOBS + "UploadFiles": USERS,
    JOBS + "DownloadModel": OWNERS,
    JOBS + "ReadLogs": OWNERS,
    JOBS + "StepJob": OWNERS,
    JOBS + "CancelJob": OWNERS,
    JOBS + "PauseJob": OWNERS,
    JOBS + "ResumeJob": OWNERS,
    JOBS + "MoveJob": OWNERS,
    JOBS + "TraceJob": OWNERS,
    JOBS + "DrainNode": ADMINS,
    JOBS + "DeleteJob": OWNERS,  # Last, since it takes the job away.
}
ROUTES = {
    "/healthz": ANYONE,
    "/readyz": ANYONE,
    "/metrics": READERS,
    "/": READERS,
    "/page.js": READERS,
    "/chart.js": READERS,
    "/elements.js": READERS,
    "/page.css": READERS,
    "/api/nodes": READERS,
    "/api/jobs": READERS,
    "/api/jobs/JOB": READERS,
    "/api/jobs/JOB/diagnosis": READERS,
    "/api/jobs/JOB/settings": READERS,
    "/api/jobs/JOB/steps": READERS,
    "/api/jobs/JOB/logs": OWNERS,
}
# All that another Unix user gets from a coordinator without tokens.
OPEN_LOCALLY = {name for name, allowed in (RPCS | ROUTES).items() if allowed == ANYONE} | {
    "/metrics"
}


def declared_rpcs() -> dict[str, str]:
    """The type of each one's request."""
    rpcs = {REFLECTION: "ServerReflectionRequest"}
    for path in (ROOT / "proto").rglob("*.proto"):
        text = path.read_text()
        (package,) = re.findall(r"(?m)^package (\S+);", text)
        for service, body in re.findall(r"(?ms)^service (\w+) \{(.*?)^\}", text):
            for method, request in re.findall(r"rpc (\w+)\((?:stream )?([\w.]+)\)", body):
                rpcs[f"/{package}.{service}/{method}"] = request
    return rpcs


def served_routes() -> set[str]:
    sources = [path.read_text() for path in (ROOT / "server").rglob("*.cc")]
    text = "".join(source for source in sources if "HttpResponse" in source)
    routes = {
        re.sub("^/api/jobs/$", "/api/jobs/JOB", path) for path in re.findall(r'"(/[a-z./]*)"', text)
    } - {"/grpc.health.v1.Health/"}
    return routes | {f"/api/jobs/JOB/{part}" for part in re.findall(r'parts\[4] == "(\w+)"', text)}


class TableTest(AccessCase):
    def setUp(self) -> None:
        super().setUp()
        api = (ROOT / "proto/lockstep/v1/job_service.proto").read_text()
        self.unimplemented: set[str] = set()
        takes_id = re.findall(r"message (\w+) \{[^}]*string id = 1;", api)
        self.names_job = {rpc for rpc, request in declared_rpcs().items() if request in takes_id}

    def ended_job(self, output: str, *flags: object) -> str:
        arguments = self.cluster.job_arguments(output=output)
        job = str(self.cluster.ask("submit", *arguments, *flags)["id"])
        self.cluster.ask("cancel", job)
        return job

    def assert_admitted(self, admitted: set[str], expected: set[str]) -> None:
        self.assertEqual(admitted - self.unimplemented, expected - self.unimplemented)

    def rpcs_admitted(
        self, channel: grpc.Channel, job: str, metadata: Sequence[tuple[str, str]] = ()
    ) -> set[str]:
        """A call that fails for any reason but its caller was admitted."""
        admitted = set()
        for rpc in RPCS:
            request = b"\n" + bytes([len(job)]) + job.encode() if rpc in self.names_job else b""
            if rpc == JOBS + "StepJob":
                request += b"\x10\x01"  # Step 1.
            call = channel.stream_stream(rpc)(iter([request]), 60, tuple(metadata))
            code = grpc.StatusCode.OK
            try:
                next(call, None)
            except grpc.RpcError:
                code = call.code()
            call.cancel()
            if code.name not in {"UNAUTHENTICATED", "PERMISSION_DENIED"}:
                admitted.add(rpc)
            if code.name == "UNIMPLEMENTED":
                self.unimplemented.add(rpc)
            self.assertNotIn(code.name, {"UNAVAILABLE", "DEADLINE_EXCEEDED"}, rpc)
        return admitted

    def routes_admitted(self, address: str, job: str, token: str = "") -> set[str]:
        codes = {path: self.get(address, path.replace("JOB", job), token)[0] for path in ROUTES}
        self.assertLessEqual(set(codes.values()), {200, 401, 403}, codes)
        return {path for path, code in codes.items() if code == 200}

    def test_it_has_every_rpc_and_route(self) -> None:
        self.assertEqual(set(declared_rpcs()), set(RPCS))
        self.assertEqual(served_routes(), set(ROUTES))

    def test_each_role_gets_what_it_lists(self) -> None:
        self.secure()
        self.start("", ANY_PORT)
        tls = grpc.ssl_channel_credentials((self.keys / "ca.pem").read_bytes())
        tokens = {name: self.token(name) for name in self.tokens}
        tokens |= {"no token": "", "wrong token": "0" * 64}
        self.assertEqual(set(tokens), ANYONE)
        for name, token in tokens.items():
            job = self.ended_job(name, "--token-file", self.tokens["owner"])
            metadata = [("authorization", f"Bearer {token}")] if token else []
            with (
                self.subTest(name),
                grpc.secure_channel(self.cluster.address, tls, DIRECT) as channel,
            ):
                self.assert_admitted(
                    self.routes_admitted(self.http_address(), job, token)
                    | self.rpcs_admitted(channel, job, metadata),
                    {what for what, allowed in (RPCS | ROUTES).items() if name in allowed},
                )

    def test_without_tokens_another_unix_user_gets_only_probes_and_metrics(self) -> None:
        self.need_other_users()
        self.start("", ANY_PORT, "--allow-group", MEMBER)
        address = self.http_address()
        everything = {*RPCS, *ROUTES}
        for user, expected in [
            ("root", everything),
            (MEMBER, everything),
            (OUTSIDER, OPEN_LOCALLY),
        ]:
            job = self.ended_job(user)
            with (
                self.subTest(user),
                acting_as(user),
                grpc.insecure_channel(self.cluster.address, DIRECT) as channel,
            ):
                self.assert_admitted(
                    self.routes_admitted(address, job) | self.rpcs_admitted(channel, job), expected
                )


if __name__ == "__main__":
    main()
