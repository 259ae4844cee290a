"""The tensors of a model, a state dict or a stream, described without reading their values."""

from collections.abc import ItemsView, Iterable, Mapping
from typing import Any, NamedTuple

from rollout.errors import WeightsError
from rollout_kernels.frameworks import framework_of, view


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str | None  # what its framework or its file's metadata implies


def held_pairs(source: Any) -> list[tuple[str, Any]] | None:
    """The names and tensors of a source that holds them all at once. None for a stream."""
    framework = framework_of(source)
    if framework and framework.is_model(source):
        source = framework.named_tensors(source)
    if isinstance(source, Mapping):
        source = source.items()
    if isinstance(source, ItemsView | list | tuple):
        return [as_pair(item) for item in source]
    if not isinstance(source, Iterable) or hasattr(source, "shape"):
        raise WeightsError(
            "weights must be a model, a state dict, (name, tensor) pairs, or the path of safetensors files, "
            f"not {type(source).__name__}"
        )
    return None


def as_pair(item: Any) -> tuple[str, Any]:
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
        raise WeightsError(f"expected a pair of a name and a tensor, not {item!r:.80}")
    return item[0], item[1]


def describe(name: str, tensor: Any) -> Entry:
    try:
        memory = view(tensor)
    except (TypeError, BufferError) as error:
        raise WeightsError(f"cannot read {name}: {error}") from error
    framework = framework_of(tensor)
    return Entry(name, memory.shape, memory.dtype, framework.LAYOUT if framework else None)


def signature(pairs: Iterable[tuple[str, Any]]) -> list[tuple[Any, ...]]:
    """Equal for sources with equal entries, and several times quicker to get than those."""
    return [
        (name, type(tensor), getattr(tensor, "dtype", None), getattr(tensor, "shape", None)) for name, tensor in pairs
    ]


def same_memory(first: Any, second: Any) -> bool:
    return view(first)._replace(owner=None) == view(second)._replace(owner=None)
