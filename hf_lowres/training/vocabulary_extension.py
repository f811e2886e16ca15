"""Extending a model's vocabulary with the characters and language tags of its training data."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from hf_lowres.models.editing.vocabulary_extension import VocabularyExtension, add_languages
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction

# The source sentences and the target sentences.
Sides = Sequence[Sequence[str]]


def extend_vocabulary(
    model: LoadedModel,
    texts: Iterable[tuple[Direction, Sides]],
    add_characters: bool,
    target_languages: Collection[str] = (),
) -> VocabularyExtension:
    """Add the missing language tags and characters to `model` and its tokenizer, and log them.

    Args:
        model (`LoadedModel`):
            Changed in place.
        texts (`Iterable[tuple[Direction, Sides]]`):
            Each direction with its source and target sentences.
        add_characters (`bool`):
            Whether to add characters, or only tags.
        target_languages (`Collection[str]`, *optional*):
            All target languages of a multilingual model, each of which needs its own tag.
    """
    extension = VocabularyExtension()
    for direction, sides in texts:
        extension += add_languages(
            model, direction, sides, add_characters=add_characters, target_languages=target_languages
        )
    if extension:
        log.info("Added to the vocabulary: %s.", extension)
    return extension


def extend_vocabulary_bidirectionally(
    model: LoadedModel, direction: Direction, sides: Sides, add_characters: bool
) -> VocabularyExtension:
    """Extend the vocabulary for `direction` and its reverse, and record the tags of both in the manifest."""
    languages = set(direction)
    texts = [(direction, sides), (direction.reversed, sides[::-1])]
    extension = extend_vocabulary(model, texts, add_characters, languages)
    tags = {each: model.spec.get_multilingual_tags(each, languages) for each, _ in texts}
    model.spec.manifest = replace(model.spec.manifest, directions=tags)
    return extension
