"""One timed PyTorch run, with autocast, SDPA and fused AdamW. Prints a JSON line for each step."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy
import pytorch_reference as reference
import torch
import transformers
from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook


class Loss(torch.nn.Module):
    """The model with its loss, so that the compiler can fuse the two."""

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model = model
        self.length = length

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return reference.stream_loss(self.model, tokens, self.length)


def send_bf16(group: Any, bucket: distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP takes its own hook, by name, only with NCCL, though Gloo sums BF16 too."""
    return bf16_compress_hook(group, bucket)


def train(
    rank: int, ranks: int, job: dict[str, Any], options: argparse.Namespace, meeting: str
) -> None:
    mode = options.mode
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(job["resources"]["threads"] // ranks)
    model = reference.load_model(job["model"]["path"]).train()
    model.config.use_cache = False
    if "adapter" in job["model"]:
        # Imported here, so that it adds nothing to the other runs' memory.
        import peft

        # Frozen weights need no FP32 copy, so PEFT's users load them in BF16.
        model.to(torch.bfloat16 if job["training"]["precision"] == "bf16" else torch.float32)
        model = peft.PeftModel.from_pretrained(model, job["model"]["adapter"], is_trainable=True)
    optimizer = reference.make_optimizer(
        model, job["optimizer"]["adamw"]["learning_rate"], fused=True
    )
    length = job["data"]["sequence_length"]
    loss_of: Any = Loss(model, length)
    if mode == "ddp":
        distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
        loss_of = torch.nn.parallel.DistributedDataParallel(
            loss_of,
            gradient_as_bucket_view=True,
            forward_sync_buffers=False,
            bucket_cap_mb=options.bucket_mib,
        )
        if options.bf16_gradients:
            loss_of.register_comm_hook(None, send_bf16)
    if mode == "compiled" or options.compile:
        loss_of = torch.compile(loss_of, dynamic=False)
    tokens = torch.from_numpy(
        numpy.fromfile(job["data"]["train"], numpy.uint16).astype(numpy.int64)
    )
    size = job["training"]["global_batch_size"] * length // ranks
    for step in range(job["training"]["steps"]):
        start = time.perf_counter()
        first = (step * ranks + rank) * size
        with torch.autocast("cpu", torch.bfloat16, enabled=job["training"]["precision"] == "bf16"):
            loss = loss_of(tokens[first : first + size + 1])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        if mode == "ddp":
            distributed.all_reduce(mean)
        if rank == 0:
            seconds = time.perf_counter() - start
            print(json.dumps({"loss": mean.item(), "step_seconds": seconds}), flush=True)


def restart_with_a_kept_heap() -> None:
    """A heap on huge pages that keeps what it gets, as Lockstep's does, has no page faults."""
    settings = ["mmap_max=0", f"trim_threshold={2**40}", "hugetlb=1"]
    wanted = {
        "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in settings),
        "THP_MEM_ALLOC_ENABLE": "1",
    }
    if any(os.environ.get(name) != value for name, value in wanted.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="the job that Lockstep runs, as JSON")
    parser.add_argument("mode", choices=["stock", "eager", "compiled", "ddp"])
    ddp = parser.add_argument_group("for ddp")
    ddp.add_argument("--bucket-mib", type=float)
    ddp.add_argument("--bf16-gradients", action="store_true")
    ddp.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    job = json.loads(arguments.job.read_text())
    if arguments.mode != "stock":
        restart_with_a_kept_heap()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if arguments.mode != "ddp":
        return train(0, 1, job, arguments, "")
    sequences, threads = job["training"]["global_batch_size"], job["resources"]["threads"]
    ranks = max(count for count in range(1, threads + 1) if sequences % count == 0)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (ranks, job, arguments, f"{folder}/meeting"), ranks)


if __name__ == "__main__":
    main()
