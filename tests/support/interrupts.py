"""Ctrl-C at chosen points of an action.

Python raises it as a function starts and as one in C returns, which `sys.setprofile` sees. `sys.settrace` adds every
line, also some at which no signal is ever handled. Of those the first of a `finally` is left out: nothing survives it.
"""

import linecache
import os
import random
import re
import sys
from pathlib import Path

import pytest

import rollout
import rollout_kernels

_OURS = tuple(f"{Path(package.__file__).parent}/" for package in (rollout, rollout_kernels))
HOOKS = pytest.mark.parametrize("hook", [sys.setprofile, sys.settrace], ids=["calls", "lines"])


def _watch(hook, action, visit):
    def see(frame, event, _):
        name, caller = frame.f_code.co_filename, frame.f_back
        ours = name.startswith(_OURS)
        if hook is sys.settrace:
            if event == "line" and linecache.getline(name, frame.f_lineno - 1).strip() != "finally:":
                visit((name, frame.f_lineno, event))
            return see if ours else None
        entry = "return" if name.endswith("fake_driver.py") else "call"  # which stands for C
        if event == entry and caller and caller.f_code.co_filename.startswith(_OURS):
            visit((caller.f_code.co_filename, caller.f_lineno, frame.f_code.co_name))
        elif event == "c_return" and ours:
            visit((name, frame.f_lineno, frame.f_lasti))
        return None

    try:
        hook(see)
        action()
    finally:
        hook(None)


def points(hook, action, most, within=""):
    """Runs the action. Returns one visit to each of `most` places in those files, or of all with EVERY_POINT=1."""
    visits, rng = {}, random.Random(0)
    _watch(hook, action, lambda place: visits.update({place: visits.get(place, 0) + 1}))
    places = [place for place in visits if re.search(within, place[0])]
    if not os.environ.get("EVERY_POINT"):
        places = rng.sample(places, min(most, len(places)))
    return [(place, rng.randrange(visits[place])) for place in places]


def interrupt(hook, action, point):
    """Whether the action was interrupted. Python swallows an exception in a finalizer."""
    chosen, earlier = point

    def visit(place):
        nonlocal earlier
        earlier -= place == chosen
        if earlier < 0:
            raise KeyboardInterrupt

    try:
        _watch(hook, action, visit)
    except KeyboardInterrupt:
        return True
    return False
