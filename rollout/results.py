"""What was sampled."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollout.errors import RequestError
from rollout.inputs.images import PIXEL_KEYS, TYPE_KEYS, padded_inputs
from rollout.inputs.limits import LONGEST_CONTEXT, MOST_LAYERS
from rollout.inputs.prompts import integer_vector
from rollout.inputs.validation import integer
from rollout.sampling import SamplingParams, stream_key

TEXT_FORMAT, IMAGE_FORMAT = 1, 2  # of a saved sample. The second adds `prompt_inputs`.
NOT_ROUTED = -1  # in `routed_experts`: the model has not seen this token yet

# A sample's arrays with one entry for each token: their dtype, and the entry for a token that was not sampled.
_PER_TOKEN = {
    "logprobs": (np.float32, 0),
    "sampling_logprobs": (np.float32, 0),
    "versions": (np.int64, -1),
    "response_mask": (np.int64, 0),
}


@dataclass(eq=False)
class Sample:
    """One response. The arrays have one entry for each of `token_ids`."""

    prompt_index: int
    sample_index: int
    tag: Any
    params: SamplingParams
    prompt_ids: list[int]
    token_ids: list[int]  # with the end token
    text: str | None  # without the end token; None if the engine has no tokenizer
    logprobs: NDArray[np.float32]  # log-softmax of logits / temperature over the whole head, as a trainer computes it
    sampling_logprobs: NDArray[np.float32]  # after top-p, top-k and masks
    versions: NDArray[np.int64]
    response_mask: NDArray[np.int64]
    finish_reason: str | None  # "stop", "length" or "abort"; None after `extend`
    stop_reason: int | str | None  # the id or string that stopped it
    routed_experts: NDArray[np.int16] | None  # [prompt and response less the last token, layers with experts, top-k]
    turn_start: int  # where in `token_ids` the last turn began
    stream: int  # the key of its last turn's random numbers
    # The processor's other tensors, for this prompt alone. A group's samples share the arrays.
    prompt_inputs: dict[str, np.ndarray] = field(default_factory=dict)
    _extensions = 0  # made of this object so far. Under a seed, nothing else tells a retry from the first try.

    @property
    def finished(self) -> bool:
        """If not, it goes on when it is given as a prompt."""
        return self.finish_reason in ("stop", "length")

    def extend(self, token_ids: Any) -> "Sample":
        """A new sample with a tool's or a user's tokens appended, ready for its next turn. It has no `text` yet."""
        added = integer_vector("the tokens given to extend", token_ids).tolist()
        changes: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), np.full(len(added), filler, dtype)])
            for name, (dtype, filler) in _PER_TOKEN.items()
        }
        if self.routed_experts is not None:
            after = ((0, len(added)), (0, 0), (0, 0))
            changes["routed_experts"] = np.pad(self.routed_experts, after, constant_values=NOT_ROUTED)
        self._extensions += 1
        changes["stream"] = stream_key(self.stream, self._extensions)
        ids = self.token_ids + added
        return replace(
            self, token_ids=ids, text=None, finish_reason=None, stop_reason=None, turn_start=len(ids), **changes
        )

    def to_dict(self) -> dict[str, Any]:
        """JSON values, if the tag is one."""
        values = _without_arrays({field.name: getattr(self, field.name) for field in fields(self)})
        shape = None if self.routed_experts is None else self.routed_experts.shape
        values |= {"format": TEXT_FORMAT, "params": dict(vars(self.params)), "routing_shape": shape}
        if inputs := values.pop("prompt_inputs"):
            values |= {"format": IMAGE_FORMAT, "prompt_inputs": {name: _encoded(inputs[name]) for name in inputs}}
        return values

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Sample":
        if not isinstance(saved, Mapping) or saved.get("format") not in (TEXT_FORMAT, IMAGE_FORMAT):
            raise RequestError(
                f"expected a Sample.to_dict() of format {TEXT_FORMAT} or {IMAGE_FORMAT}, not {saved!r:.80}"
            )
        if saved["format"] == TEXT_FORMAT:
            saved = {**saved, "prompt_inputs": {}}
        try:
            values = msgspec.structs.asdict(msgspec.convert(_without_arrays(saved), _SavedSample))
            values["prompt_inputs"] = {name: array.decoded() for name, array in values["prompt_inputs"].items()}
            values["params"], shape = SamplingParams(**values["params"]), values.pop("routing_shape")
            values |= {name: np.array(values[name], dtype) for name, (dtype, _) in _PER_TOKEN.items()}
            if values["routed_experts"] is not None:
                values["routed_experts"] = np.array(values["routed_experts"], np.int16).reshape(shape)
            check_sample("it", sample := cls(**values))
        except (RequestError, msgspec.ValidationError, TypeError, ValueError, OverflowError) as error:
            raise RequestError(f"the saved sample is damaged: {error}") from error
        return sample


class _SavedArray(msgspec.Struct):
    dtype: str
    shape: Any
    base64: bytearray

    def decoded(self) -> np.ndarray:
        return np.frombuffer(self.base64, np.dtype(self.dtype).newbyteorder("<")).reshape(self.shape)


_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Integers = Annotated[list[_Int64], msgspec.Meta(max_length=LONGEST_CONTEXT)]
_SAVED_TYPES = (
    {field.name: field.type for field in fields(Sample)}
    | dict.fromkeys(["prompt_ids", "token_ids", "versions", "response_mask"], _Integers)
    | dict.fromkeys(["logprobs", "sampling_logprobs"], list[float])
    | {"routed_experts": list[list[list[int]]] | None, "routing_shape": list[int] | None}
    | {"params": dict[str, Any], "prompt_inputs": dict[str, _SavedArray]}
)
_SavedSample = msgspec.defstruct("_SavedSample", _SAVED_TYPES.items())


def check_sample(name: str, sample: Sample) -> None:
    """Raises unless a sample's fields agree. It may have been read from a file, or changed by its holder."""
    count, routes = len(sample.token_ids), sample.routed_experts
    if not isinstance(sample.params, SamplingParams):
        raise RequestError(f"{name} is a sample whose params are not SamplingParams")
    highest = {"prompt_index": 2**63, "sample_index": sample.params.n - 1, "turn_start": count, "stream": 2**64 - 1}
    for key, most in highest.items():
        integer(f"{name} is a sample whose {key}", getattr(sample, key), RequestError, 0, most)
    shapes = {np.shape(getattr(sample, key)) for key in _PER_TOKEN}
    routed = len(sample.prompt_ids) + count - 1 if sample.params.return_routing else None
    if shapes != {(count,)} or (None if routes is None else len(routes)) != routed:
        raise RequestError(f"{name} is a sample whose arrays do not fit its tokens: add tokens with extend()")
    valid = {
        "finish_reason": sample.finish_reason in ("stop", "length", "abort", None),
        "stop_reason": isinstance(sample.stop_reason, int | str | None),
        "logprobs": np.isfinite(sample.logprobs).all(),
        "sampling_logprobs": np.isfinite(sample.sampling_logprobs).all(),
        "routed_experts": routes is None or (routes.ndim == 3 and all(0 < n <= MOST_LAYERS for n in routes.shape[1:])),
        "prompt_inputs": sample.prompt_inputs.keys() <= {*PIXEL_KEYS, *TYPE_KEYS},
    }
    for key in valid:
        if not valid[key]:
            raise RequestError(f"{name} is a sample whose {key} cannot be {getattr(sample, key)!r:.80}")


class Rollouts(Sequence[Sample]):
    def __init__(self, samples: Iterable[Sample]) -> None:
        self._samples = list(samples)

    def __len__(self) -> int:
        return len(self._samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> "Rollouts": ...

    def __getitem__(self, index: int | slice) -> "Sample | Rollouts":
        return Rollouts(self._samples[index]) if isinstance(index, slice) else self._samples[index]

    def __repr__(self) -> str:
        return f"Rollouts({len(self)} samples, {sum(len(sample.token_ids) for sample in self)} tokens)"

    def padded(
        self, pad_id: int, prompt_length: int | None = None, response_length: int | None = None
    ) -> dict[str, np.ndarray]:
        """Prompts padded on the left and responses on the right. Raises rather than cuts.

        Each array is [samples, length], and `logprobs[i, t]` scores `input_ids[i, t]`. If routing was asked for,
        `routed_experts[i, t]` holds that token's experts. If there are images, the processor's tensors come too, and
        `position_ids` is [3, samples, length].
        """
        pad_id = integer("pad_id", pad_id, RequestError, -(2**63), 2**63 - 1)
        split = _width("prompt_length", prompt_length, [len(sample.prompt_ids) for sample in self])
        shape = len(self), split + _width("response_length", response_length, [len(s.token_ids) for s in self])
        batch = {"input_ids": np.full(shape, pad_id, np.int64)}
        batch |= {name: np.zeros(shape, np.int64) for name in ("attention_mask", "position_ids")}
        batch |= {name: np.full(shape, filler, dtype) for name, (dtype, filler) in _PER_TOKEN.items()}
        routes = next((sample.routed_experts for sample in self if sample.routed_experts is not None), None)
        if routes is not None:
            batch["routed_experts"] = np.full(shape + routes.shape[1:], NOT_ROUTED, np.int16)
        for row, sample in enumerate(self._samples):
            start, end = split - len(sample.prompt_ids), split + len(sample.token_ids)
            batch["input_ids"][row, start:end] = sample.prompt_ids + sample.token_ids
            batch["attention_mask"][row, start:end] = 1
            batch["position_ids"][row, start:end] = np.arange(end - start)
            for name in _PER_TOKEN:
                batch[name][row, split:end] = getattr(sample, name)
            if sample.routed_experts is not None:
                batch["routed_experts"][row, start : end - 1] = sample.routed_experts
        if any(sample.prompt_inputs for sample in self):
            batch |= padded_inputs([sample.prompt_inputs for sample in self], batch["attention_mask"])
        return batch


def _encoded(array: np.ndarray) -> dict[str, Any]:
    """An image's pixels as a list would take four times the room."""
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data
    return {"dtype": array.dtype.name, "shape": list(array.shape), "base64": base64.b64encode(data).decode()}


def _without_arrays(values: Mapping[str, Any]) -> dict[str, Any]:
    """A sample's fields, with lists for arrays: a table that stored the lists may give them back as arrays."""
    return {
        name: value.tolist() if name != "tag" and hasattr(value, "tolist") else value for name, value in values.items()
    }


def _width(name: str, asked: int | None, lengths: list[int]) -> int:
    longest = max(lengths, default=0)
    if asked is None:
        return longest
    if integer(name, asked, RequestError, 0, LONGEST_CONTEXT) < longest:
        raise RequestError(f"{name}={asked} is too short for sample {lengths.index(longest)}, which needs {longest}")
    return int(asked)
