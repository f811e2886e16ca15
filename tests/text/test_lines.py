import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import UserError
from hf_lowres.text.lines import MAX_LINE_CHARACTERS, read_line_blocks


def read_all_lines(content, encoding=None, block_size=1 << 20):
    stream = io.BytesIO(content)
    pipe = type("Pipe", (), {"read1": lambda self, size: stream.read(min(size, block_size))})()
    return [line for lines in read_line_blocks(pipe, "f.txt", encoding) for line in lines]


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n\r\0\ufeff"))),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(1, 9),
)
def test_read_line_blocks_supports_any_terminator_bom_and_block_size(texts, terminator, encoding, block_size):
    assert read_all_lines("".join(text + terminator for text in texts).encode(encoding), block_size=block_size) == texts


def test_read_line_blocks_ignores_unicode_line_separators():
    assert read_all_lines("a\u2028b\x85c\fd\re\nlast".encode()) == ["a\u2028b\x85c\fd\re", "last"]


def test_read_line_blocks_requires_explicit_legacy_encoding():
    content = "one\ngrün\n".encode("cp1252")
    with pytest.raises(UserError, match=r"f\.txt, line 2: not UTF-8.*encoding="):
        read_all_lines(content)
    assert read_all_lines(content, "latin1") == ["one", "grün"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ab\n".encode("utf-16-le"), "not UTF-8"),
        (b"\n" + b"a" * (MAX_LINE_CHARACTERS + 1), "line 2: over"),
    ],
    ids=["utf-16 without BOM", "overlong line"],
)
def test_read_line_blocks_rejects_nul_bytes_and_overlong_lines(content, message):
    with pytest.raises(UserError, match=message):
        read_all_lines(content)


def test_read_line_blocks_splits_at_cr_only_without_lf():
    assert read_all_lines(b"a\rb\rc\r") == ["a", "b", "c"]
    assert read_all_lines(b"a\rb\rc\n") == ["a\rb\rc"]
