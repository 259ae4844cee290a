"""Builds gcu_plugin.cc against the installed Paddle, without importing it: Paddle looks for plug-ins on import."""

import importlib.util
import os
import subprocess
from pathlib import Path


def install(folder):
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE", "-isystem", paddle / "include"]
    inputs = [Path(__file__).with_suffix(".cc"), paddle / "libs/libphi_core.so", paddle / "libs/libcommon.so"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *inputs, "-o", Path(folder, "gcu.so")], check=True)
    os.environ["CUSTOM_DEVICE_ROOT"] = str(folder)
