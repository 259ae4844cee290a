"""The language model inside a trainer's wrappers. Goes by structure, which is alike in Paddle and PyTorch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_Path = tuple[tuple[str, ...], tuple[Any, ...]]  # the modules from the outermost down, and the names of the inner ones


class Policy(NamedTuple):
    name: str  # within the outermost wrapper
    wrappers: tuple[Any, ...]  # outermost first
    modules: tuple[Any, ...]  # from the model down to its backbone, which holds the embedding

    @property
    def model(self) -> Any:
        return self.modules[0]

    @property
    def backbone(self) -> Any:
        return self.modules[-1]


def children_of(module: Any) -> Mapping[str, Any]:
    """A module's own children, though a wrapper passes attributes through."""
    attributes = vars(module)
    return attributes.get("_modules") or attributes.get("_sub_layers") or {}


def find_policy(root: Any) -> Policy:
    """The model with an output head, which a critic lacks. With none, `root`. Raises `TypeError` for several."""
    paths = _paths_to_backbones((), (root,))
    candidates = []
    for names, modules in paths:
        if depths := [depth for depth, module in enumerate(modules) if _has_head(module)]:
            depth = depths[-1]
            candidates.append(Policy(".".join(names[:depth]), modules[:depth], modules[depth:]))
    policies: list[Policy] = []
    for candidate in sorted(candidates, key=lambda policy: -len(policy.wrappers)):
        if not any(_is_same(candidate, policy) for policy in policies):
            policies.append(candidate)
    if len(policies) > 1:
        found = " and ".join(policy.name or "itself" for policy in policies)
        raise TypeError(f"{type(root).__name__} holds several language models, {found}: pass the policy alone")
    return policies[0] if policies else Policy("", (), paths[0][1] if paths else (root,))


def _is_same(first: Policy, second: Policy) -> bool:
    """A wrapper may hold a model twice, or its backbone and its head once more."""
    heads = [children_of(policy.model).get("lm_head") for policy in (first, second)]
    return first.model is second.model or (first.backbone is second.backbone and heads[0] is heads[1])


def _has_head(module: Any) -> bool:
    # A PaddleFleet model numbers its layers, the head among them.
    return children_of(module).get("lm_head") is not None or "config_to_save" in vars(module)


def _paths_to_backbones(names: tuple[str, ...], modules: tuple[Any, ...]) -> list[_Path]:
    children = children_of(modules[-1])
    if "embed_tokens" in children:
        return [(names, modules)]
    paths = []
    for name, child in children.items():
        if child is not None and children_of(child):
            paths += _paths_to_backbones((*names, name), (*modules, child))
    return [(names, modules)] if not paths and _has_head(modules[-1]) else paths
