import torch
from safetensors.torch import save_model

from mezzo import Runtime
from mezzo.engine.frozen.tensor import PackedWeight
from tests.checkpoint.packed_run import assert_same_weights, network


def fill_save_and_load(folder):
    def with_a_layer_that_trains(model):
        model.requires_grad_(False).kept.requires_grad_(True)
        return model

    def filled(source):
        with torch.device("meta"):
            model = with_a_layer_that_trains(network())
        return rt.prepare(model, weights=source)

    rt = Runtime("int4", "cpu", "ddp")
    expected = Runtime("int4", "cpu", "single").prepare(with_a_layer_that_trains(network()))
    model = filled(folder / "model.safetensors")
    assert isinstance(model.up.weight, PackedWeight)
    rt.save(folder / "saved", model=model)
    other = rt.prepare(with_a_layer_that_trains(network(seed=1)))
    rt.load(folder / "saved", model=other)
    for loaded in (model, other, filled(folder / "saved")):
        assert_same_weights(loaded, expected)


def test_every_rank_fills_saves_and_loads_the_same_codes(on_ranks, tmp_path):
    save_model(network(), tmp_path / "model.safetensors")
    on_ranks(2, fill_save_and_load, tmp_path)


def fill_shards_from_a_checkpoint(folder):
    rt = Runtime("fp32", "cpu", "fsdp")
    with torch.device("meta"):
        model = network()
    return rt.full_state_dict(rt.prepare(model, weights=folder))


def test_a_sharded_model_is_filled_from_a_packed_checkpoint(on_ranks, tmp_path):
    rt = Runtime("int4", "cpu")
    model = rt.prepare(network())
    rt.save(tmp_path, model=model)
    for weights in on_ranks(2, fill_shards_from_a_checkpoint, tmp_path):
        torch.testing.assert_close(weights, rt.full_state_dict(model), atol=0, rtol=0)
