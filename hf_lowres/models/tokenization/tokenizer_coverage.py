"""Measurement of how well a tokenizer covers a language."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.models.tokenization.translation_tokenizer import create_target_encoder
from hf_lowres.text.alphabet import collect_characters, sample_by_stride
from hf_lowres.text.languages import uses_spaces
from hf_lowres.text.normalise import normalize_nfc

_MAX_LINES = 50_000


def measure_coverage(spec: TokenizationSpec, language: str, texts: Sequence[str], is_target: bool) -> dict[str, Any]:
    """Encode and decode a sample of `texts`, and report what is lost.

    Args:
        spec: The model's tokenization spec.
        language: The language code of `texts`.
        texts: The lines to measure.
        is_target: Whether to use the target side's tokenization.

    Returns:
        `damaged_share` is the fraction of lines in which more than whitespace changes. `missing_characters` become
        `<unk>` and `changed_characters` become other text; both are sorted by descending frequency. For
        `pieces_per_word`, each character of a script without spaces counts as a word.
    """
    vocabulary = spec.vocabulary
    texts = [normalize_nfc(text) for text in sample_by_stride(texts, _MAX_LINES)]
    encode = create_target_encoder(spec, language) if is_target else vocabulary.encode
    encoded = encode(texts)
    decoded = vocabulary.decode(encoded)
    lossy_texts = [text for text, result in zip(texts, decoded, strict=True) if text.split() != result.split()]
    counts = Counter("".join(lossy_texts))
    characters = sorted(collect_characters(lossy_texts), key=lambda character: (-counts[character], character))
    character_ids = encode(characters)
    missing = [character for character, ids in zip(characters, character_ids, strict=True) if vocabulary.unk_id in ids]
    decoded_characters = vocabulary.decode(character_ids)
    changed = [
        character for character, result in zip(characters, decoded_characters, strict=True) if result != character
    ]
    word_count = sum(len(text.split() if uses_spaces(language) else "".join(text.split())) for text in texts)
    return {
        "language": language,
        "damaged_share": round(len(lossy_texts) / max(1, len(texts)), 4),
        "missing_characters": missing,
        "changed_characters": [character for character in changed if character not in set(missing)],
        "pieces_per_word": round(sum(map(len, encoded)) / max(1, word_count), 2),
    }
