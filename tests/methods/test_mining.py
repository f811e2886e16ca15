import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import UserError, run
from hf_lowres.lexicon.word_translation import WordTranslationModel, create_stem_bags, extract_stems
from hf_lowres.methods.mining import margin
from hf_lowres.methods.mining.margin import CandidatePairs, find_nearest_neighbors
from hf_lowres.methods.mining.scoring import compute_scores, compute_similarities

from fixtures import toys

FAST_OPTIONS = {"training.max_steps": 2, "training.use_cpu": toys.USE_CPU}
_random = random.Random(0)
WORDS = {"".join(_random.choices("bdgkaeo", k=5)): "".join(_random.choices("mnstiuy", k=5)) for _ in range(400)}
SENTENCES = [_random.sample(list(WORDS), _random.randint(6, 12)) for _ in range(1500)]
PAIRS = [(" ".join(words) + ".", " ".join(map(WORDS.get, reversed(words))) + ".") for words in SENTENCES]
GOLD_PAIRS = PAIRS[:300]


def test_margin_scores_match_hand_computed_values():
    pairs = CandidatePairs(np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]))
    cosines = np.array([0.9, 0.5, 0.3, 0.7])
    # The sources' means are 0.7 and 0.5, and both targets' 0.6. The lower bound clamps 0.55 to 0.6.
    assert pairs.compute_margins(cosines, 2, 0.6) == pytest.approx([0.9 / 0.65, 0.5 / 0.65, 0.3 / 0.6, 0.7 / 0.6])
    assert compute_scores(pairs, cosines, 1, 0.6)[1] == pytest.approx(0.5 / 0.8 - 0.4 * 0.5)
    assert pairs.find_mutual_best(np.array([0.9, 0.8, 0.3, 0.7])).tolist() == [True, False, False, False]
    assert compute_similarities(0.8, -1.0, 0.2) == pytest.approx(0.58)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.floats(0, 1)), min_size=1, max_size=30))
def test_find_mutual_best_matches_each_sentence_at_most_once(rows):
    sources, targets, values = map(np.array, zip(*rows, strict=True))
    match_mask = CandidatePairs(sources, targets).find_mutual_best(values)
    assert match_mask.any()
    assert len(set(sources[match_mask])) == len(set(targets[match_mask])) == match_mask.sum()


def test_approximate_neighbor_search_agrees_with_exact_search(monkeypatch):
    vectors = torch.nn.functional.normalize(torch.randn(3000, 24, generator=torch.manual_seed(0))).numpy()
    exact = find_nearest_neighbors(vectors[:500], vectors[500:], 4)
    monkeypatch.setattr(margin, "_MAX_EXACT_SEARCH_SIZE", 100)
    assert (find_nearest_neighbors(vectors[:500], vectors[500:], 4) == exact).mean() > 0.97


def test_word_translation_model_ignores_single_cooccurrences():
    assert list(extract_stems("Häuser, 東京へ！")) == ["häuse", "東", "京", "へ", "東京", "京へ"]
    sources, targets = create_stem_bags(["a b", "a c", "b c", "d"] * 2 + ["e"], ["x y", "x z", "y z", "w"] * 2 + ["v"])
    table = WordTranslationModel(sources, targets).table.toarray()
    # d co-occurs with w twice, and one occurrence is discounted: 1 / (1 + 1).
    assert table[0].argmax() == 5
    assert table[3, 8] == pytest.approx(0.5)
    assert table[4, 9] == 0


@pytest.fixture
def mining_keys(toy):
    sources = [sentence for sentence, _ in PAIRS[:900]]
    targets = [sentence for _, sentence in GOLD_PAIRS + PAIRS[900:]]
    Path("pages").mkdir()
    Path("sources.txt").write_text("\n".join(sorted(sources)), encoding="utf-8")
    Path("pages/manifest.json").write_text('{"name": "site"}', encoding="utf-8")
    for index in range(3):
        body = "".join(f"<p><b>{text[:3]}</b>{text[3:]}</p>\n" for text in targets[index::3])
        Path(f"pages/{index}.html").write_text(f"<script>var a;</script><nav>Menu</nav>{body}", encoding="utf-8")
    return {
        "model": toy("marian"),
        "src": "qaa",
        "tgt": "qab",
        "mono_src": "sources.txt",
        "mono_tgt": "pages",
    } | FAST_OPTIONS


@pytest.fixture
def encoder():
    return toys.save_encoder(WORDS)


def read_mined_pairs(run_directory, stage="mine"):
    lines = Path(run_directory, "stages", stage, "pairs.jsonl").read_text(encoding="utf-8").splitlines()
    return {tuple(json.loads(line)["translation"].values()) for line in lines}


def compute_f1(mined_pairs, gold_pairs):
    return 2 * len(mined_pairs & set(gold_pairs)) / (len(mined_pairs) + len(gold_pairs))


def test_mining_extracts_pairs_from_html_and_holds_out_test_data(mining_keys, encoder):
    result = run("mining", mining_keys | {"stages.mine.encoder": encoder})
    assert compute_f1(read_mined_pairs(result.folder), GOLD_PAIRS) > 0.9
    data = result.metrics["data"]
    mining_record, training_record = result.metrics["stages"]
    assert data["test"] > 15
    assert data["dev"] > 15
    assert "held out of the mined" in result.metrics["notes"][0]
    assert (mining_record["scorer"], training_record["updates"]) == ("encoder", 2)


def test_mining_excludes_test_pairs_from_training(mining_keys, encoder, monkeypatch):
    from hf_lowres.methods.finetuning import FineTuningStage

    training_sources = []
    train_and_save = FineTuningStage.train_and_save
    monkeypatch.setattr(
        FineTuningStage,
        "train_and_save",
        lambda *args: training_sources.extend(args[1].train_dataset.sources) or train_and_save(*args),
    )
    result = run("mining", mining_keys | {"stages.mine.encoder": encoder})
    assert len(training_sources) > 200
    assert not set(training_sources) & {row["source"] for row in result.sentences}


def test_mining_uses_partial_dictionary_for_unsupported_languages_in_two_processes(mining_keys):
    mining_keys["dictionary"] = toys.write_tsv("words.tsv", list(WORDS.items())[::2])
    process = toys.launch_processes(
        "-m", "hf_lowres", "run", "mining", *(f"{key}={value}" for key, value in mining_keys.items())
    )
    assert process.returncode == 0, process.stderr
    assert compute_f1(read_mined_pairs("runs/mining"), GOLD_PAIRS) > 0.9


@pytest.mark.parametrize("scorer", ["encoder", "dictionary"])
def test_filtering_drops_misaligned_pairs(toy, encoder, scorer):
    misaligned_pairs = [(source, PAIRS[1400 + index][1]) for index, (source, _) in enumerate(PAIRS[1300:1400])]
    recipe_keys = {"model": toy("marian"), "src": "qaa", "tgt": "qab", "clean": False} | FAST_OPTIONS
    if scorer == "encoder":
        recipe_keys["stages.filter.encoder"] = encoder
    result = run("filtering", recipe_keys, train=toys.write_tsv("noisy.tsv", sorted(PAIRS[:1300] + misaligned_pairs)))
    kept_pairs = read_mined_pairs(result.folder, "filter")
    record = result.metrics["stages"][0]
    assert record["scorer"] == scorer
    assert len(kept_pairs & set(misaligned_pairs)) < 4
    assert 70 < record["dropped"]["low score"] < 100
    assert "low score, in filter" in (result.folder / "dropped.jsonl").read_text(encoding="utf-8")


def test_filtering_scores_with_translation_model(toy):
    misaligned_pairs = [("red green small.", "liebt heute hier."), ("water tree sees.", "rot grün Hund.")]
    held_out_files = {
        key: toys.write_tsv(f"{key}.tsv", toys.UNSEEN[index::2]) for index, key in enumerate(("dev", "test"))
    }
    data = [pair for pair in toys.TRAIN[:200] if len(pair[0].split()) > 3]
    recipe_keys = {
        "model": toy(trained=True),
        "src": "en",
        "tgt": "de",
        "stages.filter.scorer": "model",
        "clean": False,
    }
    result = run(
        "filtering",
        recipe_keys | FAST_OPTIONS | held_out_files,
        train=toys.write_tsv("noisy.tsv", data + misaligned_pairs),
    )
    assert read_mined_pairs(result.folder, "filter") == set(data)


def test_mining_rejects_invalid_options(mining_keys, encoder):
    with pytest.raises(UserError, match=r"encoder does not know qaa, and the model does not .* no `dictionary`"):
        run("mining", mining_keys)
    with pytest.raises(UserError, match="Cannot load the sentence encoder"):
        run("mining", mining_keys | {"stages.mine.encoder": "pages"})
    assert not Path("runs").exists()
    with pytest.raises(UserError, match=r"No pair scored 9. .*scores.jsonl"):
        run("mining", mining_keys | {"stages.mine.encoder": encoder, "stages.mine.threshold": 9})
