import gzip
import io
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mezzo import files
from mezzo.errors import UsageError
from mezzo.recipes.gpt.text import read_chunks
from mezzo.tools.script.running import Script

TEXTS = {
    "French": "Où est le café?\nIl était à côté.\n",
    "Russian": "Кошка спит на окне.\nИдёт дождь.\n",
    "Greek": "Η γάτα κοιμάται στο παράθυρο.\n",  # noqa: RUF001
    "Hebrew": "החתול ישן על החלון.\n",
    "Korean": "고양이가 창가에서 자고 있습니다.",
    "Chinese": "一只猫坐在窗边。",
    "Japanese": "猫が窓のそばで寝ています。",
}
BINARY = {
    "gzip": gzip.compress(b"some words" * 9, mtime=0),
    "noise": random.Random(0).randbytes(4096),
    "zeros": bytes(64),
    "small integers": bytes([1, 0, 0, 0, 2, 0, 0, 0]) * 8,
    "a zero inside text": b"some words\0 and some more words\n",
    "zeros after a mark": b"\xff\xfea\0" + bytes(64),
}
REFUSAL = r"a\.txt is not UTF-8 text: .*binary.*byte-order mark\. Save it as UTF-8"


@pytest.fixture(params=["whole", "streamed"])
def read(request, tmp_path):
    def read(content):
        path = tmp_path / "a.txt"
        path.write_bytes(content)
        return files.read_text(path, "caption") if request.param == "whole" else "".join(read_chunks([path]))

    return read


@pytest.mark.parametrize("language", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_ends_do_not_reach_the_text(read, language, encoding):
    text = TEXTS[language]
    assert read(("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)) == text


@given(st.text(st.characters(exclude_characters="\0\r\ufeff", exclude_categories=["Cs"])))
@example(".\nСъ")  # noqa: RUF001  The library prefers UTF-16 for this, if it may.
@example("+/v8 starts like UTF-7's mark")
@example("# coding: latin-1\né")
@example("\x1b[1m★§¶\x1b[0m")
def test_valid_utf_8_is_never_taken_for_anything_else(text):
    assert "".join(files.decode(io.BytesIO(text.encode()), "a.txt", "data")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("offset", range(4))
def test_a_character_may_lie_across_any_cut(read, encoding, offset):
    text = "a" * offset + "🙂" * 5000
    assert read(text.encode(encoding)) == text


def test_the_end_of_a_long_file_counts(read):
    text = "plain words\n" * 80_000 + "café"
    assert read(text.encode()) == text
    with pytest.raises(UsageError, match=REFUSAL):
        read(text.encode("cp1252"))


@pytest.mark.parametrize("language", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("copies", [1, 500])
def test_utf_16_needs_no_mark(read, language, encoding, copies):
    text = TEXTS[language] * copies
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["a", "café", "[[0,1],[2,3]]", '{"keep_fp32":["голова"]}', "a 🙂 cat"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_nor_does_it_for_a_short_text_that_is_no_prose(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_bytes_that_are_both_utf_16_and_a_legacy_text_are_refused(read):
    content = "кошка спит".encode("cp1251")
    assert content.decode("utf-16-le")
    with pytest.raises(UsageError, match=REFUSAL):
        read(content)


@pytest.mark.parametrize("word", ["кошка", "قطة", "แมว"])
def test_a_word_in_utf_16_is_refused_though_it_is_valid_utf_8(tmp_path, word):
    content = word.encode("utf-16-le")
    assert content.isascii()
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UsageError, match=REFUSAL):
        files.read_text(tmp_path / "a.txt", "caption")


@pytest.mark.parametrize(("language", "encoding"), [("French", "cp1252"), ("Russian", "cp1251"), ("Chinese", "gbk")])
def test_a_legacy_encoding_is_not_guessed_at(read, language, encoding):
    with pytest.raises(UsageError, match=REFUSAL):
        read(TEXTS[language].encode(encoding))


@pytest.mark.parametrize("kind", BINARY)
def test_a_binary_file_is_refused(read, kind):
    with pytest.raises(UsageError, match=REFUSAL):
        read(BINARY[kind])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_an_empty_file_is_an_empty_text(read, encoding):
    assert read("".encode(encoding)) == ""


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "cp1251"])
def test_a_script_may_be_in_utf_16_or_in_the_encoding_that_it_names(tmp_path, capsys, encoding):
    (tmp_path / "train.py").write_bytes("# coding: cp1251\nprint('кошка')".encode(encoding))
    Script(str(tmp_path / "train.py")).run()
    assert capsys.readouterr().out == "кошка\n"
