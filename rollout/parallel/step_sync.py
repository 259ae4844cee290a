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
    outputs: int = 0
    runs_last_layer: bool = False
    images: bool = False
    checksum: int = 0
    meeting: bool = False  # the rank is in a collective call, and stays there until all are

    @classmethod
    def of(cls, batch: Batch) -> "RankStatus":
        rows = batch.token_ids, batch.request_slots, batch.query_lens, batch.cached_lens, batch.tables.changed_pages
        checksum = zlib.crc32(b"".join(column.tobytes() for column in rows))
        return cls(len(batch.token_ids), batch.output_count, batch.runs_last_layer, bool(batch.multimodal), checksum)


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
    tokens, outputs, whole, images, *_ = zip(*statuses, strict=True)
    return Vote(max(tokens), any(outputs), tokens != outputs, any(whole), any(images)) if any(tokens) else None
