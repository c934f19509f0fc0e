"""An adapter over packed weights on two ranks, against one process."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mezzo import Runtime
from tests.support import flat, relative_error


def step(strategy, is_wrapped):
    rt = Runtime("int4", "cpu", strategy)
    rank = torch.distributed.get_rank() if is_wrapped else rt.rank
    torch.manual_seed(rank)  # Rank 0's weights must reach the other.
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64).requires_grad_(False))
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
    run = DistributedDataParallel(model) if is_wrapped else model
    start = flat(model[0].parameters())
    batches = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0))
    run(batches[rank] if is_wrapped or rt.world_size > 1 else batches).square().mean().backward()
    optimizer.step()
    return model[2].weight.codes, model[2].weight.scales, flat(model[0].parameters()) - start


@pytest.mark.parametrize(("strategy", "is_wrapped"), [("ddp", False), ("single", True)])
def test_ranks_share_the_codes_and_take_the_step_of_one_process(on_ranks, strategy, is_wrapped):
    codes, scales, change = step("single", False)
    for own in on_ranks(2, step, strategy, is_wrapped):
        assert torch.equal(own[0], codes)
        assert torch.equal(own[1], scales)
        assert relative_error(own[2], change) < 2**-6


def train_lora(is_reentrant):
    import peft
    import transformers

    rt = Runtime("int4", "cpu")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    base.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapter = [weight for weight in model.parameters() if weight.requires_grad]
    model, optimizer = rt.prepare(model.train(), torch.optim.SGD(adapter, lr=0.01))
    start = flat(adapter)
    tokens = torch.randint(64, (2, 8), generator=torch.Generator().manual_seed(0)).chunk(rt.world_size)[rt.rank]
    for _ in range(2):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert base.model.layers[0].mlp.up_proj.base_layer.weight.bits == 4
    return flat(adapter) - start


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_lora_with_checkpointing_takes_the_steps_of_one_process(on_ranks, is_reentrant):
    pytest.importorskip("peft")
    first, second = on_ranks(2, train_lora, is_reentrant)
    assert torch.equal(first, second)
    assert relative_error(first, train_lora(is_reentrant)) < 2**-5
