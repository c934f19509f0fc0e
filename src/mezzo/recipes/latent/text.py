"""Frozen text encoders: a built-in one that needs no download, and T5."""

import functools
import hashlib
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mezzo.errors import UsageError
from mezzo.recipes.hub import from_pretrained, pretrained_tokenizer

# B captions, T tokens, D width.

NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_NUMERALS = {str(number): word for number, word in enumerate(NUMBER_WORDS)}
# Over each character's kind, from `_kind`: a run of letters with their marks, or a symbol or ideograph with its own.
_WORD = re.compile(r"L[LM]*|SM*")
_POSITION_SCALE = 0.3  # Enough to tell word order, and little enough that a word means the same anywhere.


class Text(NamedTuple):
    """Encoded captions, padded to the longest. Each has at least one token, so attention always has a key."""

    embeddings_BTD: Tensor
    mask_BT: Tensor
    """True at tokens, and false at padding."""

    @classmethod
    def pad(cls, captions: Sequence[Tensor], device: torch.device) -> Self:
        lengths = torch.tensor([len(tokens_TD) for tokens_TD in captions])
        embeddings_BTD = pad_sequence(list(captions), batch_first=True)
        return cls(embeddings_BTD.to(device), (torch.arange(embeddings_BTD.shape[1]) < lengths[:, None]).to(device))


def words(caption: str) -> list[str]:
    text = unicodedata.normalize("NFKC", caption).casefold().replace("\ufe0f", "")  # That only asks for colour.
    found = (text[slice(*word.span())] for word in _WORD.finditer("".join(map(_kind, text))))
    return [_NUMERALS.get(word, word) for word in found]


def _kind(character: str) -> str:
    if "\u3040" <= character <= "\u30ff" or "\u3400" <= character <= "\u9fff":  # Written without spaces.
        return "S"
    return unicodedata.category(character)[0].replace("N", "L")


class WordEncoder(nn.Module):
    """Gives each word a fixed direction made from its hash. The denoiser learns what the directions mean."""

    positions_TD: Tensor
    fingerprint = ""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        channel = torch.arange(width)
        angles_TD = torch.arange(length)[:, None] * 100 ** -(channel // 2 * 2 / width) + channel % 2 * math.pi / 2
        self.register_buffer("positions_TD", _POSITION_SCALE * angles_TD.sin())

    def forward(self, captions: Sequence[str]) -> list[Tensor]:
        length, width = self.positions_TD.shape
        tokens = [[*words(caption)[: length - 1], "</s>"] for caption in captions]
        return [
            torch.from_numpy(np.stack([_direction(word, width) for word in row])).to(self.positions_TD)
            + self.positions_TD[: len(row)]
            for row in tokens
        ]


@functools.lru_cache(maxsize=2**16)
def _direction(word: str, width: int) -> np.ndarray:
    """A hash, not a seeded generator, since a stored run needs the same signs from every release of every library."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(word.encode()).digest(math.ceil(width / 8)), np.uint8))
    return np.where(bits[:width], 1, -1)


class T5Encoder(nn.Module):
    def __init__(self, source: str, width: int, length: int) -> None:
        super().__init__()
        if (actual := t5_width(source)) != width:
            raise UsageError(f"{source} has a width of {actual}, not {width}. Leave 'text_width' out, or use another.")
        self.tokenizer, self.length = pretrained_tokenizer(source), length
        self.t5, report = from_pretrained("AutoModelForTextEncoding", source, output_loading_info=True)
        if report["missing_keys"]:
            raise UsageError(f"{source} lacks the weight {min(report['missing_keys'])}. Use a complete T5.")
        # Enough of each weight to tell one T5 from another, wherever it is stored.
        corners = torch.cat([weight.detach().flatten()[:64] for weight in self.t5.parameters()])
        self.fingerprint = hashlib.sha256(repr(corners.tolist()).encode()).hexdigest()

    def forward(self, captions: Sequence[str]) -> list[Tensor]:
        tokens = self.tokenizer(
            list(captions), padding=True, truncation=True, max_length=self.length, return_tensors="pt"
        ).to(self.t5.device)
        states_BTD = self.t5(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask).last_hidden_state
        return [states_TD[mask_T.bool()] for states_TD, mask_T in zip(states_BTD, tokens.attention_mask, strict=True)]


def t5_width(source: str) -> int:
    config = from_pretrained("AutoConfig", source)
    if config.model_type not in ("t5", "mt5", "umt5"):
        raise UsageError(f"{source} is a {config.model_type}, not a T5. Use a model such as google/flan-t5-small.")
    return int(config.d_model)


def check_same_encoder(fingerprint: str, assets: Mapping[str, object], source: str | None) -> None:
    if fingerprint != assets.get("text_encoder", ""):
        raise UsageError(
            f"{source or 'The built-in encoder'} is not the text encoder that this run was trained with. "
            "Point 'text_encoder' in the run's config.toml at that one."
        )


def build_text_encoder(source: str | None, width: int, length: int) -> WordEncoder | T5Encoder:
    """A module that turns captions into a matrix each, with a row for each token."""
    encoder = T5Encoder(source, width, length) if source else WordEncoder(width, length)
    return encoder.eval().requires_grad_(False)
