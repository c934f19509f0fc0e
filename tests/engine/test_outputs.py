"""What a model returns is fp32 whatever holds it, and a hidden state among it gets its whole gradient."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
from torch import nn

from mezzo import Runtime
from tests.support import Call, cpu_runtime, relative_error


class Plain:
    def __init__(self, value):
        self.value = value
        self.itself = self


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self, value):
        self.__hidden = value

    def read(self):
        return self.__hidden


class Layers(list):
    def __init__(self, first, second):
        super().__init__([first, second])


@dataclasses.dataclass
class Fields:
    value: torch.Tensor


HOLDERS = {
    "dataclass": (Fields, lambda held: held.value),
    "namespace": (lambda y: types.SimpleNamespace(value=y), lambda held: held.value),
    "object with a cycle": (Plain, lambda held: held.itself.value),
    "slots": (Slotted, Slotted.read),
    "nested": (lambda y: [{"a": Plain([Slotted(y)])}], lambda held: held[0]["a"].value[0].read()),
    "set": (lambda y: {y}, set.pop),
    "deque": (lambda y: collections.deque([y], 3), lambda held: held[held.maxlen - 3]),
    "UserDict": (lambda y: collections.UserDict(past_values=None, pasture=y), lambda held: held["pasture"]),
    "list of its own": (lambda y: Layers(y, y), lambda held: held[1]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_output_is_widened_whatever_holds_it(holder):
    hold, read = HOLDERS[holder]
    model = cpu_runtime("bf16-true").prepare(Call(lambda self, x: hold(self.layer(x)), layer=nn.Linear(8, 1024)))
    x = torch.randn(1024, 8)
    found = read(model(x))
    assert found.dtype is torch.float32
    assert torch.equal(found, model.layer(x))


@pytest.mark.parametrize("holder", ["object with a cycle", "dataclass"])
def test_a_compiled_model_widens_an_object(holder):
    hold, read = HOLDERS[holder]
    model = cpu_runtime("bf16").prepare(Call(lambda self, x: hold(self.layer(x)), layer=nn.Linear(8, 8)))
    torch.compiler.reset()
    is_traceable = holder == "dataclass" or torch.__version__ >= "2.13"
    assert read(torch.compile(model, backend="eager", fullgraph=is_traceable)(torch.ones(8))).element_size() == 4


def test_an_object_keeps_its_identity_and_its_caches():
    class KVState(Plain):
        pass

    def forward(self, state):
        state.value = state.cache = state.keys.value = self.layer(torch.ones(8))
        return state

    state = Plain(None)
    state.keys = KVState(None)
    assert cpu_runtime("bf16").prepare(Call(forward, layer=nn.Linear(8, 8)))(state) is state
    assert [tensor.element_size() for tensor in (state.value, state.cache, state.keys.value)] == [4, 2, 2]


def retained(features, loss):
    features.retain_grad()
    features.register_hook(lambda grad: 3 * grad)
    loss.backward(retain_graph=True)
    loss.backward()
    return features.grad


def hooked(features, loss):
    seen = []
    features.register_hook(lambda grad: 0 * grad).remove()
    features.register_hook(seen.append)
    loss.backward()
    return seen[-1]


def named_as_input(features, loss):
    loss.backward(inputs=[features])
    return features.grad


READERS = [retained, hooked, named_as_input, lambda features, loss: torch.autograd.grad(loss, features)[0]]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("is_in_loss", [False, True])
@pytest.mark.parametrize(("precision", "factor"), [("bf16-true", 1), ("fp16", 2**-10), ("fp16", 2**24)])
def test_a_returned_hidden_state_gets_its_whole_gradient(device, precision, factor, is_in_loss, read):
    def forward(self, x):
        other, features = self.body(x).tanh().chunk(2, -1)
        return self.head(features + other), features

    def gradient(model, x):
        logits, features = model(x)
        return read(features, factor * (logits.mean() + features.square().mean() if is_in_loss else logits.mean()))

    model = Call(forward, body=nn.Linear(8, 512), head=nn.Linear(256, 4)).to(device)
    x = torch.randn(4096, 8, device=device)
    exact = gradient(copy.deepcopy(model).double(), x.double())
    found = gradient(Runtime(precision, device).prepare(model), x)
    assert found.dtype is torch.float32
    assert relative_error(found, exact) < 2**-6


def test_a_hook_on_a_hidden_state_changes_what_earlier_layers_get():
    def forward(self, x):
        features = self.body(x)
        return self.head(features), features

    model = cpu_runtime("bf16").prepare(Call(forward, body=nn.Linear(8, 8), head=nn.Linear(8, 8)))
    logits, features = model(torch.randn(4, 8))
    features.register_hook(torch.zeros_like)
    logits.sum().backward()
    assert (bool(model.body.weight.grad.any()), bool(model.head.weight.grad.any())) == (False, True)


def test_the_gradient_of_a_final_output_is_not_rounded():
    output = cpu_runtime("bf16").prepare(nn.Linear(8, 8))(torch.randn(4, 8))
    direction = torch.randn(4, 8)
    assert torch.equal(torch.autograd.grad((output * direction).sum(), output)[0], direction)
