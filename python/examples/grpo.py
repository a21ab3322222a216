"""GRPO: teaches a small model to reach the right answer to a sum within a few tokens.

This loop samples and scores, and a Lockstep job takes the steps. It needs a coordinator and an
agent that see the same files as the sampler.

    python grpo.py --output runs/grpo                                # samples with transformers
    python grpo.py --output runs/grpo --vllm http://127.0.0.1:8000
"""

import argparse
import random
import re
import statistics
from pathlib import Path

import lockstep
from samplers import Completion, Sampler, TransformersSampler, VllmSampler
from transformers import AutoTokenizer

PROMPTS_PER_STEP = 4
GROUP_SIZE = 8
MAX_TOKENS = 8
HELD_OUT_SUMS = 10

Problem = tuple[int, int]


class Task:
    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        problems = [(a, b) for a in range(1, 10) for b in range(a, 10)]
        random.Random(0).shuffle(problems)
        # A sum is held out in both of its orders.
        self.held_out, self.train = (
            sorted({order for a, b in part for order in ((a, b), (b, a))})
            for part in (problems[:HELD_OUT_SUMS], problems[HELD_OUT_SUMS:])
        )

    def prompt(self, problem: Problem) -> list[int]:
        chat = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"What is {problem[0]}+{problem[1]}?"},
        ]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def reward(self, problem: Problem, completion: Completion) -> float:
        text = self.tokenizer.decode(completion.ids, skip_special_tokens=True)
        return float(re.findall(r"\d+", text)[-1:] == [str(sum(problem))])


def held_out_reward(task: Task, sampler: Sampler) -> float:
    prompts = [task.prompt(problem) for problem in task.held_out]
    groups = sampler.sample(prompts, GROUP_SIZE, MAX_TOKENS, seed=0)
    return statistics.mean(
        task.reward(problem, completion)
        for problem, group in zip(task.held_out, groups, strict=True)
        for completion in group
    )


def sample_step(task: Task, sampler: Sampler, seed: int) -> tuple[list[lockstep.Rollout], float]:
    """The rollouts, and their mean reward."""
    problems = random.Random(seed).sample(task.train, PROMPTS_PER_STEP)
    prompts = [task.prompt(problem) for problem in problems]
    groups = sampler.sample(prompts, GROUP_SIZE, MAX_TOKENS, seed)
    rollouts, means = [], []
    for problem, prompt, group in zip(problems, prompts, groups, strict=True):
        rewards = [task.reward(problem, completion) for completion in group]
        mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
        means.append(mean)
        rollouts += [
            lockstep.Rollout(
                prompt_ids=prompt,
                completion_ids=completion.ids,
                logprobs=completion.logprobs,
                advantage=[(reward - mean) / (deviation + 1e-4)],
            )
            for completion, reward in zip(group, rewards, strict=True)
        ]
    return rollouts, statistics.mean(means)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--job", type=Path, default=Path(__file__).with_name("grpo.yaml"))
    parser.add_argument("--output", type=Path, required=True, help="a new folder for the job")
    parser.add_argument("--vllm", metavar="URL", help="a server of the job's model")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    settings = {"output_dir": str(args.output.resolve()), "training.seed": args.seed}
    spec = lockstep.load_job(args.job, settings)
    model = spec.model.hub or spec.model.path
    task = Task(model)
    sampler: Sampler = (
        VllmSampler(args.vllm, model)
        if args.vllm
        else TransformersSampler(model, task.tokenizer.eos_token_id)
    )
    with lockstep.Client() as client:
        job = client.submit(spec)
        print(f"{job.id}: the held-out reward is {held_out_reward(task, sampler):.3f} at first")
        for step in range(1, spec.training.steps + 1):
            rollouts, reward = sample_step(task, sampler, seed=args.seed * 100_000 + step)
            metrics = client.step(job.id, step, rollouts, figures={"reward": reward})
            sampler.load(metrics.weights_dir)
            print(f"step {step}: reward {reward:.3f}, sampler KL {metrics.sampler_kl:.1e}")
        print(f"The held-out reward is {held_out_reward(task, sampler):.3f} after training")
        print("The adapter is in", client.wait(job.id).model_dir)


if __name__ == "__main__":
    main()
