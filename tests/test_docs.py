"""The manual's links lead somewhere, and its samples run. tests/paddlenlp runs those of PaddleNLP's page."""

import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from checks import assert_on_policy
from manual import FENCE, PAGES, run_samples, samples_of
from ranks_launch import LOOPBACK, free_port
from tiny import tiny_model
from tiny_vision import processed, vision_errors, vision_model

import rollout
from rollout import RolloutEngine, SamplingParams, placement
from rollout_kernels.interface.device import Device

ADDRESS = "tcp://127.0.0.1:5555"
PROMPTS = [[5, 6, 7], [8, 9]]
SPECIAL = {"disaggregation.md", "fp8.md", "paddlenlp.md", "parallelism.md", "trl.md", "vision.md", "weights.md"}


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/(\w+\.md)\)", prose(PAGES["README.md"]))) == PAGES.keys() - {"README.md"}


def assumed_names(policy):
    """What a sample may use without defining it."""
    names = {name: getattr(rollout, name) for name in rollout.__all__}
    names |= {"policy": policy, "config": policy.config, "prompts": PROMPTS, "loader": [PROMPTS] * 2, "pad_id": 0}
    return names | {"params": SamplingParams(n=2, max_tokens=2), "train_step": lambda policy, batch: None}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("checkpoint")
    words = ["<pad>", "<s>", "</s>", "</call>", *"abcdefgh"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>").save_pretrained(folder)
    tiny_model("llama", vocab_size=len(words)).save_pretrained(folder)
    return folder


@pytest.fixture
def names(checkpoint, tmp_path, monkeypatch):
    """With an engine that has the policy's weights, in an empty folder."""
    pytest.importorskip("paddle")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.chdir(tmp_path)
    policy = AutoModelForCausalLM.from_pretrained(checkpoint)
    with closing(RolloutEngine.from_pretrained(checkpoint, device="cpu", seed=0, timeout=60)) as engine:
        with engine.session() as session:
            session.submit(PROMPTS)
            unfinished = session.abort()
        tool = {"tokenizer": AutoTokenizer.from_pretrained(checkpoint), "run_tool": lambda text: "a b"}
        yield assumed_names(policy) | tool | {"engine": engine, "prompt_ids": PROMPTS[0], "unfinished": unfinished}


@pytest.fixture
def elsewhere():
    """Runs what a sample says is in another process."""
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit


@pytest.mark.parametrize("page", [page for page in PAGES if page not in SPECIAL and samples_of(page)])
def test_samples_that_need_only_an_engine(page, names):
    if "samples" in run_samples(page, names):
        assert_on_policy(names["policy"], names["samples"])


def test_weights(names, checkpoint, elsewhere):
    Path("checkpoints").mkdir()
    Path("checkpoints/step-200").symlink_to(checkpoint)
    names |= {"gathered_one_by_one": names["policy"].named_parameters}
    names |= {"name": "model.norm.weight", "array": np.ones(names["config"].hidden_size, np.float32)}
    names["send_weights"] = functools.partial(elsewhere, rollout.send_weights, timeout=60)
    run_samples("weights.md", names, [(ADDRESS, f"tcp://127.0.0.1:{free_port()}")])
    assert_on_policy(names["policy"], names["engine"].generate(PROMPTS, names["params"]))


def test_disaggregation(names, checkpoint, elsewhere, request):
    address, servers = f"tcp://127.0.0.1:{free_port()}", []

    class Engine(RolloutEngine):
        def __init__(self, model, **options):
            super().__init__(model, **{"device": "cpu", "timeout": 60} | options)
            request.addfinalizer(self.close)

        def serve_prefill(self, *args, **options):
            servers.append((self, elsewhere(super().serve_prefill, *args, **options)))

    names["RolloutEngine"] = Engine
    names["restart_the_prefill_engine"] = lambda: Engine.from_pretrained(checkpoint).serve_prefill(address)
    run_samples("disaggregation.md", names, [(ADDRESS, address)], slice(1))
    with names["engine"].generating(names["policy"]):
        names["engine"].generate([[4, 10]], names["params"])
        ((server, serving),) = servers
        server.close()
        serving.result()
        run_samples("disaggregation.md", names, [(ADDRESS, address)], slice(1, None))
    assert len(servers) == 2
    assert_on_policy(names["policy"], names["samples"])


def test_fp8(cuda, monkeypatch):
    import host_runtime

    monkeypatch.setattr(host_runtime, "PROPERTIES", host_runtime.PROPERTIES._replace(capability=89))
    monkeypatch.setattr(placement, "_device", lambda *_: Device("gpu"))
    names = assumed_names(tiny_model("qwen3", num_hidden_layers=1).half()) | {"loader": [PROMPTS]}
    assert run_samples("fp8.md", names)["engine"].backend == "cuda"


def test_vision(names):
    """tests/models/test_vision.py has the real processor."""
    policy, prompt = vision_model(text={"max_position_embeddings": 16}), processed(1, (2, 4), 1)
    names |= {"policy": policy, "engine": RolloutEngine(policy), "processor": lambda **inputs: prompt}
    names = run_samples("vision.md", names | {"texts": ["a"], "images": [None]})
    assert vision_errors(policy, [prompt], names["samples"]).max() < 1e-3
    assert "pixel_values" in names["batch"]


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_trl(names):
    pytest.importorskip("trl")
    from datasets import Dataset

    names |= {"model": names["policy"], "dataset": Dataset.from_dict({"prompt": ["a b"]})}
    names["reward"] = lambda completions, **_: [float(len(text)) for text in completions]
    run_samples("trl.md", names, [('GRPOConfig("out"', 'GRPOConfig("out", use_cpu=True, bf16=False')])
    assert names["trainer"].state.global_step > 0


def test_parallelism():
    pytest.importorskip("paddle")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", __file__]
    run = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr


if __name__ == "__main__":  # a rank of test_parallelism
    import torch.distributed as dist

    dist.init_process_group("gloo")
    names = assumed_names(tiny_model("qwen3_moe")) | {"my_prompts": [PROMPTS[dist.get_rank()]]}
    run_samples("parallelism.md", names, [("_parallel=8", "_parallel=2")])
    assert_on_policy(names["policy"], names["samples"])
    names["engine"].close()
    dist.destroy_process_group()
