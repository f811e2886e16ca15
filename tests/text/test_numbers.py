import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres.text.languages import Direction
from hf_lowres.text.numbers import compare_numbers, localize_number


@pytest.mark.parametrize(
    ("source", "translation", "target_language"),
    [
        ("1,234.5 kg", "1.234,5 kg", "de"),
        ("1,234.5 kg", "1\u202f234,5 kg", "fr"),
        ("0.25 ml in 40000 doses", "0.25 ml in 40 000 Dosen", "de"),
        ("at 4:15 pm", "um 16.15 Uhr", "de"),
        ("at 7 p.m.", "à 19h00", "fr"),
        ("at 09:00", "um 9 Uhr", "de"),
        ("on 03/11/2019", "am 3. November 2019", "de"),
        ("on 8 May 1999", "am 08.05.1999", "de"),
        ("3 cats on the 2nd floor", "drei Katzen im zweiten Stock", "de"),
        ("forty days", "40 Tage", "de"),
        ("twice a day", "2-mal täglich", "de"),
        ("25 books", "٢٥ كتابا", "ar"),
        ("3 million people", "300万人", "zh"),
        ("5% to 10%", "5 bis 10 Prozent", "de"),
        ("4 billion trees", "4 Milliarden Bäume", "de"),
        ("4 billion trees", "4 mil millones de árboles", "es"),
        ("4 million trees", "4 Mio. Bäume", "de"),
        ("50 mcg", "50 µg", "de"),
        ("at noon", "um 12 Uhr", "de"),
        ("€30", "30 Euro", "de"),
        ("pages 4-7", "Seiten 4 bis 7", "de"),
        ("version 2.10.3 of %1", "Version 2.10.3 von %1", "de"),
    ],
)
def test_compare_numbers_accepts_other_notations(source, translation, target_language):
    assert len(compare_numbers(source, translation, Direction("en", target_language))) == 0


@pytest.mark.parametrize(
    ("source", "translation"),
    [
        ("1,250 mg", "1,25 mg"),
        ("1.250 mg", "1250 mg"),
        ("2.5 mg", "25 mg"),
        ("2.5 mg", "5,2 mg"),
        ("1,234,567.89 euros", "1.234.5567.89 Euro"),
        ("-4 degrees", "4 Grad"),
        ("> 60 years", "60 Jahre"),
        ("a 15% share", "ein Anteil von 15"),
        ("at 3 am", "um 15 Uhr"),
        ("take 4 tablets", "Tabletten einnehmen"),
        ("take 4 tablets", "fünf Tabletten einnehmen"),
        ("take three tablets", "2 Tabletten einnehmen"),
        ("in the spring", "im Frühjahr 2007"),
        ("at most 2,375 mg", "höchstens 2,375 mg"),
        ("take 1 pill with a meal", "10 Pillen zu einer Mahlzeit"),
        ("take the pills", "nimm 12 Pillen"),
        ("open until 12 am", "bis 12 Uhr geöffnet"),
        ("4 billion trees", "4 Billionen Bäume"),
        ("take 6 pills", "nimm sechshundert Pillen"),
        ("release 3.10", "Ausgabe 3.1"),
        ("agent 009", "Agent 9"),
        ("8 mg daily", "8 g täglich"),
        ("see rule 3 within three days", "siehe Regel binnen drei Tagen"),
        ("10 mg, then 10 mg", "10 mg"),
    ],
)
def test_compare_numbers_finds_changed_values(source, translation):
    assert len(compare_numbers(source, translation, Direction("en", "de"))) > 0


@given(st.text("0123456789.,:-−%<€ hpm٣a", max_size=20), st.sampled_from(["ja", "zh", "bm"]))
def test_compare_numbers_accepts_a_copy_in_the_same_notation(text, target_language):
    assert len(compare_numbers(text, text, Direction("en", target_language))) == 0


@pytest.mark.parametrize(
    ("text", "expected"), [("1,000", "1.000"), ("$2,500.75", "$2.500,75"), ("4.2", "4.2"), ("4.125", "4,125")]
)
def test_localize_number_rewrites_thousands_separators(text, expected):
    assert localize_number(text, Direction("en", "de")) == expected
