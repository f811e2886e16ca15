"""Which checks a search gets, and in which order."""

from hf_lowres.decoding.checks.base import Check, CheckedSearch
from hf_lowres.decoding.checks.capitals import CapitalsCheck
from hf_lowres.decoding.checks.inline_tags import InlineTagCheck
from hf_lowres.decoding.checks.numbers import NumberCheck
from hf_lowres.decoding.checks.omission import OmissionCheck
from hf_lowres.decoding.checks.protected_spans import ProtectedSpanCheck
from hf_lowres.decoding.checks.repetition import RepetitionCheck
from hf_lowres.decoding.checks.target_language import TargetLanguageCheck
from hf_lowres.decoding.checks.unknown_tokens import UnknownTokenCheck
from hf_lowres.decoding.search import Decoder, Search
from hf_lowres.models.tokenization.round_trip import RoundTrip


def add_checks(search: Search, is_training: bool = False) -> Decoder:
    """Wrap `search` in the output checks, unless its `guards` are off.

    The innermost check comes first. Each sees text that the later ones have prepared, and its repairs pass through
    the earlier ones.

    Args:
        search: The model's search.
        is_training: The output selects checkpoints or becomes training data. It then shows omissions, wrong numbers
            and wrong languages as they come, which a model early in training has in most sentences.
    """
    if not search.guards:
        return search
    direction, vocabulary = search.direction, search.tokenizer.spec.vocabulary
    checks: list[Check] = [RepetitionCheck(direction.tgt), UnknownTokenCheck(search)]
    if not is_training:
        checks += [OmissionCheck(direction), NumberCheck(direction)]
    checks += [ProtectedSpanCheck(RoundTrip(vocabulary), direction.src), InlineTagCheck()]
    if not is_training:
        checks += [
            CapitalsCheck(direction, lambda word: len(vocabulary.encode([word])[0])),
            TargetLanguageCheck(search),
        ]
    checked: Decoder = search
    for check in checks:
        checked = CheckedSearch(checked, check)
    return checked
