"""Preparing models and optimisers under a strategy: on one rank, replicated on all, or sharded over them."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo._torch import tagging
from mezzo._torch.modules import never_flatten, replacing_values
from mezzo.distributed import materialising, replicas, syncs, users_ddp
from mezzo.distributed.joining import Strategy
from mezzo.distributed.layout import Blocks, Layout, lay_out
from mezzo.distributed.materialising import Source
from mezzo.distributed.steps import RankSteps
from mezzo.distributed.world import World
from mezzo.engine import step
from mezzo.engine.core import Engine
from mezzo.engine.filling import Unread
from mezzo.engine.layers import record_in
from mezzo.engine.optim import lean, storage
from mezzo.engine.preparing import prepare_model, prepare_parts
from mezzo.engine.shards import is_spread, rows_of, shard_of
from mezzo.errors import UsageError
from mezzo.policy import Policy


class Placement:
    """An engine, and how its models lie over the ranks."""

    def __init__(self, policy: Policy, device: torch.device, strategy: Strategy, world: World) -> None:
        if policy.frozen and strategy is Strategy.FSDP:
            raise UsageError(
                f"strategy='fsdp' cannot shard weights that are packed in {policy.frozen}. Use strategy='ddp', which "
                "holds the packed model on each rank, or shard it under a preset such as bf16-true."
            )
        self.engine = Engine(policy, device)
        self.strategy = strategy
        self.world = world
        self.steps = None if strategy is Strategy.SINGLE else RankSteps(self.engine, world, strategy is Strategy.FSDP)
        self.engine.peers = self.steps
        users_ddp.install()

    def check(self, optimizer: Optimizer) -> None:
        lean.check(optimizer, self.engine.policy)
        if self.steps is not None:
            self.steps.check(optimizer)

    @tagging.as_stored
    def place_models(
        self, models: Sequence[nn.Module], offload: bool, blocks: Blocks | None, weights: Source | None
    ) -> None:
        unwrapped = dict.fromkeys(map(users_ddp.unwrapped, models))
        fresh = [model for model in unwrapped if not self._is_sharded(model, weights)]
        for model in fresh:
            users_ddp.check(model, self.engine, is_sharding=self.strategy is Strategy.FSDP)
        layouts = self._lay_out(fresh, blocks)
        for model in fresh:
            filled = self._prepare(model, layouts.get(model), weights, offload)
            self._spread(model, layouts.get(model), filled, offload)
        for model in models:
            self.engine.models.add(model)
        self.engine.statistics.remember(only_norms=True)

    @tagging.as_stored
    def place_parts(self, parts: nn.Module, in_fp32: Collection[str], offload: bool, blocks: Blocks | None) -> None:
        """The models of a pipeline, which are the children of `parts`."""
        if any(self._is_sharded(part, None) for part in parts.children()):
            raise UsageError("A model of this pipeline is sharded already. Prepare each of the others on its own too.")
        layouts = self._lay_out(list(parts.children()), blocks)
        for model in prepare_parts(parts, in_fp32, self.engine, offload or bool(layouts)):
            self._spread(model, layouts.get(model), (), offload)
            self.engine.models.add(model)

    @tagging.as_stored
    def place_optimizer(self, optimizer: Optimizer) -> None:
        storage.move_optimizer(optimizer, self.engine.policy, self.engine.device)
        step.adopt(optimizer, self.engine, fuse=True)

    def _prepare(self, model: nn.Module, layout: Layout | None, weights: Source | None, offload: bool) -> set[Tensor]:
        """Return what had no values, or what the file has. Of a sharded tensor, that is this rank's rows alone."""
        shapes, groups = ({}, {}) if layout is None else (layout.shapes, layout.groups)
        rows = {p: rows_of(shape, self.world.rank, self.world.size) for p, shape in shapes.items()}
        unread: Unread = {}
        made: set[Tensor] = set()
        if weights or layout is not None:
            with replacing_values(model):
                with self.world.together():
                    unread = materialising.match(model, weights, rows) if weights else {}
                made = materialising.initialise(model, list(groups.values()), rows, self.world, unread)
        with self.world.together(), users_ddp.converting(model):
            # Until it is cut, a model waits on the CPU, since it may not fit the device.
            prepare_model(model, self.engine, offload or layout is not None, unread)
        return made.union(unread)

    def _is_sharded(self, model: nn.Module, weights: object) -> bool:
        """Whether that was done by an earlier call with the same policy. Sharding cannot be redone or undone."""
        record = record_in(model)
        earlier = record.scope.engine if record and record.is_sharded and not weights else None
        if earlier and (earlier.policy, earlier.device) == (self.engine.policy, self.engine.device):
            return True
        for name, parameter in model.named_parameters():
            if shard_of(parameter) or (is_spread(parameter) and self.strategy is not Strategy.SINGLE):
                raise UsageError(
                    f"{name} is sharded already. Prepare a model once, whole, and in one call with any that shares its "
                    "weights. For another precision, build it anew and load rt.full_state_dict(model) into it."
                )
        return False

    def _lay_out(self, models: Sequence[nn.Module], blocks: Blocks | None) -> dict[nn.Module, Layout]:
        if self.strategy is not Strategy.SINGLE:
            replicas.check_alike(models, self.engine.policy, self.world)
        if self.strategy is not Strategy.FSDP:
            return {}
        for model in models:
            # It would fail on a shard, and part a gathered weight from the memory that FSDP fills.
            never_flatten(model)
        users = Counter(parameter for model in models for parameter in model.parameters())
        shared = {parameter for parameter, count in users.items() if count > 1}
        return {model: lay_out(model, blocks, shared) for model in models}

    def _spread(self, model: nn.Module, layout: Layout | None, filled: Collection[Tensor], offload: bool) -> None:
        tensors = itertools.chain(model.parameters(), model.buffers())
        replicas.copy_from_rank_0((tensor for tensor in tensors if tensor not in filled), self.world)
        replicas.mark(model.parameters(), shared=self.steps is not None)
        if layout is not None:
            from mezzo.distributed import fsdp  # Half a second to import.

            fsdp.shard(model, layout, filled, self.engine.policy, self.engine.device, self.world, offload)
            record_in(model).is_sharded = True  # type: ignore[union-attr]
        syncs.assign(list(model.parameters()), None if self.steps is None else self.world, self.engine.policy.reduce)
        users_ddp.take_over(model)
