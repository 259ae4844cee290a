"""Trains examples/grpo_trl.py. At each step TRL also generates for the same prompts and weights; both are timed."""

import argparse
import statistics
import tempfile
import time
from typing import Any

from rollout_examples.grpo_trl import MODEL, QUESTION, make_trainer

WORKED = """You explain everyday things to a curious child. Keep to plain words, and do not make lists. For example:

What is snow? Snow is water that froze high up in a cold cloud and then drifted down to the ground in soft flakes.
What is a piano? A piano is a large instrument whose keys make little hammers strike strings, each with its own note.
What is a map? A map is a small drawing of a place, seen from above, that helps you find your way around it.
What is cheese? Cheese is milk that has been thickened, pressed and left to ripen until it is firm and tasty.

"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--prompts", type=int, default=4, help="in a step, each with 8 completions")
    parser.add_argument("--short", action="store_true", help="the example's question alone, without worked answers")
    args = parser.parse_args()
    seconds: dict[str, list[float]] = {"default": [], "rollout": []}

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(
            args.model, args.steps, folder, QUESTION if args.short else WORKED + QUESTION, args.prompts
        )
        generate, funcs = trainer._generate, {"default": None, "rollout": trainer.rollout_func}

        def generate_both(prompts: list[Any]) -> Any:
            """TRL's whole generation phase, from prompts to decoded text. Ours includes the weight copy and sleep."""
            for name, trainer.rollout_func in funcs.items():
                start = time.perf_counter()
                output = generate(prompts)
                seconds[name].append(time.perf_counter() - start)
                print(f"{name:8} {seconds[name][-1]:6.2f}s  {sum(map(len, output[1]))} tokens", flush=True)
            return output

        trainer._generate = generate_both
        trainer.train()

    ratios = [default / ours for default, ours in zip(*seconds.values(), strict=True)]
    default, ours = map(sum, seconds.values())
    print(f"in all: default {default:.1f}s, rollout {ours:.1f}s, {default / ours:.2f}x")
    print(f"by step: median {statistics.median(ratios):.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
