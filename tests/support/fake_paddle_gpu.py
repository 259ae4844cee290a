"""Turns the CPU build of Paddle into a GPU build by replacing only its C++ bindings, so its own Python still runs.

Each stand-in has the arguments and the side effects of the binding in the file named beside it, under paddle/.
"""

import paddle
from paddle.base import core, framework

from rollout_kernels.frameworks import views

GPUS = 4


class CUDAPlace:  # fluid/pybind/place.cc
    def __init__(self, ordinal, /):
        assert type(ordinal) is int and 0 <= ordinal < GPUS
        self._ordinal = ordinal

    def get_device_id(self):
        return self._ordinal


class CUDAStream:  # fluid/pybind/cuda_streams_py.cc
    def __init__(self, place, handle):
        self.place, self.cuda_stream = place, handle


class Flags(dict):  # common/flags.cc; fluid/pybind/global_value_getter_setter.cc
    def is_public(self, name):
        return name in self

    def __setitem__(self, name, value):
        assert type(value) is type(self[name])
        super().__setitem__(name, value)

    def update_linked_vars(self, name, value):
        pass


class FakeGpus:
    def __init__(self, monkeypatch, current):
        self.contexts = set()
        self.cached = dict.fromkeys(range(GPUS), 0)
        self.streams = {ordinal: 0x5000 + ordinal for ordinal in range(GPUS)}
        self.flags = Flags(FLAGS_selected_gpus="")
        self._addresses = {}
        self._export = core.DenseTensor._to_dlpack
        bindings = {
            "CUDAPlace": CUDAPlace,
            "CUDAStream": CUDAStream,
            "is_compiled_with_cuda": lambda: True,
            "get_cuda_device_count": lambda: GPUS,
            "_get_current_stream": self._current_stream,
            "device_memory_stat_current_value": self._memory_stat,
            "cuda_empty_cache": self._empty_cache,
        }
        for name, binding in bindings.items():
            monkeypatch.setattr(core, name, binding, raising=False)
        monkeypatch.setattr(core.DenseTensor, "_to_dlpack", lambda tensor: self._to_dlpack(tensor))
        monkeypatch.setattr(paddle, "CUDAPlace", CUDAPlace)
        monkeypatch.setattr(framework, "_global_flags", lambda: self.flags)
        monkeypatch.setattr(framework, "_global_expected_place_", CUDAPlace(current))

    def put(self, tensor, ordinal):
        """From now on the tensor is exported as that GPU's memory."""
        self._addresses[tensor.data_ptr()] = ordinal
        self.contexts.add(ordinal)

    def _to_dlpack(self, tensor):  # fluid/pybind/tensor.cc, fluid/framework/dlpack_tensor.cc: no stream is touched
        capsule = self._export(tensor)
        exported = views.DLTensor.from_address(views._capsule_pointer(capsule, b"dltensor"))
        if exported.data in self._addresses:
            exported.device_type, exported.device_id = 2, self._addresses[exported.data]
        return capsule

    def _current_stream(self, ordinal, /):  # fluid/pybind/cuda_streams_py.cc
        self.contexts.add(ordinal)
        return CUDAStream(CUDAPlace(ordinal), self.streams[ordinal])

    def _memory_stat(self, name, ordinal, /):  # phi/core/memory/stats.cc: a counter, which needs no context
        return {"Reserved": self.cached}[name][ordinal]

    def _empty_cache(self):  # fluid/pybind/pybind.cc, with GetSelectedDevices of phi/backends/gpu/gpu_info.cc
        selected = self.flags["FLAGS_selected_gpus"]
        for ordinal in map(int, selected.split(",")) if selected else range(GPUS):
            self.contexts.add(ordinal)
            self.cached[ordinal] = 0
