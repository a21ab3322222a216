"""Writes tests/golden/fp8.json: torch's FP8 rounding, and a linear layer that uses it."""

import json
import math
from pathlib import Path

import torch

GOLDEN = Path(__file__).resolve().parent.parent / "golden"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# From step to step the tensors grow enough to saturate, and shrink enough to underflow.
GROWTH = [1.0, 1.0, 4.0, 1 / 4096]
DECAY = 0.98


def saturate(values: torch.Tensor, fp8: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(fp8).max
    return values.float().clamp(-largest, largest).to(fp8)


def code_changes(fp8: torch.dtype) -> list[list[int]]:
    """[bits, code] for each BF16 value whose code is not that of the one before."""
    values = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
    codes = saturate(values, fp8).view(torch.uint8).tolist()
    return [[bits, code] for bits, code in enumerate(codes) if bits == 0 or code != codes[bits - 1]]


class DelayedScaling:
    """A power of two that would have put earlier steps' magnitudes under `limit`."""

    def __init__(self, fp8: torch.dtype, limit: float) -> None:
        self.fp8, self.limit = fp8, limit
        self.scale, self.remembered = 1.0, 0.0

    def round(self, values: torch.Tensor) -> torch.Tensor:
        rounded = saturate(values / self.scale, self.fp8).float() * self.scale
        self.remembered = max(values.abs().max().item(), DECAY * self.remembered)
        self.scale = 2.0 ** math.ceil(math.log2(self.remembered / self.limit))
        return rounded


def listed(values: torch.Tensor) -> list[float]:
    return [float(f"{value:.6g}") for value in values.flatten().tolist()]


def linear_layer() -> dict[str, object]:
    torch.manual_seed(1)
    x, w, dy = torch.randn(16, 32), 0.05 * torch.randn(16, 32), 1e-4 * torch.randn(16, 16)
    tensors = [tensor.bfloat16() for tensor in (x, w, dy)]
    scalings = [DelayedScaling(E4M3, 256), DelayedScaling(E4M3, 256), DelayedScaling(E5M2, 4096)]
    steps = []
    for growth in GROWTH:
        x, w, dy = (s.round(growth * t) for s, t in zip(scalings, tensors, strict=True))
        y = torch.nn.functional.linear(x.requires_grad_(), w.requires_grad_())
        dx, dw = torch.autograd.grad(y, [x, w], dy)
        steps.append({"growth": growth, "y": listed(y), "dx": listed(dx), "dw": listed(dw)})
    return {"tensors": [listed(tensor) for tensor in tensors], "decay": DECAY, "steps": steps}


def main() -> None:
    golden = {"e4m3": code_changes(E4M3), "e5m2": code_changes(E5M2), "linear": linear_layer()}
    (GOLDEN / "fp8.json").write_text(json.dumps(golden, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
