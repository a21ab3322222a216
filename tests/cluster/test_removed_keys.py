"""tuning.measure_buckets is gone, and what was stored with it still opens."""

import contextlib
import json
import shutil
import sqlite3

from cluster import ROOT
from cluster_case import ClusterCase, main

QUICK = ["training.steps=1", "resources.workers=2"]
# On the wire: ResolvedJob.spec, JobSpec.tuning and TuningSpec.measure_buckets, which is true.
MEASURES_BUCKETS = bytes([1 << 3 | 2, 4, 9 << 3 | 2, 2, 10 << 3, 1])


class RemovedKeys(ClusterCase):
    def test_a_job_file_that_sets_one_is_told_to_delete_it(self) -> None:
        with self.cluster.job_file.open("a") as file:
            file.write("tuning: {measure_buckets: false}\n")
        result = self.cluster.run("plan", self.cluster.job_file)
        self.assert_exits(result, 2, "job.yaml:10: tuning.measure_buckets", "removed, so delete it")

    def test_a_folder_that_holds_one_is_compared_exported_and_resumed(self) -> None:
        cluster, out = self.cluster, self.cluster.shared / "out"
        self.assert_exits(cluster.run("run", *cluster.job_arguments(*QUICK)), 0)
        for file in [out / "lockstep-job/job.json", out / "model/lockstep/job.json"]:
            stored = json.loads(file.read_text())
            spec = stored["job"]["spec"] if "job" in stored else stored
            spec["tuning"]["measure_buckets"] = True
            file.write_text(json.dumps(stored))
        shutil.copy(ROOT / "tests/stored/bucket-choices-v1.json", out / "bucket-choices.json")
        self.assertEqual(cluster.ask("compare", out)["runs"][0]["step"], 1)
        self.assert_exits(cluster.run("export", out, "--to", cluster.shared / "exported"), 0)
        scored = cluster.ask("eval", out / "model", cluster.shared / "tokens.bin")
        self.assertEqual(scored["sequence_length"], 24)

        # The export's copy of the job does not stand in for the folder's.
        saved = out / "lockstep-job/job.json"
        saved.rename(out / "aside")
        self.assert_exits(
            cluster.run("compare", out), 1, "job.json is missing", "Run the job again"
        )
        (out / "aside").rename(saved)
        resumed = cluster.run("run", *cluster.job_arguments(*QUICK, "training.steps=2"))
        self.assert_exits(resumed, 0, "Resuming from step 1")

    def test_jobs_that_hold_one_in_a_database_still_run(self) -> None:
        cluster = self.cluster
        self.start("")
        first = cluster.submit(*QUICK)
        follows = cluster.job_arguments(*QUICK, output="later")
        later = cluster.ask("submit", *follows, "--after", first)["id"]
        cluster.kill_coordinator()
        with contextlib.closing(sqlite3.connect(cluster.folder / "state/lockstep.db")) as database:
            for job, row in database.execute("SELECT job, resolved FROM inputs").fetchall():
                # Messages that are joined are merged.
                database.execute(
                    "UPDATE inputs SET resolved = ? WHERE job = ?", [row + MEASURES_BUCKETS, job]
                )
            database.commit()
        self.start("a", slots=2)
        self.assert_exits(cluster.run("wait", first, later), 0)


if __name__ == "__main__":
    main()
