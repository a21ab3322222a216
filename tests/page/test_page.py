"""The coordinator's page in a real browser, over real jobs."""

import json
import re
import shutil
import signal
import unittest
from typing import Any

from browser import AVAILABLE, open_browser
from cluster import ROOT, eventually
from cluster_case import ClusterCase, main

HOSTILE = '<img src=//example.invalid/x onerror="window.hit=1"><script>window.hit=1</script>&amp;'


@unittest.skipUnless(AVAILABLE, "chromium and chromedriver are not on the PATH")
class PageTest(ClusterCase):
    browser: Any

    @classmethod
    def setUpClass(cls) -> None:
        cls.browser = open_browser()
        cls.addClassCleanup(cls.browser.quit)

    def setUp(self) -> None:
        super().setUp()
        self.cluster.secure("127.0.0.1")
        self.start("", "--metrics-listen=127.0.0.1:0")
        pattern = r"Serving metrics on https://([\w.:]+)"
        (self.address,) = eventually(lambda: re.findall(pattern, self.cluster.log("coordinator")))
        self.browser.get("about:blank")
        for log in ("browser", "performance"):
            self.browser.get_log(log)

    def open_page(self, role: str = "submitter") -> None:
        token = (self.cluster.folder / f"keys/{role}.token").read_text().strip()
        self.browser.get(f"https://anyone:{token}@{self.address}/")

    def script(self, source: str, *arguments: object) -> Any:
        return self.browser.execute_script(source, *arguments)

    def texts(self, selector: str) -> list[str]:
        """Of those that are visible."""
        found: list[str] = self.script(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter(e => e.getClientRects().length).map(e => e.textContent)",
            selector,
        )
        return found

    def await_text(self, selector: str, text: str) -> None:
        eventually(lambda: any(text in found for found in self.texts(selector)), pause=0.1)

    def curve(self, chart: str) -> list[list[float]]:
        points: list[list[float]] = self.script(
            f"return [...document.querySelector('#{chart} .curve').points].map(p => [p.x, p.y])"
        )
        return points[1:]

    def test_it_follows_a_job_through_a_restart_and_keeps_names_as_text(self) -> None:
        cluster = self.cluster
        self.open_page()
        self.await_text("#no-job", "There are no jobs yet")
        cluster.start_agent("<b>node", 3)
        # Of 4 sequences on 3 workers, one takes twice its share.
        settings = [f"name={HOSTILE}", "resources.workers=3", "training.steps=60"]
        job = self.submit_held(*settings, "training.global_batch_size=4")
        self.await_text("#loss-readout", f"{job['metrics']['loss']:.4f} at step 25")
        self.assertEqual(len(self.curve("throughput")), 25)
        self.assertEqual(self.texts("#nodes li"), ["<b>nodeready3 of 3 CPU slots busy"])

        cluster.signal(job["workers"][0]["pid"], signal.SIGKILL)
        self.await_text("#headline .state", "succeeded")
        self.await_text("#loss-readout", "at step 60")
        self.assert_curve_is([line["loss"] for line in cluster.metrics()])
        self.await_text("#failures", cluster.ask("status", job["id"])["failures"][0]["message"])
        self.assert_shows_diagnosis(job["id"])

        self.assertEqual(self.texts("#headline h2 > :first-child, #jobs strong"), [HOSTILE] * 2)
        self.assertEqual(self.browser.title, f"{HOSTILE} · Lockstep")
        self.assertIsNone(self.script("return window.hit || document.querySelector('img, b')"))
        self.assertEqual(self.browser.get_log("browser"), [])
        self.assertEqual(self.hosts_asked(), {self.address})
        self.assertTrue(self.script("return document.body.scrollWidth <= innerWidth"))

    def assert_curve_is(self, values: list[float]) -> None:
        """Each step is drawn once, at a height in proportion to its value."""
        heights = [y for _, y in self.curve("loss")]
        scale = (min(heights) - max(heights)) / (max(values) - min(values))
        for height, value in zip(heights, values, strict=True):
            self.assertAlmostEqual(height, max(heights) + scale * (value - min(values)), delta=0.2)

    def assert_shows_diagnosis(self, job: str) -> None:
        diagnosis = self.cluster.ask("diagnose", job)
        titles = [finding["title"] for finding in diagnosis["findings"]]
        eventually(lambda: self.texts(".finding strong") == titles)
        self.assertTrue(titles)
        self.assertIn(
            diagnosis["findings"][0]["advice"].replace("`", ""), self.texts(".finding")[0]
        )
        self.assertEqual(self.texts(".rank > :first-child"), [f"{i} · <b>node" for i in range(3)])
        forward = [rank["forward_seconds"] for rank in diagnosis["performance"]["ranks"]]
        shown = self.script(
            "return [...document.querySelectorAll('.bar .forward')].map(e => e.title)"
        )
        for title, seconds in zip(shown, forward, strict=True):
            _, number, unit = title.split()
            self.assertAlmostEqual(
                float(number) / {"ms": 1e3, "s": 1}[unit] / seconds, 1, delta=0.01
            )

    def hosts_asked(self) -> set[str]:
        events = (json.loads(e["message"])["message"] for e in self.browser.get_log("performance"))
        urls = (e["params"]["request"]["url"] for e in events if "request" in e["params"])
        return {url.split("/")[2].split("@")[-1] for url in urls if not url.startswith("data:")}

    def test_jobs_are_chosen_and_filtered_and_an_outage_is_admitted(self) -> None:
        cluster = self.cluster
        first, second = (cluster.submit(f"name={name}", output=name) for name in ("one", "two"))
        self.browser.get(f"https://{self.address}/api/jobs")
        self.assertNotIn(first, self.browser.page_source)
        self.open_page()
        self.await_text("#headline", second)
        self.await_text("#headline", cluster.ask("status", second)["message"])
        self.browser.find_element("css selector", f"a[href='#{first}']").click()
        self.await_text("#headline", first)
        self.browser.find_element("id", "filter").send_keys("TWO")
        self.assertEqual(self.texts("#jobs strong"), ["two"])
        for command in ("cancel", "delete"):
            self.assert_exits(cluster.run(command, first), 0)
        self.await_text("#no-job", first)
        cluster.kill_coordinator()
        self.await_text("#outage", "does not answer")

    def test_a_reader_sees_a_jobs_curves_and_not_its_logs(self) -> None:
        self.cluster.start_agent("a", 2)
        self.assert_exits(self.cluster.run("wait", self.cluster.submit("training.steps=3")), 0)
        self.open_page("reader")
        self.await_text("#logs", "Only they or an admin")
        self.assertEqual(len(self.curve("loss")), 3)

    def test_runs_are_laid_over_each_other_with_the_settings_that_differ(self) -> None:
        cluster = self.cluster
        cluster.start_agent("a", 2)
        sweep = cluster.job_arguments("training.steps=8", "data.validation_fraction=0.1")
        jobs = cluster.run("sweep", *sweep, "--vary=training.seed=1,2").stdout.split()
        self.assert_exits(cluster.run("wait", jobs[1]), 0)
        self.open_page()
        self.await_text("#logs", "Saved a checkpoint of step 8")
        self.assertEqual([len(self.curve(chart)) for chart in ("rate", "norm")], [8, 8])
        self.browser.find_element("css selector", ".toggle").click()
        self.await_text("#comparison", "out seed=1")
        self.assertEqual(self.texts("#comparison th")[:3], ["Run", "training.seed", "State"])
        self.assertEqual(self.texts("#comparison td:nth-child(2)"), ["2", "1"])
        best = [cluster.ask("status", job)["best_validation_loss"] for job in reversed(jobs)]
        self.assertEqual(self.texts("#validation-readout span"), [f"{one:.4f}" for one in best])
        self.assertEqual(len(self.texts("#loss .curve")), 2)
        self.assertEqual(self.texts("#logs"), [])

    def test_a_dpo_job_shows_its_pairs_figures_and_its_settings(self) -> None:
        cluster = self.cluster
        cluster.start_agent("a", 2)
        pairs = cluster.shared / "pairs.jsonl"
        pairs.write_bytes((ROOT / "tests/golden/preference/texts.jsonl").read_bytes())
        job = cluster.submit(
            f"data.train={pairs}",
            "data={tokenizer: bytes, sequence_length: 48, validation_fraction: 0.2}",
            "training={objective: dpo, dpo: {beta: 0.25}, steps: 6}",
        )
        self.assert_exits(cluster.run("wait", job), 0)
        self.open_page()
        self.await_text("#reward_margin-readout", "at step 6")
        self.assertEqual(len(self.curve("reward_accuracy")), 6)
        accuracy = cluster.metrics()[-1]["validation_reward_accuracy"]
        self.await_text("#figures", f"Validation accuracy{int(100 * accuracy + 0.5)}%")
        self.browser.find_element("css selector", "summary").click()
        self.await_text("#settings tr", "training.dpo.beta0.25")
        self.assertEqual(self.browser.get_log("browser"), [])

    def test_a_mixture_of_experts_shows_its_routers_figures_and_no_others(self) -> None:
        cluster = self.cluster
        cluster.start_agent("a", 2)
        model = shutil.copytree(ROOT / "tests/golden/mixtral", cluster.shared / "mixtral")
        job = cluster.submit(f"model.path={model}", "training.steps=4")
        self.assert_exits(cluster.run("wait", job), 0)
        self.open_page()
        self.await_text("#expert_load_max-readout", "at step 4")
        self.assertEqual(len(self.curve("router_balance_loss")), 4)
        self.assertEqual(len(self.texts("#figure-charts h2")), 3)

    def test_any_series_is_drawn_inside_its_chart(self) -> None:
        self.cluster.submit()
        self.open_page()
        self.await_text("#loss", "No steps yet")
        strays = self.script("""
            let seed = 1;
            const random = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
            const pick = (choices) => choices[Math.floor(random() * choices.length)];
            const strays = [];
            for (let trial = 0; trial < 150; ++trial) {
              const [first, level] = [pick([1, 999999]), pick([0, 1e-7, 2.5, 1e12])];
              const [noise, length] = [pick([0, 1e-12, 0.01, 100]), pick([1, 2, 7, 3000])];
              charts[0].draw(Array.from({length}, (_, i) => ({
                step: first + i,
                loss: i % 5 === 4 ? null : level * (1 + noise * random()),
                validation_loss: i % 3 ? undefined : level,
              })));
              const chart = document.getElementById("loss");
              const {width, height} = chart.getBoundingClientRect();
              const points = [...chart.querySelector(".spread").points];
              const inside = (p) => p.x >= 0 && p.x <= width && p.y >= 0 && p.y <= height;
              if (!points.length || !points.every(inside) || chart.children.length > 200 ||
                  /NaN|Infinity/.test(chart.outerHTML)) strays.push([first, level, noise, length]);
            }
            return strays;""")
        self.assertEqual(strays, [])


if __name__ == "__main__":
    main()
