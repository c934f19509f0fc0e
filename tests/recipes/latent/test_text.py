import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, T5Config, T5EncoderModel

from mezzo import MezzoError
from mezzo.recipes.latent.text import Text, WordEncoder, build_text_encoder, check_same_encoder, embed_all, words
from mezzo.recipes.unet import RECIPE
from tests.support import cpu_runtime, relative_error

T5 = "google/flan-t5-small"
CAPTIONS = ["a red seven", "", "a very much longer caption, which the others are padded to", "blue"]


def test_spelling_does_not_change_the_words():
    assert words("  A RED-7,\n\uff43afe\u0301! ") == ["a", "red", "seven", "caf\u00e9"]
    assert words("\u8d64\u3044cat") == ["\u8d64", "\u3044", "cat"]


def test_marks_and_emoji_tell_captions_apart():
    hindi, animals = ["\u0915\u093e\u0932\u093e", "\u0915\u0947\u0932\u093e"], ["\U0001f431", "\U0001f436"]
    assert words(" ".join(hindi) + "".join(animals)) == [*hindi, *animals]


def test_a_words_direction_is_the_same_in_every_release():
    ((word, _),) = WordEncoder(16, 4)(["red"])
    assert "".join("+" if value > 0 else "-" for value in word) == "+-++--+++++-----"


def test_a_word_is_recognisable_anywhere_and_order_still_shows():
    (red_first, blue_second, _), (_, red_second, _) = WordEncoder(256, 4)(["red blue", "blue red"])
    assert 0.95 < torch.cosine_similarity(red_first, red_second, 0) < 0.9999
    assert torch.cosine_similarity(red_second, blue_second, 0).abs() < 0.25


@given(st.lists(st.text(), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 5))
def test_any_caption_has_from_one_token_to_the_limit(captions, width, length):
    embedded = WordEncoder(width, length)(captions)
    embeddings, mask = Text.pad(embedded, torch.device("cpu"))
    assert mask[:, 0].all()
    assert mask.shape[1] <= length
    assert torch.equal(embeddings[mask], torch.cat(embedded))
    assert not embeddings[~mask].any()


@pytest.fixture(scope="module")
def reference():
    t5, tokenizer = T5EncoderModel.from_pretrained(T5), AutoTokenizer.from_pretrained(T5)
    with torch.no_grad():
        return torch.cat([t5(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in CAPTIONS])


@pytest.fixture
def settings():
    return RECIPE.train_settings.for_new_run({"text_encoder": T5})


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16-true", 0.03), ("fp16", 0.005)])
def test_cached_embeddings_are_t5s_own(settings, reference, tmp_path, precision, tolerance):
    embed, _ = embed_all(CAPTIONS, settings, cpu_runtime(precision), tmp_path)
    assert relative_error(torch.cat(embed(CAPTIONS)), reference) < tolerance


def test_a_torn_or_stale_cache_is_not_trusted(settings, reference, tmp_path):
    rt = cpu_runtime("fp32")
    embed_all(CAPTIONS, settings, rt, tmp_path)
    (rows,) = tmp_path.glob("*.bin")
    rows.write_bytes(rows.read_bytes()[:5000])
    assert relative_error(torch.cat(embed_all(CAPTIONS, settings, rt, tmp_path)[0](CAPTIONS)), reference) < 1e-5
    shorter, _ = embed_all(CAPTIONS, dataclasses.replace(settings, text_length=3), rt, tmp_path)
    assert [len(tokens) for tokens in shorter(CAPTIONS)] == [3, 1, 3, 2]


def test_a_t5_is_known_by_its_weights_and_not_its_place(tmp_path):
    config = T5Config(vocab_size=32128, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    first, other = T5EncoderModel(config), T5EncoderModel(config)
    for name, t5 in {"first": first, "moved": first, "other": other}.items():
        t5.save_pretrained(tmp_path / name)
        AutoTokenizer.from_pretrained(T5).save_pretrained(tmp_path / name)
    prints = [build_text_encoder(str(tmp_path / name), 8, 4).fingerprint for name in ("first", "moved", "other")]
    check_same_encoder(prints[1], {"text_encoder": prints[0]}, "moved")
    with pytest.raises(MezzoError, match="not the text encoder that this run"):
        check_same_encoder(prints[2], {"text_encoder": prints[0]}, "other")
    with pytest.raises(MezzoError, match="does not exist"):
        build_text_encoder(str(tmp_path / "gone"), 8, 4)


@pytest.mark.parametrize(
    ("source", "width", "message"), [("distilbert/distilgpt2", 768, "not a T5"), (T5, 64, "width of 512, not 64")]
)
def test_the_wrong_model_is_refused(source, width, message):
    with pytest.raises(MezzoError, match=message):
        build_text_encoder(source, width, 8)
