from manual import run_samples
from test_paddlenlp_generate import IDS, MASK, PAD, ppo_trainer, rollout
from test_paddlenlp_models import tiny_model


def test_the_pages_samples_run():
    """PaddleNLP's wheel has no PPOTrainer, so that is a stand-in."""
    model, generated = tiny_model("llama", pad_token_id=PAD), []
    trainer = ppo_trainer(model)
    trainer.train = lambda: generated.extend(rollout(trainer))
    names = {"model": model, "input_ids": IDS, "mask": MASK, "PPOTrainer": lambda _: trainer}
    assert len(run_samples("paddlenlp.md", names)["ids"]) == 8 * len(IDS)
    assert len(generated) == len(IDS)
