"""Compare several ranks with one process: the weights' change on uneven batches, and the bytes that a rank holds.

torchrun --nproc-per-node 3 -m benchmarks.ranks.share
"""

import torch
import torch.distributed as dist

import mezzo
from benchmarks.common.models import VOCABULARY, PlainGPT

STEPS, ACCUMULATE, TOKENS = 3, 2, 16


def train(precision, strategy, ranks, accumulate):
    """The change of all weights, and the bytes behind weights, gradients and optimiser state at the last step."""

    def count():
        tensors = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
        storages = [(t.to_local() if hasattr(t, "to_local") else t).untyped_storage() for t in tensors]
        held.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))

    def weights():
        return torch.cat([value.double().flatten() for value in rt.full_state_dict(model).values()])

    rt, held, data = mezzo.Runtime(precision, "cpu", strategy), [], torch.Generator().manual_seed(0)
    torch.manual_seed(0)
    model = PlainGPT()
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
    update, before = rt.updater(optimizer, accumulate=accumulate, clip_norm=1.0, before_step=count), weights()
    for _ in range(STEPS * accumulate):
        sizes = torch.randint(1, 6, (ranks,), generator=data).tolist()
        joined = torch.randint(VOCABULARY, (sum(sizes), TOKENS + 1), generator=data)
        own = joined.split(sizes)[rt.rank] if rt.world_size > 1 else joined
        with rt.autocast():
            loss = model(own[:, :-1].contiguous(), own[:, 1:].contiguous())
        update(loss, weight=len(own))
    return weights() - before, held[-1]


def main():
    dist.init_process_group("gloo")
    leads, ranks = dist.get_rank() == 0, dist.get_world_size()
    cases = [("fp32", "ddp", ACCUMULATE), ("fp32", "fsdp", ACCUMULATE)]
    for precision, strategy, accumulate in cases + [(lean, "fsdp", 1) for lean in ("bf16-true", "bf16-compact")]:
        change, held = train(precision, strategy, ranks, accumulate)
        dist.all_reduce(most := torch.tensor(held), dist.ReduceOp.MAX)
        if leads:
            reference, alone = train(precision, "single", ranks, accumulate)
            error = f"change differs by {(change - reference).norm() / reference.norm():.1e}" * (precision == "fp32")
            print(f"{ranks} ranks, {precision:13}{strategy:5} holds {most / alone * ranks:.3f}/N  {error}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
