"""The vote before each step."""

import math
import zlib
from typing import NamedTuple

from rollout.errors import RolloutError
from rollout.parallel.mesh import Mesh
from rollout_kernels.batch import Batch, Vote
from rollout_kernels.ranks import Ranks


class Ballot(NamedTuple):
    tokens: int = 0
    decoding: bool = False
    runs_last_layer: bool = False
    images: bool = False
    checksum: int = 0
    meeting: bool = False  # the rank is in a collective call, and stays there until all are

    @classmethod
    def of(cls, batch: Batch) -> "Ballot":
        checksum = zlib.crc32(batch.token_ids.tobytes() + batch.positions.tobytes() + batch.cache_slots.tobytes())
        return cls(
            len(batch.token_ids), batch.sampling is not None, batch.runs_last_layer, bool(batch.visuals), checksum
        )


def cast(mesh: Mesh, ranks: Ranks, ballot: Ballot) -> list[Ballot]:
    """The ballots of the ranks that tensor and expert shards tie to this one. The rest step at their own pace."""
    size = math.lcm(ranks.tensor.size, ranks.expert.size)
    if size < mesh.size:
        mesh.check_in()
    ballots = [Ballot(*fields) for fields in mesh.gather(ballot, size, "a step")]
    # Every rank checks every shard, so that none starts a step which others refuse.
    for place, other in enumerate(ballots):
        if other != ballots[place - place % ranks.tensor.size]:
            raise RolloutError(
                f"rank {mesh.run_of(size)[place]} is out of step with its tensor shard, whose ranks must submit, poll "
                "and abort alike"
            )
    return ballots


def tally(ballots: list[Ballot]) -> Vote | None:
    """None if no rank has a step to run."""
    kinds = {ballot.decoding for ballot in ballots if ballot.tokens}
    whole = any(ballot.runs_last_layer for ballot in ballots)
    most, images = max(ballot.tokens for ballot in ballots), any(ballot.images for ballot in ballots)
    return Vote(most, True in kinds, False in kinds, whole, images) if kinds else None
