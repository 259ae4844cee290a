"""All that one rank holds in order to talk to the others."""

from typing import TYPE_CHECKING

from rollout_kernels.cuda.buffers import Workspace
from rollout_kernels.cuda.deep_ep import DeepEPBuffer, DeepEPBufferManager, find_library
from rollout_kernels.cuda.moe import Exchange
from rollout_kernels.cuda.runtime import Runtime
from rollout_kernels.cuda.runtime.memory import DeviceMemory
from rollout_kernels.interface.device import Device
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Peers, Ranks, Shard

if TYPE_CHECKING:
    from rollout_kernels.cuda.nccl import Communicator


class Communicators:
    """NCCL communicators last until the runtime closes. DeepEP's buffer goes at every `release`."""

    def __init__(self, ranks: Ranks, runtime: Runtime, memory: DeviceMemory, device: Device) -> None:
        self.ranks = ranks
        self.tensor: Communicator | None = None
        self.exchange: Exchange | None = None
        self._runtime, self._memory, self._device = runtime, memory, device

    def connect(self, spec: ModelSpec, work: Workspace) -> None:
        peers, (tensor, expert) = self.ranks.peers, self.ranks[:2]
        if peers is None:
            return
        self._runtime.timeout = peers.timeout
        if tensor.size > 1 and self.tensor is None:
            self.tensor = self._communicator(peers, tensor, work)
        if expert.size > 1 and self.exchange is None:
            self.exchange = self._open_exchange(peers, spec, work)
        if self.exchange:
            self.exchange.acquire()

    def release(self) -> None:
        if self.exchange:
            self.exchange.release()

    def _open_exchange(self, peers: Peers, spec: ModelSpec, work: Workspace) -> Exchange:
        shard, space = self.ranks.expert, work.experts
        group = peers.subgroup(shard.size)
        framework = type(group).__module__.partition(".")[0]
        library = find_library(framework, spec, self._runtime.properties, shard.size) if self.ranks.deep_ep else None
        if all(peers.gather(library is not None)) and library:
            size = DeepEPBuffer(library, spec.hidden_size, space.moe.experts, shard.size)
            return DeepEPBufferManager(size, group, peers, self._runtime, self._memory, self._device)
        from rollout_kernels.cuda.nccl import NcclExchange

        return NcclExchange(self._runtime, self._communicator(peers, shard, work), space, spec.hidden_size)

    def _communicator(self, peers: Peers, shard: Shard, work: Workspace) -> "Communicator":
        from rollout_kernels.cuda.nccl import Communicator, new_identity

        offers = peers.gather(new_identity() if shard.rank == 0 else None)
        communicator = Communicator(self._runtime, offers[peers.rank - shard.rank], shard, peers.timeout)
        self._runtime.aborts.append(communicator.abort)
        # NCCL connects on first use, which is better done outside a graph.
        self._runtime.run([communicator.all_reduce(work.residual, 1)])
        return communicator
