"""The chart's own containers as local processes, with this test in the kubelet's place.

Each has a network namespace, its volumes on a read-only root, and process id 1.
"""

import base64
import json
import os
import re
import signal
import ssl
import subprocess
import unittest
import urllib.request
from pathlib import Path

from chart import NAMESPACE, render
from cluster import Cluster, Json, eventually
from cluster_case import ClusterCase, main
from network import HEAD_ADDRESS, Host
from object_store import ObjectStore
from sandbox import isolate_or_skip, sandboxed


class Pod:
    def __init__(self, cluster: Cluster, objects: dict[str, Json], name: str) -> None:
        self.cluster, self.objects, self.name = cluster, objects, name
        self.spec = objects[f"StatefulSet/{name.rpartition('-')[0]}"]["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        self.host = cluster.hosts[name] = Host()
        self.folder = cluster.folder / name

    def volume(self, name: str) -> Path:
        # One that the pod does not list comes from its StatefulSet's template.
        volume: Json = next((each for each in self.spec["volumes"] if each["name"] == name), {})
        if claim := volume.get("persistentVolumeClaim"):
            assert f"PersistentVolumeClaim/{claim['claimName']}" in self.objects
            return self.cluster.shared
        folder = self.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        if secret := volume.get("secret"):
            data = self.objects[f"Secret/{secret['secretName']}"]["data"]
            for item in secret.get("items", [{"key": key, "path": key} for key in data]):
                (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
        return folder

    def command(self) -> list[str]:
        """The start of a command line that runs in the container."""
        fields = {"metadata.name": self.name, "status.podIP": self.host.address}

        def value_from(source: Json) -> str:
            if secret := source.get("secretKeyRef"):
                return str(self.objects[f"Secret/{secret['name']}"]["stringData"][secret["key"]])
            return fields[source["fieldRef"]["fieldPath"]]

        self.environment = {
            each["name"]: each["value"] if "value" in each else value_from(each["valueFrom"])
            for each in self.container["env"]
        }
        writable: dict[str, Path] = {}
        read_only = {"/etc/hosts": self.cluster.folder / "hosts"}
        for mount in self.container["volumeMounts"]:
            mounts = read_only if mount.get("readOnly") else writable
            mounts[mount["mountPath"]] = self.volume(mount["name"])
        inside = sandboxed(self.environment, writable, read_only)
        return [*self.host.prefix, *inside, "--unshare-pid", "--as-pid-1"]

    def start(self) -> None:
        command = self.command()
        words = self.container["command"] + self.container["args"]
        expanded = [re.sub(r"\$\((\w+)\)", lambda m: self.environment[m[1]], w) for w in words]
        with (self.cluster.folder / f"{self.name}.log").open("ab") as log:
            self.process = subprocess.Popen([*command, *expanded], stderr=log)

    def terminate(self) -> int:
        pid = self.process.pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGTERM)
        return self.process.wait(self.spec.get("terminationGracePeriodSeconds", 30))

    def passes(self, probe: str) -> bool:
        assert self.process.poll() is None, f"{self.name} has exited"
        get = self.container[probe]["httpGet"]
        (port,) = (p["containerPort"] for p in self.container["ports"] if p["name"] == get["port"])
        url = f"{get['scheme']}://{self.host.address}:{port}{get['path']}"
        try:
            # Like the kubelet, it has no token and checks no certificate.
            urllib.request.urlopen(url, context=ssl._create_unverified_context()).close()
        except OSError:
            return False
        return True


class PodsTest(ClusterCase):
    def start_pod(self, pod: Pod) -> None:
        pod.start()
        self.addCleanup(pod.process.wait)
        self.addCleanup(pod.process.kill)
        eventually(lambda: pod.passes("startupProbe"))

    def test_the_charts_containers_outlive_deleted_pods_and_finish_a_job(self) -> None:
        cluster = self.cluster
        objects = render("agent.gpus=0", "serviceMonitor.enabled=true")
        head = Pod(cluster, objects, "lockstep-coordinator-0")
        agents = [Pod(cluster, objects, f"lockstep-agent-{i}") for i in range(2)]
        service = objects["Service/lockstep-coordinator"]["metadata"]["name"]
        (cluster.folder / "hosts").write_text(f"{head.host.address} {service}.{NAMESPACE}.svc\n")
        # Pods start in any order.
        for agent in agents:
            self.start_pod(agent)
            self.assertTrue(agent.passes("livenessProbe"))
            self.assertFalse(agent.passes("readinessProbe"))
            secrets = sorted(path.name for path in (agent.folder / "credentials").iterdir())
            self.assertEqual(secrets, ["agent.token", "ca.pem"])
        self.start_pod(head)
        eventually(lambda: all(pod.passes("readinessProbe") for pod in (head, *agents)))

        exec_in_head = [*head.command(), "lockstep"]

        def ask(*arguments: str) -> Json:
            answer: Json = json.loads(
                subprocess.check_output([*exec_in_head, *arguments, "--json"])
            )
            return answer

        endless = ask("submit", "/shared/job.yaml", "--set=training.steps=10000000")["id"]
        eventually(cluster.metrics)
        self.assert_scrapes(objects["ServiceMonitor/lockstep-coordinator"], head)
        for pod in (agents[1], head):
            self.assertEqual(pod.terminate(), 0)
        saved = len(cluster.metrics())
        for pod in (head, agents[1]):
            self.start_pod(pod)
        eventually(lambda: len(cluster.metrics()) > saved + 1)
        cancelled = ask("cancel", endless)
        self.assertEqual((cancelled["attempt"], cancelled["restarts"]), (2, 0))

        job = ask("submit", "/shared/job.yaml", "--set=output_dir=/shared/finished")["id"]
        self.assertEqual(ask("wait", job)["state"], "SUCCEEDED")
        self.assertTrue(cluster.weights("finished"))
        for line in cluster.log(agents[0].name).splitlines():
            self.assertIsInstance(json.loads(line), dict)

    @unittest.skipUnless(ObjectStore.available(), "weed is not on the PATH")
    def test_with_a_bucket_the_pods_share_no_volume(self) -> None:
        cluster = self.cluster
        store = ObjectStore(cluster.folder / "store", HEAD_ADDRESS)
        self.addCleanup(store.close)
        store.put_folder("team", cluster.shared)
        objects = render(
            "agent.gpus=0",
            "bucket.path=s3://runs/team",
            f"bucket.endpoint={store.environment['AWS_ENDPOINT_URL']}",
            "bucket.credentialsSecret=keys",
        )
        objects["Secret/keys"] = {"stringData": store.environment}
        head = Pod(cluster, objects, "lockstep-coordinator-0")
        pods = [head, *(Pod(cluster, objects, f"lockstep-agent-{i}") for i in range(2))]
        service = f"lockstep-coordinator.{NAMESPACE}.svc"
        (cluster.folder / "hosts").write_text(f"{head.host.address} {service}\n")
        for pod in pods:
            pod.container["env"].append({"name": "AWS_EC2_METADATA_DISABLED", "value": "true"})
            self.start_pod(pod)
        eventually(lambda: all(pod.passes("readinessProbe") for pod in pods))
        # The job file is read from the bucket too, and its paths are relative to it.
        submit = ["lockstep", "submit", "s3://runs/team/job.yaml", "--set=training.steps=4"]
        job = json.loads(subprocess.check_output([*head.command(), *submit, "--json"]))["id"]
        subprocess.run([*head.command(), "lockstep", "wait", job], check=True)
        self.assertIn("model.safetensors", store.model("team/out"))

    def assert_scrapes(self, monitor: Json, head: Pod) -> None:
        (endpoint,) = monitor["spec"]["endpoints"]
        secret, tls = head.folder / "credentials", endpoint["tlsConfig"]
        token = (secret / endpoint["authorization"]["credentials"]["key"]).read_text()
        name = tls["serverName"]
        curl = ["curl", "--fail", "--silent", "--cacert", secret / tls["ca"]["secret"]["key"]]
        curl += ["--oauth2-bearer", token, "--resolve", f"{name}:7421:{head.host.address}"]
        url = f"{endpoint['scheme']}://{name}:7421/metrics"
        self.assertIn(b"lockstep_", subprocess.check_output([*curl, url]))


if __name__ == "__main__":
    isolate_or_skip("bwrap", "helm", "curl")
    main()
