"""PEFT's side of step-speed: Llama 3 8B's shape in BF16, with rank 16 on every projection.

It gets fused attention and fused AdamW, and does not recompute. It starts with the micro-batch
that Lockstep would, and halves it until it fits.
"""

import argparse
import statistics

import peft
import torch
import transformers
from pytorch_step import time_step
from torch import Tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=int)
    parser.add_argument("length", type=int)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--toy", action="store_true", help="shrink it, only to try this program")
    args = parser.parse_args()

    sizes = (64, 1, 64, 32) if args.toy else (128256, 32, 4096, 14336)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=sizes[0],
        num_hidden_layers=sizes[1],
        hidden_size=sizes[2],
        intermediate_size=sizes[3],
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    )
    with torch.device(args.device):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        # In BF16, which is faster than its default.
        model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False)
        batch = torch.randint(config.vocab_size, (args.sequences, args.length + 1))
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 1e-4, fused=True
    )

    def forward(tokens: Tensor, targets: Tensor) -> Tensor:
        logits = model(tokens).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    micro_batch = min(args.sequences, max(1, 8192 // args.length))
    seconds: list[float] = []
    while len(seconds) < 4:
        try:
            seconds.append(time_step(forward, optimizer, batch, micro_batch))
        except torch.OutOfMemoryError:
            if micro_batch == 1:
                raise
            micro_batch, seconds = micro_batch // 2, []
    median = statistics.median(seconds[1:])
    print(
        f"peft: {args.sequences * args.length / median:.0f} tokens/s (version {peft.__version__}, "
        f"median {1e3 * median:.1f} ms, micro-batches of {micro_batch})"
    )


if __name__ == "__main__":
    main()
