"""Dictionary entries from the interlanguage links of the articles in a Wikipedia category."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import regex

from hf_lowres.errors import UserError
from hf_lowres.lexicon.dictionaries.entries import Entry
from hf_lowres.lexicon.dictionaries.mediawiki import MediaWiki, MediaWikiApiError
from hf_lowres.progress import create_progress_bar, log
from hf_lowres.text.languages import Direction, get_base_language

_ARTICLE_NAMESPACE = 0
_CATEGORY_NAMESPACE = 14
# Editions whose subdomain differs from the language code.
_EDITIONS = {
    "bho": "bh",
    "fil": "tl",
    "gsw": "als",
    "lzh": "zh-classical",
    "nan": "zh-min-nan",
    "nb": "no",
    "rup": "roa-rup",
    "sgs": "bat-smg",
    "vro": "fiu-vro",
    "yue": "zh-yue",
}
# A disambiguation suffix, as in "Mouse (computing)".
_QUALIFIER = regex.compile(r"(?<=\S)(?: \([^()]*\)| ?（[^（）]*）)$")


def get_edition(language: str) -> str:
    """Return the Wikipedia subdomain for a language code."""
    base_language = get_base_language(language)
    return _EDITIONS.get(base_language, base_language)


def walk_category(
    name: str, direction: Direction, depth: int, api_url: str | None = None, contact: str | None = None
) -> Iterator[Entry]:
    """Yield the source and target titles of each article in a category and its subcategories.

    The traversal is breadth-first, so a category with several parents is read once, at its minimum depth.

    Args:
        name: The category's name in the source language's Wikipedia.
        direction: The source and target languages.
        depth: The maximum subcategory depth; 0 reads only the category itself.
        api_url: The URL of another wiki's `api.php`.
        contact: An e-mail address or URL for the User-Agent header.
    """
    source_edition, target_edition = map(get_edition, direction)
    if source_edition == target_edition:
        raise UserError(
            f"{direction.src} and {direction.tgt} share one Wikipedia edition. Choose languages with separate editions."
        )
    wiki = MediaWiki(f"https://{source_edition}.wikipedia.org/w/api.php" if api_url is None else api_url, contact)
    queue = deque([(name, 0)])
    visited_categories = {name}
    articles = set()
    linked_articles = set()
    with create_progress_bar("Reading categories", 1, " categories") as progress:
        while queue:
            category, level = queue.popleft()
            for page in _iterate_members(wiki, category, target_edition):
                title = page["title"]
                if page["ns"] == _CATEGORY_NAMESPACE:
                    if level < depth and title not in visited_categories and title.partition(":")[2] != name:
                        visited_categories.add(title)
                        queue.append((title, level + 1))
                elif page["ns"] == _ARTICLE_NAMESPACE:
                    articles.add(title)
                    for link in page.get("langlinks", []):
                        # A link to a section points to an article on a broader topic.
                        if "#" not in link["title"]:
                            linked_articles.add(title)
                            yield Entry(_QUALIFIER.sub("", title), _QUALIFIER.sub("", link["title"]), 1.0)
            progress.total = len(visited_categories)
            progress.update()
    if not articles:
        raise UserError(
            f"{wiki.url} has no articles in the category '{name}', to depth {depth}. "
            f"Use the spelling and capitalization of the {source_edition} Wikipedia, or raise --depth."
        )
    log.info("%d of %d articles have a title in the %s Wikipedia.", len(linked_articles), len(articles), target_edition)


def _iterate_members(wiki: MediaWiki, category: str, target_edition: str) -> Iterator[dict[str, Any]]:
    query = {
        "generator": "categorymembers",
        "gcmnamespace": f"{_ARTICLE_NAMESPACE}|{_CATEGORY_NAMESPACE}",
        "gcmlimit": "max",
        "prop": "langlinks",
        "lllang": target_edition,
        "lllimit": "max",
    }
    # A name with a colon may already have a localized prefix, such as `Kategorie:`. Every wiki accepts `Category:`.
    if ":" in category:
        try:
            yield from wiki.iterate_pages(**query, gcmtitle=category)
            return
        except MediaWikiApiError as error:
            if error.code != "invalidcategory":
                raise
    yield from wiki.iterate_pages(**query, gcmtitle=f"Category:{category}")
