"""The version of the rules that turn files into training, dev and test data.

A run directory stores no copy of its data: a resumed run reads, cleans and splits the files again. It records the
version that it started with, and resumes under it. A change that alters which rows are read or kept needs a new one.

Version 2 differs from version 1 in these rules:

- Misalignment is detected among translated rows only, and not in keyed formats. Labels may differ in length.
- Message keys are dropped.
- PO files are parsed by gettext's grammar instead of by polib.
- Leakage includes sentences inside longer segments.
- Monolingual text is split by `text.sentences.split_sentences`.
- Term bases are read with all of their status values, and XLIFF with its standalone inline codes.
- Quoted cells may hold a tab or a bar in any delimited file.
- A column titled `Source` is checked against the other columns, and `Text` next to `Translation` is the source.
"""

from hf_lowres.corpus import segmentation_v1
from hf_lowres.text.layout import split_sentences

DATA_VERSION = 2


def split_monolingual(text: str, language: str, data_version: int) -> list[str]:
    """Split `text`, which is in `language`, into the sentences that `data_version` trains on."""
    if data_version == 1:
        return segmentation_v1.split_sentences(text, language)
    return split_sentences(text, language)
