import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mezzo import MezzoError, Runtime, predict_memory
from mezzo.distributed.layout import lay_out
from mezzo.engine.shards import held, rows_of
from mezzo.recipes.gpt.model import GPT
from mezzo.recipes.gpt.objective import next_token_loss
from tests.distributed.support import Block, Job, Network, adamw, assert_identical, change_error, sgd, train
from tests.support import Call, relative_error, tiny_policy


@given(st.integers(1, 40), st.integers(1, 9))
def test_rows_are_cut_as_torch_chunk_does(length, ranks):
    shards = [list(range(length))[rows_of([length], rank, ranks)] for rank in range(ranks)]
    assert [shard for shard in shards if shard] == [chunk.tolist() for chunk in torch.arange(length).chunk(ranks)]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (None, ["blocks.0", "blocks.1"]),
        ([Block], ["blocks.0", "blocks.1"]),
        (["Block", "frozen"], ["frozen", "blocks.0", "blocks.1"]),
        (["blocks.*.up"], ["blocks.0.up", "blocks.1.up"]),
        ([], []),
    ],
)
def test_blocks_are_found_or_named(blocks, expected):
    model = Network()
    layout = lay_out(model, blocks)
    assert list(layout.groups) == [*map(model.get_submodule, expected), model]
    assert set(model.parameters()) - layout.shapes.keys() == {model.temperature}


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(MezzoError, match="Did you mean 'Block'"):
        lay_out(Network(), ["Blok"])


def gpt():
    return GPT(vocabulary=65, context=16, layers=3, heads=2, width=64, dropout=0)


def gpt_loss(model, size):
    return next_token_loss(model, torch.randint(65, (size, 17)))[0]


def bytes_held(strategy, precision, accumulate):
    """All the memory behind weights, gradients and optimiser state, while they all exist."""

    def count():
        tensors = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
        totals.append(sum({(s := held(t).untyped_storage()).data_ptr(): s.nbytes() for t in tensors}.values()))

    rt, model, totals = Runtime(precision, "cpu", strategy), gpt(), []
    model, optimizer = rt.prepare(model, adamw(model.parameters()))
    update = rt.updater(optimizer, accumulate=accumulate, before_step=count)
    for _ in range(2 * accumulate):
        update(gpt_loss(model, 2))
    return totals[-1]


@pytest.mark.parametrize(("precision", "accumulate"), [("bf16", 1), ("bf16-true", 1), ("bf16-compact", 2)])
@pytest.mark.parametrize("size", [2, 3])
def test_a_rank_holds_its_share_as_predicted(on_ranks, size, precision, accumulate):
    most = max(on_ranks(size, bytes_held, "fsdp", precision, accumulate))
    assert most <= 1.15 / size * bytes_held("single", precision, accumulate)
    row = predict_memory(
        gpt, gpt_loss, device="cpu", precision=precision, accumulate=accumulate, strategy="fsdp", ranks=size
    )[precision]
    assert row.weights + row.gradients + row.optimizer_state == pytest.approx(most, rel=0.03)


def outputs(strategy, precision, offload=False):
    rt, model = Runtime(tiny_policy(precision, "blocks.1.up"), "cpu", strategy), Network()
    keys = list(model.state_dict())
    assert rt.prepare(model, offload=offload) is rt.prepare(model) is model.to(rt.device)
    assert isinstance(model, Network)
    assert list(model.state_dict()) == keys
    assert model.head.weight is model.tokens.weight
    tokens = torch.arange(9)
    with torch.no_grad(), rt.on_device(model), rt.autocast():
        return model(tokens), model.features(tokens), model.blocks[1](model.tokens(tokens))


@pytest.mark.parametrize(
    ("precision", "offload"),
    [("bf16", False), ("fp16", False), ("fp8", False), ("fp8-rowwise", False), ("fp16-true", True)],
)
def test_a_sharded_model_its_methods_and_its_layers_give_the_same_bits(on_ranks, precision, offload):
    alone = outputs("single", precision)
    assert_identical(alone, *on_ranks(3, outputs, "fsdp", precision, offload))


def returning_a_weight():
    rt = Runtime("fp32", "cpu", "fsdp")
    model = Call(lambda self: self.table[:3], table=nn.Parameter(torch.arange(8.0)))
    with torch.no_grad():
        return rt.prepare(model)().tolist()


def test_an_output_outlives_the_gathered_weights(on_ranks):
    assert on_ranks(2, returning_a_weight) == [[0, 1, 2]] * 2


class Peak(TorchDispatchMode):
    """The most memory that tensors made in this block ever held."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            reference = torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())
            self.storages[reference] = result.untyped_storage().nbytes()
            if sum(self.storages.values()) > self.most:  # Only then does it matter which of them have been freed.
                self.storages = {ref: size for ref, size in self.storages.items() if not ref.expired()}
                self.most = max(self.most, sum(self.storages.values()))
        return result


def deep():
    model = Network()
    model.blocks.extend(Block() for _ in range(30))
    return model


def from_meta(strategy, precision, weights):
    rt = Runtime(precision, "cpu", strategy)
    torch.manual_seed(rt.rank)
    with torch.device("meta"):
        model = deep()
    gc.collect()
    with Peak() as peak:
        model, optimizer = rt.prepare(model, sgd(model.parameters()), weights=weights)
    before = rt.full_state_dict(model)
    assert rt.updater(optimizer)(model(torch.arange(4)).square().mean()).stepped
    assert not torch.equal(rt.full_state_dict(model)["blocks.7.up.weight"], before["blocks.7.up.weight"])
    return before, peak.most / sum(4 * p.numel() for p in model.parameters())


def test_a_meta_model_is_initialised_by_its_own_code_a_block_at_a_time(on_ranks):
    results = on_ranks(3, from_meta, "fsdp", "fp32", None)
    assert_identical(*(weights for weights, _ in results))
    assert max(share for _, share in results) < 0.5
    weights = results[0][0]
    assert (weights["temperature"].item(), weights["blocks.9.norm.weight"].tolist()) == (0.25, [1] * 16)
    rows = torch.cat([weights[f"blocks.{number}.up.weight"] for number in range(32)])
    assert len(rows.unique(dim=0)) == len(rows)
    assert rows.std() == pytest.approx(0.25 / 3**0.5, rel=0.03)


@pytest.mark.parametrize("strategy", ["fsdp", "ddp", "single"])
def test_a_meta_model_takes_its_weights_from_safetensors(on_ranks, tmp_path, strategy):
    source = deep()
    save_model(source, tmp_path / "Model.SAFETENSORS")
    (tmp_path / "config.json").write_text("{}")
    for weights, _ in on_ranks(3, from_meta, strategy, "bf16-split", tmp_path):
        frozen = {key: value.bfloat16() for key, value in source.state_dict().items() if key.startswith("frozen")}
        assert_identical(weights, source.state_dict() | frozen)


def loading_whole_tensors():
    job, state = Job("fsdp", "bf16-split"), Job("single", "bf16-split", seed=9).weights()
    job.feed([(2, 2)])
    job.model.load_state_dict(state)
    assert_identical(job.weights(), state)
    assert {*job.optimizer.param_groups[0]["params"]} == {*job.model.parameters()}


def test_load_state_dict_takes_whole_tensors(on_ranks):
    on_ranks(2, loading_whole_tensors)


def refusals(folder):
    def refused(message, function, *args, **kwargs):
        with pytest.raises(MezzoError, match=message):
            function(*args, **kwargs)

    rt, job = Runtime("bf16", "cpu", "fsdp"), Job("fsdp")
    refused("Use strategy='ddp'", Job, "fsdp", stepper=torch.optim.Adafactor)
    refused("before the other ranks", Job, "ddp", release_gradients=True)
    refused("Use strategy='ddp'", job.update.grad, job.loss(0, (1, 1))[0], job.model.offset)
    refused("cannot be moved or cast", job.model.half)
    refused("sharded already", rt.prepare, job.model)
    refused("may call its closure more often", torch.optim.LBFGS(Job("ddp").model.parameters()).step, lambda: 0)
    refused(r"but rank 1 weight, torch.float32 of shape \[3, 2\]", rt.prepare, nn.Linear(2, 2 + dist.get_rank()))
    refused("but rank 1 the precision fp16", Runtime(["bf16", "fp16"][rt.rank], "cpu").prepare, nn.Linear(2, 2))
    refused("Run the model once", rt.prepare, nn.LazyLinear(2))
    refused("Prepare its members", rt.prepare, nn.ModuleList([nn.Linear(2, 2)]))
    refused("blocks= takes", rt.prepare, nn.Linear(2, 2), blocks=3)
    empty = functools.partial(nn.Linear, device="meta")
    refused("scale is on the meta device", rt.prepare, Call(None, scale=nn.Parameter(torch.ones(2, device="meta"))))
    refused("lacks 'bias'", rt.prepare, empty(2, 2), weights=folder / "linear.safetensors")
    refused("is of shape", rt.prepare, empty(2, 3, bias=False), weights=folder / "linear.safetensors")
    refused("as safetensors", rt.prepare, empty(2, 2), weights=folder / ("linear.safetensors", "absent")[rt.rank] / "x")
    assert job.feed([(1, 1)])[0].stepped


def test_what_cannot_work_is_refused_on_every_rank_with_the_reason(on_ranks, tmp_path):
    save_model(nn.Linear(2, 2, bias=False), tmp_path / "linear.safetensors")
    on_ranks(2, refusals, tmp_path)


def with_a_shorter_loader_on_rank_1(strategy):
    job = Job(strategy, stepper=sgd, accumulate=2)
    for number, sizes in enumerate([(3, 4), (5, 0), (2, 0)]):
        if job.rt.rank == 0 or sizes[1]:
            job.update(*job.loss(number, sizes))
        elif number == 1:
            assert job.update.flush().stepped
    assert job.update.flush().stepped
    assert not job.update.flush().stepped
    return job.weights()


def test_under_ddp_a_rank_that_has_run_out_joins_in_by_flushing(on_ranks):
    alone = with_a_shorter_loader_on_rank_1("single")
    torch.testing.assert_close(on_ranks(2, with_a_shorter_loader_on_rank_1, "ddp"), [alone] * 2)


def a_transformers_model(strategy):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))
    model.gradient_checkpointing_enable()
    rt, tokens, before = Runtime("bf16", "cpu", strategy), torch.randint(50, (4, 8)), copy.deepcopy(model.state_dict())
    model, optimizer = rt.prepare(model, sgd(model.parameters()))
    written = model.eval().generate(tokens[:1], max_new_tokens=4, min_new_tokens=4, do_sample=False)
    own = tokens.chunk(rt.world_size)[rt.rank]
    rt.updater(optimizer)(model.train()(own, labels=own).loss)
    return written, torch.cat([(value - before[key]).flatten() for key, value in rt.full_state_dict(model).items()])


def test_a_transformers_model_trains_and_generates(on_ranks):
    alone, (sharded, _) = a_transformers_model("single"), on_ranks(2, a_transformers_model, "fsdp")
    assert torch.equal(sharded[0], alone[0])
    assert relative_error(sharded[1], alone[1]) < 0.01


class OwnSgd(torch.optim.Optimizer):
    def __init__(self, parameters, scale_of):
        super().__init__(parameters, {"lr": 0.1})
        self.scale_of = scale_of

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.sub_(0.1 * parameter.grad / self.scale_of(parameter.grad))


SCALES = {
    "each element": lambda grad: grad.abs() + 1,
    "norm": lambda grad: grad.norm() + 1,
    "mean": lambda grad: grad.square().mean().item() + 1,
    "columns": lambda grad: grad.abs().amax(0) + 1,
}


def own_optimizer(strategy, precision, scale):
    try:
        return train(strategy, [(4, 4)] * 2, precision=precision, stepper=lambda p: OwnSgd(p, SCALES[scale]))
    except MezzoError as error:
        return str(error)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("precision", ["fp32", "bf16-split"])
def test_an_optimizer_of_the_users_is_right_on_shards_or_is_refused(on_ranks, precision, scale):
    for run in on_ranks(2, own_optimizer, "fsdp", precision, scale):
        if scale == "each element":
            assert change_error(run, own_optimizer("single", precision, scale)) < 2**-5
        else:
            assert "OwnSgd's step mixes the rows" in run
