"""One timed PyTorch run: eager, with autocast, SDPA and fused AdamW. Prints JSON lines."""

import argparse
import json
import time
from pathlib import Path

import numpy
import pytorch_reference as reference
import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="the job that Lockstep runs, as JSON")
    job = json.loads(parser.parse_args().job.read_text())
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(job["resources"]["threads"])
    model = reference.load_model(job["model"]["path"]).train()
    model.config.use_cache = False
    optimizer = reference.make_optimizer(
        model, job["optimizer"]["adamw"]["learning_rate"], fused=True
    )
    tokens = torch.from_numpy(
        numpy.fromfile(job["data"]["train"], numpy.uint16).astype(numpy.int64)
    )
    length = job["data"]["sequence_length"]
    size = job["training"]["global_batch_size"] * length
    for step in range(job["training"]["steps"]):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=job["training"]["precision"] == "bf16"):
            loss = reference.stream_loss(model, tokens[step * size : (step + 1) * size + 1], length)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(
            json.dumps({"loss": loss.item(), "step_seconds": time.perf_counter() - start}),
            flush=True,
        )


if __name__ == "__main__":
    main()
