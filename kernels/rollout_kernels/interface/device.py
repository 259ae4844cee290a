"""Device names."""

import re
from typing import NamedTuple


class Device(NamedTuple):
    kind: str  # "cpu", "gpu", "xpu" (Kunlunxin), or the name of a Paddle plug-in, such as "gcu" (Enflame)
    ordinal: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


CPU = Device("cpu")


def parse_device(name: str) -> tuple[str, int | None]:
    """The kind, and the ordinal if the name has one."""
    match = re.fullmatch(r"(cpu|gpu|cuda|xpu|gcu)(?::(\d+))?", name)
    if not match:
        raise ValueError(f"device must be 'cpu', 'gpu:N', 'cuda:N', 'xpu:N' or 'gcu:N', not {name!r}")
    kind, ordinal = match.groups()
    return kind.replace("cuda", "gpu"), None if ordinal is None else int(ordinal)
