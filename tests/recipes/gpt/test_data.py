import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mezzo.errors import UsageError
from mezzo.recipes.gpt import text
from mezzo.recipes.gpt.data import ShuffledWindows, held_out_batches, load_corpus

TEXT = "Où est le café? 猫 🙂\n\nIt is here.\n" * 10


def load(path, context=4):
    return load_corpus(str(path), None, context, path.parent)


def decoded(corpus):
    chunks = [*corpus.train.chunks(), *corpus.held_out.chunks()]
    return corpus.vocabulary.decode(np.concatenate(chunks).tolist())


def write_bins(folder, train, val):
    folder.mkdir()
    np.array(train, dtype="<u2").tofile(folder / "train.bin")
    np.array(val, dtype="<u2").tofile(folder / "val.bin")
    return folder


def counting(tmp_path, length):
    """Tokens that equal their own positions."""
    return load(write_bins(tmp_path / "bins", range(length), range(length)), context=1).train


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_way_of_saving_gives_the_same_tokens(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 7)
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    corpus = load(tmp_path / "a.txt")
    assert decoded(corpus) == TEXT
    assert len(corpus.held_out) == len(TEXT) // 10


@given(st.text(st.characters(exclude_characters="\0\r\ufeff", exclude_categories=["Cs"])), st.integers(1, 9))
def test_pieces_join_to_the_text(tmp_path_factory, content, size):
    path = tmp_path_factory.getbasetemp() / "chunks.txt"
    path.write_bytes(content.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_CHARACTERS", size)
        assert "".join(text.read_chunks([path])) == content


@pytest.mark.parametrize("letters", [255, 256, 257, 70_000])
def test_large_alphabets_do_not_wrap(tmp_path, letters):
    content = "".join(map(chr, range(0x10000, 0x10000 + letters)))
    (tmp_path / "a.txt").write_text(content, encoding="utf-8")
    assert decoded(load(tmp_path / "a.txt")) == content


def test_a_folder_is_read_in_order_and_strays_are_named(tmp_path, caplog):
    folder = tmp_path / "books"
    (folder / "c").mkdir(parents=True)
    contents = {"c/d.md": "third\n" * 9, "b.TXT": "second\n", "a.txt": "first", "a0.txt": ""}
    for name, content in (contents | {".DS_Store": "\0", "._a.txt": "\0", "cover.png": "\0"}).items():
        (folder / name).write_text(content)
    assert decoded(load(folder)) == "first\nsecond\n" + "third\n" * 9
    assert ".DS_Store, ._a.txt, cover.png" in caplog.text


def test_the_digest_sees_letters_and_order(tmp_path):
    digests = []
    for content in ("ab" * 50, "ab" * 50, "ac" * 50, "ab" * 49 + "ba"):
        (tmp_path / "a.txt").write_text(content)
        digests.append(load(tmp_path / "a.txt").digest())
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_token_files_are_used_as_they_are(tmp_path):
    folder = write_bins(tmp_path / "bins", [1, 2, 3, 4, 5], [9, 8, 7, 6, 65535])
    (folder / "meta.pkl").write_bytes(b"not a pickle")
    for path in (folder, folder / "train.bin"):
        corpus = load(path)
        assert (decoded(corpus), corpus.vocabulary.size) == ("1 2 3 4 5 9 8 7 6 65535", 65536)
    with pytest.raises(UsageError, match="token numbers below 65536"):
        corpus.vocabulary.encode("1 two")


@pytest.mark.parametrize(("content", "message"), [(None, "is missing"), (b"", "is empty"), (b"abc", "odd")])
def test_a_bad_token_file_is_named(tmp_path, content, message):
    folder = write_bins(tmp_path / "bins", range(9), range(9))
    (folder / "val.bin").unlink()
    if content is not None:
        (folder / "val.bin").write_bytes(content)
    with pytest.raises(UsageError, match=rf"val\.bin.*{message}"):
        load(folder)


def test_tokenising_holds_a_fraction_of_the_text(tmp_path):
    size = 30_000_000
    (tmp_path / "a.txt").write_bytes(b"some words" * (size // 10))
    tracemalloc.start()
    try:
        corpus = load(tmp_path / "a.txt")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(corpus.train) + len(corpus.held_out) == size
    assert peak < size / 2


def test_an_epoch_visits_each_window_once_and_the_next_differs(tmp_path):
    windows = ShuffledWindows(counting(tmp_path, 808), context=8, batch_size=10, seed=0)
    first, second = (torch.cat([windows[batch] for batch in range(start, start + 10)]) for start in (0, 10))
    assert first[:, 1:].unique().numel() == second[:, 1:].unique().numel() == 800
    assert (first.diff(dim=1) == 1).all()
    assert not torch.equal(first[:, 0].argsort(), second[:, 0].argsort())
    assert torch.equal(windows[3], first[30:40])


@pytest.mark.parametrize("length", [9, 15, 16, 17, 24])
def test_short_texts_give_whole_windows_and_reach_both_ends(tmp_path, length):
    batch = ShuffledWindows(counting(tmp_path, length), context=8, batch_size=200, seed=0)[0]
    assert (batch.shape, batch.min(), batch.max()) == ((200, 9), 0, length - 1)


@pytest.mark.parametrize("length", [9, 97, 100])
def test_evaluation_predicts_each_held_out_token_once(tmp_path, length):
    batches = held_out_batches(counting(tmp_path, length), context=8, batch_size=5, limit=1000)
    assert torch.cat([batch[:, 1:].flatten() for batch in batches]).tolist() == list(range(1, length))


def test_a_bounded_evaluation_is_spread_over_the_whole_part(tmp_path):
    (batch,) = held_out_batches(counting(tmp_path, 805), context=8, batch_size=5, limit=32)
    assert batch[:, 0].tolist() == [0, 200, 400, 600]
