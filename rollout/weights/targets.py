"""Every tensor that a source may hold, and the rows of this rank's weights that it fills."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import accumulate, product
from typing import NamedTuple

from rollout.models.decoder import Decoder
from rollout.models.family import Alias
from rollout.models.sharding import ShardRange, ShardSpec
from rollout.weights.names import HEAD
from rollout_kernels.interface.layers import FP8_BLOCK, Weight


class Role(Enum):
    FIXED = auto()  # a vector, a bias or the embedding: the same in every layout
    LINEAR = auto()
    ROUTER = auto()  # ERNIE's checkpoints store it either way, whatever their layout
    TRANSPOSED = auto()  # [in, out] in every layout
    HEAD = auto()


_ROLES = {"embed_tokens": Role.FIXED, "gate": Role.ROUTER}


class RowRun(NamedTuple):
    source_row: int
    length: int
    target_row: int


class Matrix(NamedTuple):
    source_matrix: int | None = None  # in a stack of experts
    target_row: int = 0  # added to that of each run


class Target(NamedTuple):
    """Where a source's tensor goes."""

    weight: Weight
    role: Role
    shape: tuple[int, ...]  # in the "torch" layout
    parts: tuple[str, ...]  # the tensors that it stands for, neither fused nor packed
    runs: tuple[RowRun, ...]  # of each matrix
    source_column: int
    interleaved: bool
    matrices: tuple[Matrix, ...] = (Matrix(),)  # none for another rank's expert
    local: "Target | None" = None  # of a stack: the one with this rank's experts only
    rest: "Target | None" = None  # where the other rows go, if they belong to another weight

    @property
    def transposed_shape(self) -> tuple[int, ...]:
        return self.shape[:-2] + self.shape[-2:][::-1]


def targets_of(model: Decoder) -> dict[str, Target]:
    """Keyed by canonical name. A fused weight can be given whole or in parts, and experts one by one or stacked."""
    targets: dict[str, Target] = {}
    for weight, shard_spec in model.shard_specs.items():
        *path, module, kind = weight.name.split(".")
        role = _ROLES.get(module, Role.LINEAR) if shard_spec.columns and kind == "weight" else Role.FIXED
        forms = {part: [part] for part in shard_spec.rows} | {module: list(shard_spec.rows)}
        for form, modules in forms.items():
            # The Paddle libraries fuse by KV group: a group's query heads, its key, its value, then the next group.
            interleaved = form == "qkv_proj"
            runs = _runs(shard_spec, modules, model.config.kv_heads if interleaved else 1)
            rows = sum(shard_spec.rows[part].total for part in modules)
            shape, column = (
                ((rows, shard_spec.columns.total), shard_spec.columns.first) if shard_spec.columns else ((rows,), 0)
            )
            name, *parts = (".".join((*path, part, kind)) for part in (form, *modules))
            target = Target(weight, role, shape, tuple(parts), runs, column, interleaved)
            targets.update(
                _expert_targets(name, target, shard_spec.experts) if shard_spec.experts else [(name, target)]
            )
    targets |= {alias.name: _alias_target(alias, targets) for alias in model.family.aliases(model.config)}
    targets[HEAD] = targets[model.head.name]._replace(role=Role.HEAD, parts=(HEAD,))
    return targets


def _alias_target(alias: Alias, targets: dict[str, Target]) -> Target:
    target = targets[alias.of]
    if alias.second_row:
        rest = targets[alias.second_row]._replace(runs=(RowRun(1, 1, 0),))
        return target._replace(shape=(2, target.shape[1]), parts=target.parts + rest.parts, rest=rest)
    return target._replace(role=Role.TRANSPOSED) if alias.transposed else target


def _runs(shard_spec: ShardSpec, modules: Sequence[str], groups: int) -> tuple[RowRun, ...]:
    """This rank's rows of a tensor in which `modules` take turns, `groups` times."""
    starts = dict(
        zip(shard_spec.rows, accumulate((local.size for local in shard_spec.rows.values()), initial=0), strict=False)
    )
    runs: list[RowRun] = []
    turn_start = 0
    for group, module in product(range(groups), modules):
        local = shard_spec.rows[module]
        turn = local.total // groups
        first, end = max(local.first, group * turn), min(local.end, (group + 1) * turn)
        if first < end:
            runs.append(RowRun(turn_start + first - group * turn, end - first, starts[module] + first - local.first))
        turn_start += turn
    in_place = all(run.source_row == run.target_row and run.target_row % FP8_BLOCK == 0 for run in runs)
    if in_place and sum(run.length for run in runs) == turn_start:
        return (RowRun(0, turn_start, 0),)  # half as many copies for fused experts
    return tuple(runs)


def _expert_targets(name: str, one: Target, experts: ShardRange) -> Iterator[tuple[str, Target]]:
    """From the target of one expert's matrix: each expert's, by its global id, and then the stack's."""
    rows = one.weight.shape[0] // experts.size
    local_parts: list[str] = []
    for expert in range(experts.total):
        numbered, *parts = (part.replace(".experts.", f".experts.{expert}.") for part in (name, *one.parts))
        matrices: tuple[Matrix, ...] = ()
        if experts.first <= expert < experts.end:
            matrices = (Matrix(None, (expert - experts.first) * rows),)
            local_parts += parts
        yield numbered, one._replace(parts=tuple(parts), matrices=matrices)

    def stack(count: int, first: int) -> Target:
        matrices = tuple(Matrix(first + place, place * rows) for place in range(experts.size))
        return one._replace(shape=(count, *one.shape), parts=tuple(local_parts), matrices=matrices)

    local = stack(experts.size, 0) if experts.size < experts.total else None
    yield name, stack(experts.total, experts.first)._replace(local=local)
