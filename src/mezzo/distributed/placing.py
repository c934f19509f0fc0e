"""Preparing models and optimisers under a strategy: on one rank, replicated on all, or sharded over them."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo.distributed import materialising, optimizers, replicas
from mezzo.distributed.joining import Strategy
from mezzo.distributed.layout import Blocks, Layout, lay_out
from mezzo.distributed.world import World
from mezzo.engine.optim import lean, storage
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.engine.preparing import inner_model, prepare_model, prepare_pipeline
from mezzo.errors import UsageError
from mezzo.integrations.diffusers import PipelineModels
from mezzo.policy import Policy
from mezzo.shards import is_spread, rows_of, shard_of

_SHARDED_UNDER = "_mezzo_sharded_under"


@dataclasses.dataclass(frozen=True)
class Placement:
    policy: Policy
    device: torch.device
    strategy: Strategy
    world: World

    def check(self, optimizer: Optimizer) -> None:
        lean.check(optimizer, self.policy)
        if self.strategy is Strategy.FSDP and not optimizers.is_adopted(optimizer):
            optimizers.check_shardable(optimizer)

    def place_models(
        self, models: Sequence[nn.Module], offload: bool, blocks: Blocks | None, weights: str | os.PathLike[str] | None
    ) -> None:
        fresh = [model for model in dict.fromkeys(map(inner_model, models)) if not self._is_sharded(model, weights)]
        layouts = self._lay_out(fresh, blocks)
        for model in fresh:
            layout = layouts.get(model, Layout({}, {}))
            filled = self._fill(model, layout, weights) if weights or model in layouts else set()
            with self.world.together():
                # Until it is cut, a model waits on the CPU, since it may not fit the device.
                prepare_model(model, self.policy, self.device, offload or model in layouts)
            self._spread(model, layouts.get(model), filled, offload)

    def place_pipeline(self, pipeline: object, offload: bool, blocks: Blocks | None) -> list[nn.Module]:
        parts = list(PipelineModels(pipeline).children())
        if any(self._is_sharded(part, None) for part in parts):
            raise UsageError("A model of this pipeline is sharded already. Prepare each of the others on its own too.")
        layouts = self._lay_out(parts, blocks)
        models = prepare_pipeline(pipeline, self.policy, self.device, offload or bool(layouts))
        for model in models:
            self._spread(model, layouts.get(model), (), offload)
        return models

    def place_optimizer(self, optimizer: Optimizer, models: Iterable[nn.Module]) -> None:
        if self.strategy is Strategy.SINGLE:
            storage.prepare_optimizer(optimizer, self.policy, self.device)
            return
        optimizers.adopt(optimizer, self.policy, self.world, models)
        with optimizers.localised(optimizer):
            storage.prepare_optimizer(optimizer, self.policy, self.device)
        replicas.share_new(parameters_of(optimizer), self.world)

    def _fill(self, model: nn.Module, layout: Layout, weights: str | os.PathLike[str] | None) -> set[Tensor]:
        """Give values to what has none, or what the file has. Of a sharded tensor, that is this rank's rows alone."""
        rows = {p: rows_of(shape, self.world.rank, self.world.size) for p, shape in layout.shapes.items()}
        with materialising.replacing_values(model):
            with self.world.together():
                read = materialising.read_weights(model, weights, rows) if weights else set()
            return read | materialising.initialise(model, list(layout.units.values()), rows, self.world)

    def _is_sharded(self, model: nn.Module, weights: object) -> bool:
        """Whether that was done by an earlier call with the same policy. Sharding cannot be redone or undone."""
        if vars(model).get(_SHARDED_UNDER) == (self.policy, self.device) and not weights:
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
            replicas.check_alike(models, self.policy, self.world)
        if self.strategy is not Strategy.FSDP:
            return {}
        users = Counter(parameter for model in models for parameter in model.parameters())
        shared = {parameter for parameter, count in users.items() if count > 1}
        return {model: lay_out(model, blocks, shared) for model in models}

    def _spread(self, model: nn.Module, layout: Layout | None, filled: Collection[Tensor], offload: bool) -> None:
        tensors = itertools.chain(model.parameters(), model.buffers())
        replicas.copy_from_rank_0((tensor for tensor in tensors if tensor not in filled), self.world)
        replicas.mark(model.parameters(), shared=self.strategy is not Strategy.SINGLE)
        if self.strategy is not Strategy.SINGLE:
            optimizers.refuse_unprepared_steps()
        if layout is not None:
            from mezzo.distributed import fsdp  # Half a second to import.

            fsdp.shard(model, layout, filled, self.policy, self.device, self.world, offload)
            vars(model)[_SHARDED_UNDER] = self.policy, self.device
