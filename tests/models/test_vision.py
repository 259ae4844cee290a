import copy
import json
import sys
from dataclasses import replace
from importlib import metadata
from unittest import mock

import layouts
import numpy as np
import pytest
import torch
from checks import tokens
from tiny import FAMILIES
from tiny_vision import (
    CONFIG,
    IMAGE,
    IMAGE_END,
    IMAGE_START,
    VIDEO,
    forward,
    processed,
    token_types,
    vision_errors,
    vision_model,
)

from rollout import RequestError, RolloutEngine, RolloutError, Sample, SamplingParams, WeightsError
from rollout.inputs import images
from rollout.scheduling.encoder_cache import EncoderCache

FEW = SamplingParams(n=2, max_tokens=3, ignore_eos=True)


@pytest.fixture(scope="module")
def model():
    return vision_model()


@pytest.fixture
def encoded(monkeypatch):
    """The clips that the backend is given to encode."""
    clips, plan = [], EncoderCache.plan

    def noting(*arguments):
        multimodal = plan(*arguments)
        clips.extend(clip for round_ in (multimodal.encoder_batches if multimodal else ()) for clip in round_.clips)
        return multimodal

    monkeypatch.setattr(EncoderCache, "plan", noting)
    return clips


def ready(model, options, chunk=None, **more):
    engine = RolloutEngine(model, seed=0, **options, **more)
    if chunk:
        engine._backend.limits = engine._backend.limits._replace(prefill_tokens=chunk)
    engine.update_weights(model)
    return engine


def assert_matches(model, prompts, samples):
    assert vision_errors(model, prompts, samples).max() < 2e-4


def batched(prompts, width):
    """Padded on the left, as the processor does it."""
    batch = {}
    for name in dict.fromkeys(name for prompt in prompts for name in prompt):
        arrays = [prompt[name] for prompt in prompts if name in prompt]
        if name.endswith(("ids", "mask")):
            arrays = [np.pad(array, ((0, 0), (width - array.size, 0))) for array in arrays]
        batch[name] = torch.as_tensor(np.concatenate(arrays))
    return batch


def test_images_videos_and_text_match_transformers_through_a_swap_and_a_sleep(anywhere, model):
    prompts = [processed(1, (2, 4), (4, 2, 2), 1, (4, 2), 1), processed(3)]
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    engine = ready(model, anywhere)
    assert_matches(model, prompts, engine.generate(prompts, params))
    engine.sleep()
    assert engine.memory().total == 0
    other, prompts = vision_model(seed=1), [processed((2, 4), seed=1)]  # the first row to decode is a marker
    engine.update_weights(other)
    assert_matches(other, prompts, engine.generate(prompts, params))


def test_a_chunk_may_end_inside_an_image_which_is_encoded_once_for_its_group(anywhere, model, encoded):
    prompts = [processed((2, 2), (6, 6), 1)]
    assert_matches(model, prompts, ready(model, anywhere, chunk=8).generate(prompts, replace(FEW, max_tokens=1)))
    assert len(encoded) == 2


@pytest.mark.parametrize("chunk", [3, 7, 20, None])
def test_any_chunks_give_the_same_result(native, model, encoded, chunk):
    shapes = [
        (5, (6, 10), 2, (8, 4), 9),
        (4,),
        ((10, 2, 4), 3),
        (2, (14, 12), (2, 4, 6)),
        ([IMAGE_START], 2, [IMAGE_END]),
    ]
    prompts = [processed(*parts, seed=seed) for seed, parts in enumerate(shapes)]
    assert_matches(model, prompts, ready(model, native, chunk).generate(prompts, replace(FEW, n=3)))
    assert len(encoded) == 2 + 5 + 2


def test_a_prompt_may_end_with_a_placeholder(native, model):
    prompts = [processed(2, (4, 6), seed=seed) for seed in range(2)] + [processed(2, (2, 2))]
    prompts = [{name: a[:, :-1] if name.endswith(("ids", "mask")) else a for name, a in p.items()} for p in prompts]
    assert_matches(model, prompts, ready(model, native, chunk=5).generate(prompts, FEW))


def test_the_prefix_cache_keys_on_pixels(native, model, encoded):
    first = processed(20, (8, 10), 20)
    retouched = first | {"pixel_values": first["pixel_values"].copy()}
    retouched["pixel_values"][-1] *= -3
    turned = first | {"image_grid_thw": np.array([[1, 10, 8]])}
    engine, hits = ready(model, native), []
    for prompt in first, retouched, turned, copy.deepcopy(first), processed(20, 3):
        before = engine.stats()["prefix_hit_tokens"]
        assert_matches(model, [prompt], engine.generate([prompt], replace(FEW, n=1)))
        hits.append(engine.stats()["prefix_hit_tokens"] - before)
    assert hits == [0, 16, 16, 61, 16]
    assert len(encoded) == 3


def test_questions_about_one_image_share_its_encoding_until_the_tower_changes(native, model, encoded):
    prompts = [processed([5], (6, 8), [token, 7]) for token in range(3, 6)]
    engine, other = ready(model, native), copy.deepcopy(model)
    assert_matches(model, prompts, engine.generate(prompts, FEW))
    assert len(encoded) == 1
    name = "model.vision_tower.blocks.1.attn.proj.weight"
    other.get_parameter(name).data.neg_()
    engine.update_weights({name: other.get_parameter(name)}, partial=True)
    assert_matches(other, prompts, engine.generate(prompts, FEW))


def test_a_padded_batch_is_split_and_padded_gives_the_trainers_inputs(native, model):
    prompts = [processed(2, (4, 6), 1, (2, 2), 2), processed(4, seed=1), processed((4, 2, 6), 1, (6, 2), 3, seed=2)]
    engine = ready(model, native)
    samples = engine.generate(batched(prompts, 24), replace(FEW, max_tokens=(2, 5)))
    assert_matches(model, prompts, samples)
    for sample in samples[0], samples[5]:
        expected = {k: v for k, v in prompts[sample.prompt_index].items() if k not in ("input_ids", "attention_mask")}
        np.testing.assert_equal(sample.prompt_inputs, expected)
    assert samples[2].prompt_inputs == {}

    batch = {name: torch.as_tensor(array) for name, array in samples.padded(0).items()}
    ours, sampled = batch.pop("logprobs")[:, 1:], batch.pop("response_mask")[:, 1:].bool()
    del batch["sampling_logprobs"], batch["versions"]
    assert torch.equal(batch["position_ids"], model.model.get_rope_index(**batch)[0])
    with torch.no_grad():
        theirs = model(**batch).logits[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    assert (ours - theirs)[sampled].abs().max() < 2e-4


@pytest.mark.parametrize(
    ("transformers", "paddleformers", "after"),
    [
        ("5.2.0", False, 6),
        ("5.3.0", False, 3),
        ("5.26.0", False, 3),
        ("5.27.0rc1", False, 6),
        ("6.0.0", False, 6),
        ("5.3.0", True, 6),
        (metadata.PackageNotFoundError(), False, 6),
    ],
)
def test_text_after_a_long_video_starts_where_the_trainers_library_starts_it(
    monkeypatch, transformers, paddleformers, after
):
    monkeypatch.setattr(images, "_transformers_release", images._transformers_release.__wrapped__)
    monkeypatch.setattr(metadata, "version", mock.Mock(side_effect=[transformers]))
    if paddleformers:
        monkeypatch.setitem(sys.modules, "paddleformers", mock.Mock())
    prompt = processed((10, 2, 4), 1)  # from position 1: 5 steps of time, 1 row and 2 columns
    positions = images.padded_inputs([prompt], prompt["attention_mask"])["position_ids"]
    assert positions[:, 0, -2:].tolist() == [[after, after + 1]] * 3


def test_transformers_own_processor_gives_the_prompts(native, model):
    pytest.importorskip("PIL")
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import Ernie4_5_VLMoeImageProcessorPil, Ernie4_5_VLMoeProcessor, PreTrainedTokenizerFast

    class WithoutVideos(Ernie4_5_VLMoeProcessor):  # the video processor needs torchvision
        def check_argument_for_proper_class(self, name, argument):
            pass

    words = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(131)}, "<0>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_tokens([f"<{token}>" for token in range(131)])
    special = {name.removesuffix("_id"): f"<{token}>" for name, token in CONFIG.items() if name.endswith("_token_id")}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", extra_special_tokens=special)
    sizes = {"shortest_edge": 36, "longest_edge": 900}
    processor = WithoutVideos(Ernie4_5_VLMoeImageProcessorPil(patch_size=3, size=sizes), tokenizer)
    rng, picture = np.random.default_rng(0), f"<{IMAGE_START}><{IMAGE}><{IMAGE_END}>"
    arrays = [[rng.integers(0, 256, (*size, 3), np.uint8) for size in own] for own in ([(12, 20), (25, 7)], [(40, 40)])]
    texts = [f"<7>{picture}<8>{picture}<9>", f"{picture}<5><6>"]
    prompts = [dict(processor(own, text, return_tensors="np")) for own, text in zip(arrays, texts, strict=True)]
    engine = ready(model, native)
    assert_matches(model, prompts, engine.generate(processor(arrays, texts, padding=True, return_tensors="pt"), FEW))
    assert_matches(model, prompts, engine.generate([processor(arrays[0], texts[0])], FEW))


def test_samples_with_images_are_saved_resumed_and_extended(native, model, encoded):
    prompts, models = [processed(2, (6, 4), 1, (2, 2, 4))], {1: model, 2: vision_model(seed=1)}
    engine = ready(model, native)
    with engine.session() as session:
        session.submit(prompts, replace(FEW, max_tokens=8))
        session.poll()
        saved = json.dumps([sample.to_dict() for sample in session.abort()])
    engine.update_weights(models[2])
    samples = engine.generate([Sample.from_dict(sample) for sample in json.loads(saved)])
    assert [set(sample.versions) for sample in samples] == [{1, 2}] * 2
    assert_matches(models, prompts * 2, samples)
    assert len(encoded) == 4
    assert_matches(models, prompts, engine.generate([samples[0].extend([5, IMAGE_START, 6])]))
    assert len(encoded) == 4
    with pytest.raises(RequestError, match="prompt 1 was extended with image or video placeholders"):
        engine.generate([samples[0], samples[1].extend([IMAGE])])


def test_routing_numbers_the_image_experts_after_the_text_experts(anywhere, model):
    prompt = processed(1, (2, 4), 1)
    (sample,) = ready(model, anywhere).generate([prompt], SamplingParams(max_tokens=1, return_routing=True))
    logits = forward(model, prompt, sample.token_ids, output_router_logits=True).router_logits
    for index, layer in enumerate(model.model.language_model.layers[1:]):
        for place, kind in enumerate(prompt["moe_mm_token_type_ids"][0]):
            gate = (layer.mlp.vision_moe if kind else layer.mlp.text_moe).gate
            chosen = gate.moe_statics(logits[index][place].softmax(-1)).topk(2).indices + 4 * kind
            assert sample.routed_experts[place, index].tolist() == chosen.tolist()


def test_placeholders_are_sampled_only_on_request(native, model):
    engine, params = ready(model, native), SamplingParams(n=100, max_tokens=12, temperature=50, ignore_eos=True)
    drawn = set(np.ravel(tokens(engine.generate([[5]], params))))
    assert {IMAGE_START, IMAGE_END} <= drawn
    assert not {IMAGE, VIDEO} & drawn
    assert {IMAGE, VIDEO} <= set(np.ravel(tokens(engine.generate([[5]], replace(params, suppress_token_ids=())))))


def test_the_original_checkpoints_names_and_config_are_read(native, tmp_path):
    model = vision_model(text={"moe_num_experts": 72})  # square routers do not show their orientation
    model.save_pretrained(tmp_path)
    from safetensors.numpy import load_file

    state = load_file(tmp_path / "model.safetensors")
    for name in "layers.1.mlp.gate.weight_1", "layers.2.mlp.experts.143.up_proj.weight", "spatial_linear.3.bias":
        assert any(key.endswith(name) for key in state)
    assert any("vision_model.blocks" in key for key in state)
    flat = CONFIG | CONFIG["text_config"] | {"model_type": "ernie4_5_moe_vl", "im_patch_id": IMAGE, "rope_theta": 20}
    flat |= {"moe_num_experts": [72, 72], "moe_layer_start_index": [1, 1], "moe_layer_end_index": [4, 3]}
    flat |= {"rope_scaling": {"type": "default", "mrope_section": [3, 3, 3]}}
    flat["vision_config"] = flat["vision_config"] | {"intermediate_size": None, "mlp_ratio": 1.3}
    flat = {
        name: value for name, value in flat.items() if name not in ("text_config", "rope_parameters", "image_token_id")
    }
    in_paddle = {
        n: a.T.copy() if a.ndim == 2 and not any(k in n for k in ("gate.", "statics", "embed_tokens")) else a
        for n, a in state.items()
    }
    prompts = [processed(2, (4, 6), 2, (2, 2, 2), 1)]
    for config, source, layout in (tmp_path, tmp_path, None), (flat, state, None), (flat, in_paddle, "paddle"):
        engine = RolloutEngine(config, dtype="float32", **native)
        engine.update_weights(source, layout=layout)
        assert_matches(model, prompts, engine.generate(prompts, replace(FEW, ignore_eos=False)))


def test_an_untied_head_is_read_from_the_outer_config_and_a_missing_tower_is_named(native):
    model, prompts = vision_model(tie_word_embeddings=False), [processed((2, 4), 2)]
    engine = ready(model, native)
    with pytest.raises(WeightsError, match=r"lacks vision_tower\.patch_embed"):
        engine.update_weights({name: array for name, array in layouts.arrays(model).items() if "tower" not in name})
    assert_matches(model, prompts, engine.generate(prompts, FEW))


GOOD = processed(2, (4, 6), 1)
SHORT = np.delete(GOOD["input_ids"], 4, axis=1)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (GOOD | {"input_ids": SHORT, "attention_mask": None} | token_types(SHORT), r"runs of \[5\] image .* for \[6\]"),
        (GOOD["input_ids"][0], "no pixel_values"),
        (GOOD | processed(3), r"runs of \[\] image"),
        (GOOD | {"pixel_values": GOOD["pixel_values"][1:]}, r"shape \[24, 27\]"),
        (GOOD | {"pixel_values": GOOD["pixel_values"].astype(np.uint8)}, "must be floats"),
        (GOOD | {"pixel_values": GOOD["pixel_values"] * np.inf}, "not all finite"),
        (GOOD | {"image_grid_thw": None}, "both pixel_values and image_grid_thw"),
        (GOOD | {"image_grid_thw": [[1, 3, 8]]}, "multiples of 2"),
        (GOOD | {"image_grid_thw": [[2, 2, 6]]}, r"must be \[1, height"),
        (processed((2, 2, 4)) | {"video_grid_thw": [[1, 4, 4]]}, "even number of frames"),
        (GOOD | {"moe_mm_token_type_ids": GOOD["mm_token_type_ids"]}, "moe_mm_token_type_ids"),
    ],
)
def test_a_wrong_prompt_is_named(native, prompt, message):
    with RolloutEngine(CONFIG, **native).session() as session:
        with pytest.raises(RequestError, match=message) as error:
            session.submit([GOOD, prompt], FEW)
        assert "prompt 1" in str(error.value)
        assert session.pending == 0


def test_a_batch_whose_placeholders_were_cut_is_refused(native):
    batch = batched([GOOD, processed(1, (4, 6), 1), GOOD], 12)
    with RolloutEngine(CONFIG, **native).session() as session:
        for kept, message in (4, r"prompt 1 has runs of \[3\]"), (1, "prompt 0 has 1, prompt 1 has 0, prompt 2 has 1"):
            batch["attention_mask"][1, : -kept - 1] = 0
            with pytest.raises(RequestError, match=message):
                session.submit(batch, FEW)


def test_a_model_without_a_tower_refuses_images(native):
    with RolloutEngine(FAMILIES["llama"], **native).session() as session:
        for prompts in GOOD, [GOOD]:
            with pytest.raises(RequestError, match=r"prompt 0 has pixel_values.* takes no images"):
                session.submit(prompts)


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        ("vision_config", "hidden_act", "gelu"),
        ("vision_config", "temporal_merge_size", 1),
        ("vision_config", "hidden_size", 36),
        ("text_config", "moe_intermediate_size", 22),
        ("text_config", "moe_num_experts", [4, 8]),
        ("text_config", "mlp_layer_types", ["dense"]),
        ("text_config", "rope_parameters", {"mrope_section": [2, 3, 4]}),
        ("text_config", "rope_parameters", {"rope_type": "linear", "factor": 2, "mrope_section": [3, 3, 3]}),
    ],
)
def test_a_config_that_is_not_implemented_is_refused_by_name(section, field, value):
    with pytest.raises(RolloutError, match=field):
        RolloutEngine(CONFIG | {section: CONFIG[section] | {field: value}})


def test_the_example_learns_from_its_images_and_on_policy(capsys):
    from rollout_examples import grpo_images

    rewards = grpo_images.train(steps=30)
    assert np.mean(rewards[:3]) < 0.2
    assert np.mean(rewards[-3:]) > 0.6  # blind guesses get 0.25 at best
    gaps = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert max(gaps) < (1e-4 if grpo_images.DEVICE == "cpu" else 0.05)


def test_trl_is_refused_images_because_it_would_skip_their_experts():
    from rollout_trainers.trl import RolloutFunc

    trainer, generate = mock.Mock(generation_kwargs={}), RolloutFunc()
    trainer.state.global_step, trainer.model.training, generate.engine = 0, True, mock.Mock(seed=0)
    trainer._tokenize_prompts.return_value = GOOD["input_ids"], [["an image"]], GOOD
    with pytest.raises(RolloutError, match="moe_mm_token_type_ids"):
        generate(["a prompt"], trainer)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.008), ("bfloat16", 0.04)])
def test_heads_of_80_channels_and_frames_of_many_tiles_on_a_gpu(dtype, tolerance):
    model = vision_model(tower={"hidden_size": 320, "num_heads": 4, "intermediate_size": 1280, "patch_size": 14}).cuda()
    shapes = [(3, (26, 22), 4, (2, 2), 5), (9,), ((4, 18, 10), 2), (1, (30, 40))]
    prompts = [processed(*parts, seed=seed, patch_values=588) for seed, parts in enumerate(shapes)]
    samples = ready(model, {"dtype": dtype}).generate(prompts, replace(FEW, n=4, max_tokens=12))
    assert vision_errors(model, prompts, samples).mean() < tolerance
