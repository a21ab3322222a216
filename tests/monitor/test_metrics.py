"""/metrics, read by a real Prometheus and compared with what the job and the stand-ins say."""

import json
import re
import shutil
import signal
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

from cluster import ROOT, Json, eventually
from cluster_case import main
from diagnosis_case import DiagnosisCase
from fake_node import FakeNode
from monitor_case import ANY_PORT, Scrape

RULES = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/lockstep.json").read_text())


class Metrics(DiagnosisCase):
    def tool(self, name: str) -> Path:
        if not shutil.which("prometheus") and not shutil.which("apt-get"):
            self.skipTest("Install Prometheus.")
        finder = Path(__file__).with_name("find-prometheus.sh")
        return Path(subprocess.check_output([finder], text=True).strip()) / name

    def promtool(self, *arguments: object, text: str = "") -> None:
        command = [str(self.tool("promtool")), *map(str, arguments)]
        result = subprocess.run(command, input=text, text=True, capture_output=True)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)

    def start_prometheus(self) -> None:
        """With the example's configuration, pointed at this cluster."""
        folder = self.cluster.folder / "keys"
        shutil.copy(RULES / "alerts.yml", folder)
        text = (RULES / "prometheus.yml").read_text().replace("15s", "500ms")
        for example, log in {
            "head.example.org:7421": "coordinator",
            "node-1.example.org:7422": "agent-a",
            "node-2.example.org:7422": "agent-b",
        }.items():
            text = text.replace(example, self.url_of(log).split("/")[-1])
        (folder / "prometheus.yml").write_text(text)
        self.promtool("check", "config", folder / "prometheus.yml")
        self.cluster.spawn(
            "prometheus",
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={self.cluster.folder / 'series'}",
            "--web.listen-address=127.0.0.1:0",
            program=str(self.tool("prometheus")),
            environment={"LD_PRELOAD": ""},
        )
        pattern = r"address=(127\.0\.0\.1:[1-9]\d*)"
        self.prometheus = eventually(lambda: re.findall(pattern, self.cluster.log("prometheus")))[0]
        eventually(lambda: "Server is ready" in self.cluster.log("prometheus"))

    def query(self, expression: str) -> list[Json]:
        url = f"http://{self.prometheus}/api/v1/query?query={urllib.parse.quote(expression)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            result: list[Json] = json.load(reply)["data"]["result"]
        return result

    def test_the_alert_rules_pass_their_tests(self) -> None:
        self.promtool("check", "rules", RULES / "alerts.yml")
        self.promtool("test", "rules", RULES / "alerts_test.yml")
        self.assertEqual(
            set(re.findall(r"alert: (\w+)", (RULES / "alerts.yml").read_text())),
            set(re.findall(r"- alertname: (\w+)", (RULES / "alerts_test.yml").read_text())),
        )

    def test_prometheus_scrapes_a_job_and_answers_every_query_of_the_dashboard(self) -> None:
        nodes = [FakeNode(self.cluster, name) for name in "ab"]
        self.networked = True
        self.cluster.secure("localhost")
        self.start("", "--device-hour-price=2")
        for node in nodes:
            node.start(ANY_PORT)
        self.start_prometheus()
        self.await_scrape("agent-a", "gpu_up")
        nodes[0].set(0, xids=13)
        self.faults.arm("rank=", "totals", "", "delay 100000", always=True)
        job = self.cluster.submit(
            'name="a \\"b\\"\\\\"',
            "resources={device: cuda, workers: 2, threads: 1}",
            "training.precision=fp16",
            "data.validation_fraction=0.01",
            "evaluation.every_steps=5",
        )
        queries = [
            target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])
        ]
        self.assertGreater(len(queries), 30)
        for variable in DASHBOARD["templating"]["list"][1:]:
            queries.append(
                re.sub(r"label_values\((\w+), (\w+)\)", r'\1{\2!=""}', variable["query"])
            )
        for query in queries:
            for name, value in {"$job_id": job, "$node": "a|b", "$__rate_interval": "1m"}.items():
                query = query.replace(name, value)
            print(query)
            eventually(lambda query=query: self.query(query), pause=0.2)  # type: ignore[misc]
        (info,) = self.query("lockstep_job_info")
        self.assertEqual(info["metric"]["name"], 'a "b"\\')

        texts = [
            self.get("coordinator", "/metrics", **self.login()).text,
            self.scrape("agent-a").text,
        ]
        for text in texts:
            self.promtool("check", "metrics", text=text)
        served = set(re.findall(r"^# TYPE (\w+)", "".join(texts), re.MULTILINE))
        self.assertEqual([name for name in served if not name.startswith("lockstep_")], [])
        alerted = set(re.findall(r"lockstep_\w+", (RULES / "alerts.yml").read_text()))
        self.assertEqual(alerted - served, set())
        tables = re.findall(
            r"^\| (`[a-z].*?) \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE
        )
        documented = set(re.findall(r"`([a-z_]+)[`{]", " ".join(tables)))
        self.assertEqual({f"lockstep_{name}" for name in documented}, served)

    def test_a_mixture_of_experts_has_its_routers_series(self) -> None:
        self.start("a", slots=2)
        model = shutil.copytree(ROOT / "tests/golden/mixtral", self.cluster.shared / "mixtral")
        self.submit_held(f"model.path={model}", "resources.workers=2", "training.steps=9", step=4)
        scrape = self.await_scrape("coordinator", "job_expert_load_max")
        self.promtool("check", "metrics", text=scrape.text)
        self.assertGreater(scrape.one("job_expert_load_max"), 1)
        # It is 2 if each token's two picks are spread evenly.
        self.assertGreater(scrape.one("job_router_balance_loss"), 1.9)

    def test_a_jobs_series_agree_with_its_files_and_go_when_it_ends(self) -> None:
        self.start("a", "--device-hour-price=1", "--device-hour-price=CPU=3600", slots=2)
        self.cluster.run("status", "job-0")
        idle = self.scrape("coordinator")
        self.assertEqual(idle.one("rpc_calls_total", method="GetJob", code="NOT_FOUND"), 1)
        self.assertEqual(idle.one("free_devices", model="cpu"), 2)
        settings = ["resources.workers=2", "training.steps=30", "checkpoint.every_steps=10"]
        job = self.submit_held(*settings, step=15)
        self.cluster.signal(job["workers"][1]["pid"], signal.SIGKILL)
        self.cluster.await_job(job["id"], lambda now: now["attempt"] == 2)
        self.faults.release()
        self.assert_exits(self.cluster.run("wait", job["id"]), 0)
        usage = self.cluster.ask("status", job["id"])["usage"]
        # Some steps were taken twice, and count once.
        self.assertEqual(usage["tokens"], sum(line["tokens"] for line in self.cluster.metrics()))
        self.assertLess(usage["useful_seconds"], usage["running_seconds"])
        self.assertAlmostEqual(usage["device_seconds"], 2 * usage["running_seconds"])
        self.assertAlmostEqual(usage["cost"], usage["device_seconds"])
        self.assertRegex(self.cluster.run("status", job["id"]).stdout, r"% of it useful.*cost \d")
        ended = self.scrape("coordinator")
        self.assertNotIn("lockstep_job_", ended.text)
        self.assertEqual(
            (ended.one("restarts_total"), ended.one("jobs", state="succeeded")), (1, 1)
        )

        job = self.submit_held(*settings, step=15, output="second")
        self.cluster.submit(output="third")
        self.cluster.await_job(job["id"], lambda now: now["workers"][1]["metrics"]["step"] == 15)
        now = self.await_scrape("coordinator", "job_checkpoint_step")
        self.assertEqual(now.one("job_step", job_id=job["id"]), 15)
        self.assertEqual(now.one("job_tokens_total"), 15 * 256)
        self.assertEqual((now.one("jobs", state="queued"), now.one("free_devices")), (1, 0))
        self.assertEqual(now.all("job_mfu_ratio") + now.all("job_energy_joules_total"), [])
        self.faults.release()
        self.assert_exits(self.cluster.run("wait", job["id"]), 0)
        lines = self.cluster.metrics("second")
        self.assertAlmostEqual(now.one("job_loss"), lines[14]["loss"])
        for phase in ["forward", "backward", "optimizer", "exposed_communication", "data_wait"]:
            mean = sum(line[f"{phase}_seconds"] for line in lines[1:15]) / 14
            self.assertAlmostEqual(now.one("job_phase_seconds", rank="0", phase=phase), mean, 5)

    def test_an_agent_serves_what_nvml_and_sysfs_say(self) -> None:
        node = FakeNode(self.cluster, "a", gpus=3)
        self.start("")
        node.set(0, memory_used=5 << 30, throttles=0x45, uncorrected=2, millijoules=9000)
        node.set(1, celsius="unsupported", throttles="unsupported", millijoules="unsupported")
        node.start(ANY_PORT)
        first, second, third = node.uuids()
        self.await_scrape("agent-a", "gpu_up")
        node.set(0, xids="48 79", millijoules=12_000)
        node.set(2, lost=1)
        eventually(lambda: self.scrape("agent-a").one("gpu_energy_joules_total", gpu=first) == 3)
        node.set(0, millijoules=500)  # As after a reload of the driver.
        eventually(lambda: self.scrape("agent-a").one("gpu_energy_joules_total", gpu=first) == 3.5)
        now = self.scrape("agent-a")
        for name, value in {
            "gpu_utilization_ratio": 0.99,
            "gpu_memory_used_bytes": 5 << 30,
            "gpu_temperature_celsius": 61,
            "gpu_sm_clock_hertz": 1755e6,
            "gpu_power_watts": 690,
            "gpu_power_limit_watts": 700,
            "gpu_uncorrected_ecc_errors_total": 2,
            "gpu_xid_errors_total": 2,
            "gpu_last_xid": 79,
        }.items():
            self.assertAlmostEqual(now.one(name, node="a", gpu=first), value, msg=name)
        reasons = [
            labels["reason"]
            for name, labels, value in now.samples
            if name == "lockstep_gpu_throttled" and labels["gpu"] == first and value
        ]
        self.assertEqual(reasons, ["power_cap", "hardware_thermal"])
        for name in ["gpu_temperature_celsius", "gpu_throttled", "gpu_energy_joules_total"]:
            self.assertEqual(now.all(name, gpu=second), [])
        self.assertEqual(now.all("gpu_up"), [1, 1, 0])
        self.assertEqual(now.all("gpu_power_watts", gpu=third), [])
        self.assertIn(f"{first} reports Xid 79", self.cluster.log("agent-a"))
        self.assertEqual(now.one("infiniband_transmitted_bytes_total", device="mlx5_0"), 4000)
        self.assertEqual(now.one("infiniband_rate_bytes_per_second", port="1"), 25e9)
        self.assertEqual(now.one("infiniband_errors_total", counter="symbol_error"), 1000)
        self.assertEqual(now.all("infiniband_errors_total", counter="port_xmit_discards"), [])

    def test_a_power_limit_is_set_and_put_back(self) -> None:
        node = FakeNode(self.cluster, "a", gpus=2)
        self.start("")
        node.set(0, limit=650_000)
        node.set(1, limit=700_000, root=0)
        for watts, code, words in [(100, 2, "200 to 700 W"), (300, 1, "Only root")]:
            arguments = ["agent", f"--gpu-power-limit-watts={watts}"]
            agent = self.cluster.spawn(
                "refused", *arguments, environment=node.environment, program=node.program
            )
            self.assertEqual(agent.wait(60), code)
            self.assertIn(words, self.cluster.log("refused"))
            self.assertEqual([node.limit(0), node.limit(1)], [650_000, 700_000])
        self.assert_exits(self.cluster.run("agent", "--gpu-power-limit-watts=300"), 1, "no GPU")
        node.set(1, root=1)
        node.start("--gpu-power-limit-watts=300")
        self.assertEqual([node.limit(0), node.limit(1)], [300_000, 300_000])
        self.cluster.agents["a"].terminate()
        self.assertEqual(self.cluster.agents["a"].wait(60), 0)
        self.assertEqual([node.limit(0), node.limit(1)], [650_000, 700_000])

    def test_run_serves_the_coordinators_and_the_agents_series(self) -> None:
        self.hold_at(3)
        self.cluster.spawn("run", "run", *self.cluster.job_arguments(), ANY_PORT)
        eventually(self.faults.fired)
        now: Scrape = self.await_scrape("run", "job_tokens_per_second")
        self.assertEqual((now.one("agent_workers"), now.one("jobs", state="running")), (1, 1))
        self.assertEqual(self.get("run", "/api/jobs").json()["total"], 1)
        for price in ["H100", "-1", "a=nan", "a=1,b"]:
            result = self.cluster.run("run", self.cluster.job_file, f"--device-hour-price={price}")
            self.assert_exits(result, 2, "--device-hour-price", price)


if __name__ == "__main__":
    main()
