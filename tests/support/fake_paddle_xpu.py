"""Turns the CPU build of Paddle into an XPU build by replacing only its C++ bindings, so its own Python still runs.

Each stand-in has the arguments and the side effects of the binding in the file named beside it, under paddle/.
"""

from types import SimpleNamespace

import paddle
from fake_paddle_gpu import Flags
from paddle.base import core, framework

CARDS, VISIBLE = 8, [4, 5, 6, 7]
CARD_BYTES = 96 << 30


class XPUPlace:  # fluid/pybind/place.cc
    def __init__(self, ordinal, /):
        assert type(ordinal) is int and 0 <= ordinal < len(VISIBLE)
        self._ordinal = ordinal

    def get_device_id(self):
        return self._ordinal


class FakeXpus:
    """The last four of eight cards, in a process for which the launcher selected one."""

    def __init__(self, monkeypatch, selected):
        self.used = dict.fromkeys(range(CARDS), 0)  # by card; the rest is by Paddle's ordinal
        self.stats = {name: dict.fromkeys(range(len(VISIBLE)), 0) for name in ("Reserved", "Allocated")}
        self.flags = Flags(FLAGS_selected_xpus="")
        self.unit = 1
        self.allocations = []
        self._monkeypatch = monkeypatch
        bindings = {
            "XPUPlace": XPUPlace,
            "is_compiled_with_xpu": lambda: True,
            "get_xpu_device_count": lambda: len(VISIBLE),
            "get_xpu_device_total_memory": lambda card, /: self._read(card, CARD_BYTES),
            "get_xpu_device_used_memory": lambda card, /: self._read(card, self.used.get(card)),
            "device_memory_stat_current_value": lambda name, ordinal, /: self.stats[name][ordinal],
            "xpu_empty_cache": self._empty_cache,
        }
        for name, binding in bindings.items():
            monkeypatch.setattr(core, name, binding, raising=False)
        self._host_empty = paddle._C_ops.empty
        monkeypatch.setattr(paddle._C_ops, "empty", self._empty)
        monkeypatch.setattr(framework, "_global_flags", lambda: self.flags)
        monkeypatch.setattr(framework, "_global_expected_place_", None)
        monkeypatch.setenv("XPU_VISIBLE_DEVICES", ",".join(map(str, VISIBLE)))
        monkeypatch.setenv("FLAGS_selected_xpus", str(selected))

    def put_tensors_on(self, ordinal):
        def refuse(tensor):  # fluid/framework/dlpack_tensor.cc
            raise NotImplementedError("(Unimplemented) phi::XPUPlace is not supported")

        place = SimpleNamespace(is_xpu_place=lambda: True, xpu_device_id=lambda: ordinal)  # fluid/pybind/place.cc
        self._monkeypatch.setattr(paddle.Tensor, "place", place)
        self._monkeypatch.setattr(core.DenseTensor, "_to_dlpack", refuse)

    def _read(self, card, size):  # phi/backends/xpu/xpu_info.cc: the number goes to XPUML, which sees every card
        if card not in self.used:
            raise SystemError("(Fatal) XPUML Error, error_code=2")
        return size // self.unit

    def _empty(self, shape, dtype, place, /):  # phi/core/memory/allocation/xpu_allocator.cc
        self.allocations.append(place.get_device_id())
        return self._host_empty([0], dtype, core.CPUPlace())

    def _empty_cache(self):  # phi/core/platform/device/xpu/xpu_info.cc
        selected = self.flags["FLAGS_selected_xpus"]
        for ordinal in map(int, selected.split(",")) if selected else range(len(VISIBLE)):
            self.used[VISIBLE[ordinal]] -= self.stats["Reserved"][ordinal] - self.stats["Allocated"][ordinal]
            self.stats["Reserved"][ordinal] = self.stats["Allocated"][ordinal]
