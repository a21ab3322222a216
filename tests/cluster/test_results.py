"""What `plan`, `eval`, `status` and `compare` say of a job, against what it really did."""

import json
from pathlib import Path

from cluster import ROOT
from cluster_case import ClusterCase, main

PAIRS = ROOT / "tests/golden/preference/texts.jsonl"
DPO = [
    f"data={{train: {PAIRS}, validation: {PAIRS}, tokenizer: bytes, sequence_length: 48}}",
    "training={objective: dpo, dpo: {beta: 0.2}, steps: 6, global_batch_size: 5}",
]


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


class Results(ClusterCase):
    def train(self, *settings: str, output: str = "out") -> None:
        arguments = self.cluster.job_arguments(*settings, output=output)
        self.assert_exits(self.cluster.run("run", *arguments), 0)

    def test_a_plan_gives_the_steps_and_disk_space_that_the_job_then_takes(self) -> None:
        cluster, out = self.cluster, self.cluster.shared / "out"
        settings = ["training.epochs=0.3", "checkpoint={every_steps: 2, keep: 2}"]
        plan = cluster.ask("plan", *cluster.job_arguments(*settings))
        self.train(*settings)
        self.assertEqual(plan["steps"], len(cluster.metrics()))
        seconds = plan["steps"] * plan["estimated_step_seconds"]
        self.assertAlmostEqual(plan["estimated_job_seconds"], seconds)
        checkpoint = out / "checkpoints" / cluster.checkpoints()[0]
        # The plan counts the padding of buckets, which shows in so small a model.
        self.assertAlmostEqual(plan["checkpoint_bytes"] / bytes_in(checkpoint), 1, delta=0.15)
        self.assertAlmostEqual(plan["export_bytes"] / len(cluster.weights()), 1, delta=0.15)
        self.assertAlmostEqual(plan["disk_bytes"] / (3 * bytes_in(checkpoint)), 1, delta=0.15)
        crowded = cluster.run("plan", *cluster.job_arguments("resources.workers=9"))
        self.assert_exits(crowded, 0, "2 workers would have nothing to compute")
        self.assertRegex(crowded.stdout, "whole job .* for 40 steps")

    def test_eval_tells_pairs_by_their_records_and_not_by_an_errors_words(self) -> None:
        cluster, shared = self.cluster, self.cluster.shared
        flags = ["--tokenizer=bytes", "--sequence-length=48"]
        pair = {"prompt": "Say it. ", "chosen": "It.", "rejected": "No."}
        for record in [pair, pair | {"completion": "Maybe."}]:
            (shared / "pairs.jsonl").write_text(json.dumps(record))
            scored = cluster.ask("eval", shared / "model", shared / "pairs.jsonl", *flags)
            self.assertEqual(scored["pairs"], 1)
        misleading = shared / "set objective to dpo.jsonl"
        misleading.write_text(json.dumps({"body": "Some words."}))
        result = cluster.run("eval", shared / "model", misleading, *flags)
        self.assertIn("no known shape", result.stderr)

    def test_eval_scores_pairs_as_their_job_and_as_completions_do(self) -> None:
        cluster, shared = self.cluster, self.cluster.shared
        self.train(*DPO)
        last = cluster.metrics()[-1]
        scored = cluster.ask("eval", shared / "out/model", PAIRS)
        self.assertAlmostEqual(scored["loss"], last["validation_loss"], places=4)
        self.assertAlmostEqual(scored["reward_accuracy"], last["validation_reward_accuracy"])

        flags = ["--tokenizer=bytes", "--sequence-length=48"]
        before = cluster.ask("eval", shared / "model", PAIRS, *flags)
        self.assertNotIn("reward_margin", before)
        for side in ["chosen", "rejected"]:
            records = map(json.loads, PAIRS.read_text().splitlines())
            lines = [json.dumps({"prompt": r["prompt"], "completion": r[side]}) for r in records]
            (shared / f"{side}.jsonl").write_text("\n".join(lines))
            alone = cluster.ask("eval", shared / "model", shared / f"{side}.jsonl", *flags)
            want = -alone["loss"] * alone["tokens"] / before["pairs"]
            self.assertAlmostEqual(before[f"{side}_logprob"], want, places=3)
        swapped = ["--fields=chosen=rejected,rejected=chosen", "--reference", shared / "model"]
        reverse = cluster.ask("eval", shared / "out/model", PAIRS, *swapped)
        self.assertAlmostEqual(reverse["reward_margin"], -scored["reward_margin"], places=4)

    def test_dpos_figures_are_evals_and_reach_status_and_compare(self) -> None:
        cluster, shared = self.cluster, self.cluster.shared
        self.start("ab")
        # A step is then all the pairs, in several micro-batches.
        job = cluster.submit(*DPO, "training={global_batch_size: 60, micro_batch_size: 2}")
        self.assert_exits(cluster.run("wait", job), 0)
        first, *_, last = cluster.metrics()
        flags = ["--tokenizer=bytes", "--sequence-length=48"]
        before = cluster.ask("eval", shared / "model", PAIRS, *flags)
        after = cluster.ask("eval", shared / "out/model", PAIRS)
        runs = cluster.ask("compare", job, shared / "out")["runs"]
        for key in ["chosen_logprob", "rejected_logprob"]:
            self.assertAlmostEqual(first[key], before[key], places=3)
        for key in ["chosen_logprob", "rejected_logprob", "reward_margin", "reward_accuracy"]:
            self.assertAlmostEqual(last[f"validation_{key}"], after[key], places=3)
            for run in runs:
                self.assertAlmostEqual(run[f"validation_{key}"], after[key], places=3)
                self.assertAlmostEqual(run[key], last[key], places=5)
        chosen = f"{last['validation_chosen_logprob']:.2f}"
        self.assertRegex(cluster.run("status", job).stdout, f"validation pairs .* {chosen} chosen")
        self.assertIn(chosen, cluster.run("compare", job).stdout)

    def test_compare_gives_the_mean_speed_of_a_job_and_of_its_folder(self) -> None:
        cluster = self.cluster
        self.start("ab")
        job = cluster.submit("training.steps=12")
        self.assert_exits(cluster.run("wait", job), 0)
        lines = cluster.metrics()
        seconds = sum(line["step_seconds"] - line["checkpoint_seconds"] for line in lines)
        want = sum(line["tokens"] for line in lines) / seconds
        for run in cluster.ask("compare", job, cluster.shared / "out")["runs"]:
            self.assertAlmostEqual(run["tokens_per_second"] / want, 1, places=4)

    def test_each_unknown_key_has_a_line_of_its_own(self) -> None:
        job = self.cluster.shared / "axolotl.yaml"
        job.write_text('base_model: a/b\nneftune_noise_alpha: 5\n"a\\nb": 1\n')
        result = self.cluster.run("plan", job)
        self.assert_exits(result, 2, "model.hub", "There is no noise")
        self.assertEqual([line[:6] for line in result.stderr.splitlines()], ["error:"] * 3)

    def test_a_branch_resumes_after_it_and_its_parent_have_moved(self) -> None:
        cluster, shared = self.cluster, self.cluster.shared

        def branch(parent: str, steps: int) -> list[str]:
            start = f"branch_from={{output_dir: '{shared / parent}', step: 2}}"
            return [start, f"training.steps={steps}", "schedule.kind=constant"]

        self.train("training.steps=2", output="old/parent")
        self.train("training.steps=2", "training.seed=2", output="stranger")
        self.train(*branch("old/parent", 8), output="unbroken")
        self.train(*branch("old/parent", 4), output="old/branch")
        (shared / "old").rename(shared / "new")
        other = cluster.job_arguments(*branch("stranger", 6), output="new/branch")
        self.assert_exits(cluster.run("run", *other), 1, "branch_from.output_dir")
        self.train(*branch("new/parent", 6), output="new/branch")
        # A record from before parents had ids.
        path = shared / "new/branch/lockstep-output.json"
        record = json.loads(path.read_text())
        del record["parent_folder_id"]
        path.write_text(json.dumps(record))
        (shared / "new").rename(shared / "newer")
        self.train(*branch("newer/parent", 8), output="newer/branch")
        self.assertTrue(cluster.weights("newer/branch") == cluster.weights("unbroken"))


if __name__ == "__main__":
    main()
