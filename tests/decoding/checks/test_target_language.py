from types import SimpleNamespace

import pytest

from hf_lowres.decoding.checks.target_language import TargetLanguageCheck

from fixtures.scripted_search import ScriptedSearch, create_translator

ENGLISH = "The weather was so cold that nobody wanted to leave the house."


@pytest.mark.parametrize(("other_line_count", "expected_search_count"), [(10, 3), (200, 2)])
def test_contrastive_retry_runs_only_if_wrong_languages_are_frequent(other_line_count, expected_search_count):
    search = ScriptedSearch(lambda text: text)
    spec = SimpleNamespace(manifest=SimpleNamespace(identifier=None), can_distinguish_target=lambda *_: True)
    search.tokenizer, search.open_contrast_backend = SimpleNamespace(spec=spec), object
    translator = create_translator(search, TargetLanguageCheck(search))
    results = translator.translate_segments([ENGLISH, *(f"Satz {index}" for index in range(other_line_count))])
    assert search.inputs.count(ENGLISH) == expected_search_count
    assert results[0].flags == ("wrong_language",)
