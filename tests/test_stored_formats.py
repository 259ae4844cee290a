"""What version 0.1.0 stored opens whole, and goes on.

Each file in stored/ has an engine's state and samples, which that version saved together. They are never written again.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from tiny import reference_logprobs, tiny_model
from tiny_vision import forward, vision_model

from rollout import RolloutEngine, Sample

MODELS = {1: lambda: tiny_model("qwen3_moe"), 2: vision_model}


def stored(format_number):
    return json.loads((Path(__file__).parent / "stored" / f"samples_format_{format_number}.json").read_text())


@pytest.mark.parametrize("format_number", MODELS)
def test_stored_samples_open_whole(format_number):
    for saved in stored(format_number)["samples"]:
        again = json.loads(json.dumps(Sample.from_dict(saved).to_dict()))
        assert saved["format"] == format_number
        assert saved["params"].items() <= again.pop("params").items()
        assert all(again[name] == saved[name] for name in saved.keys() - {"params", "format"})


@pytest.mark.parametrize("format_number", MODELS)
def test_stored_samples_open_from_a_table_that_gives_back_arrays(format_number):
    for saved in stored(format_number)["samples"]:
        row = {name: np.array(value) for name, value in saved.items() if name != "tag" and type(value) in (int, list)}
        assert Sample.from_dict(saved | row).to_dict() == Sample.from_dict(saved).to_dict()


@pytest.mark.parametrize("format_number", MODELS)
def test_a_stored_run_goes_on(format_number):
    pytest.importorskip("paddle")
    saved, model = stored(format_number), MODELS[format_number]()
    engine = RolloutEngine(model, device="cpu")
    engine.load_state_dict(saved["engine"])
    assert engine.state_dict() == saved["engine"]
    assert engine.update_weights(model) == saved["engine"]["version"] + 1
    samples = [Sample.from_dict(sample) for sample in saved["samples"]]
    assert [sample.finish_reason for sample in samples] == ["length", "abort", None]
    resumed = engine.generate(samples)
    assert [len(sample.token_ids) for sample in resumed] == [2, 8, 6]
    assert resumed[1].stream == samples[1].stream
    for before, after in zip(samples, resumed, strict=True):
        count = len(before.token_ids)
        assert (after.token_ids[:count], after.tag, after.params) == (before.token_ids, before.tag, before.params)
        assert after.logprobs[:count].tolist() == before.logprobs.tolist()
        assert after.versions.tolist() == before.versions.tolist() + [7] * (len(after.token_ids) - count)
        prompt = {"input_ids": [after.prompt_ids], **after.prompt_inputs}
        if after.prompt_inputs:
            logits = forward(model, prompt, after.token_ids).logits[0, len(after.prompt_ids) - 1 : -1]
            rows = (logits / after.params.temperature).log_softmax(-1).numpy()
        else:
            rows = reference_logprobs(model, after.prompt_ids, after.token_ids, after.params.temperature)
        expected = rows[np.arange(len(rows)), after.token_ids] * after.response_mask
        np.testing.assert_allclose(after.logprobs, expected, atol=1e-3)
