"""Drawing tokens. The passes over the vocabulary are Paddle's; the host decides from their short summaries."""

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels.interface.batch import SamplerOutput, places_in_runs
from rollout_kernels.interface.sequence_table import (
    BEYOND_LIMIT,
    BROKEN,
    PADDING_PROBABILITY,
    SAMPLING_BLOCK,
    Ints,
    noise,
)
from rollout_kernels.paddle.runtime.place import Place

LOWEST = np.finfo(np.float32).min  # as a floor, it drops only banned tokens
COLDEST = 1e-30  # a device may flush smaller temperatures to zero
NUCLEUS_GUESS = 64


def listed_ids(id_lists: Ints, start: Ints, end: Ints) -> tuple[np.ndarray, Ints]:
    """Every entry of every row's list, as its row and its id."""
    counts = end - start
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, id_lists[start[rows] + places_in_runs(counts)]


class Sampler:
    def __init__(self, place: Place, vocab_limit: int, limit_is_guess: bool) -> None:
        self._place, self._vocab_limit, self._limit_is_guess = place, vocab_limit, limit_is_guess

    def draw(self, logits: Tensor, sequences: np.ndarray, id_lists: Ints) -> SamplerOutput:
        rows, vocab_size = logits.shape
        count = max(1, self._place.tile_bytes // (4 * vocab_size))
        parts = []
        for first in range(0, rows, count):
            tile = slice(first, min(first + count, rows))
            parts.append(self._draw(logits[tile], sequences[tile], id_lists))
        return SamplerOutput(*(np.concatenate(field) for field in zip(*parts, strict=True)))

    def _draw(self, logits: Tensor, sequences: np.ndarray, id_lists: Ints) -> SamplerOutput:
        finite = np.isfinite(logits.sum(-1).numpy())
        if not finite.all():
            logits = paddle.where(logits.isfinite(), logits, paddle.zeros_like(logits))
        greedy = sequences["temperature"] == 0
        temperature = np.where(greedy, 1, np.maximum(sequences["temperature"], COLDEST))
        scores = allowed = self._scores(logits, temperature)
        all_mass = mass = scores.exp()
        if (unbanned := self._ban(logits, sequences, id_lists)) is not logits:
            allowed = self._scores(unbanned, temperature)  # anew, for a banned token may have held all the mass
            mass = allowed.exp()
        mass = self._filter(allowed, mass, sequences, always=allowed is not scores)

        tokens, kept = self._pick(mass, sequences)
        total = kept if mass is all_mass else self._total(all_mass)
        logprobs = self._take(scores, tokens) - np.log(total)
        sampling_logprobs = np.where(greedy, 0, self._take(allowed, tokens) - np.log(kept))
        if self._limit_is_guess:
            tokens[all_mass[:, self._vocab_limit :].max(-1).numpy() > PADDING_PROBABILITY * total] = BEYOND_LIMIT
        token_ids = np.where(finite, tokens, BROKEN)
        return SamplerOutput(
            token_ids.astype(np.int32), logprobs.astype(np.float32), sampling_logprobs.astype(np.float32)
        )

    def _scores(self, logits: Tensor, temperature: np.ndarray) -> Tensor:
        """Logits over the temperature, with each row's highest at zero."""
        scores = logits - logits.max(-1, keepdim=True)
        return scores if (temperature == 1).all() else scores / self._column(temperature)

    def _ban(self, logits: Tensor, sequences: np.ndarray, id_lists: Ints) -> Tensor:
        if self._vocab_limit < logits.shape[1]:
            logits = logits[:, : self._vocab_limit].contiguous()
        end = np.where(sequences["length"] < sequences["min_length"], sequences["stop_end"], sequences["stop_start"])
        rows, ids = listed_ids(id_lists, sequences["ban_start"], end)
        if not len(rows):
            return logits
        places = self._place.upload(rows * self._vocab_limit + ids)
        never = self._place.upload(np.full(len(rows), -np.inf, np.float32))
        return logits.flatten().scatter(places, never).reshape(logits.shape)

    def _filter(self, scores: Tensor, mass: Tensor, sequences: np.ndarray, always: bool) -> Tensor:
        """Zero the mass of what top-k, top-p, min-p and greedy decoding drop. Each sets a floor under the scores."""
        random = sequences["temperature"] > 0
        floors = np.where(random, LOWEST, np.float32(0))
        rows = np.flatnonzero(random & (sequences["top_k"] > 0) & (sequences["top_k"] < self._vocab_limit))
        if len(rows):
            top_k = sequences["top_k"][rows]
            highest = self._highest(scores, rows, top_k.max())
            floors[rows] = np.maximum(highest[np.arange(len(rows)), top_k - 1], LOWEST)

        rows = np.flatnonzero(random & (sequences["top_p"] < 1))
        if len(rows):
            wanted = sequences["top_p"] * self._total(self._keep(scores, mass, floors))
        # Most nuclei are small, so look at a few tokens first and sort further only for rows that need it.
        count = NUCLEUS_GUESS
        while len(rows):
            highest = self._highest(scores, rows, min(count, self._vocab_limit))
            enough = np.exp(highest, dtype=np.float64).cumsum(-1) >= wanted[rows, None]
            found = enough[:, -1]
            floors[rows[found]] = np.maximum(floors[rows], highest[np.arange(len(rows)), enough.argmax(-1)])[found]
            rows = rows[~found & (count < self._vocab_limit)]
            count *= 16

        floors = np.maximum(floors, np.log(sequences["min_p"]))
        return self._keep(scores, mass, floors) if always or (floors > LOWEST).any() else mass

    def _pick(self, mass: Tensor, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's token, and its whole mass."""
        blocks = self._blocks(mass)
        block_mass = blocks.sum(-1).numpy()
        block = _race(block_mass, sequences, -1 - np.arange(block_mass.shape[1]))
        chosen = self._place.upload(np.arange(len(block)) * block_mass.shape[1] + block)
        ids = block[:, None] * SAMPLING_BLOCK + np.arange(SAMPLING_BLOCK)
        token = _race(blocks.reshape([-1, SAMPLING_BLOCK]).gather(chosen).numpy(), sequences, ids)
        return block * SAMPLING_BLOCK + token, block_mass.sum(-1, np.float64)

    def _total(self, mass: Tensor) -> np.ndarray:
        """By blocks, because one float32 sum over a vocabulary loses the small terms."""
        return self._blocks(mass).sum(-1).numpy().sum(-1, np.float64)

    def _blocks(self, mass: Tensor) -> Tensor:
        rows, width = mass.shape
        if missing := -width % SAMPLING_BLOCK:
            mass = paddle.concat([mass, self._place.upload(np.zeros((rows, missing), np.float32))], axis=1)
        return mass.reshape([rows, -1, SAMPLING_BLOCK])

    def _keep(self, scores: Tensor, mass: Tensor, floors: np.ndarray) -> Tensor:
        return mass * (scores >= self._column(floors)).astype("float32")

    def _highest(self, scores: Tensor, rows: np.ndarray, count: int) -> np.ndarray:
        return scores.gather(self._place.upload(rows)).topk(int(count))[0].numpy()

    def _take(self, scores: Tensor, tokens: np.ndarray) -> np.ndarray:
        return scores.flatten().gather(self._place.upload(np.arange(len(tokens)) * scores.shape[1] + tokens)).numpy()

    def _column(self, values: np.ndarray) -> Tensor:
        return self._place.upload(values.astype(np.float32)[:, None])


def _race(mass: np.ndarray, sequences: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """In each row, the place with the highest mass / noise. Only the likeliest are left of a greedy one: the first."""
    return np.where(sequences["temperature"][:, None] == 0, mass > 0, mass / noise(sequences, ids)).argmax(-1)
