"""GRPO on generated images: a new, tiny ERNIE 4.5 VL learns to name the colour of a square. It downloads nothing.

The prompt's tokens say nothing of the colour, so any reward above chance comes through the vision tower.
"""

import argparse
from typing import Any

import numpy as np
import torch
from transformers import Ernie4_5_VLMoeConfig, Ernie4_5_VLMoeForConditionalGeneration, Ernie4_5_VLMoeImageProcessorPil

from rollout import RolloutEngine
from rollout_examples.grpo_torch import DEVICE, DTYPE, Task, improve

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)]  # tokens 0 to 3 name them
QUESTION, START, IMAGE, END, VIDEO, VOCABULARY = range(4, 10)
PROMPTS = 16
CONFIG = {
    "text_config": {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_intermediate_size": [32, 16],
        "rope_parameters": {"rope_type": "default", "mrope_section": [6, 6, 4]},
    },
    "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 64},
    "image_start_token_id": START,
    "image_token_id": IMAGE,
    "image_end_token_id": END,
    "video_token_id": VIDEO,
}
PATCHES = Ernie4_5_VLMoeImageProcessorPil()


def draw_prompt(rng: np.random.Generator, colour: int) -> dict[str, Any]:
    """With a real checkpoint this is `processor(images=image, text=text)`."""
    height, width = rng.choice([56, 84], 2)
    image = rng.integers(96, 160, (height, width, 3), np.uint8)
    top, left = rng.integers(0, (height - 40, width - 40))
    image[top : top + 40, left : left + 40] = COLOURS[colour]
    patches = PATCHES(image)
    return {"input_ids": [START, *[IMAGE] * (len(patches["pixel_values"]) // 4), END, QUESTION], **patches}


def ask_for_colours(rng: np.random.Generator) -> tuple[list[Any], list[int]]:
    colours = [index % len(COLOURS) for index in range(PROMPTS)]
    return [draw_prompt(rng, colour) for colour in colours], colours


def train(steps: int) -> list[float]:
    torch.manual_seed(0)
    policy = Ernie4_5_VLMoeForConditionalGeneration(Ernie4_5_VLMoeConfig(**CONFIG)).to(DEVICE)
    task = Task(ask_for_colours, tokens=1, learning_rate=1e-3)
    return improve(policy, RolloutEngine(policy, dtype=DTYPE, seed=0), task, steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    train(parser.parse_args().steps)
