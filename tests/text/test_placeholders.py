import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres.text.placeholders import (
    blank_protected_spans,
    find_placeholders,
    find_protected_spans,
    find_tag_pairs,
    keeps_placeholders,
)

from fixtures.sample_placeholders import CODE_SPANS, PLACEHOLDERS

PROSE = "50% sure, 5%ige Lösung, 20 % de plus, a < b and c > d, p <0.05, $5, R&D; {a set of words}, and/or, km/h, don`t"
MARKUP = st.lists(st.sampled_from([*"%{}<>/\\`$&'\"=ab1 ", "](", ")", "<a>", "</a>", "<b>", "</b>", "C:"])).map("".join)


def test_find_placeholders_finds_each_kind():
    assert [span[0] for span in find_placeholders(" x ".join(PLACEHOLDERS) + ".")] == PLACEHOLDERS


def test_find_protected_spans_adds_code_and_paths():
    expected = PLACEHOLDERS + CODE_SPANS
    assert [span[0] for span in find_protected_spans(" x ".join(expected) + ".")] == expected


@pytest.mark.parametrize("find_spans", [find_placeholders, find_protected_spans])
def test_prose_has_no_protected_spans(find_spans):
    assert find_spans(PROSE) == []


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("%1 of {all}", "{all}: %1", True),
        ("%1$s %2$d", "%2$d %1$s", True),
        ("<b>x</b> <i>y</i>", "<i>y</i> <b>x</b>", True),
        ("%s %d", "%d %s", False),
        ("<b>x</b>", "</b>x<b>", False),
        ("<b>x</b> <i>y</i>", "<b>x <i>y</i></b>", False),
        ("<b>x</b> y</i>", "<b>x </i>y</b>", False),
        ("%s", "%s %s", False),
        ("%d%%", "%d%%%", False),
    ],
)
def test_keeps_placeholders_allows_only_safe_reordering(source, translation, expected):
    assert keeps_placeholders(source, translation) is expected


@given(MARKUP)
def test_blank_protected_spans_keeps_offsets(text):
    assert len(blank_protected_spans(text)) == len(text)


@given(MARKUP)
def test_find_tag_pairs_never_cross(text):
    pairs = find_tag_pairs(text)
    assert not any(a.opening < b.opening < a.closing < b.closing for a in pairs for b in pairs)
