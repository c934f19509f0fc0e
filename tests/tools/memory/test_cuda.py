"""Predictions for CUDA, against bytes counted by hand and against the tensors that a device holds."""

import functools
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from mezzo import MezzoError, Runtime, predict_memory
from tests.support import Call


def on_cuda(build, loss, precision="bf16", **options):
    return predict_memory(build, loss, precision=precision, device="cuda", **options)[precision]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_head_takes_twelve_bytes_for_each_logit_where_a_cpu_takes_less(no_gpu):
    def loss(head, tokens):
        return F.cross_entropy(head(torch.zeros(tokens, 768)), torch.zeros(tokens, dtype=torch.long))

    head = functools.partial(nn.Linear, 768, 50257, bias=False)
    # The log-probabilities, their gradient and that of the logits in fp32; weights and moments; the input in bf16.
    by_hand = 12 * 8192 * 50257 + 12 * 768 * 50257 + 2 * 8192 * 768
    assert on_cuda(head, loss, batch_size=8192).peak == pytest.approx(by_hand, abs=1024)
    assert predict_memory(head, loss, precision="bf16", batch_size=8192)["bf16"].peak < 0.8 * by_hand


HEADS, LENGTH, WIDTH = 4, 2048, 64
VALUES, ROWS, SCORES = HEADS * LENGTH * WIDTH, HEADS * LENGTH, HEADS * LENGTH**2


def kept_for_backward(function, precision):
    """The bytes that `function` of a weight adds to forward's."""

    def activations(inner):
        def forward(self):
            return inner(self.weight * torch.ones(1, dtype=self.weight.dtype)).narrow(-1, 0, 1).sum()

        model = Call(forward, weight=nn.Parameter(torch.empty(1, HEADS, LENGTH, WIDTH)))
        return on_cuda(model, lambda model, _: model(), precision).activations

    return activations(function) - activations(lambda x: x)


attention = F.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("precision", "function", "by_hand"),
    [
        ("bf16-true", lambda x: attention(x, x, x, dropout_p=0.1, is_causal=True), 2 * VALUES + 4 * ROWS),
        ("bf16-true", lambda x: attention(x, x[:, :1], x[:, :1], enable_gqa=True), 2 * VALUES + 4 * ROWS),
        ("fp32", lambda x: attention(x, x, x, dropout_p=0.1), 4 * VALUES + 4 * ROWS),
        ("tf32", lambda x: attention(x, x, x), 4 * VALUES + 4 * ROWS),
        ("bf16-true", lambda x: attention(x, x, x, x.new_ones(LENGTH, LENGTH, dtype=bool)), 2 * VALUES + 3 * LENGTH**2),
        ("fp32", lambda x: attention(x[0], x[0], x[0]), None),
        ("fp32", F.dropout, 5 * VALUES),
        ("fp32", lambda x: F.rms_norm(x, [WIDTH], x[0, 0, 0]), 4 * VALUES + 4 * ROWS),
    ],
    ids=["flash", "grouped", "efficient", "tf32", "masked", "three axes", "dropout", "rms norm"],
)
def test_fused_kernels_keep_what_cudas_do(no_gpu, precision, function, by_hand):
    kept = kept_for_backward(function, precision)
    assert kept > 4 * SCORES if by_hand is None else kept == pytest.approx(by_hand, rel=0.04)


def test_fp8_holds_no_fp32_copy_of_its_operands(no_gpu):
    def loss(layer, tokens):
        return layer(torch.zeros(tokens, 2048, dtype=torch.bfloat16)).sum()

    outputs = 2**17 * 8192
    found = on_cuda(functools.partial(nn.Linear, 2048, 8192, bias=False), loss, "fp8", batch_size=2**17)
    # The output in bf16 and fp32. Unfused, the cast of its bf16 gradient would hold two more copies in fp32.
    assert 6 * outputs < found.peak < 7.5 * outputs


@pytest.mark.parametrize(("rows", "unpacked_rows"), [(4096, 4096), (128256, 16384)], ids=["whole", "in tiles"])
def test_many_tokens_hold_an_unpacked_matrix_and_one_token_none(no_gpu, rows, unpacked_rows):
    def loss(layer, tokens):
        return layer(torch.zeros(tokens, 4096, dtype=torch.bfloat16))

    layer = functools.partial(nn.Linear, 4096, rows, bias=False)
    one, many = (on_cuda(layer, loss, "int4", batch_size=tokens) for tokens in (1, 8))
    assert one.peak == pytest.approx(rows * 4096 * 4.5 / 8, rel=0.01)
    assert many.peak - many.weights == 2 * (unpacked_rows * 4096 + 8 * 4096 + 8 * rows)


def test_packed_weights_are_whole_on_each_rank_and_cannot_be_sharded(no_gpu):
    alone = on_cuda(language_model, language_loss, "int4")
    assert on_cuda(language_model, language_loss, "int4", strategy="ddp", ranks=4).weights == alone.weights
    with pytest.raises(MezzoError, match="fsdp cannot shard"):
        on_cuda(language_model, language_loss, "int4", strategy="fsdp", ranks=4)


class Allocations(TorchDispatchMode):
    """The most bytes that tensors on the device have held."""

    held = peak = 0

    def __init__(self):
        super().__init__()
        self.seen = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.untyped_storage() not in self.seen:
                storage = tensor.untyped_storage()
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def language_model(checkpointed=False):
    def forward(self, tokens):
        x = self.table(tokens)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if checkpointed else block(x))
        return self.head(x)

    blocks = (nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU(), nn.Dropout(0.1)) for _ in range(6))
    return Call(forward, table=nn.Embedding(1024, 128), blocks=nn.ModuleList(blocks), head=nn.Linear(128, 1024))


def language_loss(model, batch_size):
    tokens = torch.randint(1024, (batch_size,), device=model.head.weight.device)
    return F.cross_entropy(model(tokens), tokens)


@pytest.mark.parametrize(
    ("precision", "batch_size", "optimizer", "checkpointed"),
    [
        ("fp32", 1024, torch.optim.AdamW, False),
        ("tf32", 1024, torch.optim.AdamW, False),
        ("bf16", 1024, torch.optim.AdamW, False),
        ("bf16", 1024, torch.optim.AdamW, True),
        ("fp16", 1024, torch.optim.AdamW, False),
        ("bf16", 1, torch.optim.RMSprop, False),
        ("fp32", 1, torch.optim.Adagrad, False),
    ],
)
def test_the_peak_is_that_of_real_steps_on_the_device(cuda, precision, batch_size, optimizer, checkpointed):
    build = functools.partial(language_model, checkpointed)
    predicted = on_cuda(build, language_loss, precision, batch_size=batch_size, optimizer=optimizer)
    rt, model = Runtime(precision, cuda), build()
    with Allocations() as allocations:
        update = rt.updater(rt.prepare(model, optimizer(model.parameters()))[1])
        gc.collect()
        for _ in range(2):
            with rt.autocast():
                loss = language_loss(model, batch_size)
            update(loss)
    assert predicted.peak == pytest.approx(allocations.peak, rel=0.01)


def test_a_gpu_is_the_default_where_there_is_one(cuda):
    assert "CUDA's routes" in str(predict_memory(language_model, language_loss, precision="fp32"))


def test_the_cpus_own_formats_do_not_count(no_gpu, caplog):
    fp32, tf32 = (on_cuda(language_model, language_loss, precision, batch_size=256) for precision in ("fp32", "tf32"))
    assert (fp32, caplog.messages) == (tf32, [])


def test_other_threads_and_later_calls_take_the_cpus_routes(no_gpu):
    def attend():
        x = torch.ones(1, 1, 4, 8, requires_grad=True)
        names.append(attention(x, x, x).grad_fn.name())

    def loss(model, batch_size):
        thread = threading.Thread(target=attend)
        thread.start()
        thread.join()
        return language_loss(model, batch_size)

    names = []
    attend()
    on_cuda(language_model, loss)
    attend()
    assert (len(names), len(set(names))) == (4, 1)


def test_a_device_that_cannot_be_sized_is_refused():
    with pytest.raises(MezzoError, match="Use auto, cpu or cuda"):
        predict_memory(language_model, language_loss, device="mps")
