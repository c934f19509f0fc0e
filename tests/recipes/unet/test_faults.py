"""What went wrong in glid-3-xl-stable, each shown in plain PyTorch and then absent under mezzo.

An average that never moves in 16 bits is in tests/training/test_average.py.
"""

import gc
import itertools
import traceback

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mezzo.recipes.latent.text import Text
from mezzo.recipes.unet import noise_losses
from mezzo.recipes.unet.model import Transformer
from tests.recipes.unet.support import inputs, small_unet, stirred
from tests.support import Call, cpu_runtime, flat, relative_error


def load_batch():
    _, _, text, mask = inputs()
    return Text(text.half(), mask)  # Left from the days when fp16 was always on.


def checkpointed_block():
    torch.manual_seed(0)
    block = stirred(Transformer(4, 16, heads=2))
    return Call(lambda self, *args: checkpoint(self.block, *args, use_reentrant=False), block=block)


def gradients(model, *args):
    model(*args).float().square().mean().backward()
    return flat(parameter.grad for parameter in model.parameters())


def test_a_stray_half_crashes_plain_cross_attention_once_fp16_is_off():
    x = inputs()[0]
    with torch.autocast("cpu", torch.float16):
        assert checkpointed_block()(x, load_batch()).isfinite().all()
    with pytest.raises(RuntimeError, match=r"Half.*[Ff]loat|[Ff]loat.*Half") as crash:
        checkpointed_block()(x, load_batch())
    frames = traceback.extract_tb(crash.tb)
    assert "checkpoint" in [frame.name for frame in frames]
    assert any("self.cross_attention(" in frame.line for frame in frames)
    assert not any(".half()" in frame.line for frame in frames)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0), ("tf32", 0.01), ("bf16", 0.05), ("bf16-true", 0.05)])
def test_a_stray_half_is_harmless_in_any_precision(precision, tolerance):
    rt, (x, timesteps, _, _), text = cpu_runtime(precision), inputs(), load_batch()
    widened = Text(text.embeddings_BTD.float(), text.mask_BT)
    expected = gradients(checkpointed_block(), x, widened)
    assert relative_error(gradients(rt.prepare(checkpointed_block()), x, text), expected) <= tolerance

    expected = gradients(small_unet(), x.half().float(), timesteps, *widened)
    found = gradients(rt.prepare(small_unet(checkpointing=True)), x.half(), timesteps, *text)
    assert relative_error(found, expected) <= tolerance


def peak_bytes(set_up):
    """The most that PyTorch holds at once over two steps at a batch of 1, with a moving average."""
    x, _, text, mask = (tensor[:1] for tensor in inputs())
    gc.collect()  # Or an earlier model could be freed during the count.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model = small_unet(width=32, multipliers=(1, 1), attention_levels=())
        step = set_up(model, torch.optim.AdamW(model.parameters()))
        for _ in range(2):
            step(lambda: noise_losses(model, x[..., :4, :4], Text(text, mask), torch.Generator()).mean())
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def by_hand(fp16):
    def set_up(model, optimizer):
        average = [parameter.detach().clone() for parameter in model.parameters()]
        scaler = torch.amp.GradScaler("cpu", init_scale=128, enabled=fp16)

        def step(loss):
            with torch.autocast("cpu", torch.float16, enabled=fp16):
                value = loss()
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            for averaged, parameter in zip(average, model.parameters(), strict=True):
                averaged.lerp_(parameter.detach(), 1e-4)

        return step

    return set_up


def with_mezzo(precision):
    def set_up(model, optimizer):
        rt = cpu_runtime(precision)
        rt.prepare(model, optimizer)
        update = rt.updater(optimizer, ema=rt.ema(model, 0.9999))

        def step(loss):
            with rt.autocast():
                value = loss()
            assert update(value).stepped

        return step

    return set_up


def test_fp16_autocast_saves_no_memory_at_a_small_batch_and_bf16_weights_do():
    """Autocast narrows only activations. Weights, gradients, two moments and the average stay at 20 bytes."""
    fp32 = peak_bytes(by_hand(fp16=False))
    assert peak_bytes(by_hand(fp16=True)) >= 0.99 * fp32
    assert peak_bytes(with_mezzo("bf16-true")) <= 0.65 * fp32
