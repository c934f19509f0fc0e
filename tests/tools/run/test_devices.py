import copy
import io
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend
from torch.utils.data import DataLoader

import mezzo
from mezzo._torch.patch_points import HAS_TORCHSCRIPT
from tests.support import flat, small_network
from tests.tools.run.support import BF16, FP16, FP32, each_precision, launched, matmul_dtype, old_spellings, train

pytestmark = old_spellings
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this release has no TorchScript")

MOVES = {
    "cuda()": lambda x: x.cuda(),
    "cuda(1)": lambda x: x.cuda(1, non_blocking=True),
    "cuda(device)": lambda x: x.cuda(device=torch.device("cuda:0")),
    "name": lambda x: x.to("cuda"),
    "name and index": lambda x: x.to("cuda:3", FP32, True),
    "index": lambda x: x.to(0),
    "keyword": lambda x: x.to(device="cuda", dtype=FP32),
    "device": lambda x: x.to(torch.device("cuda", 1)),
    "device of an index": lambda x: x.to(torch.device(0)),
    "current": lambda x: x.to(torch.cuda.current_device()),
    "accelerator": lambda x: x.to(torch.accelerator.current_accelerator()),
    "type": lambda x: x.type(torch.cuda.FloatTensor),
    "type's name": lambda x: x.type("torch.cuda.FloatTensor"),
    "as_tensor": lambda x: torch.as_tensor(x, device="cuda"),
    "as_tensor of an array": lambda x: torch.as_tensor(x.numpy(), device="cuda"),
    "asarray": lambda x: torch.asarray(x, device="cuda"),
    "legacy constructor": lambda x: torch.cuda.FloatTensor(x.numpy()),
    "pinned": lambda x: x.pin_memory(),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_move_to_cuda_is_a_copy_on_the_chosen_device(move):
    with launched():
        host = torch.ones(3)
        moved = move(host)
        host.zero_()
    assert (moved.device.type, moved.tolist()) == ("cpu", [1, 1, 1])


@pytest.mark.parametrize("device", ["cuda", "cuda:1", 0, torch.device("cuda")], ids=repr)
def test_factories_and_modules_take_every_name_of_cuda(device):
    with launched():
        x = torch.ones(2, device=device)
        made = [x, torch.tensor([1], device=device), torch.zeros_like(x, device=device), x.new_ones(1, device=device)]
        made += [nn.Linear(2, 2, device=device).weight, nn.BatchNorm1d(2).to(device).running_mean]
        made += [nn.Linear(2, 2).cuda(device).weight]
    assert {tensor.device.type for tensor in made} == {"cpu"}


@pytest.mark.parametrize(
    "fetch",
    [lambda x: x.cpu(), lambda x: x.to("cpu"), lambda x: x.detach().cpu().numpy(), lambda x: (x[:2]).cpu()],
    ids=["cpu", "to", "numpy", "view"],
)
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x * 1], ids=["made", "computed"])
def test_a_move_to_the_host_is_a_snapshot(make, fetch):
    with launched():
        x = make(torch.ones(2, device="cuda"))
        snapshot = fetch(x)
        x.zero_()
    assert snapshot.tolist() == [1, 1]


def test_the_best_weights_kept_on_the_host_do_not_follow_training():
    with launched():
        model = small_network().cuda()
        best, then = {name: value.cpu() for name, value in model.state_dict().items()}, flat(model.parameters())
        train(model, torch.optim.SGD(model.parameters(), 0.1), [0])
    assert torch.equal(flat(best.values()), then)
    assert not torch.equal(flat(model.parameters()), then)


def test_a_move_to_where_a_tensor_is_makes_no_copy():
    with launched():
        x, other = torch.ones(2).cuda(), torch.ones(2, device="cuda")
        host = x.cpu()
        stayed = [x.cuda(), x.to("cuda:0"), x.to(x.device), x.to(other.device), x.to(other)]
        assert all(tensor is x for tensor in [*stayed, torch.as_tensor(x, device="cuda")])
        assert host.cpu() is host
        assert x.to("cuda", copy=True) is not x


def hooked_activation():
    model, seen = small_network().cuda(), []
    model[0].register_forward_hook(lambda layer, inputs, output: seen.append(output))
    model(torch.ones(8).cuda())
    return seen[0]


def gradient():
    model = small_network().cuda()
    model(torch.ones(8).cuda()).sum().backward()
    return model[0].weight.grad


def in_default_device():
    with torch.device("cuda"):
        return torch.ones(2)


ON_DEVICE = {
    "computed": lambda: torch.ones(2**20, device="cuda") * torch.tensor(0.5),
    "joined": lambda: torch.cat([torch.ones(2).cuda()] * 2),
    "one of several results": lambda: torch.ones(2, 2).cuda().max(0).values,
    "cast": lambda: torch.ones(2).cuda().double(),
    "like": lambda: torch.ones(2).cuda().new_ones(2, dtype=torch.int64),
    "on another's device": lambda: torch.ones(2, device=torch.ones(1).cuda().device),
    "by default": in_default_device,
    "returned": lambda: small_network().cuda()(torch.ones(8).cuda()).detach(),
    "weight": lambda: small_network().to(torch.ones(1).cuda().device)[0].weight.data,
    "activation": hooked_activation,
    "gradient": gradient,
}
ON_HOST = {
    "made": lambda: torch.ones(2**20),
    "computed": lambda: torch.ones(2).exp(),
    "from NumPy": lambda: torch.from_numpy(np.ones(2)),
    "fetched": lambda: torch.ones(2).cuda().cpu() + 1,
    "pinned": lambda: torch.ones(2).pin_memory(),
    "returned": lambda: small_network()(torch.ones(8)).detach(),
}


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize(
    ("make", "is_on_device"),
    [
        *(pytest.param(make, True, id=f"device, {name}") for name, make in ON_DEVICE.items()),
        *(pytest.param(make, False, id=f"host, {name}") for name, make in ON_HOST.items()),
    ],
)
def test_a_move_copies_exactly_when_it_changes_sides(make, is_on_device, precision):
    with launched(precision):
        x = make()
        there, here = torch.ones(1, dtype=x.dtype).cuda(), torch.ones(1, dtype=x.dtype)
        sent = [x.cuda(), x.to("cuda"), x.to(there.device), x.to(torch.device(there.device)), x.to(there)]
        sent += [x.type_as(there), torch.as_tensor(x, device=there.device)]
        fetched = [x.cpu(), x.to("cpu"), x.to(here.device), x.to(here), torch.as_tensor(x, device="cpu")]
    assert [moved.data_ptr() == x.data_ptr() for moved in sent] == [is_on_device] * len(sent)
    assert [moved.data_ptr() == x.data_ptr() for moved in fetched] == [not is_on_device] * len(fetched)


def test_a_snapshot_of_a_model_that_a_runtime_has_placed_is_a_copy():
    with launched():
        weight = mezzo.Runtime("bf16", device="cuda").prepare(small_network())[0].weight
        assert weight.detach().cpu().data_ptr() != weight.data_ptr()


def test_a_script_that_never_uses_cuda_gets_no_copies():
    with launched("bf16"):
        model, x = small_network(), torch.Tensor(8)
        assert x.cpu() is x.to(model[0].weight.device) is x.to(model(x).device) is x


def test_leaves_stay_leaves_and_tied_weights_stay_tied():
    with launched():
        leaf = torch.ones(2, device="cuda", requires_grad=True)
        model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
        model[1].weight = weight = model[0].weight
        optimizer = torch.optim.SGD([leaf, *model.parameters()], 1.0)
        model.cuda().cpu().to("cuda")
        (model(torch.tensor([0]).cuda()).sum() + leaf.cuda().sum()).backward()
        optimizer.step()
    assert model[0].weight is model[1].weight is weight
    assert leaf.tolist() == [0, 0]


def test_gradients_flow_back_through_moves():
    with launched():
        leaf = torch.ones(2, requires_grad=True)
        ((leaf.cuda() * 3).cpu() * 2).cuda().sum().backward()
    assert leaf.grad.tolist() == [6, 6]


def test_the_meta_device_is_left_alone():
    with launched("bf16"):
        with torch.device("meta"):
            model = nn.Linear(2, 2)
        assert model(torch.ones(2, device="cuda").to("meta")).is_meta
        assert model.weight.is_meta
        assert model.to_empty(device="cuda").weight.device.type == "cpu"


def test_a_device_is_told_truly_except_to_a_check_that_demands_cuda():
    def checked(x):
        assert x.is_cuda
        assert x.device.type == "cuda", "needs a GPU"
        if not x.is_cuda:
            raise ValueError
        if x.device.type != "cuda":
            raise ValueError
        if x.is_cuda:
            return "a custom kernel"
        return x.device.type

    with launched():
        assert checked(torch.ones(1).cuda()) == "cpu"


def test_a_cuda_generator_is_seeded_and_usable():
    with launched():
        generator = torch.Generator(device="cuda").manual_seed(3)
        drawn = torch.randn(4, device="cuda", generator=generator)
        assert isinstance(generator, torch.Generator)
        assert isinstance(torch.default_generator, torch.Generator)
        assert copy.deepcopy(generator).initial_seed() == 3
    assert torch.equal(drawn, torch.randn(4, generator=torch.Generator().manual_seed(3)))


def test_cudas_random_state_can_be_saved_and_forked():
    with launched():
        state, first = torch.cuda.get_rng_state(), torch.rand(2, device="cuda")
        torch.cuda.set_rng_state(state)
        with torch.random.fork_rng(devices=[0]):
            torch.rand(2, device="cuda")
        assert torch.equal(torch.rand(2, device="cuda"), first)


def test_legacy_tensor_types():
    with launched():
        assert torch.cuda.FloatTensor(2, 3).shape == (2, 3)
        assert torch.cuda.LongTensor([2, 3]).tolist() == [2, 3]
        assert torch.cuda.HalfTensor([1]).dtype is FP16
        assert torch.ones(1).type(torch.cuda.ByteTensor).dtype is torch.uint8
        assert isinstance(torch.ones(1).cuda(), torch.cuda.FloatTensor)
        assert not isinstance(torch.ones(1).cuda(), torch.cuda.LongTensor)
        assert nn.Linear(2, 2).type(torch.cuda.DoubleTensor).weight.dtype is torch.float64


def test_cuda_as_the_default_device():
    with launched("bf16"):
        with torch.device("cuda"):
            assert (nn.Linear(2, 2).weight.device.type, matmul_dtype()) == ("cpu", BF16)
        try:
            torch.set_default_device("cuda")
            assert (torch.ones(1).device.type, matmul_dtype()) == ("cpu", BF16)
        finally:
            torch.set_default_device(None)
        assert torch.ones(1).half().dtype is BF16


def test_a_cuda_type_as_the_default_type():
    with launched():
        try:
            torch.set_default_tensor_type(torch.cuda.DoubleTensor)
            assert (torch.ones(1).device.type, torch.ones(1).dtype) == ("cpu", torch.float64)
        finally:
            torch.set_default_tensor_type("torch.FloatTensor")


def test_events_time_the_work_of_streams_in_milliseconds():
    with launched():
        start, end, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(True), torch.cuda.Stream()
        start.record()
        with torch.cuda.stream(side), torch.cuda.device(0), torch.cuda.nvtx.range("copy"):
            torch.ones(1, pin_memory=True).cuda(non_blocking=True).record_stream(side)
            time.sleep(0.01)
        torch.cuda.current_stream().wait_stream(side)
        end.record()
        torch.cuda.synchronize()
        assert 10 <= start.elapsed_time(end) < 10_000


def test_questions_about_the_gpu_are_answered():
    with launched():
        torch.cuda.manual_seed_all(0)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_device("cuda:1")
        assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.current_device()) == (True, 1, 1)
        assert torch.cuda.get_device_properties(0).total_memory > torch.cuda.max_memory_allocated()
        assert torch.cuda.get_device_capability() >= (8, 0)
        assert "in place of CUDA" in torch.cuda.get_device_name()


@pytest.mark.parametrize("module", ["torch.utils.new", "torch", "mezzo.new", "torchvision"])
def test_pytorchs_own_code_is_never_told_that_cuda_exists(module):
    truth = torch.cuda.is_available(), torch.cuda.device_count()
    with launched():
        told = eval("torch.cuda.is_available(), torch.cuda.device_count()", {"__name__": module, "torch": torch})
    assert told == ((True, 1) if module == "torchvision" else truth)


def test_pytorchs_own_users_of_cuda_work():
    with launched():
        torch.manual_seed(1)
        model = nn.DataParallel(small_network().cuda(), device_ids=[0])
        assert model(torch.ones(2, 8).cuda()).shape == (2, 4)
        query = torch.ones(1, 1, 2, 4, device="cuda")
        with nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            assert torch.equal(F.scaled_dot_product_attention(query, query, query), query)


def test_attention_runs_with_only_a_gpus_backends_switched_on():
    switches = torch.backends.cuda
    with launched(), nn.attention.sdpa_kernel(SDPBackend.MATH):  # This restores the switches.
        switches.enable_math_sdp(False)
        switches.enable_cudnn_sdp(True)
        query = torch.ones(1, 1, 2, 4, device="cuda")
        assert torch.equal(F.scaled_dot_product_attention(query, query, query), query)
        with switches.sdp_kernel(enable_math=False, enable_flash=False):
            assert torch.equal(F.scaled_dot_product_attention(query, query, query), query)


@pytest.fixture
def gpu_checkpoint(monkeypatch):
    file = io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save({"weight": torch.arange(3.0)}, file)
    assert b"cuda:0" in file.getvalue()
    return io.BytesIO(file.getvalue())


LOCATIONS = {
    "none": None,
    "cpu": "cpu",
    "name": "cuda:0",
    "device": torch.device("cuda"),
    "dict": {"cuda:0": "cuda:1"},
    "identity": lambda storage, location: storage,
    "function": lambda storage, location: storage.cuda(0),
    "undecided": lambda storage, location: None,
}


@pytest.mark.parametrize("location", LOCATIONS.values(), ids=LOCATIONS)
def test_a_checkpoint_from_a_gpu_loads(gpu_checkpoint, location):
    with launched():
        weight = torch.load(gpu_checkpoint, map_location=location)["weight"]
    assert (weight.device.type, weight.tolist()) == ("cpu", [0, 1, 2])


def test_a_checkpoint_saved_by_the_script_holds_nothing_of_mezzos():
    file = io.BytesIO()
    with launched("bf16-true"):
        model = small_network().cuda()
        train(model, optimizer := torch.optim.AdamW(model.parameters()), [0])
        torch.save([model, optimizer.state_dict(), torch.ones(1).cuda()], file)
    assert b"mezzo." not in file.getvalue()


@pytest.mark.parametrize("options", [{"capturable": True}, {"fused": True}, {"capturable": True, "fused": True}])
def test_capturable_and_fused_optimisers_take_the_same_steps(options):
    model = small_network()
    reference = copy.deepcopy(model)
    train(reference, torch.optim.AdamW(reference.parameters()), range(2))
    with launched():
        train(model.cuda(), torch.optim.AdamW(model.parameters(), **options), range(2))
    torch.testing.assert_close(flat(model.parameters()), flat(reference.parameters()))


def test_the_state_of_a_capturable_optimiser_from_a_gpu_resumes():
    model = small_network()
    train(model, optimizer := torch.optim.AdamW(model.parameters()), [0])
    state = optimizer.state_dict()
    state["param_groups"][0]["capturable"] = True
    with launched():
        optimizer = torch.optim.AdamW(model.cuda().parameters(), capturable=True)
        optimizer.load_state_dict(state)
        train(model, optimizer, [1])
    assert optimizer.state[model[0].weight]["step"] == 2


@needs_torchscript
def test_torchscript_functions():
    with launched("fp32"):

        @torch.jit.script
        def plain(x):
            return torch.zeros(2, device=x.device) + F.relu(x).to(x.device)

        @torch.jit.script
        def naming(x):
            return (x.cuda() + torch.ones(2, device="cuda")).half()

        assert isinstance(plain, torch.jit.ScriptFunction)
        assert plain(torch.ones(2).cuda()).tolist() == [1, 1]
        assert naming(torch.ones(2)).dtype is FP32


@needs_torchscript
def test_torchscript_classes():
    with launched():

        @torch.jit.script
        class Shift:
            def __init__(self, by: float):
                self.by = by

            def apply(self, x):
                return F.pad(x, (0, 0)) + self.by

        @torch.jit.script
        def shifted(x):
            return Shift(2.0).apply(x)

        assert shifted(torch.ones(1).cuda()).item() == 3


@each_precision
@needs_torchscript
def test_torchscript_modules_run_and_load(precision, dtype):
    file = io.BytesIO()
    with launched(precision):
        model, x = small_network().cuda(), torch.ones(2, 8).cuda()
        torch.jit.save(torch.jit.script(model), file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda")
        assert torch.equal(loaded(x), loaded(x).to(dtype).float())
        torch.testing.assert_close(loaded(x), model(x), atol=0.01, rtol=0.01)


class NamesCuda(nn.Module):
    def forward(self, x):
        return x + torch.ones(2, device="cuda")


@needs_torchscript
def test_a_torchscript_module_that_names_cuda():
    with launched():
        assert torch.jit.script(NamesCuda())(torch.ones(2).cuda()).tolist() == [2, 2]


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", FP32), ("fp16", FP16)])
def test_compiled_code_is_redirected_and_overridden_in_one_graph(precision, dtype):
    def forward(x):
        with torch.autocast("cuda", BF16):
            return layer(x.cuda().bfloat16() + torch.ones(2, device="cuda"))

    with launched(precision):
        layer = nn.Linear(2, 2).cuda()
        try:
            y = torch.compile(forward, backend="aot_eager", fullgraph=True)(torch.ones(3, 2))
            (y.float().mean() / 4).backward()
        finally:
            torch.compiler.reset()
    assert torch.equal(y, y.to(dtype).float())
    assert layer.weight.grad.tolist() == [[pytest.approx(0.25, rel=0.01)] * 2] * 2


@each_precision
def test_threads_run_as_the_script_does(precision, dtype):
    def work():
        return torch.ones(1).cuda().half().dtype, matmul_dtype()

    with launched(precision), ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (dtype, dtype)


class Rotations:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.eye(2, device="cuda") @ torch.full((2, 2), 1.001).cuda()


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}], ids=["main", "forked"])
def test_a_dataset_may_use_cuda_and_is_not_lowered(workers):
    with launched("bf16"), warnings.catch_warnings(record=True) as warned:
        [batch] = DataLoader(Rotations(), 2, pin_memory=True, **workers)
        assert matmul_dtype() is BF16
    assert torch.equal(batch, torch.full((2, 2, 2), 1.001))
    assert not [warning for warning in warned if "pin_memory" in str(warning.message)]
