"""A step's rollouts, as the messages of one call."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from lockstep.v1.job_service_pb2 import StepJobRequest
from lockstep.v1.rollout_pb2 import Rollout

RolloutSource: TypeAlias = Rollout | Mapping[str, Any]

# A message may take 4 MiB.
_MESSAGE_BYTES = 1 << 20


def _as_message(rollout: RolloutSource, number: int) -> Rollout:
    if isinstance(rollout, Rollout):
        return rollout
    message = Rollout()
    for key in ("prompt_ids", "completion_ids", "logprobs", "advantage"):
        if key not in rollout:
            raise ValueError(f"rollout {number}: {key} is missing.")
        value = rollout[key]
        # NumPy's arrays and PyTorch's tensors.
        value = value.tolist() if hasattr(value, "tolist") else value
        if key == "advantage" and not isinstance(value, Iterable):
            value = [value]
        try:
            getattr(message, key).extend(value)
        except (TypeError, ValueError, OverflowError) as error:
            kind = "token ids" if key.endswith("_ids") else "numbers"
            raise ValueError(f"rollout {number}: {key} must be {kind}: {error}") from None
    return message


def step_messages(
    job_id: str, step: int, rollouts: Iterable[RolloutSource], figures: Mapping[str, float]
) -> list[bytes]:
    messages = []
    request, size = StepJobRequest(id=job_id), 0
    for number, source in enumerate(rollouts, start=1):
        rollout = _as_message(source, number)
        if size > 0 and size + rollout.ByteSize() > _MESSAGE_BYTES:
            messages.append(request.SerializeToString())
            request, size = StepJobRequest(), 0
        request.rollouts.append(rollout)
        size += rollout.ByteSize()
    request.step = step
    request.figures.update({name: float(value) for name, value in figures.items()})
    return [*messages, request.SerializeToString()]
