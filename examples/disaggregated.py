"""Prefill in one process and decode in another, for two phases:

    python examples/disaggregated.py
    python examples/disaggregated.py --prefill-device gpu:0 --decode-device gpu:1

This process plays the trainer and decodes. The other starts with no weights, and is sent them before each phase.
"""

import argparse
import multiprocessing
import signal
import tempfile

from rollout import RolloutEngine, SamplingParams, send_weights
from rollout.models.loader import checkpoint_folder


def serve(model: str, device: str, address: str) -> None:
    engine = RolloutEngine(model, device=device)
    signal.signal(signal.SIGTERM, lambda *_: engine.close())
    engine.serve_prefill(address, keep_weights=False)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["The capital of France is", "One, two, three, four,"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--prefill-device", default="cpu")
    parser.add_argument("--decode-device", default="cpu")
    args = parser.parse_args(arguments)
    weights = str(checkpoint_folder(args.model))  # a trainer would pass its model

    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/prefill"
        engine = RolloutEngine(weights, device=args.decode_device, prefill=address, timeout=120)
        # Spawned, because CUDA does not survive a fork.
        server = multiprocessing.get_context("spawn").Process(
            target=serve, args=(weights, args.prefill_device, address)
        )
        server.start()
        try:
            for phase in range(2):
                send_weights(weights, address, timeout=120)
                with engine.generating(weights):  # both sides sleep when it ends
                    samples = engine.generate(args.prompts, SamplingParams(n=2, max_tokens=12))
                stats = engine.stats()
                print(
                    f"phase {phase}: {stats['remote_prefill_tokens']} tokens prefilled there, "
                    f"{stats['prefill_tokens']} here"
                )
                for sample in samples:
                    print(f"  {args.prompts[sample.prompt_index]} -> {sample.text!r}  {sample.logprobs.sum():.1f}")
        finally:
            engine.close()
            server.terminate()
            server.join()


if __name__ == "__main__":
    main()
