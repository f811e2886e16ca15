from pathlib import Path

import pytest

from hf_lowres import UserError
from hf_lowres.corpus import monolingual
from hf_lowres.corpus.load import parse_data, read_monolingual
from hf_lowres.corpus.table import Corpus

PAGE = """<!DOCTYPE html><html><head><title>Titel</title><style>p { color: red }</style></head>
<body><nav><ul><li>Start</ul></nav><H1>Ein <i>gro&szlig;</i>es   Haus</H1>
<p>Der Hund bellt. Die Katze
schläft!<br>Es regnet.<!-- nichts --><script>if (a < b) alert("x")</script>
<table><tr><td>12,5<td>Der Hund bellt.</table><div hidden><p>Versteckt</p></div>
<p><ruby>漢<rt>kan</rt></ruby>字 &lt;3</body></html>"""


def read_sentences(name, content, code="de"):
    Path(name).write_text(content, encoding="utf-8")
    return monolingual.segment_sentences(read_monolingual(parse_data(name), code), "mono_tgt")


def test_read_html_extracts_visible_sentences():
    corpus = read_sentences("page.HTML", PAGE)
    expected = ["Ein großes Haus", "Der Hund bellt.", "Die Katze schläft!", "Es regnet.", "Der Hund bellt.", "漢字 <3"]
    assert corpus.sources == expected
    assert monolingual.find_drop_reasons(corpus, None).tolist() == [None] * 4 + ["duplicate", None]


def test_read_html_accepts_deep_nesting():
    assert read_sentences("page.html", "<div>" * 2000 + "Tief unten." + "</div>" * 2000 + "<p>Oben.").sources == [
        "Tief unten.",
        "Oben.",
    ]


@pytest.mark.parametrize("content", ["", "<html><script>var a;</script></html>"])
def test_read_html_rejects_page_without_text(content):
    with pytest.raises(UserError, match="is empty"):
        read_sentences("page.html", content)


def test_check_language_without_identifier_relies_on_cld2():
    english = "The weather was fine, and so we all went for a long walk along the river.\n" * 5
    with pytest.raises(UserError, match=r"should be German text, but plain.txt looks like English"):
        monolingual.check_language(read_sentences("plain.txt", english), "mono_tgt", "fr", None, "")
    with pytest.raises(UserError, match="looks like English"):
        monolingual.check_language(read_sentences("plain.txt", english, "hch"), "mono_tgt", "en", None, "")
    assert monolingual.check_language(read_sentences("plain.txt", english, "hch"), "mono_tgt", "es", None, "") is None


def test_corpus_save_and_load_round_trip():
    corpus = read_sentences("plain.txt", "Eins\u2028zwei. NA\n")
    corpus.save(Path("text.arrow"))
    assert Corpus.load(Path("text.arrow")) == corpus
