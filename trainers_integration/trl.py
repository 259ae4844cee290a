"""Generation for TRL: `GRPOTrainer(..., rollout_func=RolloutFunc())`."""

from dataclasses import replace
from itertools import groupby
from typing import Any

from rollout import RolloutEngine, RolloutError
from rollout_trainers.settings import StepSeeds, sampling_params

_AUTOCAST_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


class RolloutFunc:
    """Samples from one trainer's policy, with that trainer's settings. `options` are `RolloutEngine`'s."""

    def __init__(self, **options: Any) -> None:
        if options.get("tensor_parallel", 1) != 1:
            raise RolloutError("tensor_parallel needs the same prompts on each rank, but TRL gives each its own")
        self.engine: RolloutEngine | None = None  # built at the first call, when the policy is on its device
        self._options = options
        self._seeds = StepSeeds()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One completion for each of `prompts`, which TRL has already repeated."""
        if self.engine is None:
            self.engine = _engine_for(trainer, self._options)
        step = trainer.state.global_step
        seed = self._seeds.draw(self.engine.seed, step, trainer.model.training)
        params = sampling_params(trainer.generation_kwargs, seed=seed)
        # Counted, not taken from num_generations: evaluation has its own, and a group can straddle two processes.
        groups = [(prompt, len(list(repeats))) for prompt, repeats in groupby(prompts)]
        prompt_ids, images, *_ = trainer._tokenize_prompts([prompt for prompt, _ in groups])
        if images:
            raise RolloutError(
                "TRL's forward pass drops moe_mm_token_type_ids and so skips the image experts: with images it would "
                "train another policy than the one that sampled"
            )
        with self.engine.generating(trainer.model, version=step):
            samples = self.engine.generate(prompt_ids, [replace(params, n=size) for _, size in groups])
        return {
            "prompt_ids": [sample.prompt_ids for sample in samples],
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": [sample.sampling_logprobs.tolist() for sample in samples],  # after filters, as from vLLM
        }


def _engine_for(trainer: Any, options: dict[str, Any]) -> RolloutEngine:
    if trainer.args.use_vllm:
        raise RolloutError("use_vllm=True keeps a second engine on the device: set it to False")
    if trainer.tools:
        raise RolloutError("with tools or environment_factory, TRL generates the later turns without its rollout_func")
    if (ranks := trainer.accelerator.parallelism_config) and ranks.tp_size > 1:
        raise RolloutError(
            f"tp_size={ranks.tp_size} needs the same completions on each of those processes, but each engine draws its "
            "own: use data parallelism"
        )
    defaults = {
        "seed": trainer.args.seed,
        "tokenizer": trainer.processing_class,
        "eos_token_ids": trainer.eos_token_ids,
    }
    if trainer.accelerator.device.type != "cpu":
        defaults["dtype"] = _AUTOCAST_DTYPES.get(trainer.accelerator.mixed_precision)
    return RolloutEngine(trainer.model, **defaults | options)
