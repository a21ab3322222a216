"""Loads Lockstep's exports of Gemma 4 in transformers and PEFT, and compares losses."""

import sys
from typing import Any

from compare_experts import compare_exports
from write_gemma4_goldens import VARIANTS
from write_training_goldens import GOLDEN

CASES: list[tuple[str, dict[str, Any]]] = [
    *((variant, {}) for variant in VARIANTS),
    *((variant, {"lora": {"rank": 3}}) for variant in VARIANTS),
    ("gemma4_a4b", {"adapter": GOLDEN / "gemma4_a4b/adapter"}),
    ("gemma4_a4b", {"lora": {"targets": ["router.proj", "q_proj"]}}),
    ("gemma4_e2b", {"lora": {"targets": ["v_proj"], "modules_to_save": ["embed_tokens"]}}),
    ("gemma4_e4b", {"lora": {"modules_to_save": ["embed_tokens_per_layer"]}}),
]

if __name__ == "__main__":
    sys.exit(compare_exports(CASES))
