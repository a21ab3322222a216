"""Hosts that know each other by name, as a Slurm cluster's nodes do."""

import contextlib
import subprocess
from collections.abc import Iterator

from cluster import Cluster
from network import HEAD_ADDRESS, Host

HEAD_NAME = "head"


@contextlib.contextmanager
def named_hosts(cluster: Cluster, names: list[str]) -> Iterator[None]:
    """Call only in private namespaces: it replaces /etc/hosts."""
    cluster.hosts |= {name: Host() for name in names}
    addresses = {"localhost": "127.0.0.1", HEAD_NAME: HEAD_ADDRESS}
    addresses |= {name: cluster.hosts[name].address for name in names}
    for name in [HEAD_NAME, *names]:
        # On Debian a machine's own name is a loopback address.
        seen = addresses if name == HEAD_NAME else addresses | {name: "127.0.1.1"}
        lines = [f"{address} {host}\n" for host, address in seen.items()]
        (cluster.folder / f"hosts-{name}").write_text("".join(lines))
    subprocess.run(
        ["mount", "--bind", cluster.folder / f"hosts-{HEAD_NAME}", "/etc/hosts"], check=True
    )
    yield
    subprocess.run(["umount", "--lazy", "/etc/hosts"], check=True)


def on_host(cluster: Cluster, name: str) -> list[str]:
    """A prefix that runs a program there, in the shared folder."""
    script = 'hostname "$1" && mount --bind "$2" /etc/hosts && cd "$3" && shift 3 && exec "$@"'
    facts = [name, str(cluster.folder / f"hosts-{name}"), str(cluster.shared)]
    apart = ["unshare", "--uts", "--mount", "sh", "-c", script, "sh"]
    return [*cluster.hosts[name].prefix, *apart, *facts]
