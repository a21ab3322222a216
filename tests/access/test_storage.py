"""Uploads belong to their user, and count against the policy's limit."""

import subprocess

from access_case import AccessCase
from cluster_case import main


class StorageTest(AccessCase):
    def upload(self, user: str, *settings: str, output: str) -> subprocess.CompletedProcess[str]:
        arguments = self.cluster.job_arguments("training.steps=1", *settings, output=output)
        return self.run_with(user, "submit", *arguments, "--upload")

    def test_no_other_user_can_name_them_even_within_an_allowed_folder(self) -> None:
        self.secure()
        self.start("", "--storage", str(self.cluster.shared))
        job = self.upload("owner", output="out").stdout.strip()
        spec = self.cluster.ask("status", job)["spec"]
        data, output = spec["data"]["train"][0]["path"], spec["output_dir"]
        self.assertIn("/lockstep-user-storage/owner/", data)
        (link := self.cluster.shared / "link.bin").symlink_to(data)
        for settings, output_dir in [
            ([f"data.train={data}"], "mine"),
            ([f"data.train={link}"], "mine"),
            ([f"data.train={self.cluster.shared}/*/*/inputs/*/*.bin"], "mine"),
            ([f"model.path={spec['model']['path']}"], "mine"),
            ([f"branch_from.output_dir={output}"], "mine"),
            ([], output + "2"),
        ]:
            arguments = self.cluster.job_arguments(*settings, output=output_dir)
            self.assert_exits(self.run_with("other", "submit", *arguments), 1, "leads outside")
        # That it had the files would tell them what the owner trains on.
        self.assertNotIn("already has", self.upload("other", output="out").stderr)
        self.submit_with("owner", f"data.train={data}", output="mine")

    def test_the_limit_counts_outputs_too_and_a_deletion_frees_its_room(self) -> None:
        cluster = self.cluster
        self.secure()
        inputs = sum(path.stat().st_size for path in cluster.shared.rglob("*") if path.is_file())
        (policy := cluster.folder / "policy.yaml").write_text(
            f"default: {{storage_gib: {1.5 * inputs / 2**30}}}"
        )
        self.start("a", "--policy", str(policy), slots=2)
        (large := cluster.shared / "large.bin").write_bytes(bytes(2 * inputs))
        refusal = (1, "the cluster's policy allows", "lockstep delete")
        self.assert_exits(self.upload("owner", f"data.train={large}", output="a"), *refusal)
        job = self.upload("owner", output="a").stdout.strip()
        self.assert_exits(cluster.run("wait", job), 0)
        self.assert_exits(self.upload("owner", output="b"), *refusal)
        cluster.ask("drain", "a")
        self.assert_exits(self.upload("other", output="b"), 0)
        self.assert_exits(self.run_with("owner", "delete", job), 0)
        self.assert_exits(self.upload("owner", output="b"), 0)


if __name__ == "__main__":
    main()
