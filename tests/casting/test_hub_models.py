"""Small random copies of models from transformers and diffusers, built from their configs."""

import copy

import pytest
import torch
from diffusers import UNet2DConditionModel
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from tests.support import HALF_DTYPES, cpu_runtime, flat, relative_error


@pytest.mark.parametrize(("precision", "dtype"), HALF_DTYPES.items())
def test_a_transformers_model_generates_and_saves(tmp_path, precision, dtype):
    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=None)
    model, tokens = GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 6))
    exact = model(tokens).logits
    output = cpu_runtime(precision).prepare(model)(tokens, use_cache=True)
    assert (output.logits.dtype, output["logits"].dtype) == (torch.float32, torch.float32)
    assert output.past_key_values.layers[0].keys.dtype is dtype
    assert 1e-5 < relative_error(output.logits, exact) < 4 * torch.finfo(dtype).eps
    assert model.generate(tokens, max_new_tokens=4)[0, 6] == output.logits[0, -1].argmax()
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits, exact)


@pytest.mark.parametrize("precision", [*HALF_DTYPES, "bf16-true"])
def test_a_checkpointed_diffusers_unet_has_the_gradients_of_a_plain_one(precision):
    plain = UNet2DConditionModel(
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    checkpointed = copy.deepcopy(plain)
    checkpointed.enable_gradient_checkpointing()
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([3, 999]), torch.randn(2, 5, 8)
    for model in cpu_runtime(precision).prepare(plain, checkpointed):
        sample = model(*inputs).sample
        sample.square().mean().backward()
    assert sample.dtype is torch.float32
    assert torch.equal(*(flat(p.grad for p in model.parameters()) for model in (plain, checkpointed)))
