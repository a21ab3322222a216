"""Files that change under a live job or coordinator, and jobs that are refused at submit."""

import os
import shutil
import signal
import socket
import urllib.request

from cluster import ROOT, eventually
from cluster_case import ClusterCase, main


class Files(ClusterCase):
    def test_a_job_stops_when_its_folder_is_replaced_and_leaves_the_new_one_alone(self) -> None:
        cluster = self.cluster
        self.start("ab")
        job = self.submit_held("training.seed=2")
        shutil.rmtree(cluster.shared / "out")
        first_half = ["schedule.kind=constant", "training.steps=20"]
        self.assert_exits(cluster.run("run", *cluster.job_arguments(*first_half)), 0)
        before = sorted(cluster.shared.glob("out/**/*"))
        self.faults.release()
        self.assert_exits(cluster.run("wait", job["id"]), 1, f"{cluster.shared}/out was removed")
        self.assertEqual(sorted(cluster.shared.glob("out/**/*")), before)
        self.assert_recovers(cluster.submit(first_half[0]), first_half[0], restarts=0)

    def test_a_removed_folder_is_not_made_again_by_a_save_or_a_restart(self) -> None:
        cluster = self.cluster
        self.start("ab")
        for output, kill in [("saving", False), ("restarting", True)]:
            job = self.submit_held(output=output)
            shutil.rmtree(cluster.shared / output)
            if kill:
                cluster.signal(job["workers"][0]["pid"], signal.SIGKILL)
            self.faults.release()
            self.assert_exits(cluster.run("wait", job["id"]), 1, f"{output} was removed")
            self.assertFalse((cluster.shared / output).exists())

    def test_a_second_job_on_a_queued_jobs_folder_is_refused_at_submit(self) -> None:
        self.start("")
        first = self.cluster.submit()
        for flags in [[], ["--validate-only"]]:
            second = self.cluster.run("submit", *self.cluster.job_arguments(), *flags)
            self.assert_exits(second, 1, f"in use by {first}")
        self.cluster.ask("cancel", first)
        self.cluster.submit()

    def test_a_shard_that_is_edited_or_truncated_fails_the_job_by_name(self) -> None:
        cluster = self.cluster
        self.start("ab")
        tokens = cluster.shared / "tokens.bin"
        before, times = tokens.read_bytes(), tokens.stat()
        for output in ["edited", "truncated"]:
            job = self.submit_held(output=output)
            with tokens.open("r+b") as file:
                file.seek(2000)
                file.write(bytes([before[2000] ^ 1])) if output == "edited" else file.truncate(0)
            os.utime(tokens, ns=(times.st_atime_ns, times.st_mtime_ns))
            self.faults.release()
            self.assert_exits(cluster.run("wait", job["id"]), 1, str(tokens))
            failure = cluster.ask("status", job["id"])["failures"][0]
            self.assertEqual(failure["message"], f"{tokens} changed while it was being read.")
            self.assertEqual(failure["node"], "")
            tokens.write_bytes(before)

    def test_moving_the_inputs_away_costs_a_running_job_nothing(self) -> None:
        cluster = self.cluster
        self.start("ab")
        shutil.copy(ROOT / "tests/stored/v1/start/tokenizer.json", cluster.shared / "model")
        job = self.submit_held()
        for name in ["model", "tokens.bin"]:
            (cluster.shared / name).rename(cluster.shared / f"moved-{name}")
        self.faults.release()
        self.assert_exits(cluster.run("wait", job["id"]), 0)
        self.assertTrue((cluster.shared / "out/model/tokenizer.json").exists())

    def test_validation_data_may_not_change_between_a_jobs_own_attempts(self) -> None:
        cluster = self.cluster
        self.start("ab")
        held_out = cluster.shared / "held.txt"
        held_out.write_text("one text")
        job = self.submit_held(f"data.validation={held_out}", "data.tokenizer=bytes")
        held_out.write_text("another")
        cluster.signal(job["workers"][0]["pid"], signal.SIGKILL)
        self.assert_exits(cluster.run("wait", job["id"]), 1, f"{held_out} has changed")

    def test_a_job_whose_metrics_were_removed_does_not_succeed_in_silence(self) -> None:
        self.start("ab")
        job = self.submit_held()
        (self.cluster.shared / "out/metrics.jsonl").unlink()
        self.faults.release()
        self.assert_exits(self.cluster.run("wait", job["id"]), 1, "metrics.jsonl", "are whole")
        self.assert_exits(self.cluster.run("wait", self.cluster.submit()), 0)

    def test_a_node_with_an_unwritable_cache_fails_no_job(self) -> None:
        cluster = self.cluster
        self.start("")
        cluster.start_agent("a", 1, environment={"LOCKSTEP_CACHE_DIR": f"{cluster.job_file}/no"})
        cluster.start_agent("b")
        (cluster.shared / "a.txt").write_text("some words " * 100)
        settings = [f"data={{train: '{cluster.shared}/a.txt', tokenizer: bytes}}"]
        settings += ["resources.workers=1", "training.steps=2"]
        jobs = [cluster.submit(*settings, output=f"out{index}") for index in range(6)]
        for job in jobs:
            self.assert_exits(cluster.run("wait", job), 0)
        self.assertIn("LOCKSTEP_CACHE_DIR", cluster.node("a")["message"])

    def test_a_coordinator_whose_state_is_gone_acknowledges_no_job(self) -> None:
        self.start("")
        shutil.rmtree(self.cluster.folder / "state")
        submit = self.cluster.spawn("submit", "submit", *self.cluster.job_arguments())
        eventually(lambda: self.cluster.coordinator.poll() or submit.poll() is not None)
        self.assertNotIn("job-", self.cluster.log("submit"))
        self.assertEqual(self.cluster.coordinator.wait(30), 1)
        self.assertIn("lockstep.db was removed", self.cluster.log("coordinator"))

    def test_submit_reads_the_first_records_and_status_keeps_the_notices(self) -> None:
        cluster = self.cluster
        self.start("a", slots=2)
        data = cluster.shared / "a.jsonl"
        settings = [f"data={{train: '{data}', tokenizer: bytes}}", "training.steps=2"]
        record = '{"prompt": "Is it late?", "completion": "Not yet.", "label": LABEL}\n'
        data.write_text(record.replace("LABEL", "false"))
        for flags in [[], ["--validate-only"]]:
            result = cluster.run("submit", *cluster.job_arguments(*settings), *flags)
            self.assert_exits(result, 2, "data.train[0]", f"{data}:1", "label: false")
        self.assertEqual(cluster.ask("jobs")["jobs"], [])
        data.write_text(record.replace("LABEL", "true") * 9)
        job = cluster.submit(*settings)
        self.assert_exits(cluster.run("wait", job), 0)
        status = cluster.run("status", job).stdout
        self.assertIn(f'"label" (9 records, the first at {data}:1)', status)

    def test_a_named_pipe_is_refused_and_does_not_hang_the_coordinator(self) -> None:
        cluster = self.cluster
        self.start("")
        for name in ["tokens.bin", "model/config.json"]:
            (cluster.shared / name).unlink()
            os.mkfifo(cluster.shared / name)
            submit = cluster.spawn("submit", "submit", *cluster.job_arguments())
            self.assertEqual(submit.wait(30), 2)
            self.assertIn(f"{name} is not a regular file", cluster.log("submit"))

    def test_a_default_name_cannot_forge_a_line(self) -> None:
        self.start("")
        job = self.cluster.submit(output="a\nb\x1b[2J\u202e")
        for command in [["jobs"], ["status", job]]:
            shown = self.cluster.run(*command).stdout
            self.assertIn(r"a\nb\x1b[2J\u202e", shown)
            self.assertNotRegex(shown, "\nb|\x1b|\u202e")

    def test_a_very_long_word_is_tokenized_in_little_memory(self) -> None:
        word = self.cluster.shared / "word.txt"
        word.write_text("thewindow" * 900_000)
        flags = ["--tokenizer", ROOT / "tests/tokenizer/golden/gpt2", "--output", f"{word}.bin"]
        _, status, usage = os.wait4(self.cluster.spawn("tokenize", "tokenize", word, *flags).pid, 0)
        self.assertEqual(status, 0)
        self.assertLess(usage.ru_maxrss * 1024, 20 * word.stat().st_size)

    def test_idle_connections_do_not_block_the_liveness_probe(self) -> None:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.start("", f"--metrics-listen=127.0.0.1:{port}")
        for _ in range(700):
            self.addCleanup(socket.create_connection(("127.0.0.1", port), timeout=10).close)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/healthz", timeout=10) as reply:
            self.assertEqual(reply.status, 200)


if __name__ == "__main__":
    main()
