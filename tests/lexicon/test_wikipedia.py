import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlparse

import pytest

from hf_lowres import UserError, load_corpus
from hf_lowres.lexicon.dictionaries import mediawiki
from hf_lowres.lexicon.dictionaries.dictionary_building import build_dictionary
from hf_lowres.lexicon.dictionaries.wikipedia import get_edition
from hf_lowres.text.languages import normalize_language

CATEGORIES = {
    "Technik": [
        "Datei:A.png",
        "Datei:B.png",
        "Maus (Gerät)",
        "Rechner",
        "Lokales",
        "Taste",
        "Kategorie:Netz: Dienste",
        "Kategorie:Code",
    ],
    "Netz: Dienste": ["Kategorie:Technik", "Kategorie:Code", "Post", "Rechner"],
    "Code": ["C++", "Kategorie:Tief"],
    "Tief": ["Stapel", "Kategorie:Code"],
}
LINKS = {
    "Maus (Gerät)": {"en": "Mouse (computing)", "ja": "マウス (コンピュータ)"},
    "Rechner": {"en": "Computer"},
    "Taste": {"en": "Keyboard#Keys"},
    "Post": {"en": "Mail"},
    "C++": {"en": "C++"},
    "Stapel": {"en": "Stack"},
    "Kategorie:Code": {"en": "Category:Code"},
}
MAXLAG_RESPONSE = (200, {"Retry-After": "7"}, {"error": {"code": "maxlag", "info": "Lagged"}})


def create_category_response(parameters):
    """Simulate a German wiki: two members and one link per response, with namespaces filtered after pagination."""
    prefix, _, name = parameters["gcmtitle"].partition(":")
    if prefix not in ("Category", "Kategorie"):
        return {"error": {"code": "invalidcategory", "info": "Not a category"}}
    members = CATEGORIES.get(name, [])
    start = int(parameters.get("gcmcontinue", 0))
    link_offset = int(parameters.get("llcontinue", 0))
    pages = [{"ns": {"Kategorie": 14, "Datei": 6}.get(title.split(":")[0], 0), "title": title} for title in members]
    pages = [page for page in pages[start : start + 2] if str(page["ns"]) in parameters["gcmnamespace"].split("|")]
    linked_pages = [page for page in pages if parameters["lllang"] in LINKS.get(page["title"], {})][link_offset:]
    for page in linked_pages[:1]:
        page["langlinks"] = [{"lang": parameters["lllang"], "title": LINKS[page["title"]][parameters["lllang"]]}]
    response = {"query": {"pages": pages}} if pages else {}
    if linked_pages[1:]:
        return response | {"continue": {"gcmcontinue": start, "llcontinue": link_offset + 1, "continue": "||"}}
    continuation = {"continue": {"gcmcontinue": start + 2, "continue": "gcmcontinue||"}} if members[start + 2 :] else {}
    return response | continuation | {"batchcomplete": True}


class WikiRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        parameters = dict(parse_qsl(urlparse(self.path).query))
        self.server.requests.append(parameters | {"agent": self.headers["User-Agent"]})
        status, headers, content = (
            self.server.responses.pop(0) if self.server.responses else (200, {}, create_category_response(parameters))
        )
        if status:
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())


@pytest.fixture
def wiki(monkeypatch):
    """A local server that sends its queued `responses` first. Status 0 closes the connection."""
    with HTTPServer(("127.0.0.1", 0), WikiRequestHandler) as server:
        server.requests = []
        server.responses = []
        server.retry_delays = []
        monkeypatch.setattr(mediawiki, "sleep", server.retry_delays.append)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def build_from_category(wiki, category="Technik", tgt="en", scheme="http://", **options):
    url = f"{scheme}127.0.0.1:{wiki.server_port}/w/api.php"
    return [entry[:2] for entry in build_dictionary(None, "de", tgt, wikipedia=category, api_url=url, **options)]


def test_walk_category_paginates_each_category_once_to_the_depth(wiki):
    top_level_pairs = [("Maus", "Mouse"), ("Rechner", "Computer")]
    assert build_from_category(wiki, depth=0) == top_level_pairs
    assert build_from_category(wiki, "Kategorie:Technik", depth=1) == sorted(
        [*top_level_pairs, ("C++", "C++"), ("Post", "Mail")]
    )
    wiki.requests.clear()
    pairs = build_from_category(wiki, depth=99, output="words.csv", contact="me@example.org")
    assert pairs == sorted([*top_level_pairs, ("C++", "C++"), ("Post", "Mail"), ("Stapel", "Stack")])
    assert [tuple(row.values()) for row in load_corpus("words.csv", "de", "en")["translation"]] == pairs
    assert sum("continue" not in parameters for parameters in wiki.requests) == len(CATEGORIES)
    for parameters in wiki.requests:
        assert parameters["agent"].startswith("hf-lowres/")
        assert "me@example.org" in parameters["agent"]
        assert (parameters["maxlag"], parameters["formatversion"]) == ("5", "2")


def test_walk_category_handles_colons_in_names_and_edition_codes(wiki):
    assert build_from_category(wiki, "Netz: Dienste", depth=0) == [("Post", "Mail"), ("Rechner", "Computer")]
    assert build_from_category(wiki, tgt="Japanese") == [("Maus", "マウス")]
    assert [get_edition(normalize_language(code)) for code in ("zh_TW", "nob", "tl", "gsw")] == [
        "zh",
        "no",
        "tl",
        "als",
    ]


def test_mediawiki_retries_with_backoff_and_honors_retry_after(wiki):
    truncated_response = (200, {"Content-Length": "99"}, b"{")
    wiki.responses += [
        MAXLAG_RESPONSE,
        (503, {}, b""),
        (429, {"Retry-After": "33"}, b""),
        (0, {}, b""),
        truncated_response,
    ]
    assert build_from_category(wiki, "Tief", depth=0) == [("Stapel", "Stack")]
    assert wiki.retry_delays == [7, 10, 33, 40, 80]


@pytest.mark.parametrize(
    ("responses", "options", "message"),
    [
        ([MAXLAG_RESPONSE] * 6, {}, r"still unavailable \(maxlag\)"),
        ([(429, {"Retry-After": "86400"}, b"")], {}, r"still unavailable \(HTTP 429\)"),
        ([(403, {}, b"")], {}, "HTTP 403. .* --contact"),
        ([(404, {}, b"")], {}, "HTTP 404. Give --api-url"),
        ([(0, {}, b"")], {}, "Cannot reach .* Check the connection"),
        ([(200, {}, b"<html>")], {}, "did not return an API response"),
        ([(200, {}, {"error": {"code": "invalidtitle", "info": "Bad title"}})], {}, r"Bad title \(invalidtitle\)"),
        ([(200, {}, {"continue": {"gcmcontinue": "0"}})] * 2, {}, "same continuation token twice"),
        ([], {"category": "technik"}, "no articles in the category 'technik'.* capitalization"),
        ([], {"tgt": "fr"}, "no entries in Technik. Check --tgt-lang"),
        ([], {"tgt": "de_CH"}, "share one Wikipedia"),
        ([], {"scheme": ""}, "not a valid API URL"),
        ([], {"min_score": 0.5}, "--min-score is for DATA or --phrase-table, not for --wikipedia"),
    ],
)
def test_walk_category_reports_failures_and_writes_nothing(wiki, responses, options, message):
    wiki.responses += responses
    with pytest.raises(UserError, match=message):
        build_from_category(wiki, output="words.tsv", **options)
    assert not any(Path().iterdir())


def test_mediawiki_enforces_request_and_response_limits(wiki, monkeypatch):
    monkeypatch.setattr(mediawiki, "MAX_REQUESTS", 3)
    with pytest.raises(UserError, match=r"over 3 requests. Lower --depth"):
        build_from_category(wiki)
    assert len(wiki.requests) == 3
    monkeypatch.setattr(mediawiki, "MAX_RESPONSE_BYTES", 10)
    with pytest.raises(UserError, match="MB in one response"):
        build_from_category(wiki)
