"""What the chart asks of Kubernetes. check_kubernetes.py has a real API server judge it."""

import shutil
import subprocess
import tomllib
import unittest

import yaml
from chart import CHART, helm_template, render
from cluster import LOCKSTEP, ROOT, Json
from cluster_case import main


def pod_of(objects: dict[str, Json], component: str) -> Json:
    pod: Json = objects[f"StatefulSet/lockstep-{component}"]["spec"]["template"]["spec"]
    return pod


class VersionTest(unittest.TestCase):
    def test_the_chart_and_the_client_have_the_programs_version(self) -> None:
        version = subprocess.check_output([LOCKSTEP, "--version"], text=True).split()[1]
        chart = yaml.safe_load((ROOT / CHART / "Chart.yaml").read_text())
        client = tomllib.loads((ROOT / "python/pyproject.toml").read_text())["project"]
        self.assertEqual({chart["version"], chart["appVersion"], client["version"]}, {version})


@unittest.skipUnless(shutil.which("helm"), "helm is not on the PATH")
class ChartTest(unittest.TestCase):
    def test_it_lints(self) -> None:
        subprocess.run(["helm", "lint", "--strict", CHART], check=True)

    def test_agents_get_gpus_shared_memory_and_time_to_save(self) -> None:
        settings = ["agent.gpus=8", "agent.stopGraceSeconds=900", "agent.resources.limits.cpu=64"]
        pod = pod_of(render(*settings), "agent")
        (container,) = pod["containers"]
        self.assertEqual(container["resources"]["limits"], {"cpu": 64, "nvidia.com/gpu": 8})
        self.assertIn("--device=cuda", container["args"])
        self.assertIn("--stop-grace-seconds=900", container["args"])
        self.assertGreater(pod["terminationGracePeriodSeconds"], 900)
        (shm,) = (m["name"] for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm")
        (volume,) = (volume for volume in pod["volumes"] if volume["name"] == shm)
        self.assertEqual(volume["emptyDir"]["medium"], "Memory")

    def test_with_no_gpus_it_asks_nothing_of_nvidia(self) -> None:
        self.assertNotIn("nvidia.com", helm_template("agent.gpus=0").stdout)

    def test_only_agents_reach_workers_and_an_empty_list_lets_nobody_in(self) -> None:
        objects = render()
        agents = objects["StatefulSet/lockstep-agent"]["spec"]["template"]["metadata"]["labels"]
        own = {"from": [{"podSelector": {"matchLabels": agents}}]}
        rules = objects["NetworkPolicy/lockstep-agent"]["spec"]["ingress"]
        self.assertEqual([rule for rule in rules if "ports" not in rule], [own])
        closed = render("networkPolicy.clients=null", "networkPolicy.scrapers=null")
        rules = closed["NetworkPolicy/lockstep-coordinator"]["spec"]["ingress"]
        self.assertEqual(rules, [own | {"ports": [{"port": "api"}]}])

    def test_what_exists_is_used_and_not_made(self) -> None:
        objects = render("credentials.existingSecret=keys", "shared.existingClaim=data")
        self.assertFalse([name for name in objects if name.startswith(("Secret", "Persistent"))])
        for component in ("agent", "coordinator"):
            volumes = {volume["name"]: volume for volume in pod_of(objects, component)["volumes"]}
            self.assertEqual(volumes["credentials"]["secret"]["secretName"], "keys")
            self.assertEqual(volumes["shared"]["persistentVolumeClaim"]["claimName"], "data")

    def test_a_bucket_replaces_the_shared_volume_unless_a_claim_is_named(self) -> None:
        bucket = ["bucket.path=s3://team/runs", "bucket.serviceAccountName=trainer"]
        self.assertNotIn("shared", helm_template(*bucket).stdout)
        objects = render(*bucket, "shared.existingClaim=data")
        arguments = pod_of(objects, "coordinator")["containers"][0]["args"]
        self.assertLessEqual(
            {"--allow-path=s3://team/runs", "--allow-path=/shared", "--storage=s3://team/runs"},
            set(arguments),
        )
        self.assertEqual(pod_of(objects, "agent")["serviceAccountName"], "trainer")

    def test_a_service_monitor_finds_each_service(self) -> None:
        objects = render("serviceMonitor.enabled=true")
        for name in ("lockstep-agent", "lockstep-coordinator"):
            monitor, service = objects[f"ServiceMonitor/{name}"]["spec"], objects[f"Service/{name}"]
            labels = service["metadata"]["labels"]
            self.assertLessEqual(monitor["selector"]["matchLabels"].items(), labels.items())
            ports = [port["name"] for port in service["spec"]["ports"]]
            self.assertIn(monitor["endpoints"][0]["port"], ports)

    def test_a_mistaken_value_is_named(self) -> None:
        for setting, named in (("agent.gpu=8", "gpu"), ("agent.gpus=-1", "gpus")):
            result = helm_template(setting)
            self.assertNotEqual(result.returncode, 0)
            self.assertIn(named, result.stderr)


if __name__ == "__main__":
    main()
