"""For the tests of PaddleNLP and PaddleFormers, whose environments have no PyTorch: a model is its own reference."""

import numpy as np
import paddle
from tiny import large_weights

from rollout import SamplingParams
from rollout.models.loader import checkpoint_folder

PROMPT = [5, 17, 3, 40, 22, 9, 31]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def randomised(model):
    rng = np.random.default_rng(0)
    for key, parameter in model.named_parameters():
        parameter.set_value(large_weights(rng, key, parameter.shape, model.config.hidden_size))
    model.eval()
    return model


def assert_serves(engine, model, prompt=PROMPT, tolerance=1e-4):
    for sample in engine.generate([prompt], SamplingParams(n=2, max_tokens=6, ignore_eos=True, seed=0)):
        with paddle.no_grad():
            logits = model(paddle.to_tensor([[*sample.prompt_ids, *sample.token_ids]]), return_dict=True).logits
        rows = paddle.nn.functional.log_softmax(logits[0, len(sample.prompt_ids) - 1 :]).numpy()
        np.testing.assert_allclose(sample.logprobs, rows[np.arange(6), sample.token_ids], atol=tolerance)


def link_smollm2(folder):
    """Both libraries write into the folder that they convert."""
    for file in checkpoint_folder(SMOLLM2).iterdir():
        (folder / file.name).symlink_to(file)
    return str(folder)
