"""A prefill or decode engine, in a process that can be killed: python disaggregation_worker.py JSON_PLAN."""

import json
import os
import signal
import sys

from rollout import RolloutEngine

plan = json.loads(sys.argv[1])
if plan["stand_in"]:
    import fake_pages

    fake_pages.install(plan["folder"])

if plan["options"]["backend"] == "paddle":
    from rollout_kernels.paddle.channel import HostChannel as Channel
else:
    from rollout_kernels.cuda.channel import NcclChannel as Channel

method = "send" if plan["side"] == "prefill" else "receive"
transfer = getattr(Channel, method)


def fatal(channel, layer, pages):
    if layer == 1 and os.path.exists(f"{plan['folder']}/kill-{plan['side']}"):
        channel.finish()  # the first layer has crossed, and the second never will
        os.kill(os.getpid(), signal.SIGKILL)
    transfer(channel, layer, pages)


setattr(Channel, method, fatal)
if plan["side"] == "prefill":
    engine = RolloutEngine.from_pretrained(plan["folder"], **plan["options"])
    signal.signal(signal.SIGTERM, lambda *_: engine.close())
    engine.serve_prefill(plan["address"])
    assert engine.memory().total == 0
else:
    RolloutEngine.from_pretrained(plan["folder"], prefill=plan["address"], **plan["options"]).generate([[5] * 20])
