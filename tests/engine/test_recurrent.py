"""A recurrent layer's weights reach cuDNN in its own layout."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mezzo import Runtime
from mezzo._torch import cudnn
from tests import pretend_cuda
from tests.engine.test_backward import gradients, tolerance
from tests.support import TRAINING_PRESETS, Call, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")


@pytest.fixture
def with_cudnn(monkeypatch):
    """The pretend device gets a layout with the weights in reverse, and gaps. The result lists what it was asked."""
    asked = []

    def flatten(weights, *sizes):
        asked.append(sizes)
        parts = torch.zeros(sum(w.numel() + 3 for w in weights), dtype=weights[0].dtype, device=weights[0].device)
        for weight, part in zip(weights[::-1], parts.split([w.numel() + 3 for w in weights[::-1]]), strict=True):
            weight.set_(part[3:].view(weight.shape))
        return parts

    if pretend_cuda.is_active():
        monkeypatch.setattr(cudnn, "packs_weights", lambda: True)
        monkeypatch.setattr(torch, "_cudnn_rnn_flatten_weight", flatten)
    cudnn.layout.cache_clear()
    yield asked
    cudnn.layout.cache_clear()


class Weights(TorchDispatchMode):
    """The matrices that linear layers multiply by."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.addmm.default:
            self.seen.append(args[2])
        return op(*args, **(kwargs or {}))


def decoder(layer):
    def forward(self, x):
        return self.layer(self.layer(x)[0])[0]

    return Call(forward, layer=layer)


def errors(precision, device, model):
    exact = copy.deepcopy(model).to(device, torch.float64)
    Runtime(precision, device).prepare(model)
    x = torch.randn(3, 2, 8, device=device)
    outputs = model(x), exact(x.double())
    for output in outputs:
        output.square().mean().backward()
    return relative_error(*outputs), relative_error(gradients(model), gradients(exact))


@pytest.mark.usefixtures("with_cudnn")
@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_packed_weights_give_the_same_outputs_and_gradients(cuda, precision):
    assert max(errors(precision, cuda, decoder(nn.RNN(8, 8, 2)))) < tolerance(precision)


@pytest.mark.skipif(not pretend_cuda.is_active(), reason="cuDNN hides its matmuls")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-true"])
def test_a_region_packs_the_weights_once_and_again_when_they_change(cuda, with_cudnn, precision):
    rt = Runtime(precision, cuda)
    model = rt.prepare(decoder(nn.RNN(8, 8)))
    x = torch.randn(3, 2, 8, device=cuda)
    with rt.autocast(), torch.no_grad():
        with Weights() as weights:
            model(x)
            model(x)
        for write in (lambda bias: bias.add_(1), lambda bias: bias.data.add_(1)):
            before = model(x)
            write(model.layer.bias_hh_l0)
            assert not torch.equal(model(x), before)
    assert len({weight.untyped_storage().data_ptr() for weight in weights.seen}) == 1
    assert {weight.storage_offset() for weight in weights.seen} == {25, 92}


@pytest.mark.skipif(not pretend_cuda.is_active(), reason="records what cuDNN would be asked")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("projection", [0, 3])
def test_cudnn_is_told_the_layers_sizes(cuda, with_cudnn, bias, projection):
    layer = nn.LSTM(5, 7, 2, bias, bidirectional=True, proj_size=projection)
    shapes = tuple(weight.shape for weight in layer.parameters())
    cudnn.layout("lstm", shapes, bias, 2, True, 2, cuda)
    assert with_cudnn == [(len(layer.all_weights[0]), 5, 2, 7, projection, 2, False, True)]


@pytest.mark.real_gpu("cuDNN")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-true"])
@pytest.mark.parametrize(
    "build",
    [lambda: nn.GRU(8, 4, 2, bias=False, bidirectional=True), lambda: nn.LSTM(8, 16, 2, proj_size=8)],
    ids=["gru", "lstm"],
)
def test_cudnn_finds_nothing_to_pack(cuda, precision, build):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights are not part of single contiguous")
        assert max(errors(precision, cuda, decoder(build()))) < 4 * tolerance(precision)
