"""The tensors of a model, a state dict or a stream, described without reading their values."""

from collections import deque
from collections.abc import ItemsView, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from rollout.errors import RolloutError, WeightsError
from rollout.models.hyperparameters import Hyperparameters, hyperparameters_of
from rollout.models.live import LiveModel
from rollout_kernels.frameworks import framework_of, view
from rollout_kernels.frameworks.views import FLOAT_BYTES, FP8, Sharded
from rollout_kernels.interface.copies import Adapted, Scaled, parts_of
from rollout_kernels.interface.layers import FP8_BLOCK

SCALES_SUFFIX = "_scale_inv"  # after the name of an FP8 tensor. In spite of the name, the scales multiply it.


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str | None  # what its framework or its file's metadata implies


class NamedTensors(NamedTuple):
    """Two lists, not one of pairs: thousands of new tuples at every update would set off full garbage collections."""

    names: list[str]
    tensors: list[Any]

    @property
    def is_sharded(self) -> bool:
        return any(isinstance(part, Sharded) for tensor in self.tensors for part in parts_of(tensor))


def is_model(source: Any) -> bool:
    framework = framework_of(source)
    return framework is not None and framework.is_model(source)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """What stops an engine from being built is a `WeightsError` in a source of weights."""
    try:
        yield
    except WeightsError:
        raise
    except RolloutError as error:
        raise WeightsError(f"cannot take {what}: {error}") from error


def model_traits(source: Any) -> Hyperparameters:
    """The hyperparameters of a live model. Any other source shows none."""
    if not is_model(source):
        return {}
    with reading("the model"):
        live = LiveModel(source)
        return {"padding_idx": live.padding_idx()} if live.config_object is None else hyperparameters_of(live.config())


def held_tensors(source: Any) -> NamedTensors | None:
    """The names and tensors of a source that holds them all at once. None for a stream."""
    framework = framework_of(source)
    if framework and framework.is_model(source):
        try:
            source = framework.named_tensors(source)
        except TypeError as error:
            raise WeightsError(f"cannot read the model: {error}") from error
    if isinstance(source, Mapping):
        source = source.items()
    if isinstance(source, ItemsView | list | tuple):
        return with_scales(NamedTensors([as_pair(item)[0] for item in source], [tensor for _, tensor in source]))
    if not isinstance(source, Iterable) or hasattr(source, "shape"):
        raise WeightsError(
            "weights must be a model, a state dict, (name, tensor) pairs, or the path of safetensors files, "
            f"not {type(source).__name__}"
        )
    return None


def with_scales(source: NamedTensors) -> NamedTensors:
    """Each FP8 tensor and its scales become one `Scaled`."""
    scales = {name: tensor for name, tensor in zip(*source, strict=True) if name.endswith(SCALES_SUFFIX)}
    if not scales:
        return source
    paired = {name + SCALES_SUFFIX for name in source.names} & scales.keys()
    kept = [(name, tensor) for name, tensor in zip(*source, strict=True) if name not in paired]
    tensors = [Scaled(t, scales[name + SCALES_SUFFIX]) if name + SCALES_SUFFIX in paired else t for name, t in kept]
    return NamedTensors([name for name, _ in kept], tensors)


@contextmanager
def gathering(tensors: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """The tensors whole, each gathered when it is asked for.

    Those that the block leaves, or fails before, are gathered and dropped: the trainer's other ranks wait for them.
    """
    remaining = map(_whole, tensors)
    try:
        yield remaining
    except (RolloutError, MemoryError):
        deque(remaining, maxlen=0)
        raise
    deque(remaining, maxlen=0)


def _whole(tensor: Any) -> Any:
    if isinstance(tensor, Adapted | Scaled):
        return tensor.with_parts(map(_whole, parts_of(tensor)))
    return tensor.gather() if isinstance(tensor, Sharded) else tensor


def as_pair(item: Any) -> tuple[str, Any]:
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
        raise WeightsError(f"expected a pair of a name and a tensor, not {item!r:.80}")
    return item[0], item[1]


def describe(name: str, tensor: Any) -> Entry:
    if isinstance(tensor, Sharded):
        return describe(name, tensor.local)._replace(shape=tensor.shape)
    if isinstance(tensor, Adapted):
        base, left, right = (describe(name, part) for part in parts_of(tensor))
        check_factors(base, left, right)
        return base
    if isinstance(tensor, Scaled):
        return scaled_entry(*(describe(name, part) for part in tensor))
    try:
        memory = view(tensor)
    except (TypeError, BufferError) as error:
        raise WeightsError(f"cannot read {name}: {error}") from error
    framework = framework_of(tensor)
    return Entry(name, memory.shape, memory.dtype, framework.LAYOUT if framework else None)


def scaled_entry(values: Entry, scales: Entry) -> Entry:
    """The entry of an FP8 tensor times its scales."""
    blocks = (*values.shape[:-2], *(-(-size // FP8_BLOCK) for size in values.shape[-2:]))
    are_floats = scales.dtype in FLOAT_BYTES and scales.dtype != FP8
    if values.dtype != FP8 or len(blocks) < 2 or scales.shape != blocks or not are_floats:
        raise WeightsError(
            f"{values.name} is {values.dtype} {list(values.shape)} with {scales.dtype} scales {list(scales.shape)}, "
            f"not {FP8} with a float for each block of {FP8_BLOCK} by {FP8_BLOCK}"
        )
    return values._replace(dtype="float32")


def check_factors(base: Entry, left: Entry, right: Entry) -> None:
    rank = left.shape[-1:]
    fitting = (*base.shape[:-1], *rank), (*base.shape[:-2], *rank, *base.shape[-1:])
    if len(base.shape) < 2 or (left.shape, right.shape) != fitting:
        raise WeightsError(
            f"{base.name} has shape {list(base.shape)}, but its adapter {list(left.shape)} by {list(right.shape)}"
        )
    if left.dtype != right.dtype or left.dtype not in ("bfloat16", "float16", "float32"):
        raise WeightsError(
            f"the adapter of {base.name} is {left.dtype} and {right.dtype}, not all bfloat16, float16 or float32"
        )
