"""Prefill and decode in different processes: prompts go one way, and their pages come back."""
