import gc
import logging
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.parameter import is_lazy

from mezzo.checkpoint import full_state_dict
from mezzo.errors import UsageError
from tests.checkpoint.support import fingerprint, load, network, read_manifest, save, states, train, trained


def compiled(model):
    model[0] = torch.compile(model[0], backend="eager")
    return torch.compile(model, backend="eager")


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def renaming():
    """A model whose state_dict calls its first weight "kernel"."""

    def on_save(module, state, prefix, metadata):
        state[prefix + "kernel"] = state.pop(prefix + "weight")

    def on_load(module, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "kernel")

    model = network()
    model[0].register_state_dict_post_hook(on_save)
    model[0].register_load_state_dict_pre_hook(on_load)
    return model


class Vocabulary(nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, counts):
        self.counts = counts


@pytest.mark.parametrize(
    "make",
    [
        network,
        tied,
        renaming,
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        lambda: nn.Linear(3, 3, dtype=torch.complex128),
        lambda: Vocabulary({"a": (torch.rand(2), torch.rand(()).item())}),
        lambda: Vocabulary(torch.rand(int(torch.randint(1, 1000, ())))),
    ],
    ids=["plain", "tied", "hooks", "versioned", "parametrised", "complex", "extra state", "extra tensor"],
)
def test_a_module_is_restored_in_place(tmp_path, make):
    source, target = make(), make()
    addresses = [param.data_ptr() for param in target.parameters()]
    assert states(target) != states(source)
    save(tmp_path, model=source)
    load(tmp_path, model=target)
    assert states(target) == states(source)
    assert [param.data_ptr() for param in target.parameters()] == addresses


@pytest.mark.parametrize("compiled_side", ["saved", "loaded"])
def test_compiling_changes_no_key(tmp_path, compiled_side):
    pairs = {"saved": trained(), "loaded": trained(lr=0.5)}
    keys = list(network().state_dict())
    model = compiled(pairs[compiled_side][0])
    assert "_orig_mod.0._orig_mod.weight" in model.state_dict()
    pairs[compiled_side] = model, torch.optim.AdamW(model.named_parameters())

    save(tmp_path, model=pairs["saved"][0], optimizer=pairs["saved"][1])
    load(tmp_path, model=pairs["loaded"][0], optimizer=pairs["loaded"][1])
    assert "_orig_mod" not in str(read_manifest(tmp_path))
    saved, loaded = (full_state_dict(model) for model, _ in pairs.values())
    assert list(saved) == keys
    assert fingerprint(loaded) == fingerprint(saved)


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 2))


def test_a_lazy_module_and_its_optimiser_take_their_shapes_from_the_checkpoint(tmp_path):
    source, source_optimizer = trained()
    target = lazy()
    optimizer = torch.optim.AdamW(target.parameters())
    save(tmp_path, model=source, optimizer=source_optimizer)
    load(tmp_path, optimizer=optimizer, model=target)
    train(source, source_optimizer)
    train(target, optimizer)
    assert states(target, optimizer) == states(source, source_optimizer)


def test_a_lazy_module_can_be_saved_before_it_has_run(tmp_path):
    source, target = lazy(), lazy()
    save(tmp_path, model=source, optimizer=torch.optim.AdamW(source.parameters()))
    load(tmp_path, model=target, optimizer=torch.optim.AdamW(target.parameters()))
    assert is_lazy(target[0].weight)
    assert torch.equal(target[2].weight, source[2].weight)
    with pytest.raises(UsageError, match=r"'0\.weight' is uninitialised"):
        load(tmp_path, model=network())


def test_a_failed_load_leaves_a_lazy_module_lazy(tmp_path):
    save(tmp_path, model=network(), generator=torch.Generator())
    target = lazy()

    class Refusing(torch.Generator):
        def set_state(self, state):
            raise ValueError("no")

    with pytest.raises(UsageError, match="'generator'"):
        load(tmp_path, model=target, generator=Refusing())
    assert target(torch.randn(2, 7)).shape == (2, 2)


def test_a_buffer_that_resizes_itself_on_loading_may_differ_in_shape(tmp_path):
    def queue(length):
        module = nn.Module()
        module.register_buffer("items", torch.rand(length))
        module.register_load_state_dict_pre_hook(
            lambda module, state, *rest: setattr(module, "items", torch.empty_like(state["items"]))
        )
        return module

    source, target = queue(5), queue(0)
    save(tmp_path, model=source)
    load(tmp_path, model=target)
    assert states(target) == states(source)


def test_two_values_are_not_loaded_into_one_tied_weight(tmp_path):
    untied = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    plain = tied()
    plain.load_state_dict(untied.state_dict())
    assert not torch.equal(plain[0].weight, untied[0].weight)  # PyTorch keeps the last, silently.

    save(tmp_path, model=untied)
    with pytest.raises(UsageError, match=r"'0\.weight' and '1\.weight' are tied"):
        load(tmp_path, model=tied())
    untied.load_state_dict(plain.state_dict())
    save(tmp_path, model=untied)
    load(tmp_path, model=tied())


def test_a_meta_module_is_refused(tmp_path):
    save(tmp_path, model=network())
    with pytest.raises(UsageError, match=r"'0\.weight' is on the meta device"):
        load(tmp_path, model=network().to("meta"))


@pytest.mark.parametrize("side", ["save", "load"])
def test_trainable_only_leaves_frozen_parameters_alone(tmp_path, side):
    source, target = renaming(), renaming()
    source(torch.randn(4, 3))
    for model in (source, target):
        model[0].requires_grad_(False)
    frozen = states(target[0])
    options = {side: {"trainable_only": True}}
    save(tmp_path, model=source, options=options.get("save"))
    load(tmp_path, model=target, options=options.get("load"))
    assert states(target[0]) == frozen
    assert states(target[1:]) == states(source[1:])
    assert ("model/values/0.kernel" in read_manifest(tmp_path)["tensors"]) == (side == "load")


def test_lora_adapters_are_saved_without_their_base(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted():
        return peft.get_peft_model(network(), peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"]))

    source, target = adapted(), adapted()
    save(tmp_path, model=source, options={"trainable_only": True})
    load(tmp_path, model=target)
    assert fingerprint(full_state_dict(target, trainable_only=True)) == fingerprint(
        full_state_dict(source, trainable_only=True)
    )
    assert not [name for name in read_manifest(tmp_path)["tensors"] if "base_layer" in name]


def test_another_precision_loads_with_one_line(tmp_path, caplog):
    source = network()
    target = network().bfloat16()
    save(tmp_path, model=source, precision="fp16")
    with caplog.at_level(logging.WARNING, "mezzo"):
        load(tmp_path, model=network(), precision="fp16")
        assert not caplog.messages
        load(tmp_path, model=target, precision="bf16")
    assert caplog.messages == [f"{tmp_path} was saved under fp16, and is loaded under bf16."]
    assert states(target) == states(source.bfloat16())


def test_a_value_that_would_overflow_is_refused_by_key(tmp_path):
    source = network()
    plain = network().half()
    target = network().half()
    source[2].bias.data[0] = -1e5
    source[1].running_var[0] = torch.inf  # Not an overflow: it was infinite already.
    plain.load_state_dict(source.state_dict())
    assert plain[2].bias[0].isinf()

    before = states(target)
    save(tmp_path, model=source)
    with pytest.raises(UsageError, match=r"'2\.bias' reaches 100000, above the maximum of float16"):
        load(tmp_path, model=target)
    assert states(target) == before
    with pytest.raises(UsageError, match=r"'2\.bias' reaches 100000"):
        full_state_dict(source, torch.float16)


def test_exported_weights_are_detached_copies_that_load_anywhere(tmp_path):
    model = network()
    model[0].weight.data = torch.randn(3, 4).T
    before = states(model)
    weights = full_state_dict(model)
    save_file(weights, tmp_path / "model.safetensors")
    other = network()
    other.load_state_dict(weights)
    assert states(other) == before
    for tensor in weights.values():
        assert not tensor.requires_grad
        tensor.add_(1)
    assert states(model) == before


def test_export_casts_parameters_and_never_buffers():
    model = renaming()
    model[1].running_var.fill_(1e6)
    weights = full_state_dict(model, torch.float16)
    assert {key: tensor.dtype for key, tensor in weights.items() if tensor.dtype != torch.float16} == {
        "1.running_mean": torch.float32,
        "1.running_var": torch.float32,
        "1.num_batches_tracked": torch.int64,
    }


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_export_keeps_ties(dtype):
    weights = full_state_dict(tied(), dtype)
    assert weights["0.weight"] is weights["1.weight"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (network(), torch.int8), "floating torch.dtype"),
        (lambda: (network(), "bf16"), "floating torch.dtype"),
        (lambda: (network().state_dict(),), "takes a torch.nn.Module"),
        (lambda: (lazy(),), "'0.weight' has no values"),
    ],
)
def test_export_refuses_wrong_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        full_state_dict(*arguments())


def test_copies_are_freed_without_waiting_for_the_garbage_collector():
    model = network()
    gc.disable()
    try:
        weight = weakref.ref(full_state_dict(model)["0.weight"])
        assert weight() is None
    finally:
        gc.enable()
