"""A real cluster, reached with several tokens or as several Unix users."""

import contextlib
import http.client
import os
import pwd
import re
import ssl
import subprocess
import urllib.parse
from collections.abc import Iterator

from cluster import eventually
from cluster_case import ClusterCase

ANY_PORT = "--metrics-listen=127.0.0.1:0"
# Accounts that every Debian has, each with a group of the same name.
OWNER, MEMBER, OUTSIDER = "daemon", "bin", "sys"


@contextlib.contextmanager
def acting_as(user: str) -> Iterator[None]:
    """The sockets that this process opens meanwhile are that user's."""
    before = os.geteuid()
    os.seteuid(pwd.getpwnam(user).pw_uid)
    try:
        yield
    finally:
        os.seteuid(before)


class AccessCase(ClusterCase):
    def need_other_users(self) -> None:
        try:
            with acting_as(OUTSIDER):
                pass
        except (OSError, KeyError):
            self.skipTest("Only root can act as other users.")

    def secure(self) -> None:
        """Gives the cluster credentials, with two users and an admin in `tokens`."""
        self.cluster.secure("127.0.0.1")
        self.keys = self.cluster.folder / "keys"
        self.tokens = {
            name: self.keys / f"{name}.token" for name in ["reader", "submitter", "agent"]
        }
        for name, *flags in [["owner"], ["other"], ["admin", "--admin"]]:
            added = self.cluster.run("credentials", self.keys, "--add-user", name, *flags)
            self.tokens[name] = self.keys / added.stdout.strip()

    def token(self, name: str) -> str:
        return self.tokens[name].read_text().strip()

    def run_with(self, name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        return self.cluster.run(*arguments, "--token-file", self.tokens[name])

    def submit_with(self, name: str, *settings: str, output: str = "out") -> str:
        arguments = self.cluster.job_arguments(*settings, output=output)
        result = self.run_with(name, "submit", *arguments)
        self.assert_exits(result, 0)
        return result.stdout.strip()

    def http_address(self, log: str = "coordinator") -> str:
        urls = eventually(lambda: re.findall(r"Serving metrics on (\S+)\n", self.cluster.log(log)))
        return urllib.parse.urlsplit(str(urls[-1])).netloc

    def get(self, address: str, path: str, token: str = "") -> tuple[int, str]:
        connection = http.client.HTTPConnection(address, timeout=60)
        if authority := self.cluster.environment.get("LOCKSTEP_CA_FILE"):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(authority)
            connection = http.client.HTTPSConnection(address, timeout=60, context=context)
        with contextlib.closing(connection):
            connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
