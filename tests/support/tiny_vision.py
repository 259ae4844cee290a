"""A tiny ERNIE 4.5 VL, prompts as its processor gives them, and transformers as the reference."""

import copy

import numpy as np
from tiny import large_weights

from rollout import RolloutEngine, SamplingParams

IMAGE, IMAGE_START, IMAGE_END, VIDEO, VIDEO_START, VIDEO_END = range(120, 126)
CONFIG = {
    "model_type": "ernie4_5_vl_moe",
    "text_config": {
        "num_hidden_layers": 3,
        "hidden_size": 72,
        "intermediate_size": 86,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "vocab_size": 131,
        "eos_token_id": 2,
        "max_position_embeddings": 512,
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_intermediate_size": [22, 26],
        # A low base, so that even the slowest channels, which turn with time, move the logprobs.
        "rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [3, 3, 3]},
    },
    "vision_config": {"depth": 2, "hidden_size": 40, "num_heads": 2, "intermediate_size": 52, "patch_size": 3},
    "image_token_id": IMAGE,
    "image_start_token_id": IMAGE_START,
    "image_end_token_id": IMAGE_END,
    "video_token_id": VIDEO,
    "video_start_token_id": VIDEO_START,
    "video_end_token_id": VIDEO_END,
}


def vision_model(seed=0, text=(), tower=(), **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    fields = copy.deepcopy(CONFIG) | overrides
    fields["text_config"].update(text)
    fields["vision_config"].update(tower)
    config = AutoConfig.for_model(**fields)
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32, experts_implementation="eager")
    rng = np.random.default_rng(seed)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            shape, name = tuple(parameter.shape), key.replace(".ln.", ".norm.")
            parameter.copy_(torch.from_numpy(large_weights(rng, name, shape, shape[-1])))
    return model.eval()


def processed(*parts, seed=0, patch_values=27):
    """A part is a number of random tokens, a list of ids, an image's (height, width) or a video's (frames, height,
    width), in patches."""
    rng = np.random.default_rng(seed)
    ids, grids = [], {2: [], 3: []}
    for part in parts:
        if isinstance(part, tuple):
            grids[len(part)].append((1, *part)[-3:])
            token, count = (IMAGE, np.prod(part) // 4) if len(part) == 2 else (VIDEO, np.prod(part) // 8)
            ids += [token + 1, *[token] * count, token + 2]
        else:
            ids += part if isinstance(part, list) else rng.integers(3, 100, part).tolist()
    prompt = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)} | token_types([ids])
    for pixels, name, own in ("pixel_values", "image", grids[2]), ("pixel_values_videos", "video", grids[3]):
        if own:
            prompt[pixels] = rng.standard_normal((np.prod(own, 1).sum(), patch_values), np.float32)
            prompt[f"{name}_grid_thw"] = np.array(own)
    return prompt


def token_types(ids):
    ids = np.array(ids)
    with_markers = np.isin(ids, (IMAGE, IMAGE_START, IMAGE_END)) + 2 * np.isin(ids, (VIDEO, VIDEO_START, VIDEO_END))
    return {"mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO), "moe_mm_token_type_ids": with_markers}


def forward(model, prompt, token_ids, **options):
    """On a prompt as the caller made it, so that nothing comes from the engine but the response."""
    import torch

    inputs = {name: array for name, array in prompt.items() if name != "attention_mask"}
    inputs["input_ids"] = np.hstack([prompt["input_ids"], [token_ids]])
    for name in "mm_token_type_ids", "moe_mm_token_type_ids":
        inputs[name] = np.pad(prompt[name], ((0, 0), (0, len(token_ids))))
    with torch.no_grad():
        return model(**{name: torch.as_tensor(array, device=model.device) for name, array in inputs.items()}, **options)


def vision_errors(model, prompts, samples):
    """`model` may be a dict by version."""
    errors = []
    for sample in samples:
        for version in np.unique(sample.versions[sample.response_mask == 1]):
            policy = model[version] if isinstance(model, dict) else model
            logits = forward(policy, prompts[sample.prompt_index], sample.token_ids).logits
            rows = logits[0, len(sample.prompt_ids) - 1 : -1].float().log_softmax(-1).cpu().numpy()
            errors.append((sample.logprobs - rows[np.arange(len(rows)), sample.token_ids])[sample.versions == version])
    return np.abs(np.concatenate(errors))


def check_ranks(rank, options, sizes, tolerance=2e-4, **text):
    """On each of two ranks, for each (tensor_parallel, expert_parallel)."""
    model, params = vision_model(text=text), SamplingParams(n=2, max_tokens=[1, 2], ignore_eos=True)
    for tensor, expert in sizes:
        engine = RolloutEngine(model, tensor_parallel=tensor, expert_parallel=expert, seed=0, **options)
        with engine.generating(model):
            # Without a tensor shard, one rank has images while the other has text, and then nothing.
            for seed, others in enumerate([[processed(3)], []] if tensor == 1 else [[]]):
                prompts = others if rank and tensor == 1 else [processed(1, (2, 4), seed=seed)]
                samples = engine.generate(prompts, params)
                assert not prompts or vision_errors(model, prompts, samples).max() < tolerance
        engine.close()
