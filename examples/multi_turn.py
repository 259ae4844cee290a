"""Episodes of several turns, with a slow tool and partial rollouts.

The engine goes on with other episodes while a tool runs. A phase ends as soon as it has enough whole episodes; the
unfinished ones keep their tokens and go on in the next phase, under its weights.
"""

import argparse
import random
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from rollout import RolloutEngine, Sample, SamplingParams, Session
from rollout.models.loader import checkpoint_folder, read_model

TURNS, GROUP, PROMPTS_PER_PHASE, EPISODES_PER_PHASE = 3, 4, 2, 6
PROMPT = "<|im_start|>user\nI am thinking of a number below {}. Guess it.<|im_end|>\n<|im_start|>assistant\n"
REPLY = "\n<|im_start|>user\n{} Guess again.<|im_end|>\n<|im_start|>assistant\n"


def slow_tool() -> str:
    time.sleep(random.uniform(0, 0.5))
    return REPLY.format(random.choice(["Higher.", "Lower."]))


def turns_taken(sample: Sample) -> int:
    """Each reply is a run of masked tokens."""
    return 1 + int((sample.response_mask[1:] < sample.response_mask[:-1]).sum())


def main(arguments: list[str] | None = None) -> list[Sample]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--phases", type=int, default=3)
    args = parser.parse_args(arguments)
    policy = checkpoint_folder(args.model)  # a trainer passes its model
    engine, tokenizer = RolloutEngine(policy, seed=0), read_model(policy).tokenizer
    assert tokenizer is not None
    tools = ThreadPoolExecutor()
    calls: dict[Future[str], Sample] = {}

    def run_episodes(session: Session) -> list[Sample]:
        whole: list[Sample] = []
        while len(whole) < EPISODES_PER_PHASE:
            for sample in session.poll():
                if turns_taken(sample) == TURNS:
                    whole.append(sample)
                else:
                    calls[tools.submit(slow_tool)] = sample
            for call in wait(calls, 0 if session.pending else 1, FIRST_COMPLETED).done:
                # Only the reply is tokenised: encoding the whole text again could change the sampled ids.
                session.submit(calls.pop(call).extend(tokenizer.encode(call.result(), add_special_tokens=False).ids))
        return whole

    episodes: list[Sample] = []
    unfinished: list[Sample] = []
    for phase in range(1, args.phases + 1):
        with engine.generating(policy), engine.session() as session:
            session.submit(unfinished)
            prompts = [PROMPT.format(random.randint(5, 99)) for _ in range(PROMPTS_PER_PHASE)]
            session.submit(prompts, SamplingParams(n=GROUP, max_tokens=12))
            whole = run_episodes(session)
            unfinished = list(session.abort())
        # A trainer would now step on `Rollouts(whole).padded(pad_id)`, whose `versions` show the older tokens.
        older = sum(int((sample.versions[sample.response_mask == 1] < phase).sum()) for sample in whole)
        print(
            f"phase {phase}: {len(whole)} episodes, {older} older tokens, {len(unfinished) + len(calls)} carried over"
        )
        episodes += whole
    return episodes


if __name__ == "__main__":
    main()
