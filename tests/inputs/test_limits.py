"""What is beyond the limits is refused by name, in a process that has too little memory to try it."""

import itertools
import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import FAMILIES, MOE_FAMILIES
from tiny_vision import CONFIG as VISION
from tokenizers import Tokenizer, models

from rollout import RolloutEngine, RolloutError, Sample, SamplingParams
from rollout_trainers.settings import StepSeeds

LLAMA, MOE, HUGE, SPARE_BYTES = FAMILIES["llama"], MOE_FAMILIES["qwen3_moe"], 10**9, 512 << 20
ROUTED = SamplingParams(return_routing=True)


def build(config=MOE, **options):
    return RolloutEngine(
        config, device="cpu", tokenizer=Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a")), **options
    )


def submit(prompts=((5,),), params=None, config=MOE, **arguments):
    with build(config).session() as session:
        session.submit(prompts, params, **arguments)
        return session.abort()


def load(**changes):
    return Sample.from_dict(submit(params=ROUTED)[0].to_dict() | changes)


CASES = {
    "n must be": lambda: SamplingParams(n=HUGE),
    "asks for 1000000000 samples": lambda: submit([[5]] * 1000, SamplingParams(n=10**6)),
    "prompts has more than": lambda: submit("a" for _ in itertools.count()),
    "iterator that has not ended": lambda: submit([5] * 500 for _ in itertools.count()),
    "params has more than": lambda: submit(params=itertools.repeat(ROUTED)),
    "tags has more than": lambda: submit(tags=itertools.count()),
    "attention_mask has more than": lambda: submit(attention_mask=itertools.repeat([1])),
    "prompt 0 has 1000000000 entries": lambda: submit([range(HUGE)]),
    "prompt 0 has 100000000 characters": lambda: submit("a " * 50_000_000),
    "given to extend has": lambda: submit()[0].extend(range(HUGE)),
    "max_tokens has more than": lambda: SamplingParams(max_tokens=range(1, HUGE)),
    "stop has more than": lambda: SamplingParams(stop=map(str, itertools.count())),
    "stop takes strings of": lambda: SamplingParams(stop="a" * 10**6),
    "stop_token_ids has more than": lambda: SamplingParams(stop_token_ids=itertools.count()),
    "suppress_token_ids has more than": lambda: SamplingParams(suppress_token_ids=range(HUGE)),
    "response_length must be": lambda: submit().padded(0, response_length=HUGE),
    "whose routed_experts": lambda: load(routing_shape=[0, HUGE, HUGE]),
    "damaged: n must be": lambda: load(params={"n": HUGE}),
    "damaged: cannot reshape": lambda: load(
        format=2, prompt_inputs={"pixel_values": {"dtype": "float32", "shape": [HUGE, HUGE], "base64": ""}}
    ),
    "eos_token_ids has more than": lambda: build(eos_token_ids=range(HUGE)),
    "max_model_len must be": lambda: build(LLAMA | {"max_position_embeddings": HUGE}, max_model_len=HUGE),
    "a side above 262143": lambda: build(LLAMA | {"intermediate_size": 2**17}),
    "over all 500 layers": lambda: build(MOE | {"num_hidden_layers": 501, "num_experts": 8000}),
    "vision_config.depth": lambda: build(VISION | {"vision_config": {"depth": HUGE}}),
    "num_nextn_predict_layers": lambda: build(MOE_FAMILIES["deepseek_v3"] | {"num_nextn_predict_layers": HUGE}),
} | {
    f"field {field} must be": lambda field=field: build(MOE | {field: HUGE})
    for field in ("num_hidden_layers", "num_attention_heads", "num_experts", "head_dim", "vocab_size", "hidden_size")
}


@pytest.fixture(scope="module")
def outcomes():
    pytest.importorskip("paddle")
    run = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.parametrize("message", CASES)
def test_too_much_is_refused_by_name(outcomes, message):
    assert message in outcomes[message]


def test_a_huge_context_or_budget_is_only_a_bound(outcomes):
    assert outcomes["bounds"] == [[5]]


def test_a_trainers_seeds_all_differ_and_nothing_is_kept_of_earlier_steps():
    seeds = StepSeeds()
    drawn = {seeds.draw(0, step, training) for step in range(100) for training in (True, False, True)}
    assert len(drawn) == 300
    assert len(repr(vars(seeds))) < 100


def refusal(case):
    try:
        case()
    except RolloutError as error:
        return str(error)
    except MemoryError:
        return "out of memory"
    return "accepted"


if __name__ == "__main__":
    submit("a")  # so that the libraries are loaded
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + SPARE_BYTES,) * 2)
    unbounded = submit(params=SamplingParams(max_tokens=10**30), config=LLAMA | {"max_position_embeddings": 10**30})
    bounds = {"bounds": [sample.prompt_ids for sample in unbounded]}
    print(json.dumps({message: refusal(case) for message, case in CASES.items()} | bounds))
