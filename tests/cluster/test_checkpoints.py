"""Saves that are cut short, fail or are damaged, and folders that two jobs want."""

import os
import shutil
import signal
from collections.abc import Callable
from pathlib import Path

from cluster import eventually
from cluster_case import ClusterCase, main


class Checkpoints(ClusterCase):
    def test_a_kill_after_each_stage_of_a_save_leaves_one_to_resume_from(self) -> None:
        self.start("ab")
        for index, (rank, call, subject, resumed) in enumerate(
            [
                (1, "write", "step-00000020/rank-00001", 10),
                (0, "sync", "step-00000020/rank-00000", 10),
                (1, "rename", "step-00000020/rank-00001", 10),
                (0, "sync", "step-00000020/manifest.json", 10),
                (0, "rename", "step-00000020/manifest.json", 20),
                (0, "remove", "step-00000010/manifest.json", 20),
            ]
        ):
            with self.subTest(call=call, subject=subject):
                self.faults.arm(f"rank={rank}", call, subject, "kill-after")
                job = self.cluster.submit("checkpoint.keep=1", output=f"out{index}")
                self.assert_recovers(job, restarts=1, output=f"out{index}")
                watched = self.cluster.run("watch", job).stderr
                self.assertRegex(watched, f"Resuming from step ({resumed}|20)\\.")
                folder = self.cluster.shared / f"out{index}/checkpoints"
                left = [str(path.relative_to(folder)) for path in folder.glob("*/step-*")]
                self.assertEqual(left, ["attempt-0002/step-00000040"])

    def test_steps_go_on_while_the_writer_is_held_and_it_saves_one_steps_state(self) -> None:
        self.start("ab")
        self.faults.arm("rank=1", "write", "step-00000010/rank-00001", "hold")
        job = self.cluster.submit("checkpoint.keep=9")
        eventually(lambda: len(self.cluster.metrics()) == 20)
        self.assertEqual(self.cluster.checkpoints(), [])
        self.faults.release()
        self.assert_recovers(job, "checkpoint.keep=9", restarts=0)
        shard = "checkpoints/attempt-0001/step-00000010/rank-00001.safetensors"
        held, undisturbed = (self.cluster.shared / name / shard for name in ["out", "undisturbed"])
        self.assertTrue(held.read_bytes() == undisturbed.read_bytes())

    def test_everything_is_synced_before_the_manifest_and_pruned_after_it(self) -> None:
        self.faults.arm("lockstep-worker", "sync rename remove", "out/", "note", always=True)
        run = ["run", *self.cluster.job_arguments("training.steps=20", "checkpoint.keep=1")]
        self.assertEqual(self.cluster.spawn("run", *run).wait(), 0)
        calls = [call.replace(f"{self.cluster.shared}/out/", "") for call in self.faults.fired()]
        attempt = "checkpoints/attempt-0001"
        step = f"{attempt}/step-00000020"
        for rank in ["rank-00000.safetensors", "rank-00001.safetensors"]:
            remaining = iter(calls)
            for call in [
                f"sync {step}/{rank}.partial$",
                f"rename {step}/{rank}",
                f"sync {step}$",
                "sync metrics.jsonl$",
                f"sync {step}/manifest.json.partial$",
                f"rename {step}/manifest.json",
                f"sync {step}$",
                f"sync {attempt}$",
                f"remove {attempt}/step-00000010/manifest.json",
            ]:
                self.assertTrue(call in remaining, f"{call} is not in its place in {calls}")

    def test_a_failed_sync_drops_that_save_and_fails_the_job_if_it_recurs_or_is_last(self) -> None:
        self.start("ab")
        self.faults.arm("rank=1", "sync", "step-00000020/rank-00001", "eio")
        job = self.cluster.submit()
        self.assert_recovers(job, restarts=0)
        self.assertIn("step 20 was not saved", self.cluster.run("watch", job).stderr)
        self.assertEqual([name[-2:] for name in self.cluster.checkpoints()], ["10", "30", "40"])

        for output, steps, failed in [("recurs", 90, 40), ("last", 20, 20)]:
            self.faults.arm("rank=1", "sync", "rank-00001", "eio", skip=1, always=True)
            job = self.cluster.submit(f"training.steps={steps}", output=output)
            result = self.cluster.run("wait", job)
            self.assert_exits(result, 1, f"step {failed} was not saved", "Input/output error")
            self.assertEqual(self.cluster.checkpoints(output), ["attempt-0001/step-00000010"])

    def test_each_kind_of_damage_falls_back_to_the_checkpoint_before(self) -> None:
        cluster = self.cluster
        self.assert_exits(cluster.run("run", *cluster.job_arguments(output="undisturbed")), 0)

        def swap(folder: Path) -> None:
            (folder / "rank-00000.safetensors").rename(folder / "other")
            (folder / "rank-00001.safetensors").rename(folder / "rank-00000.safetensors")
            (folder / "other").rename(folder / "rank-00001.safetensors")

        shard = "rank-00001.safetensors"
        damages: dict[str, Callable[[Path], object]] = {
            "cut": lambda at: (at / shard).write_bytes((at / shard).read_bytes()[:-4]),
            "deleted": lambda at: (at / shard).unlink(),
            "swapped": swap,
            "emptied": lambda at: (at / "manifest.json").write_text(""),
        }
        for name, damage in damages.items():
            shutil.copytree(
                cluster.shared / "undisturbed",
                cluster.shared / name,
                ignore=shutil.ignore_patterns("model*"),
            )
            damage(cluster.shared / name / "checkpoints/attempt-0001/step-00000040")
            result = cluster.run("run", *cluster.job_arguments("checkpoint.keep=2", output=name))
            self.assert_exits(result, 0, "damaged checkpoint", "Resuming from step 30")
            self.assert_like_undisturbed(output=name)
            sound = ["attempt-0001/step-00000030", "attempt-0002/step-00000040"]
            self.assertEqual(cluster.checkpoints(name), sound)

    def test_it_saves_by_the_minute(self) -> None:
        self.start("ab")
        by_time = "checkpoint={every_steps: 0, every_minutes: 0.002}"
        job = self.cluster.submit(by_time, "training.steps=1000000")
        first = self.cluster.await_job(job, lambda now: now["checkpoint_step"] > 0)
        self.cluster.await_job(job, lambda now: now["checkpoint_step"] > first["checkpoint_step"])

    def test_any_number_of_workers_resumes_chats_with_unequal_masks(self) -> None:
        chats = Path(__file__).parents[1] / "golden/chats.jsonl"
        settings = [
            f"data={{train: '{chats}', tokenizer: bytes, sequence_length: 128}}",
            "schedule.kind=constant",
            "training.global_batch_size=5",
        ]
        for steps, (workers, sharding) in enumerate(
            [(4, "gradients"), (3, "none"), (1, "none"), (4, "optimizer")], 1
        ):
            layout = [f"resources.workers={workers}", f"tuning.sharding={sharding}"]
            job = self.cluster.job_arguments(*settings, *layout, f"training.steps={2 * steps}")
            self.assert_exits(self.cluster.run("run", *job), 0)
        self.assert_like_undisturbed(*settings, "training.steps=8", exact=False)

    def test_changed_data_is_found_on_resuming_but_a_touch_is_not(self) -> None:
        cluster = self.cluster
        self.start("ab")
        tokens = cluster.shared / "tokens.bin"
        glob = f"data.train={cluster.shared / '*.bin'}"
        job = self.submit_held(glob)
        before, times = tokens.read_bytes(), tokens.stat()
        cluster.ask("pause", job["id"])
        self.release_to_stop()
        cluster.await_job(job["id"], lambda now: now["state"] == "PAUSED")
        tokens.write_bytes(before[:2000] + bytes([before[2000] ^ 1]) + before[2001:])
        os.utime(tokens, ns=(times.st_atime_ns, times.st_mtime_ns))
        cluster.ask("resume", job["id"])
        self.assert_exits(cluster.run("wait", job["id"]), 1, f"the data in {tokens} is not")
        tokens.write_bytes(before)
        shutil.copy(tokens, cluster.shared / "z.bin")
        self.assert_exits(
            cluster.run("wait", cluster.submit(glob)), 1, "1 file of data, and this job has 2"
        )
        (cluster.shared / "z.bin").unlink()
        self.assert_recovers(cluster.submit(glob), restarts=0)

    def test_a_live_folder_is_refused_even_through_a_link_but_a_dead_owner_is_not(self) -> None:
        self.start("a", slots=4)
        job = self.submit_held("resources.max_restarts=0")
        (self.cluster.shared / "link").symlink_to("out")
        for command, message in [("submit", "in use by job-"), ("run", "in use by another job")]:
            second = self.cluster.run(command, *self.cluster.job_arguments(output="link"))
            self.assert_exits(second, 1, message)
        self.cluster.signal(job["workers"][0]["pid"], signal.SIGKILL)
        self.assert_exits(self.cluster.run("wait", job["id"]), 1, "Rank 0 on a", "0 restarts")
        self.assert_recovers(self.cluster.submit(output="link"), restarts=0)


if __name__ == "__main__":
    main()
