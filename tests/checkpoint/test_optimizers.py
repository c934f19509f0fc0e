import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from mezzo.errors import UsageError
from tests.checkpoint.support import fingerprint, load, network, read_manifest, save, states, train, trained

OPTIMIZERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
} | {
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9),
    "LBFGS": functools.partial(torch.optim.LBFGS, max_iter=2, lr=0.1),
    "fused": functools.partial(torch.optim.AdamW, fused=True, amsgrad=True),
    "tensor lr": lambda params: torch.optim.Adam(params, lr=torch.tensor(0.01)),
}


def matrices():
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), nn.Linear(4, 2, bias=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_optimiser_resumes_bit_for_bit(tmp_path, make, dtype):
    source, target = matrices().to(dtype), matrices().to(dtype)
    source_optimizer, optimizer = make(source.parameters()), make(target.parameters())
    train(source, source_optimizer)
    save(tmp_path, model=source, optimizer=source_optimizer)
    load(tmp_path, model=target, optimizer=optimizer)
    train(source, source_optimizer)
    train(target, optimizer)
    assert states(target, optimizer) == states(source, source_optimizer)


@pytest.mark.parametrize(
    "make", [torch.optim.SparseAdam, functools.partial(torch.optim.SGD, momentum=0.9)], ids=["adam", "sgd"]
)
def test_sparse_gradients_resume_bit_for_bit(tmp_path, make):
    def step(table, optimizer):
        optimizer.zero_grad()
        table(torch.tensor([1, 3, 1])).square().sum().backward()
        optimizer.step()

    tables = [nn.Embedding(5, 2, sparse=True) for _ in range(2)]
    source, target = [(table, make(table.parameters())) for table in tables]
    step(*source)
    save(tmp_path, model=source[0], optimizer=source[1])
    load(tmp_path, model=target[0], optimizer=target[1])
    step(*source)
    step(*target)
    assert states(*target) == states(*source)


SCHEDULERS = {
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 4]),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [2]
    ),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_schedulers_and_generators_resume(tmp_path, make):
    def build():
        model = network()
        optimizer = torch.optim.AdamW(model.parameters())
        return {
            "scheduler": make(optimizer),
            "optimizer": optimizer,
            "model": model,
            "draws": torch.Generator(),
        }

    def run(scheduler, optimizer, model, draws):
        for _ in range(3):
            model(torch.randn(4, 3, generator=draws)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return states(model, optimizer, scheduler)

    source, target = build(), build()
    run(**source)
    save(tmp_path, **source)
    load(tmp_path, **target)
    assert run(**target) == run(**source)


def test_state_keeps_its_dtypes(tmp_path):
    model = matrices().bfloat16()
    source, plain, target = (torch.optim.SGD(model.parameters()) for _ in range(3))
    weight = model[0].weight
    source.state[weight] = {"master": torch.randn(4, 3), "codes": torch.tensor([257], dtype=torch.int16)}
    plain.load_state_dict(source.state_dict())
    assert plain.state[weight]["master"].dtype == torch.bfloat16
    assert plain.state[weight]["codes"].item() == 256

    source.state[weight]["format"] = "int16"
    source.state["seed"] = 7
    seen = []
    target.register_load_state_dict_post_hook(lambda loaded: seen.append(loaded.state[weight]["master"].dtype))
    save(tmp_path, optimizer=source)
    load(tmp_path, optimizer=target)
    assert fingerprint(target.state[weight]) == fingerprint(source.state[weight])
    assert target.state["seed"] == 7
    assert seen == [torch.float32]


def test_moments_follow_a_parameter_into_another_dtype(tmp_path):
    model, optimizer = trained()
    save(tmp_path, model=model, optimizer=optimizer)
    target = network().half()
    narrow = torch.optim.AdamW(target.parameters())
    load(tmp_path, model=target, optimizer=narrow)
    state = narrow.state[target[0].weight]
    assert fingerprint(state["exp_avg"]) == fingerprint(optimizer.state[model[0].weight]["exp_avg"].half())
    assert state["step"].dtype == torch.float32

    optimizer.state[model[2].bias]["exp_avg_sq"].fill_(1e6)
    save(tmp_path, model=model, optimizer=optimizer)
    with pytest.raises(UsageError, match=r"'2\.bias/exp_avg_sq' reaches 1e\+06"):
        load(tmp_path, model=target, optimizer=narrow)


def test_state_finds_its_parameter_by_name(tmp_path):
    model, source = trained()
    plain, target = (torch.optim.AdamW(list(model.parameters())[::-1]) for _ in range(2))
    plain.load_state_dict(source.state_dict())
    assert plain.state[model[0].weight]["exp_avg"].shape != model[0].weight.shape

    save(tmp_path, model=model, optimizer=source)
    assert "optimizer/groups/0/params/0.weight/state/exp_avg" in read_manifest(tmp_path)["tensors"]
    load(tmp_path, optimizer=target, models=[network(), model])
    for param in model.parameters():
        assert fingerprint(target.state[param]) == fingerprint(source.state[param])


def test_lbfgs_refuses_another_order(tmp_path):
    model = network()
    save(tmp_path, optimizer=torch.optim.LBFGS(model.parameters()), models=[model])
    with pytest.raises(UsageError, match="in the order that was saved"):
        load(tmp_path, optimizer=torch.optim.LBFGS(list(model.parameters())[::-1]), models=[model])


@pytest.mark.parametrize("named", [True, False])
def test_parameters_with_the_same_name_or_none_are_told_apart(tmp_path, named):
    models = [network(), network()]
    loose = nn.Parameter(torch.ones(()))
    params = [*models[0].parameters(), loose, *models[1].parameters()]
    source, target = torch.optim.Adam(params), torch.optim.Adam(params)
    for param in params:
        param.grad = torch.randn_like(param)
    source.step()
    save(tmp_path, optimizer=source, models=models)
    load(tmp_path, optimizer=target, models=models if named else [])
    assert states(target) == states(source)


def test_the_live_optimiser_keeps_its_kernel_flags(tmp_path):
    model, source = trained(lr=0.25, foreach=True)
    plain, target = (torch.optim.AdamW(model.parameters(), fused=True) for _ in range(2))
    plain.load_state_dict(source.state_dict())
    assert not plain.param_groups[0]["fused"]

    save(tmp_path, optimizer=source)
    load(tmp_path, optimizer=target)
    [group] = target.param_groups
    assert (group["lr"], group["fused"], group["foreach"]) == (0.25, True, None)
    train(model, target)


def test_a_fused_step_resumes_on_channels_last_weights(tmp_path):
    def build():
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    def step(model, optimizer):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        return states(model, optimizer)

    x = torch.randn(2, 3, 4, 4)
    source = build()
    target = build()
    step(**source)
    save(tmp_path, **source)
    load(tmp_path, **target)
    assert step(**target) == step(**source)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("settings", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_state_moves_between_devices(tmp_path, settings):
    model, optimizer = trained()
    save(tmp_path, model=model, optimizer=optimizer)
    on_gpu = network().cuda()
    gpu_optimizer = torch.optim.AdamW(on_gpu.parameters(), **settings)
    load(tmp_path, model=on_gpu, optimizer=gpu_optimizer)
    state = gpu_optimizer.state[on_gpu[0].weight]
    assert (state["exp_avg"].is_cuda, state["step"].is_cuda) == (True, bool(settings))
    train(on_gpu, gpu_optimizer)
    save(tmp_path, model=on_gpu, optimizer=gpu_optimizer)
    load(tmp_path, model=model, optimizer=optimizer)
    assert states(model) == states(on_gpu)
    train(model, optimizer)
