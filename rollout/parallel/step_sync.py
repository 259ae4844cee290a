"""The vote before each step."""

import math
import zlib
from typing import NamedTuple

from rollout.errors import RolloutError
from rollout.parallel.control_plane import ControlPlane
from rollout_kernels.interface.batch import Batch, Vote
from rollout_kernels.interface.ranks import Ranks


class RankStatus(NamedTuple):
    tokens: int = 0
    decoding: bool = False
    runs_last_layer: bool = False
    images: bool = False
    checksum: int = 0
    meeting: bool = False  # the rank is in a collective call, and stays there until all are

    @classmethod
    def of(cls, batch: Batch) -> "RankStatus":
        checksum = zlib.crc32(batch.token_ids.tobytes() + batch.positions.tobytes() + batch.cache_slots.tobytes())
        return cls(
            len(batch.token_ids), batch.sampling is not None, batch.runs_last_layer, bool(batch.multimodal), checksum
        )


def cast(control_plane: ControlPlane, ranks: Ranks, status: RankStatus) -> list[RankStatus]:
    """The statuses of the ranks that tensor and expert shards tie to this one. The rest step at their own pace."""
    size = math.lcm(ranks.tensor.size, ranks.expert.size)
    if size < control_plane.size:
        control_plane.check_in()
    statuses = [RankStatus(*fields) for fields in control_plane.gather(status, size, "a step")]
    # Every rank checks every shard, so that none starts a step which others refuse.
    for place, other in enumerate(statuses):
        if other != statuses[place - place % ranks.tensor.size]:
            raise RolloutError(
                f"rank {control_plane.run_of(size)[place]} is out of step with its tensor shard, whose ranks must "
                "submit, poll and abort alike"
            )
    return statuses


def tally(statuses: list[RankStatus]) -> Vote | None:
    """None if no rank has a step to run."""
    kinds = {status.decoding for status in statuses if status.tokens}
    whole = any(status.runs_last_layer for status in statuses)
    most, images = max(status.tokens for status in statuses), any(status.images for status in statuses)
    return Vote(most, True in kinds, False in kinds, whole, images) if kinds else None
