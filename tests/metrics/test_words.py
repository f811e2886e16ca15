from hf_lowres.metrics.words import compute_accuracy_by_frequency, compute_untranslated_word_rate, count_words


def test_compute_untranslated_word_rate_matches_hand_computed_value():
    sources, references = ["Anna opens the File menu.", "東京へ行く"], ["Anna öffnet das Menü Datei.", "去东京"]
    # Untranslated: one of opens, the, file and menu, and one of 東, へ, 行 and く.
    assert compute_untranslated_word_rate(sources, references, ["Anna öffnet das file Menü.", "へ去东京"]) == 2 / 8


def test_compute_accuracy_by_frequency_matches_hand_computed_values():
    counts = count_words([["der Hund, der-der"] * 40, ["Katze"]])
    assert counts == {"der": 120, "hund": 40, "katze": 1}
    assert compute_accuracy_by_frequency(["Der Hund, der Wal."], ["der Hund Katze"], counts) == {
        "never": {"words": 1, "accuracy": 0},
        "10-99 times": {"words": 1, "accuracy": 1},
        "100 times or more": {"words": 2, "accuracy": 0.5},
    }
