"""GPT-2's shape, weights and tokenizer, from the Hugging Face hub or a folder."""

from torch import Tensor

from mezzo.errors import UsageError
from mezzo.recipes.hub import from_pretrained, pretrained_tokenizer

# Options of transformers' GPT-2 that this model has no switch for, with the values that it computes.
_ARCHITECTURE = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}

_BLOCK_LAYERS = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_up": "mlp.c_fc",
    "mlp_down": "mlp.c_proj",
}


def read_shape(source: str) -> dict[str, int]:
    config = from_pretrained("AutoConfig", source)
    for option, values in (_ARCHITECTURE | {"n_inner": (None, 4 * getattr(config, "n_embd", 0))}).items():
        if (value := getattr(config, option, None)) not in values:
            raise UsageError(
                f"{source} has {option} = {value!r}, unlike GPT-2. Use a model such as openai-community/gpt2."
            )
    return {
        "layers": config.n_layer,
        "heads": config.n_head,
        "width": config.n_embd,
        "context": config.n_positions,
    }


def read_tokenizer(source: str) -> str:
    """The tokenizer as the text of a tokenizer.json."""
    return str(pretrained_tokenizer(source).backend_tokenizer.to_str())


def read_weights(source: str, context: int, vocabulary: int) -> dict[str, Tensor]:
    """A state dict for `GPT`, cut down to the first `context` positions and `vocabulary` tokens."""
    gpt2, report = from_pretrained("GPT2Model", source, output_loading_info=True)
    if report["missing_keys"]:
        raise UsageError(f"{source} lacks the weight {min(report['missing_keys'])}. Use a complete GPT-2.")
    theirs = gpt2.state_dict()
    if (known := len(theirs["wte.weight"])) < vocabulary:
        raise UsageError(f"{source} knows {known} tokens, but the tokenizer has {vocabulary}. Use its own.")
    ours = {
        "tokens.weight": theirs["wte.weight"][:vocabulary],
        "lm_head.weight": theirs["wte.weight"][:vocabulary],
        "positions.weight": theirs["wpe.weight"][:context],
        "norm.weight": theirs["ln_f.weight"],
        "norm.bias": theirs["ln_f.bias"],
    }
    for block in range(gpt2.config.n_layer):
        for our_layer, their_layer in _BLOCK_LAYERS.items():
            for kind in ("weight", "bias"):
                # GPT-2 stores a layer's matrix as (in, out). `t` leaves vectors as they are.
                ours[f"blocks.{block}.{our_layer}.{kind}"] = theirs[f"h.{block}.{their_layer}.{kind}"].t()
    return ours
