"""The loss without logits on two ranks, against the plain one in one process."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from mezzo import MezzoError, Runtime, linear_cross_entropy
from tests.engine.test_linear_loss import Tied, plain, small_chunks, tokens
from tests.support import flat, relative_error


def change_after_a_step(rt, model, loss):
    start = rt.full_state_dict(model, torch.float32)
    optimizer = rt.prepare(torch.optim.SGD(model.parameters(), lr=50.0))
    with small_chunks():
        for seed in [rt.rank] if rt.world_size > 1 else [0, 1]:
            (loss(seed) * rt.world_size / 2).backward()
    optimizer.step()
    return flat(rt.full_state_dict(model, torch.float32).values()) - flat(start.values())


def own_head(strategy, precision, is_inside, is_tied, loss_of):
    def loss(seed):
        batch = tokens(seed)
        return model(batch, loss_of) if is_inside else Tied.loss(model, model(batch), batch, loss_of)

    rt = Runtime(precision, "cpu", strategy)
    model = rt.prepare(Tied(is_tied))
    return change_after_a_step(rt, model, loss)


@pytest.mark.parametrize(("is_inside", "is_tied"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-split"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_step_is_that_of_the_plain_loss(on_ranks, strategy, precision, is_inside, is_tied):
    exact = own_head("single", "fp32", is_inside, is_tied, plain)
    for change in on_ranks(2, own_head, strategy, precision, is_inside, is_tied, linear_cross_entropy):
        assert relative_error(change, exact) < 2**-6


def outside_with_no_gathered_head(strategy):
    model = Runtime("bf16-true", "cpu", strategy).prepare(Tied())
    with torch.no_grad():
        hidden = model(tokens())
        loss = Tied.loss(model, hidden, tokens(), linear_cross_entropy)
    if strategy == "fsdp":
        with pytest.raises(MezzoError, match="does not hold it gathered"):
            Tied.loss(model, hidden, tokens(), linear_cross_entropy)
    return loss.item()


def test_a_sharded_head_is_gathered_to_evaluate_but_not_to_train(on_ranks):
    assert on_ranks(2, outside_with_no_gathered_head, "fsdp") == [outside_with_no_gathered_head("single")] * 2


def hub_model(strategy, precision, logits, blocks=None):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=203, **sizes))
    rt = Runtime(precision, "cpu", "single" if strategy == "own ddp" else strategy)
    try:
        called = rt.prepare(model, logits=logits, blocks=blocks)
    except MezzoError as error:
        return str(error)
    if strategy == "own ddp":
        called = DistributedDataParallel(model, find_unused_parameters=True)
        with small_chunks():
            called(tokens(torch.distributed.get_rank()), labels=tokens(torch.distributed.get_rank())).loss.backward()
        return -50 * flat(model.get_parameter(name).grad for name in model.state_dict())
    return change_after_a_step(rt, model, lambda seed: called(tokens(seed), labels=tokens(seed)).loss)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "own ddp"])
def test_a_transformers_model_steps_as_with_logits(on_ranks, strategy):
    exact = hub_model("single", "fp32", True)
    for change in on_ranks(2, hub_model, strategy, "bf16-split", False):
        assert relative_error(change, exact) < 2**-6


def test_a_head_that_is_an_fsdp_block_is_refused(on_ranks):
    for message in on_ranks(2, hub_model, "fsdp", "bf16", False, "lm_head"):
        assert "lm_head, an FSDP block" in message
