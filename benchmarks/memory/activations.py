"""What forward keeps for backward, in bytes per token, layer and unit of width.

python -m benchmarks.memory.activations
python -m tests.pretend_cuda python -m benchmarks.memory.activations --device cuda

The bytes are those that forward has allocated and that its graph still holds. A batch of 2 is taken from a batch of 4,
which leaves out the weights' 16-bit copies. A UNet's tokens are its latents' pixels, and it counts as one layer.
"""

import argparse
import dataclasses
import functools
import gc
import warnings
import weakref
from collections.abc import Callable

import diffusers
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mezzo
from mezzo.recipes.gpt.model import GPT
from mezzo.recipes.masked_diffusion.model import QuizTransformer
from mezzo.recipes.unet.model import UNet

TOKENS, LAYERS, WIDTH, HEADS, VOCABULARY = 64, 2, 64, 2, 32
SIDE = 8  # Of a square of TOKENS.
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 4 * WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}


@dataclasses.dataclass(frozen=True)
class Case:
    model: Callable
    inputs: Callable
    """The model's arguments, for a batch size."""
    layers: int = LAYERS


def text(rows):
    return (torch.randint(VOCABULARY, (rows, TOKENS)),)


def images(rows):
    return (torch.randn(rows, 3, 2 * SIDE, 2 * SIDE),)


def latents(rows):
    return torch.randn(rows, 4, SIDE, SIDE), torch.randint(1000, (rows,)), torch.randn(rows, 4, WIDTH)


def clips(rows):
    mask = torch.ones(rows, 4, dtype=torch.bool)
    return torch.randn(rows, 12, 1, 2 * SIDE, 2 * SIDE), torch.randn(rows, 4, WIDTH), torch.randint(1000, (rows,)), mask


def quizzes(rows):
    return torch.randint(2, (rows, 4, 4, 4)), torch.randint(2, (rows, 4, 4, 4))


def from_config(kind, attention, **settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, use_cache=False, **settings)
    auto = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
    return auto.from_config(config, attn_implementation=attention)


def diffusers_unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(WIDTH, WIDTH),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=HEADS,
        cross_attention_dim=WIDTH,
    )


def mochi():
    widths = dict.fromkeys(["pooled_projection_dim", "text_embed_dim", "time_embed_dim"], WIDTH)
    return diffusers.MochiTransformer3DModel(
        num_attention_heads=HEADS, attention_head_dim=WIDTH // HEADS, num_layers=LAYERS, **widths
    )


def encoder():
    layers = [nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(LAYERS)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers)


def recipe_unet():
    shape = {"multipliers": (1, 1), "blocks": 1, "heads": HEADS, "attention_levels": (0,)}
    return UNet(channels=4, width=WIDTH, text_width=WIDTH, **shape)


NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
GPT2_SIZES = {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS}
CONFIGS = {
    "gpt2": GPT2_SIZES | {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "llama": SIZES,
    "bert": SIZES | NO_DROPOUT,
    "vit": SIZES | NO_DROPOUT | {"image_size": 2 * SIDE, "patch_size": 2},
    "t5": SIZES | {"d_kv": WIDTH // HEADS, "d_ff": 4 * WIDTH, "dropout_rate": 0, "feed_forward_proj": "gated-gelu"},
}
CASES = {
    **{
        f"{kind}-{attention}": Case(
            functools.partial(from_config, kind, attention, **settings), images if kind == "vit" else text
        )
        for kind, settings in CONFIGS.items()
        for attention in ("sdpa", "eager")
    },
    "gpt2-eager-dropout": Case(functools.partial(from_config, "gpt2", "eager", **GPT2_SIZES), text),
    "bert-eager-dropout": Case(functools.partial(from_config, "bert", "eager", **SIZES), text),
    "diffusers-unet": Case(diffusers_unet, latents, layers=1),
    "mochi": Case(mochi, clips),
    "torch-encoder": Case(encoder, text),
    "recipe-gpt": Case(
        functools.partial(GPT, vocabulary=VOCABULARY, context=TOKENS, layers=LAYERS, heads=HEADS, width=WIDTH), text
    ),
    "recipe-quiz": Case(
        functools.partial(QuizTransformer, grid_size=4, layers=LAYERS, heads=HEADS, width=WIDTH), quizzes
    ),
    "recipe-unet": Case(recipe_unet, lambda rows: (*latents(rows), torch.ones(rows, 4, dtype=torch.bool)), layers=1),
}


class Allocations(TorchDispatchMode):
    """Follows the memory that ops allocate. Saved-tensor hooks would displace the very hooks that are measured."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.storages.update(storages_in(result) - storages_in((args, kwargs)))
        return result


def storages_in(value):
    return {leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)}


def kept_bytes(forward, inputs):
    with Allocations() as allocations:
        graph = tree_leaves(forward(*inputs))[0].grad_fn
    gc.collect(0)
    assert graph is not None
    return sum(storage.nbytes() for storage in allocations.storages)


def plain_bf16(model, device):
    for layer in model.to(device, torch.bfloat16).modules():
        if isinstance(layer, nn.Linear):  # A model that was not written for bf16 makes some fp32 features.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return lambda *inputs: model(*(x.bfloat16() if x.is_floating_point() else x for x in inputs))


def autocast(model, device, dtype=torch.bfloat16):
    return torch.autocast(device.type, dtype)(model.to(device))


def prepared(precision, model, device):
    return mezzo.Runtime(precision, device).prepare(model)


# Each makes a model's forward. A CPU's autocast has other lists than CUDA's, and keeps less.
SETTINGS = {
    "plain bf16": plain_bf16,
    "bf16-true": functools.partial(prepared, "bf16-true"),
    "with int8": functools.partial(prepared, mezzo.Policy.parse("bf16-true").replace(activations="int8")),
    "autocast": autocast,
    "bf16": functools.partial(prepared, "bf16"),
    "fp16": functools.partial(prepared, "fp16"),
}


def measure(case, setting, device):
    torch.manual_seed(0)
    forward = setting(case.model().train(), device)
    small, large = (kept_bytes(forward, [x.to(device) for x in case.inputs(rows)]) for rows in (2, 4))
    return (large - small) / (2 * TOKENS * case.layers * WIDTH)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for library in (transformers, diffusers):
        library.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "In CPU autocast")

    print(f"{'':20}" + "".join(f"{name:>12}" for name in SETTINGS))
    for name in options.cases:
        cells = (measure(CASES[name], setting, options.device) for setting in SETTINGS.values())
        print(f"{name:20}" + "".join(f"{cell:12.1f}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
