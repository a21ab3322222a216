"""What CPack makes. `scripts/check-deploy.sh deb` installs it in a bare root."""

import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from cluster import BINARIES, ROOT
from cluster_case import main

BUILD = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build"))
HAS_CUDA = (BINARIES / "lockstep-worker-cuda").exists()


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


@unittest.skipUnless(shutil.which("dpkg-shlibdeps"), "dpkg-shlibdeps is not on the PATH")
class PackagesTest(unittest.TestCase):
    folder: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory(prefix="packages ")))
        output_of("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", cls.folder)

    def unpack(self, name: str) -> tuple[Path, str]:
        """Its files, with its control files in DEBIAN, and what it depends on."""
        (package,) = self.folder.glob(f"{name}_*.deb")
        output_of("dpkg-deb", "--raw-extract", package, self.folder / name)
        return self.folder / name, output_of("dpkg-deb", "--field", package, "Depends")

    def test_the_deb_needs_nothing_of_nvidias_and_has_its_files_where_debian_looks(self) -> None:
        root, depends = self.unpack("lockstep")
        self.assertIn("libgrpc++", depends)
        self.assertNotRegex(depends, "cuda|nccl|nvidia")
        self.assertEqual(
            sorted(os.listdir(root / "usr/bin")),
            ["lockstep", "lockstep-aws-credentials", "lockstep-tables", "lockstep-worker"],
        )
        dynamic = output_of("readelf", "--dynamic", root / "usr/bin/lockstep-tables")
        self.assertIn("runpath: [$ORIGIN/../lib/lockstep]", dynamic)
        for path in (
            *(root / "DEBIAN/conffiles").read_text().split(),
            "/usr/lib/systemd/system/lockstep-agent.service",
            "/usr/lib/sysusers.d/lockstep.conf",
            "/usr/share/bash-completion/completions/lockstep",
            "/usr/share/fish/vendor_completions.d/lockstep.fish",
            "/usr/share/zsh/vendor-completions/_lockstep",
            "/usr/share/lockstep/deploy/helm/lockstep/Chart.yaml",
            "/usr/share/lockstep/python/../proto/lockstep/v1/job.proto",
        ):
            self.assertTrue((root / path[1:]).is_file(), path)

    def test_the_cuda_worker_is_apart_and_forgets_where_it_was_built(self) -> None:
        packages = list(self.folder.glob("lockstep-cuda_*"))
        self.assertEqual(len(packages), HAS_CUDA)
        if HAS_CUDA:
            root, depends = self.unpack("lockstep-cuda")
            self.assertRegex(depends, r"^lockstep \(= [0-9.]+\)$")
            dynamic = output_of("readelf", "--dynamic", root / "usr/bin/lockstep-worker-cuda")
            self.assertIn("runpath: [$ORIGIN/../lib/lockstep]", dynamic)

    def test_the_tarball_trains_wherever_it_is_unpacked(self) -> None:
        (archive,) = self.folder.glob("*.tar.gz")
        output_of("tar", "-xf", archive, "-C", self.folder)
        root = Path(str(archive).removesuffix(".tar.gz"))
        self.assertIn("libgrpc++", (root / "share/lockstep/depends.txt").read_text())
        self.assertEqual((root / "bin/lockstep-worker-cuda").exists(), HAS_CUDA)
        (root / "rows.csv").write_text("text\n" + "".join(f"To be {i}\n" for i in range(400)))
        settings = [f"data.train={root}/rows.csv", f"output_dir={root}/out"]
        settings += ["training.steps=3", "schedule.warmup_steps=1", "resources.device=cpu"]
        subprocess.run(
            [f"{root}/bin/lockstep", "run", f"{root}/share/lockstep/examples/tiny.yaml"]
            + [f"--set={setting}" for setting in settings],
            env={"LOCKSTEP_CACHE_DIR": str(root / "cache")},
            check=True,
        )
        self.assertTrue((root / "out/model/model.safetensors").exists())


if __name__ == "__main__":
    main()
