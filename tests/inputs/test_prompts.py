"""Prompts as other libraries hold them. tests/test_generate.py has the plain forms."""

import numpy as np
import pytest
import torch
from tiny import FAMILIES
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollout import RequestError, RolloutEngine

paddle, datasets, pd, pa = map(pytest.importorskip, ("paddle", "datasets", "pandas", "pyarrow"))

TEXTS, IDS = ["a b c a", "b"], [[1, 2, 3, 1], [2]]
CHAT = [{"role": "user", "content": "a"}]
WORDS = Tokenizer(models.WordLevel({"<pad>": 0, "a": 1, "b": 2, "c": 3}, "<pad>"))
WORDS.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=WORDS, pad_token="<pad>")
DATASET = datasets.Dataset.from_dict({"prompt": TEXTS, "input_ids": IDS, "messages": [CHAT] * 2})


def submitted(prompts, **arguments):
    with RolloutEngine(FAMILIES["llama"], device="cpu", tokenizer=TOKENIZER).session() as session:
        session.submit(prompts, **arguments)
        return session.abort()


def read(prompts, **arguments):
    return [sample.prompt_ids for sample in submitted(prompts, **arguments)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tensors", [None, "np", "pt"])
def test_a_tokenizers_padded_batch_is_read_with_its_mask_and_refused_without(side, tensors):
    batch = TOKENIZER(TEXTS, padding=True, padding_side=side, return_tensors=tensors)
    ids, mask = (paddle.to_tensor(np.asarray(batch[key])) for key in ("input_ids", "attention_mask"))
    assert read(batch) == read(batch.encodings) == read(ids, attention_mask=mask) == IDS
    for prompts in {"input_ids": batch["input_ids"]}, batch["input_ids"], list(batch["input_ids"]), ids:
        with pytest.raises(RequestError, match=r"padd.*pass attention_mask"):
            read(prompts)


def test_a_prompt_that_only_looks_padded_is_taken_with_a_mask_and_as_a_sample():
    samples = submitted([[0, 0, 0, 1]], attention_mask=[[1] * 4])
    assert read(samples) == read(["<pad> <pad> <pad> a"]) == [[0, 0, 0, 1]]
    assert read([[0, 0, 1, 1, 1]]) == [[0, 0, 1, 1, 1]]


FORMS = {
    "text column": lambda: DATASET["prompt"],
    "id column": lambda: DATASET["input_ids"],
    "torch column": lambda: DATASET.with_format("torch")["input_ids"],
    "numpy slice": lambda: DATASET.with_format("numpy")[:]["input_ids"],
    "dataset of ids": lambda: DATASET.select_columns("input_ids"),
    "series": lambda: pd.Series(TEXTS, index=[7, 5]),
    "arrow text": lambda: pa.array(TEXTS),
    "arrow ids": lambda: pa.chunked_array([IDS]),
    "numpy text": lambda: np.array(TEXTS),
    "paddle rows": lambda: map(paddle.to_tensor, IDS),
    "encodings": lambda: map(TOKENIZER, TEXTS),
}


@pytest.mark.parametrize("form", FORMS)
def test_columns_and_iterators(form):
    assert read(FORMS[form]()) == IDS


@pytest.mark.parametrize("tensor", [paddle.to_tensor, torch.tensor])
def test_a_lone_tensor_is_one_prompt_and_a_tensor_of_tags_gives_plain_ones(tensor):
    assert read(tensor(IDS[0])) == read(list(tensor(IDS[0]))) == IDS[:1]
    assert [repr(sample.tag) for sample in submitted(IDS, tags=tensor([7, 8]))] == ["7", "8"]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (CHAT, "prompt 0 holds chat messages.*apply_chat_template"),
        (CHAT[0], "prompts holds chat messages"),
        (DATASET["messages"], "prompt 0 holds chat messages"),
        (DATASET, "prompt 0 .*'messages'.*pass only the entry"),
        (pd.DataFrame({"a": TEXTS}), "table: pass one of its columns"),
        (pa.table({"a": [1, 2]}), "table: pass one of its columns"),
        (pd.Series([None, "a"]), "prompt 0 .* not (nan|None)"),
        (set(TEXTS), "no order"),
        ([bytearray(b"a")], "prompt 0 .* not bytearray"),
        ([["a", "b"]], "prompt 0 must be a flat list of integers"),
        (["\ud800"], "not valid Unicode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_prompt_is_named(prompts, message):
    with pytest.raises(RequestError, match=message):
        read(prompts)


@pytest.mark.parametrize("rows", [IDS, [[1, 2], [3, 1]], [[1], [2]], [[1, 2]]])
def test_an_array_of_lists_is_read_whether_or_not_their_lengths_are_equal(rows):
    prompts = np.array(rows, dtype=object)
    assert read(prompts) == read(list(prompts)) == read(pd.Series(list(prompts))) == rows
    masks = np.array([[1] * len(row) for row in rows], dtype=object)
    assert read(prompts, attention_mask=masks) == rows
    assert submitted(rows)[0].extend(prompts[0]).token_ids == rows[0]
    with pytest.raises(RequestError, match="flat list of integers"):
        read(np.array([[1, None], [2, 3]], dtype=object))


def test_position_ids_that_the_engine_would_not_use_are_refused():
    batch = {"input_ids": [[1, 2, 3, 1], [0, 0, 0, 2]], "attention_mask": [[1, 1, 1, 1], [0, 0, 0, 1]]}
    assert read(batch | {"position_ids": torch.tensor([[0, 1, 2, 3], [0, 0, 0, 0]])}) == IDS
    assert read({"input_ids": IDS[0], "position_ids": [0, 1, 2, 3]}) == IDS[:1]
    packed = {"input_ids": IDS[0], "position_ids": [0, 1, 0, 1]}
    for prompts in packed, [packed], batch | {"position_ids": [[0, 1, 0, 1], [0, 0, 0, 0]]}:
        with pytest.raises(RequestError, match="position_ids of prompt 0 must count"):
            read(prompts)
