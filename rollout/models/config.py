"""A model's config, and checked reads from the fields that transformers, PaddleNLP and PaddleFormers save."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollout.errors import RolloutError
from rollout.inputs.limits import LARGEST_SIZE
from rollout.inputs.validation import is_integer, is_number
from rollout.models.vision import VisionConfig
from rollout_kernels.interface.layers import MLAConfig, MoEConfig, Rotary, Scales


@dataclass(frozen=True, eq=False)
class ModelConfig:
    family: str  # its model_type
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int  # the usable context, YaRN's extension included
    norm_eps: float
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    rotary: Rotary
    moe: MoEConfig | None = None
    scales: Scales = field(default_factory=Scales)
    mla: MLAConfig | None = None  # then there is one KV head, and `head_dim` counts the rotated channels
    prediction_layers: int = 0  # MTP layers, and any others that are numbered after the last one that runs
    padding_idx: int | None = None  # the token that a live Paddle embedding embeds as zeros
    vision: VisionConfig | None = None


class Fields:
    """A config's raw values. Null counts as absent, which without a default is an error. Errors name the field."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    @property
    def library(self) -> str:
        """Which library wrote the config. Each keeps the others' stamps, but Paddle's drop that of transformers."""
        names = "transformers", "paddleformers", "paddlenlp"
        return next((name for name in names if f"{name}_version" in self), names[0])

    def get(self, name: str, default: Any = None) -> Any:
        return self.values[name] if name in self else default

    def first_of(self, *names: str) -> str:
        """The first of a field's names that is there, or else the last."""
        return next((name for name in names if name in self), names[-1])

    def count(self, name: str, default: int | None = None, least: int = 1, most: int = LARGEST_SIZE) -> int:
        value = self.get(name, default)
        if not is_integer(value) or not least <= value <= most:
            raise self.invalid(name, f"an integer from {least} to {most}")
        return int(value)

    def length(self, name: str, default: int | None = None) -> int:
        """A number of positions. Nothing is allocated by it, and some configs give a huge one to mean no limit."""
        return self.count(name, default, most=10**31)

    def number(self, name: str, default: float | None = None, above: float = 0) -> float:
        value = self.get(name, default)
        if not is_number(value) or not value > above:
            raise self.invalid(name, f"a number above {above:g}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.invalid(name, "true or false")
        return bool(value)

    def section(self, name: str) -> "Fields":
        value = self.get(name, {})
        if not isinstance(value, Mapping):
            raise self.invalid(name, "a mapping")
        return Fields(value, f"{self.prefix}{name}.")

    def require(self, implemented: Mapping[str, Any]) -> None:
        """Each of these fields must be absent, or have the one value that the engine implements."""
        for name, value in implemented.items():
            if self.get(name, value) != value:
                raise self.unsupported(name, f"the engine implements only {value!r}")

    def invalid(self, name: str, expected: str) -> RolloutError:
        found = f"{self.get(name)!r:.200}" if name in self else "missing"
        return RolloutError(f"config field {self.prefix}{name} must be {expected}, but is {found}")

    def unsupported(self, name: str, reason: str = "the engine does not implement it") -> RolloutError:
        return RolloutError(f"config field {self.prefix}{name}={self.get(name)!r} is not supported: {reason}")
