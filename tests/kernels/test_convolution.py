import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mezzo.kernels.cpu import eligibility
from mezzo.kernels.cpu.matmul import convolution
from tests import support
from tests.support import HALF_DTYPES, cpu_runtime, derivatives, pretend_native, relative_error

pytestmark = pytest.mark.skipif(not eligibility.has_vectors(), reason="needs AVX2")

integers = functools.partial(support.integers, dtype=torch.bfloat16, most=19)
LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "channels-last": lambda tensor: tensor.to(memory_format=torch.channels_last),
    "apart": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
}


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.fixture
def at_any_size(monkeypatch):
    pretend_native(monkeypatch)
    monkeypatch.setattr(convolution, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(convolution, "MOST_PIXELS_PER_FILTER", 1000)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20)),
    st.tuples(pairs(1, 9), pairs(1, 3)),
    st.tuples(pairs(1, 3), pairs(0, 2), pairs(1, 2)),
    st.sampled_from(list(HALF_DTYPES.values())),
    st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
)
@example((2, 70, 140), ((8, 8), (3, 3)), ((1, 1), (1, 1), (1, 1)), torch.bfloat16, ("contiguous",) * 3)
@example((1, 1, 1), ((1, 1), (1, 1)), ((1, 1), (0, 0), (1, 1)), torch.bfloat16, ("channels-last",) * 3)
def test_any_shape_and_layout_gives_the_references_bits(counts, sides, geometry, dtype, layouts):
    batch, channels, filters = counts
    size, kernel = sides
    _, padding, dilation = geometry
    assume(all(size[axis] + 2 * padding[axis] > dilation[axis] * (kernel[axis] - 1) for axis in range(2)))
    image = LAYOUTS[layouts[0]](integers(batch, channels, *size, dtype=dtype)).requires_grad_()
    weight = LAYOUTS[layouts[1]](integers(filters, channels, *kernel, dtype=dtype)).requires_grad_()
    operands = image, weight, integers(filters, 2, dtype=dtype)[:, 0].requires_grad_()
    found = torch.ops.mezzo.convolution(*operands, *geometry)
    expected = convolution.reference(*operands, *geometry)
    assert torch.equal(found, expected)
    grad = LAYOUTS[layouts[2]](integers(*found.shape, dtype=dtype))
    assert all(map(torch.equal, *(torch.autograd.grad(result, operands, grad) for result in (found, expected))))


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("image_layout", LAYOUTS)
@pytest.mark.parametrize("weight_layout", LAYOUTS)
def test_the_result_has_pytorchs_layout(kernel, image_layout, weight_layout):
    image = LAYOUTS[image_layout](integers(2, 4, 5, 6))
    weight = LAYOUTS[weight_layout](integers(3, 4, kernel, kernel))
    assert convolution.attempt(image, weight).stride() == F.conv2d(image.float(), weight.float()).stride()


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("shapes", [[(2, 4, 5, 5), (6, 4, 3, 3), (6,)], [(2, 4, 5, 5), (6, 4, 1, 1)]], ids=len)
def test_values_and_two_derivatives_match_float64(shapes):
    def convolve(*operands):
        return F.conv2d(*operands, stride=2, padding=[1, 0])

    operands = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    found = derivatives(cpu_runtime("bf16").autocast()(convolve), operands)
    exact = derivatives(convolve, [operand.detach().double().requires_grad_() for operand in operands])
    assert max(map(relative_error, found, exact)) < 2**-6


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)])
def test_checkpointing_the_compiler_and_the_flop_counter_see_the_same_layer(trained):
    layer = nn.Conv2d(4, 6, 3, padding=1)
    image = torch.randn(2, 4, 5, 5, requires_grad=trained[0])
    leaves = [leaf for leaf in (image, *layer.requires_grad_(trained[1]).parameters()) if leaf.requires_grad]

    def counted(run):
        with FlopCounterMode(display=False) as counter:
            torch.autograd.grad(run(image).sum(), leaves)
        return counter.get_total_flops()

    expected = counted(layer.forward)
    model = cpu_runtime("bf16").prepare(layer)
    assert counted(model.forward) == expected
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    runs = [model, lambda x: checkpoint(model, x, use_reentrant=False), compiled]
    plain, *others = (torch.autograd.grad(run(image).square().sum(), leaves) for run in runs)
    assert all(all(map(torch.equal, plain, other)) for other in others)


@pytest.mark.usefixtures("at_any_size")
def test_other_forms_keep_their_meaning_and_their_errors():
    image = integers(2, 4, 5, 5)
    weight = integers(6, 4, 3, 3)
    rt = cpu_runtime("bf16")
    calls = [
        lambda x, w: F.conv2d(x[0], w),
        lambda x, w: F.conv2d(x[:0], w),
        lambda x, w: F.conv2d(x, w[:, :2], groups=2),
        lambda x, w: F.conv2d(x, w, padding="same"),
        lambda x, w: F.conv2d(input=x, weight=w, stride=(2,)),
    ]
    for call in calls:
        assert torch.equal(rt.autocast()(call)(image, weight), call(image.float(), weight.float()).bfloat16())
    for wrong in ({"stride": 0}, {"padding": -1}, {"dilation": 3}, {"bias": integers(5)}):
        with pytest.raises(RuntimeError), rt.autocast():
            F.conv2d(image, weight, **wrong)


@pytest.mark.parametrize(
    ("native", "channels", "side", "takes_it"),
    [((), 128, 16, True), ((), 128, 17, False), ((), 64, 4, False), (("bf16",), 128, 4, False)],
)
def test_the_route_follows_the_hardware_and_the_shapes(monkeypatch, native, channels, side, takes_it):
    pretend_native(monkeypatch, *native)
    with cpu_runtime("bf16").autocast():
        result = F.conv2d(integers(2, channels, side, side), integers(128, channels, 3, 3).requires_grad_(), padding=1)
    assert ("mezzo_convolution" in result.grad_fn.name()) == takes_it
