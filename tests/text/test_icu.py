import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres.text.icu import (
    MAX_NESTING_DEPTH,
    Argument,
    Count,
    IcuError,
    QuotedText,
    Selector,
    merge_text_nodes,
    parse_message,
    serialize_message,
)

FRAGMENTS = ["{", "}", "'", "''", "#", "a", " ", "|", "{x}", "{n, plural, ", "{g,select,", "other {", "=1{", "}}"]


def unquote_nodes(nodes):
    """Return the meaning of `nodes`, which does not depend on what is quoted."""
    result = []
    for node in nodes:
        if isinstance(node, Selector):
            node = Selector(node.name, node.kind, {k: unquote_nodes(v) for k, v in node.branches.items()}, node.offset)
        result.append(node.text if isinstance(node, QuotedText) else node)
    return merge_text_nodes(result)


def test_parse_message_reads_all_node_types():
    nodes = parse_message("It''s {n,plural, offset:1\n  =0 {{who}'s} other {# '#{'}} #")
    branches = {"=0": [Argument("{who}"), "'s"], "other": [Count("n", 1), " ", QuotedText("#{")]}
    assert nodes == ["It's ", Selector("n", "plural", branches, 1), " #"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{n, plural, other {a}", "expected a key"),
        ("{n, plural, }", "expected a key"),
        ("{n, plural, other {a", "no closing brace"),
        ("{n, plural, one {a} one {b}}", "repeated"),
        ("{name", "not closed"),
    ],
)
def test_parse_message_rejects_invalid_syntax(text, cause):
    with pytest.raises(IcuError, match=cause):
        parse_message(text)


def test_parse_message_limits_nesting():
    message = "{g, select, other {" * MAX_NESTING_DEPTH + "}}" * MAX_NESTING_DEPTH
    assert serialize_message(parse_message(message)) == message
    with pytest.raises(IcuError, match=f"more than {MAX_NESTING_DEPTH} levels"):
        parse_message("{g, select, other {" * 50_000)


def test_parse_message_does_not_recurse_on_plain_braces():
    message = "{" * 50_000 + "}" * 50_000
    assert parse_message(message) == [Argument(message)]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))
def test_any_branch_is_rejected_or_round_trips(content):
    try:
        nodes = parse_message(f"{{n, plural, other {{{content}}}}}")
    except IcuError:
        return
    assert unquote_nodes(parse_message(serialize_message(nodes))) == unquote_nodes(nodes)


TEXT_NODES = st.text("{}#'|a ", max_size=4) | st.sampled_from([QuotedText("{a'"), QuotedText("#"), Argument("{x}")])


@given(st.lists(TEXT_NODES, max_size=5), st.sampled_from(["plural", "select"]))
def test_any_text_survives_serialization(branch, kind):
    nodes = [Selector("n", kind, {"other": branch})]
    assert unquote_nodes(parse_message(serialize_message(nodes))) == unquote_nodes(nodes)
