"""A backend with a hand-made model, and the batches for it, with no engine around them."""

import numpy as np
from tiny import FAMILIES

from rollout import RolloutEngine
from rollout_kernels.interface.batch import Batch
from rollout_kernels.interface.copies import Copy
from rollout_kernels.interface.ranks import Ranks
from rollout_kernels.interface.sequence_table import SEQUENCE_WORDS, Tables


def open_backend(options, spec, values, pages):
    backend = RolloutEngine(FAMILIES["llama"], **options)._placement.open(spec, None, Ranks())
    backend.acquire_weights()
    write_weights(backend, values, spec.weights)
    backend.acquire_workspace()
    assert backend.grow_cache(pages) >= pages
    return backend


def write_weights(backend, values, weights):
    copies = [Copy(index, False, 0, weight.shape[0], weight, 0) for index, weight in enumerate(weights)]
    assert not backend.write_weights([np.asarray(array, np.float32) for array in values], copies)


def batch_of(token_ids, rows, sequences, new_slots, page_table, id_lists=()):
    """A row is a request slot, a query length, a cached length and whether it samples."""
    words = (np.array(new_slots, int)[:, None] * SEQUENCE_WORDS + np.arange(SEQUENCE_WORDS)).ravel()
    tables = Tables(sequences, words, page_table, np.arange(page_table.size), np.array(id_lists, np.int32))
    *columns, samples = np.array(rows, np.int32).T
    return Batch(np.array(token_ids, np.int32), *columns, samples.astype(bool), tables)
