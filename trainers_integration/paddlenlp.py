"""Generation for PaddleNLP: `generate` for a hand-written loop, and `GenerationModel` for its `PPOTrainer`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rollout import RequestError, RolloutEngine, RolloutError, Rollouts
from rollout_trainers.settings import StepSeeds, sampling_params

if TYPE_CHECKING:
    import paddle

# What PaddleNLP's `generate` reads from a generation config, with its defaults.
_DEFAULTS = {
    "decode_strategy": None,
    "num_return_sequences": 1,
    "trunc_input": True,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "max_new_tokens": 20,
    "min_new_tokens": 0,
    "max_length": 0,
    "min_length": 0,
    "num_beams": 1,
    "repetition_penalty": 1.0,
}
# Where the generation config has None for one of these, the model's config counts.
_SHARED = ("eos_token_id", "pad_token_id", "forced_bos_token_id", "forced_eos_token_id", "no_repeat_ngram_size")


def generate(
    engine: RolloutEngine,
    model: Any,
    input_ids: Any,
    generation_config: Any = None,
    *,
    attention_mask: Any = None,
    position_ids: Any = None,
    seed: int | None = None,
    **overrides: Any,
) -> "tuple[paddle.Tensor, paddle.Tensor]":
    """In place of `model.generate(input_ids, ...)`, with its defaults. Returns the new ids, padded on the right with
    each prompt's rows adjacent, and each row's mean logprob. Positions follow from the mask, not `position_ids`."""
    import paddle

    settings = _settings(model, generation_config, overrides)
    n, new_ids_only = settings.pop("num_return_sequences"), settings.pop("trunc_input")
    params = sampling_params(settings, n=n, seed=seed, ignore_eos=True)  # PaddleNLP stops at `eos_token_id` alone
    prompts, pad_id = _prompts(input_ids), settings["pad_token_id"]
    if attention_mask is None:
        attention_mask = _after_left_padding(prompts, pad_id)
    with engine.generating(model):
        samples = engine.generate(prompts, params, attention_mask=attention_mask)
    ids = _sequences(prompts, samples, next(iter(params.stop_token_ids), 0) if pad_id is None else pad_id)
    scores = np.array([[sample.logprobs.mean()] for sample in samples], np.float32)
    return paddle.to_tensor(ids[:, prompts.shape[1] :] if new_ids_only else ids), paddle.to_tensor(scores)


class GenerationModel:
    """What a `PPOTrainer`'s actor generates with. All but `generate` goes to the object that it replaces, so the
    trainer still moves its weights on and off the device as it would have."""

    def __init__(self, trainer: Any, **options: Any) -> None:
        actor = trainer.actor_trainer
        for name in ("tensor_parallel_degree", "pipeline_parallel_degree"):
            if getattr(actor.args, name) > 1:
                raise RolloutError(f"{name}={getattr(actor.args, name)} is not supported: each rank must be a replica")
        self._trainer, self._replaced, self._seeds = trainer, actor.get_model(False), StepSeeds()
        policy = self._replaced.model
        defaults = {"seed": actor.args.seed, "vocab_limit": min(len(actor.tokenizer), policy.config.vocab_size)}
        self.engine = RolloutEngine(policy, **defaults | options)

    @classmethod
    def install(cls, trainer: Any, **options: Any) -> "GenerationModel":
        """Make `trainer` generate with an engine. `options` are `RolloutEngine`'s."""
        model = trainer.actor_trainer._eval_model = cls(trainer, **options)
        trainer.actor_trainer.use_fusemt = False  # or the trainer would build its own inference model too
        return model

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_replaced"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replaced(*args, **kwargs)

    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        do_eval: bool = False,
        repeat_num: int = 1,
    ) -> "tuple[paddle.Tensor]":
        """Each left-padded prompt `repeat_num` times, followed by its right-padded response. `do_eval` is greedy."""
        import paddle

        actor, step = self._trainer.actor_trainer, self._trainer.state.global_step
        named = (actor.tokenizer.eos_token_id, getattr(self._trainer.generation_config, "eos_token_id", None))
        settings = {name: getattr(actor.args, name) for name in ("temperature", "top_p", "repetition_penalty")} | {
            "max_new_tokens": actor.args.max_dec_len,
            "min_new_tokens": actor.args.min_dec_len,
            "do_sample": not do_eval and actor.args.top_p > 0,  # top_p=0 is PaddleNLP's way to ask for greedy
            "eos_token_id": [token for ids in named if ids is not None for token in np.ravel(ids)],
        }
        seed = self._seeds.draw(self.engine.seed, step, training=not do_eval)
        params = sampling_params(settings, n=repeat_num, seed=seed, ignore_eos=True)
        prompts, pad_id = _prompts(input_ids), actor.tokenizer.pad_token_id
        if attention_mask is None:
            attention_mask = _after_left_padding(prompts, pad_id)
        with self.engine.generating(self._replaced.model, version=step):
            samples = self.engine.generate(prompts, params, attention_mask=attention_mask)
        return (paddle.to_tensor(_sequences(prompts, samples, pad_id)),)


def _settings(model: Any, generation_config: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    if "do_sample" in overrides:
        raise RequestError("PaddleNLP's generate ignores do_sample: pass decode_strategy='sampling'")
    config = generation_config or model.generation_config
    if config is None or (generation_config is None and config._from_model_config):
        config = model.config
    defaults = _DEFAULTS | dict.fromkeys(_SHARED)
    settings = {name: getattr(config, name, default) for name, default in defaults.items()} | overrides
    settings |= {name: getattr(model.config, name, None) for name in _SHARED if settings[name] is None}
    usual = "sampling" if getattr(config, "do_sample", False) else "greedy_search"
    strategy = settings.pop("decode_strategy") or usual
    if strategy not in ("sampling", "greedy_search"):
        raise RequestError(f"the engine does not implement decode_strategy={strategy!r}")
    # The older names count new tokens too, and hold unless the newer ones are set.
    max_length, min_length = settings.pop("max_length"), settings.pop("min_length")
    if max_length and settings["max_new_tokens"] == _DEFAULTS["max_new_tokens"] and "max_new_tokens" not in overrides:
        settings["max_new_tokens"] = max_length
    return settings | {"min_new_tokens": settings["min_new_tokens"] or min_length, "do_sample": strategy == "sampling"}


def _prompts(input_ids: Any) -> np.ndarray:
    prompts = np.asarray(input_ids)
    if prompts.ndim != 2:
        raise RequestError(f"input_ids must be [prompts, length], not of shape {prompts.shape}")
    return prompts


def _after_left_padding(prompts: np.ndarray, pad_id: int | None) -> np.ndarray:
    """Only a leading run is padding: many chat models pad with the token that ends each turn."""
    return np.logical_or.accumulate(prompts != pad_id, axis=1)


def _sequences(prompts: np.ndarray, samples: Rollouts, pad_id: int) -> np.ndarray:
    """Each sample's prompt row as it was given, then its response."""
    responses = samples.padded(pad_id, prompt_length=prompts.shape[1])["input_ids"][:, prompts.shape[1] :]
    return np.concatenate([prompts[[sample.prompt_index for sample in samples]], responses], axis=1)
