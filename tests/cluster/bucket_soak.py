"""The soak with every job's inputs and output in a bucket, whose store fails too."""

import json
import time

from cluster import Json, eventually
from file_faults import JobFiles
from network import HEAD_ADDRESS
from object_store import ObjectStore, Request
from soak import HANG_SECONDS, Soak, main

# Far longer than any of the limits after which this cluster takes a gang for hung.
LONG_OUTAGE_SECONDS = 60 * HANG_SECONDS


class BucketSoak(Soak):
    def __init__(self, seed: int, steps: int, networked: bool) -> None:
        super().__init__(seed, steps, networked)
        host = HEAD_ADDRESS if networked else "127.0.0.1"
        self.store = ObjectStore(self.cluster.folder / "store", host)
        self.cluster.environment |= self.store.environment
        if networked:
            self.cluster.flags += ["--allow-path=s3://runs"]
        # These two act on local files.
        local = (self.kill_in_checkpoint, self.disturb_files)
        self.kinds = [kind for kind in self.kinds if kind not in local]
        self.kinds += [self.kill_store, self.slow_store, self.spoil_requests] * 2

    def close(self) -> None:
        self.store.close()
        super().close()

    def settings(self, index: int, files: JobFiles) -> list[str]:
        settings = super().settings(index, files)
        if files.output.name.startswith("undisturbed"):
            return settings
        self.store.put_folder(f"the inputs/{files.inputs.name}", files.inputs)
        return [each.replace(str(self.cluster.shared), "s3://runs/the inputs") for each in settings]

    def output_of(self, files: JobFiles) -> str:
        return f"s3://runs/{files.output.name}"

    def kill_store(self, _: Json) -> None:
        self.store.kill()
        self.outage()
        self.store.start()
        self.store.await_ready()

    def long_outage(self) -> None:
        """Before any other fault, so that a restart could only be its doing."""
        job = eventually(self.find_victim, pause=0.1)["id"]
        self.cluster.await_job(job, lambda now: now["step"] > 5)
        self.store.kill()
        time.sleep(LONG_OUTAGE_SECONDS)
        self.store.start()
        self.store.await_ready()
        step = self.cluster.ask("status", job)["step"]
        now = self.cluster.await_job(job, lambda now: now["step"] > step + 10)
        assert now["restarts"] == 0, now["failures"]
        print(f"{job} waited out an outage of {LONG_OUTAGE_SECONDS} s at step {step}.", flush=True)

    def inject(self, faults: int) -> None:
        self.long_outage()
        super().inject(faults)

    def slow_store(self, _: Json) -> None:
        def delay(_: Request) -> str:
            time.sleep(self.random.uniform(0, 2 * HANG_SECONDS))
            return ""

        self.store.fault = delay
        time.sleep(5)
        self.store.fault = lambda _: ""

    def spoil_requests(self, _: Json) -> None:
        faults = ["", "throttle", "refuse", "lose answer", "cut answer"]
        self.store.fault = lambda _: self.random.choice(faults)
        time.sleep(5)
        self.store.fault = lambda _: ""

    def results(self, output: str) -> object:
        if not output.startswith("s3://"):
            return super().results(output)
        prefix = output.removeprefix("s3://runs/")
        assert not self.store.unfinished_uploads(f"{prefix}/"), f"{output}: uploads were left"
        lines = map(json.loads, self.store.get(f"{prefix}/metrics.jsonl").splitlines())
        return (
            [(m["step"], m["loss"], m.get("validation_loss")) for m in lines],
            self.store.model(prefix),
        )


if __name__ == "__main__":
    main(BucketSoak)
