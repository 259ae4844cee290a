"""The calls that only an XPU build of Paddle has, against a fake. test_accelerators.py covers the rest of its code."""

import subprocess
import sys

import pytest
from tiny import FAMILIES, tiny_model

from rollout import DeviceMemoryError, RolloutEngine, RolloutError
from rollout_kernels.frameworks import view
from rollout_kernels.interface.device import Device

paddle = pytest.importorskip("paddle")

from fake_paddle_xpu import CARD_BYTES, FakeXpus  # noqa: E402

from rollout_kernels.paddle.runtime.place import HEADROOM_BYTES, open_place  # noqa: E402

CONFIG = FAMILIES["llama"]


@pytest.fixture
def xpus(monkeypatch):
    """Paddle's xpu:1, which is card 5."""
    monkeypatch.setenv("PADDLE_LOCAL_RANK", "0")
    return FakeXpus(monkeypatch, selected=1)


@pytest.mark.parametrize("device", [None, "xpu", "xpu:1"])
def test_the_device_is_the_one_that_the_launcher_selected(xpus, device):
    engine = RolloutEngine(CONFIG, device=device)
    assert (engine.device, engine.backend, engine.dtype, xpus.allocations) == ("xpu:1", "paddle", "bfloat16", [])


def test_the_trainers_own_choice_comes_before_the_launchers(xpus):
    paddle.base.framework._global_expected_place_ = paddle.base.core.XPUPlace(3)
    assert RolloutEngine(CONFIG).device == RolloutEngine(CONFIG, device="xpu").device == "xpu:3"
    with pytest.raises(RolloutError, match=r"set_device\('xpu:1'\)"):
        RolloutEngine(CONFIG, device="xpu:1")


def test_the_launchers_selection_counts_before_paddle_is_imported(monkeypatch):
    monkeypatch.setenv("FLAGS_selected_xpus", "6")
    script = f"""
import sys
from rollout.models.loader import read_model
from rollout.placement import place
info = read_model({CONFIG})
assert [str(place(info, name, None, None).device) for name in (None, "xpu", "gcu")] == ["xpu:6", "xpu:6", "gcu:0"]
assert "paddle" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_memory_is_read_from_the_card_itself(xpus):
    xpus.used |= {0: CARD_BYTES, 1: CARD_BYTES, 5: CARD_BYTES - HEADROOM_BYTES - 3000}
    xpus.stats["Reserved"][1], xpus.stats["Allocated"][1] = 900, 400
    place = open_place(Device("xpu", 1), "bfloat16")
    assert not place.has_room(3501)
    assert place.has_room(3500) and xpus.allocations == [1]
    with pytest.raises(DeviceMemoryError, match="more than xpu:1 has free"):
        RolloutEngine(CONFIG).update_weights(tiny_model("llama"))


def test_with_every_card_visible_paddles_number_is_the_cards(xpus, monkeypatch):
    for name in ("XPU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    xpus.used[1] = 7
    assert open_place(Device("xpu", 1), "bfloat16").free_bytes() == CARD_BYTES - 7


@pytest.mark.parametrize(("visible", "unit"), [("8,9", 1), ("a,b", 1), ("4,5", 1 << 20)])
def test_memory_that_cannot_be_read_needs_a_limit(xpus, monkeypatch, visible, unit):
    monkeypatch.setenv("XPU_VISIBLE_DEVICES", visible)
    xpus.unit = unit
    with pytest.raises(RolloutError, match="xpu:1 has free: pass max_memory"):
        RolloutEngine(CONFIG)
    assert open_place(Device("xpu", 1), "bfloat16", max_memory=1 << 30).has_room(1 << 30)


def test_sleep_empties_the_cache_of_that_card_alone(xpus):
    xpus.stats["Reserved"] |= {1: 500, 2: 500}
    RolloutEngine(CONFIG).sleep()
    assert (xpus.stats["Reserved"][1], xpus.stats["Reserved"][2], xpus.flags["FLAGS_selected_xpus"]) == (0, 500, "")


def test_a_tensor_on_an_xpu_is_described_without_dlpack(monkeypatch):
    weight = paddle.ones([4, 6], "bfloat16").T
    FakeXpus(monkeypatch, selected=1).put_tensors_on(1)
    assert view(weight)[:5] == (weight.data_ptr(), (6, 4), (1, 6), "bfloat16", Device("xpu", 1))
