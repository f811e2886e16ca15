"""Detection of message keys, such as `cart.pay_now`, that a catalog holds in place of source text."""

import re

import numpy as np
import pyarrow.compute as pc

from hf_lowres.corpus.table import Corpus

# In RE2 syntax, which Arrow matches in linear time. A capitalized word with an underscore has an access key instead.
_DELIMITED_KEY = (
    r"^(?:[a-z][a-zA-Z0-9]+(?:_[a-zA-Z0-9]+)+|[A-Z][A-Z0-9]+(?:_[A-Z0-9]+)+"
    r"|[A-Za-z][\w-]+(?:(?:\.|::?)[A-Za-z0-9][\w-]*)*(?:\.|::?)[A-Za-z][\w-]{2,})$"
)
_CAMEL_CASE_KEY = r"^[a-z]{2,}(?:[A-Z][a-z0-9]+)+$"
_DELIMITER = re.compile(r"_|\w[.:]+\w")
# Text such as `Amazon.com` or `xin_chao` has the syntax of a key, but is a smaller share of a file than this.
_MIN_KEY_SHARE = 0.2


def find_message_keys(corpus: Corpus, is_translated: np.ndarray, is_keyed_format: bool) -> np.ndarray:
    """Find the rows of one file that pair a key with text.

    A file name, a host name or an identifier that its translation also has is not a key. Names such as `isiZulu` are
    written in camel case, so that form counts only in a file where most rows have a key.

    Args:
        corpus (`Corpus`):
            The rows of one file.
        is_translated (`np.ndarray` of shape `(row_count,)`):
            Mask of the rows that have two different sides.
        is_keyed_format (`bool`):
            Whether the file is a catalog. In other files, keys count only if they are `_MIN_KEY_SHARE` of those rows.

    Returns:
        `np.ndarray` of shape `(row_count,)`: Mask of the rows with a key on either side.
    """
    has_key = np.zeros(len(corpus), bool)
    for side, other_side in (("source", "target"), ("target", "source")):
        is_key = is_translated & np.asarray(pc.match_substring_regex(corpus.table[side], _DELIMITED_KEY))
        is_camel_case = is_translated & np.asarray(pc.match_substring_regex(corpus.table[side], _CAMEL_CASE_KEY))
        if 2 * (is_key | is_camel_case).sum() > is_translated.sum():
            is_key |= is_camel_case
        rows = np.flatnonzero(is_key)
        translations = corpus.table[other_side].take(rows).to_pylist()
        has_key[rows] |= np.array([not _DELIMITER.search(translation) for translation in translations], bool)
    if not is_keyed_format and has_key.sum() < _MIN_KEY_SHARE * is_translated.sum():
        has_key[:] = False
    return has_key
