"""Several real processes against one. Starting them is slow, so each launch runs many scenarios of ranks_worker.py."""

import functools
import importlib.util

import pytest
from ranks_launch import launch
from tiny import MOE_FAMILIES

from rollout import RolloutEngine, RolloutError

MATCHING = ["tensor_parallel", "expert_parallel", "both_together"]
PHASES = ["idle_and_uneven_ranks", "sessions", "ten_cycles"]
SHARDS = ["only_its_own_experts", "one_seed_and_one_page_budget"]
ERRORS = [
    "bad_weights_on_one_rank",
    "bad_requests_on_one_rank",
    "no_memory_on_one_rank",
    "the_callers_error_on_one_rank",
    "bad_options_on_one_rank",
]
SUBGROUPS = ["replicas", "part_of_the_ranks", "a_slow_replica"]
CPU = {"options": {"device": "cpu"}, "exchange": "collectives"}
GPU = {"options": {"device": "gpu:0", "dtype": "float32"}, "patience": 30, "limit": 550}

# The trainer's framework, its ranks, the scenarios, and `launch`'s keywords. One that loses a rank has to come last.
LAUNCHES = {
    "paddle-2": ("paddle", 2, [*MATCHING[:2], "ten_cycles", "a_rank_that_never_arrives", "a_frozen_rank"], CPU),
    "paddle-4": ("paddle", 4, ["both_together", "an_error_within_a_step", "a_killed_rank"], CPU),
    "torch-2": ("torch", 2, [*MATCHING[1:], *PHASES[:2], *SHARDS, "images", "across_hosts", "a_frozen_rank"], CPU),
    "torch-4": ("torch", 4, [*MATCHING, "sessions", *SUBGROUPS, *ERRORS, "a_killed_rank"], CPU),
    "gpu-2": ("torch", 2, [*MATCHING, "images", "fp8"], GPU),
    "gpu-2-phases": ("torch", 2, [*PHASES, *SHARDS, *ERRORS, "a_killed_rank"], GPU),
    "gpu-4": ("torch", 4, MATCHING, GPU),
    "gpu-4-phases": ("torch", 4, [*PHASES, "replicas"], GPU),
}
NEEDS_PADDLE = pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="no Paddle")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @functools.cache
    def run(name):
        *arguments, keywords = LAUNCHES[name]
        return launch(tmp_path_factory.mktemp(name), *arguments, **keywords)

    return run


@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        pytest.param(
            name, scenario, marks=[NEEDS_PADDLE if keywords is CPU else pytest.mark.gpu, pytest.mark.xdist_group(name)]
        )
        for name, (_, _, scenarios, keywords) in LAUNCHES.items()
        for scenario in scenarios
    ],
)
def test_scenario(outcomes, name, scenario):
    if faults := outcomes(name)[scenario]:
        pytest.fail(faults, pytrace=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 2}, "there is no process group"),
        ({"expert_parallel": 2, "group": [0, 1]}, "group must be"),
        ({"expert_parallel": 0}, "expert_parallel must be"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_wrong_rank_options_are_named(options, message):
    with pytest.raises(RolloutError, match=message):
        RolloutEngine(MOE_FAMILIES["qwen3_moe"], **options)
