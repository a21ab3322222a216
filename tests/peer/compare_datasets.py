"""Has `datasets` load the repositories of tests/data/fake_hub.py, whose files we must match."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from lockstep_cli import Verdicts


def main() -> int:
    sys.path.append(str(Path(__file__).parents[1] / "data"))
    fake_hub = importlib.import_module("fake_hub")
    verdicts = Verdicts()
    with fake_hub.serving() as hub, tempfile.TemporaryDirectory() as home:
        # It reads these as it is imported. With the last, it reports no download to anyone.
        os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=home, HF_UPDATE_DOWNLOAD_COUNTS="0")
        datasets = importlib.import_module("datasets")
        datasets.disable_progress_bars()
        # Or it would ask the Hub's dataset viewer for each split's size.
        datasets.config.USE_PARQUET_EXPORT = False
        for repository, config, split, files in fake_hub.SPLITS:
            found = list(
                datasets.load_dataset(f"org/{repository}", config, split=split)["completion"]
            )
            verdicts.check(f"{repository} {config} {split}: {found}", float(found != files), 0)
    return int(verdicts.failed)


if __name__ == "__main__":
    sys.exit(main())
