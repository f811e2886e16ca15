import pytest

from hf_lowres import UserError
from hf_lowres.text.languages import find_closest_languages, is_compatible_language, normalize_language


@pytest.mark.parametrize(
    ("code", "names"),
    {
        "de": ["de", "DE", "deu", "ger", "de_DE", "de-de", "deu_Latn", "German", "german", "Deutsch"],
        "en": ["en_XX", "eng_Latn", "en-US"],
        "ar": ["ar_AR", "arb_Arab"],
        "zh": ["zh_CN", "zho_Hans", "cmn_Hans", "Chinese"],
        "zh-Hant": ["zh_TW", "zho_Hant"],
        "pt-PT": ["pt_PT"],
        "bm": ["bam", "Bambara"],
        "qaa": ["qaa"],
    }.items(),
)
def test_normalize_language_maps_variants_to_one_code(code, names):
    assert {normalize_language(name) for name in names} == {code}


@pytest.mark.parametrize("name", ["xx", "Germn", "", "und", "de/fr", "source"])
def test_normalize_language_rejects_unknown_names(name):
    with pytest.raises(UserError, match=f"Unknown language '{name}'"):
        normalize_language(name)


def test_find_closest_languages_prefers_the_same_variety():
    assert find_closest_languages("de-CH", ["de", "de_CH", "fr"]) == ["de_CH"]
    assert find_closest_languages("de-CH", ["de-DE", "de-AT"]) == ["de-DE"]
    assert find_closest_languages("zh-Hant", ["zho_Hans", "zho_Hant"]) == ["zho_Hant"]
    assert find_closest_languages("zh-Hant", ["zho_Hans"]) == []


def test_is_compatible_language_accepts_groups_and_close_languages():
    assert is_compatible_language("fr", "mul")
    assert is_compatible_language("fr", "roa")
    assert is_compatible_language("nb", "no")
    assert not is_compatible_language("fr", "de")
