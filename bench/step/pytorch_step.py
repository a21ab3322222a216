"""PyTorch's side of step-speed: the same shapes and whole step, with only torch installed.

It gets BF16 autocast, fused attention, fused AdamW and, if asked, torch.compile. It starts
with the largest micro-batch that Lockstep would, and halves it until it fits.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    gpt2: bool
    vocab: int  # Padded, as Lockstep's is.
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int


SHAPES = {
    "gpt2-124m": Shape(True, 50304, 12, 768, 3072, 12, 12),
    "qwen2.5-1.5b": Shape(False, 151936, 28, 1536, 8960, 12, 2),
}


def make_norm(shape: Shape) -> nn.Module:
    return nn.LayerNorm(shape.width) if shape.gpt2 else nn.RMSNorm(shape.width, eps=1e-6)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.heads = [shape.heads, shape.key_heads, shape.key_heads]
        self.attention_norm, self.mlp_norm = make_norm(shape), make_norm(shape)
        self.qkv = nn.Linear(shape.width, sum(self.heads) * shape.width // shape.heads)
        self.attention_out = nn.Linear(shape.width, shape.width, shape.gpt2)
        self.mlp_in = nn.Linear(shape.width, shape.mlp_width * (1 if shape.gpt2 else 2), shape.gpt2)
        self.mlp_out = nn.Linear(shape.mlp_width, shape.width, shape.gpt2)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.transpose(1, 2).split(self.heads, 1)
        if not self.shape.gpt2:
            q, k = rotate(q, angles), rotate(k, angles)
        attended = functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=not self.shape.gpt2
        )
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        hidden = self.mlp_in(self.mlp_norm(x))
        if self.shape.gpt2:
            return x + self.mlp_out(functional.gelu(hidden, approximate="tanh"))
        gate, up = hidden.chunk(2, -1)
        return x + self.mlp_out(functional.silu(gate) * up)


class Model(nn.Module):
    def __init__(self, shape: Shape, length: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(shape.vocab, shape.width))
        self.positions = nn.Parameter(torch.zeros(length, shape.width)) if shape.gpt2 else None
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.final_norm = make_norm(shape)
        half = shape.width // shape.heads // 2
        self.angles = torch.outer(torch.arange(length), 1e6 ** (-torch.arange(half) / half))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.tokens)
        if self.positions is not None:
            x = x + self.positions
        for block in self.blocks:
            x = block(x, self.angles)
        logits = functional.linear(self.final_norm(x), self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def time_step(
    forward: Callable[[Tensor, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    batch: Tensor,
    micro_batch: int,
) -> float:
    start = time.perf_counter()
    optimizer.zero_grad()
    for part in batch.split(micro_batch):
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = forward(part[:, :-1], part[:, 1:]) * len(part) / len(batch)
        loss.backward()
    norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    norm.item()  # It waits for the GPU, as Lockstep does once a step.
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=SHAPES)
    parser.add_argument("sequences", type=int)
    parser.add_argument("length", type=int)
    parser.add_argument("mode", choices=["eager", "compiled"])
    parser.add_argument("device", choices=["cuda", "cpu"], help="the CPU runs in FP32")
    parser.add_argument("--toy", action="store_true", help="shrink it, only to try this program")
    args = parser.parse_args()
    shape = SHAPES[args.preset]
    if args.toy:
        shape = replace(shape, vocab=64, layers=1, width=8 * shape.heads, mlp_width=32)
    with torch.device(args.device):
        model = Model(shape, args.length)
        batch = torch.randint(shape.vocab, (args.sequences, args.length + 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model, dynamic=False) if args.mode == "compiled" else model
    micro_batch = min(args.sequences, max(1, 16384 // args.length))
    seconds: list[float] = []
    # The first two steps compile, and make the optimizer's state.
    while len(seconds) < (7 if batch.is_cuda else 5):
        try:
            seconds.append(time_step(forward, optimizer, batch, micro_batch))
        except torch.OutOfMemoryError:
            if micro_batch == 1:
                raise
            micro_batch, seconds = micro_batch // 2, []
    median = statistics.median(seconds[2:])
    print(
        f"pytorch {args.mode}: {args.sequences * args.length / median:.0f} tokens/s "
        f"(version {torch.__version__}, {'BF16' if batch.is_cuda else 'FP32'}, "
        f"median {1e3 * median:.1f} ms, micro-batches of {micro_batch})"
    )


if __name__ == "__main__":
    main()
