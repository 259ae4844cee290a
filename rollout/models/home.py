"""What was saved with a model besides its weights, and where a loaded config says that it came from."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rollout.errors import RolloutError
from rollout.models.config import Fields
from rollout.models.hub import base_folder, cached_revisions, find_folder, read_json
from rollout.models.tokenizer import saved_tokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Home(NamedTuple):
    tokenizer: "Tokenizer | None" = None
    tokenizer_eos: int | None = None
    generation_eos: Any = None
    vocab_size: Any = None  # as saved, so before any resizing; only read with the tokenizer


def read_home(folder: Path, tokenizer: bool, generation: bool) -> Home:
    """Reads only the parts that are asked for. An adapter's folder falls back on its base model's."""
    base = base_folder(folder)

    def holder(file: str) -> Path:
        return folder if (folder / file).exists() else base

    home = Home()
    if tokenizer:
        config = Fields(read_json(base / "config.json"))
        size = config.section("text_config").get("vocab_size", config.get("vocab_size"))
        home = Home(*saved_tokenizer(holder("tokenizer.json")), vocab_size=size)
    if generation:
        file = "generation_config.json"
        home = home._replace(generation_eos=read_json(holder(file) / file).get("eos_token_id"))
    return home


def find_home(config: Any, tokenizer: bool, generation: bool) -> Home:
    """That of a config object. Raises `RolloutError` if it may be any of several that differ."""
    name = getattr(config, "name_or_path", None)
    if not name or not (tokenizer or generation):
        return Home()
    try:
        folders = [find_folder(name, revision=revision) for revision in _revisions(config, name)]
    except RolloutError as error:
        warnings.warn(f"The model's saved tokenizer and generation config are not used: {error}", stacklevel=4)
        return Home()
    home, *others = (read_home(folder, tokenizer, generation) for folder in folders)
    if any(_contents(other) != _contents(home) for other in others):
        needed = " and ".join(["tokenizer="] * tokenizer + ["eos_token_ids="] * generation)
        raise RolloutError(
            f"the model does not record which revision of {name} it is, and the cached ones differ in their tokenizer "
            f"or end tokens ({', '.join(folder.name[:8] for folder in folders)}): pass {needed}"
        )
    return home


def _revisions(config: Any, name: Any) -> list[str | None]:
    """Newer transformers records none. But loading left the revision in the hub's cache, where main may not be."""
    if hasattr(config, "_commit_hash") or not isinstance(name, str) or os.path.isdir(os.path.expanduser(name)):
        return [getattr(config, "_commit_hash", None)]
    if revisions := cached_revisions(name):
        return [*revisions]
    raise RolloutError(f"{name!r} is not a folder, and the hub's cache shows no revision of it: pass tokenizer=")


def _contents(home: Home) -> tuple[Any, ...]:
    return home.tokenizer and home.tokenizer.to_str(), *home[1:]
