"""Two samplers that can take up each step's adapter: vLLM's server, and transformers."""

import inspect
import json
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Completion(NamedTuple):
    ids: list[int]
    logprobs: list[float]


class Sampler(Protocol):
    def load(self, adapter: str) -> None: ...

    def sample(
        self, prompts: list[list[int]], count: int, max_tokens: int, seed: int
    ) -> list[list[Completion]]:
        """For each prompt, `count` completions from the model's own distribution."""


class VllmSampler:
    """The server must see the job's output folder. Start it with

    VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve MODEL --enable-lora
    """

    def __init__(self, url: str, model: str) -> None:
        self._url = url.rstrip("/")
        self._base = self._model = model

    def _post(self, path: str, **body: object) -> bytes:
        request = urllib.request.Request(
            f"{self._url}/v1/{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=600) as response:
            return bytes(response.read())

    def load(self, adapter: str) -> None:
        # Under an old name, vLLM could reuse prefixes that it cached with the old weights.
        previous, self._model = self._model, adapter
        self._post("load_lora_adapter", lora_name=adapter, lora_path=adapter)
        if previous != self._base:
            self._post("unload_lora_adapter", lora_name=previous)

    def sample(
        self, prompts: list[list[int]], count: int, max_tokens: int, seed: int
    ) -> list[list[Completion]]:
        # What is not sent comes from the model's generation_config.json.
        unfiltered = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0}
        answer = self._post(
            "completions",
            model=self._model,
            prompt=prompts,
            n=count,
            max_tokens=max_tokens,
            seed=seed,
            logprobs=0,
            return_token_ids=True,
            repetition_penalty=1,
            **unfiltered,
        )
        choices = sorted(json.loads(answer)["choices"], key=lambda choice: choice["index"])
        found = [Completion(c["token_ids"], c["logprobs"]["token_logprobs"]) for c in choices]
        return [found[i : i + count] for i in range(0, len(found), count)]


class TransformersSampler:
    """For a machine with no GPU. It needs torch, transformers and peft."""

    def __init__(self, model: str, end_id: int) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self._model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._end_id = end_id
        self._adapter = ""
        # transformers has renamed it.
        keywords = inspect.signature(self._model.forward).parameters
        self._cache_keyword = "cache" if "cache" in keywords else "past_key_values"

    def load(self, adapter: str) -> None:
        previous, self._adapter = self._adapter, Path(adapter).name
        self._model.load_adapter(adapter, adapter_name=self._adapter)
        self._model.set_adapter(self._adapter)
        if previous:
            self._model.delete_adapter(previous)

    def sample(
        self, prompts: list[list[int]], count: int, max_tokens: int, seed: int
    ) -> list[list[Completion]]:
        import torch
        from transformers import DynamicCache

        width = max(map(len, prompts))
        ids = torch.tensor([[self._end_id] * (width - len(p)) + p for p in prompts])
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
        generator = torch.Generator().manual_seed(seed)
        found = [Completion([], []) for _ in range(len(prompts) * count)]
        cache = DynamicCache(config=self._model.config)
        with torch.inference_mode():
            for index in range(max_tokens):
                positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
                output = self._model(
                    ids,
                    attention_mask=mask,
                    position_ids=positions,
                    logits_to_keep=1,
                    **{self._cache_keyword: cache},
                )
                logprobs = output.logits[:, -1].log_softmax(-1)
                if index == 0:
                    # A group shares its prompt's pass.
                    cache.batch_repeat_interleave(count)
                    logprobs, mask = (t.repeat_interleave(count, 0) for t in (logprobs, mask))
                ids = torch.multinomial(logprobs.exp(), 1, generator=generator)
                mask = torch.cat([mask, torch.ones_like(ids)], 1)
                for completion, token, row in zip(found, ids[:, 0].tolist(), logprobs, strict=True):
                    if self._end_id not in completion.ids:
                        completion.ids.append(token)
                        completion.logprobs.append(row[token].item())
                if all(self._end_id in completion.ids for completion in found):
                    break
        return [found[i : i + count] for i in range(0, len(found), count)]
