"""A policy job on two emulated GPUs."""

import json
import os
import signal

from cluster import BINARIES, ROOT, Json
from cluster_case import ClusterCase, main
from seeded_rollouts import seeded_rollouts

JOB = """
model: {path: model}
data: {sequence_length: 24}
training: {objective: policy, steps: 4, micro_batch_size: 1, precision: fp32}
optimizer: {adamw: {learning_rate: 1e-3}}
resources: {device: cuda, workers: 2}
checkpoint: {every_steps: 2}
"""


class PolicyJobTest(ClusterCase):
    def step(self, job: str, step: int, count: int) -> Json:
        path = self.cluster.folder / "rollouts.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in seeded_rollouts(step, count)))
        result = self.cluster.run("step", job, path, "--step", step)
        self.assert_exits(result, 0)
        answer: Json = json.loads(result.stdout)
        return answer

    def test_it_follows_pytorch_and_replays_to_the_same_bits(self) -> None:
        cluster = self.cluster
        cluster.job_file.write_text(JOB)
        cluster.start_coordinator()
        libraries = f"{os.environ['LOCKSTEP_FAKE_NVML']}:{BINARIES}"
        gpus = {"CUDA_VISIBLE_DEVICES": "0,1", "LD_LIBRARY_PATH": libraries}
        emulated = BINARIES.parent / "emulated/lockstep"
        cluster.start_agent("a", environment=gpus, program=str(emulated))
        golden = json.loads((ROOT / "tests/golden/policy.json").read_text())[:2]
        for output in ["undisturbed", "killed"]:
            job = cluster.submit(output=output)
            for step, want in enumerate(golden, start=1):
                got = self.step(job, step, want["rollouts"])
                for key, value in want.items():
                    self.assertAlmostEqual(got[key], value, delta=1e-4, msg=(step, key))
            self.step(job, 3, 9)
            if output == "killed":
                worker = cluster.ask("status", job)["workers"][1]
                self.assertTrue(cluster.signal(worker["pid"], signal.SIGKILL))
            self.step(job, 4, 9)
            self.assert_exits(cluster.run("wait", job), 0)
        self.assertTrue(cluster.weights("killed") == cluster.weights("undisturbed"))


if __name__ == "__main__":
    main()
