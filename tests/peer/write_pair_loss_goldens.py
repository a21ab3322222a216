"""Writes tests/golden/preference/losses.json: a plain PyTorch loop of each loss on pairs.

It fails unless TRL agrees, wherever TRL defines the same loss.
"""

import json
import tempfile
from typing import Any

import datasets
import peft_reference
import pytorch_reference as reference
import torch
import trl
from torch.nn.functional import logsigmoid
from trl.experimental import cpo, orpo
from write_preference_goldens import FOLDER, GOLDEN, LENGTH, byte_tokenizer, make_pairs

STEPS, PAIRS_A_STEP = 4, 5
# So large an epsilon makes an update proportional to the gradient. Later losses then show an
# error in its direction, and do not magnify rounding.
LEARNING_RATE, EPSILON = 0.05, 1.0
# Each is a model, whether it has an adapter, and the job's `training` keys.
CASES: dict[str, tuple[str, bool, dict[str, Any]]] = {
    "dpo_sft": ("qwen3", False, {"objective": "dpo", "dpo": {"beta": 0.1, "sft_weight": 0.7}}),
    "orpo": ("qwen3", False, {"objective": "orpo", "orpo": {"beta": 0.6}}),
    "simpo": ("qwen3", False, {"objective": "simpo", "simpo": {"beta": 2.5, "gamma": 0.3}}),
    "dpo_linear_attention": (
        "qwen3_5",
        True,
        {"objective": "dpo", "dpo": {"beta": 0.1, "sft_weight": 0.2}},
    ),
    "orpo_experts": ("qwen3_moe", True, {"objective": "orpo", "orpo": {"beta": 0.6}}),
}
PAIRS = make_pairs(as_chats=False)


def load(family: str, adapted: bool) -> Any:
    folder = GOLDEN / family
    if adapted:
        return peft_reference.load_adapted(folder, folder / "adapter")
    return reference.load_model(folder)


def score(model: Any, pairs: list[dict[str, str]], side: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Each answer's log-probability and its tokens."""
    sums, counts = [], []
    for pair in pairs:
        prompt = list(pair["prompt"].encode())
        ids = torch.tensor([*prompt, *pair[side].encode(), 0][:LENGTH])
        logprobs = model(ids[None]).logits[0, :-1].double().log_softmax(-1)
        answer = logprobs.gather(1, ids[1:, None])[len(prompt) - 1 :]
        sums.append(answer.sum())
        counts.append(len(answer))
    return torch.stack(sums), torch.tensor(counts)


def figures(
    model: Any, start: Any, pairs: list[dict[str, str]], training: dict[str, Any]
) -> dict[str, torch.Tensor]:
    objective = training["objective"]
    keys = training[objective]
    beta = keys["beta"]
    chosen, chosen_tokens = score(model, pairs, "chosen")
    rejected, rejected_tokens = score(model, pairs, "rejected")
    nll = -chosen.sum() / chosen_tokens.sum()
    means = torch.stack([chosen / chosen_tokens, rejected / rejected_tokens])
    margins = beta * (means[0] - means[1])
    if objective == "dpo":
        with torch.no_grad():
            before = score(start, pairs, "chosen")[0] - score(start, pairs, "rejected")[0]
        margins = beta * (chosen - rejected - before)
        loss = -logsigmoid(margins).mean() + keys["sft_weight"] * nll
    elif objective == "orpo":
        odds = torch.logit(means.exp())
        loss = nll - beta * logsigmoid(odds[0] - odds[1]).mean()
    else:
        loss = -logsigmoid(margins - keys["gamma"]).mean()
    return {"loss": loss, "cross_entropy": nll, "reward_margin": margins.mean()}


def train(family: str, adapted: bool, training: dict[str, Any]) -> dict[str, Any]:
    model, start = load(family, adapted), load(family, adapted)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, (0.9, 0.95), EPSILON, weight_decay=0)
    steps = []
    for first in range(0, STEPS * PAIRS_A_STEP, PAIRS_A_STEP):
        step = figures(model, start, PAIRS[first : first + PAIRS_A_STEP], training)
        optimizer.zero_grad()
        step["loss"].backward()
        step["grad_norm"] = torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        steps.append(step)
    with torch.no_grad():
        validation = figures(model, start, PAIRS, training)
    return {
        "steps": {key: [step[key].item() for step in steps] for key in steps[0]},
        "validation": {key: validation[key].item() for key in ["loss", "reward_margin"]},
    }


def train_with_trl(model: Any, training: dict[str, Any]) -> list[dict[str, float]]:
    objective = training["objective"]
    keys = training[objective]
    trainer_class, config_class, own = {
        "dpo": (
            trl.DPOTrainer,
            trl.DPOConfig,
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, keys.get("sft_weight")]},
        ),
        "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, {}),
        "simpo": (
            cpo.CPOTrainer,
            cpo.CPOConfig,
            {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": keys.get("gamma")},
        ),
    }[objective]
    with tempfile.TemporaryDirectory() as scratch:
        config = config_class(
            output_dir=scratch,
            max_steps=STEPS,
            per_device_train_batch_size=PAIRS_A_STEP,
            train_sampling_strategy="sequential",
            max_length=LENGTH,
            beta=keys["beta"],
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            adam_epsilon=EPSILON,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            **own,
        )
        trainer = trainer_class(
            model,
            args=config,
            train_dataset=datasets.Dataset.from_list(PAIRS),
            processing_class=byte_tokenizer(),
        )
        trainer.train()
    return list(trainer.state.log_history[:STEPS])


def check_against_trl(model: Any, training: dict[str, Any], ours: dict[str, list[float]]) -> None:
    steps = train_with_trl(model, training)
    if training["objective"] == "orpo":
        # Its cross-entropy includes the prompt, so only the rest agrees, and only in step 1.
        want = [steps[0]["loss"] - steps[0]["nll_loss"], steps[0]["rewards/margins"]]
        got = [ours["loss"][0] - ours["cross_entropy"][0], ours["reward_margin"][0]]
    else:
        want = [step[key] for key in ["loss", "grad_norm", "rewards/margins"] for step in steps]
        got = ours["loss"] + ours["grad_norm"] + ours["reward_margin"]
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)


def main() -> None:
    expected = {}
    for name, (family, adapted, training) in CASES.items():
        result = train(family, adapted, training)
        if not adapted:
            check_against_trl(load(family, adapted), training, result["steps"])
        expected[name] = {"family": family, "adapted": adapted, "training": training} | result
    (FOLDER / "losses.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
