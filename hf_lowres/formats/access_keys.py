"""Access keys: the `_` of GTK and the `&` of Qt and Windows, which precede the underlined letter of a label."""

from collections.abc import Iterable

import regex

from hf_lowres.formats.rewrites import Rewrite, keep_text
from hf_lowres.text.placeholders import find_placeholders

_MAX_LABEL_LENGTH = 120
_MARKERS = "_&"
_HIDDEN = "\0"
_WORD = regex.compile(r"(?<![\w&])\p{L}{2,}+(?![\w&])")
_MARKED_WORD = {marker: regex.compile(rf"([\p{{L}}\p{{N}}]*){marker}([\p{{L}}\p{{N}}]+)") for marker in _MARKERS}
# What follows or precedes an identifier, a path or a shell expression, but not a word of a label.
_CODE_SUFFIX = regex.compile(r"[(=;'\"`’”]|\.\w")
_CODE_PREFIX = regex.compile(r"(?<=[.=?$%>'\"`‘“\\]|--[\w-]*)")
_APPENDED_KEY = regex.compile(r" ?\([_&][A-Z0-9]\)")
_SHORTCUT = regex.compile(
    r"(?i)\t(?:(?:(?:Ctrl|RawCtrl|Alt|Shift|Meta|Cmd|Win|Super)[+-])++[^\t\n]{1,30}"
    r"|F\d{1,2}|Del(?:ete)?|Ins(?:ert)?|Esc|Enter|Home|End|PgUp|PgDn|Space|Backspace)\Z"
)
_AMPERSAND = regex.compile(r"(?<!&)&(?!&|#?\w+;)")
_LABEL_END = regex.compile(r"(?r)[\s.…:：]*\Z")
_LETTER_OF_ALPHABET = regex.compile(r"\p{Cased_Letter}|[\p{Arabic}\p{Hebrew}](?<=\p{L})")


def _hide_placeholders(text: str) -> str:
    """Return `text` with each character of a placeholder replaced by `_HIDDEN`, so that indices stay valid."""
    characters = list(text)
    for match in find_placeholders(text):
        characters[match.start() : match.end()] = _HIDDEN * len(match[0])
    return "".join(characters)


def _find_marked_word(text: str, marker: str) -> regex.Match[str] | None:
    """Find the word that contains the only unescaped `marker` of a one-line label."""
    if marker not in text or len(text) > _MAX_LABEL_LENGTH or "\n" in text:
        return None
    visible = _hide_placeholders(text).replace(2 * marker, 2 * _HIDDEN)
    match = _MARKED_WORD[marker].search(visible) if visible.count(marker) == 1 else None
    if not match or _CODE_PREFIX.match(visible, match.start()):
        return None
    is_contraction = regex.match(r"['’]\p{Ll}", visible, pos=match.end())
    return None if _CODE_SUFFIX.match(visible, match.end()) and not is_contraction else match


class AccessKeyDetector:
    """Distinguishes access keys from identifiers (`max_size`) and names (`R&D`), using a whole catalog as evidence.

    Args:
        texts (`Iterable[str]`): The source texts of the catalog.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        self._vocabulary: set[str] = set()
        self._used_markers: set[str] = set()
        for text in texts:
            self._vocabulary.update(_WORD.findall(text.lower()))
            for marker in _MARKERS:
                match = _find_marked_word(text, marker)
                if match and not match[1] and match[2].istitle():
                    self._used_markers.add(marker)

    def find_marker(self, text: str) -> int | None:
        """Return the index of the access key marker in `text`, if it has one."""
        for marker in _MARKERS:
            match = _find_marked_word(text, marker)
            if match and self._is_access_key(text, marker, match[1], match[2]):
                return match.end(1)
        return None

    def _is_access_key(self, text: str, marker: str, head: str, tail: str) -> bool:
        is_label = not text[0].islower() and text[0] != "-" and (not text.endswith(".") or text.endswith("..."))
        if not head:
            is_short_acronym = tail.isupper() and len(tail) <= 4
            return marker == "&" or tail.istitle() or (is_label and (is_short_acronym or not tail.isupper()))
        if not tail.islower() or not (head + tail).isalpha() or (len(head) > 1 and head.isupper()):
            return False
        is_known_word = (head + tail).lower() in self._vocabulary
        if head.lower() in self._vocabulary and tail in self._vocabulary:
            return is_known_word and head.istitle()
        if marker == "&":
            return True
        if head.istitle():
            return is_label and (is_known_word or marker in self._used_markers or min(len(head), len(tail)) <= 2)
        is_fragment = len(head) <= 2 and tail not in self._vocabulary
        return is_label and marker in self._used_markers and (is_known_word or is_fragment)


def remove_shortcut(text: str) -> Rewrite:
    """Remove the keyboard shortcut that follows a tab in the menu label `text`, and append it to the translation."""
    match = _SHORTCUT.search(text) if len(text) <= _MAX_LABEL_LENGTH else None
    if not match:
        return keep_text(text)
    shortcut = match[0]
    return Rewrite(text[: match.start()], lambda translation: translation + shortcut)


def remove_access_key(text: str, detector: AccessKeyDetector) -> Rewrite:
    """Remove the access key marker from `text`, and put exactly one into its translation.

    The translation keeps the same key if it has that letter, preferably at the start of a word. Otherwise its first
    letter is the key; a translation without an alphabet gets the source's key in parentheses, as in `開く(_O)`.

    Args:
        text (`str`): A message without surrounding whitespace.
        detector (`AccessKeyDetector`): For the catalog that `text` is from.
    """
    index = detector.find_marker(text)
    if index is None:
        if "&&" in text and not _AMPERSAND.search(text):
            # A single ampersand in the translation would be an access key marker.
            return Rewrite(text, lambda translation: _AMPERSAND.sub("&&", translation))
        return keep_text(text)
    marker = text[index]
    key = text[index + 1]
    unmarked = _APPENDED_KEY.sub("", text)
    if unmarked == text:
        unmarked = text[:index] + text[index + 1 :]
    return Rewrite(unmarked.replace(2 * marker, marker), lambda translation: _insert_key(translation, marker, key))


def _insert_key(translation: str, marker: str, key: str) -> str:
    visible = _hide_placeholders(translation)
    # A literal marker is escaped by doubling it.
    characters = [2 * marker if shown == marker else actual for actual, shown in zip(translation, visible, strict=True)]
    patterns = [rf"(?i)(?<![\w&]){key}", rf"(?i)(?<![_&]){key}"]
    if not regex.search(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]", visible):
        patterns += [r"(?<![\w&])[A-Za-z]", rf"(?<![_&])(?:{_LETTER_OF_ALPHABET.pattern})"]
    for pattern in patterns:
        if match := regex.search(pattern, visible):
            characters.insert(match.start(), marker)
            return "".join(characters)
    label_end = _LABEL_END.search(translation)
    characters.insert(label_end.start() if label_end else len(characters), f"({marker}{key.upper()})")
    return "".join(characters)
