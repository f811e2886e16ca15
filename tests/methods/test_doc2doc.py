import json
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_lowres import Doc2DocTrainer, MultiResolutionCollator, TranslationArguments, Translator, UserError, compare, run
from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.strategies.documents import translate_in_context
from hf_lowres.metrics.annotations import Annotations
from hf_lowres.metrics.documents import compute_lexical_consistency
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.text.languages import Direction
from hf_lowres.text.resolutions import iterate_resolutions, split_into_windows

from fixtures import stories, toys
from fixtures.scripted_search import ScriptedSearch

FAST_OPTIONS = {"src": "en", "tgt": "de", "clean": False, "training.learning_rate": 1e-2, "training.batch_tokens": 400}


def create_trainer(model, documents, /, **options):
    options = {**toys.DEVICE_OPTIONS, "disable_tqdm": True, "learning_rate": 1e-2, "batch_tokens": 400} | options
    return Doc2DocTrainer(
        model, TranslationArguments("out", **options), stories.create_rows(documents), src="en", tgt="de"
    )


def test_multi_resolution_collator_expands_eight_sentences_to_fifteen_sequences():
    sources, targets = zip(*MultiResolutionCollator()([list(zip("abcdefgh", "ABCDEFGH", strict=True))]), strict=True)
    expected = ["abcdefgh", "abcd", "efgh", "ab", "cd", "ef", "gh", *"abcdefgh"]
    assert list(sources) == [" ¶ ".join(segment) for segment in expected]
    assert list(targets) == list(map(str.upper, sources))


@given(st.integers(0, 9), st.integers(1, 70), st.integers(1, 20))
def test_resolutions_and_windows_cover_each_sentence_once_in_order(start, count, limit):
    document = range(start, start + count)
    levels = list(iterate_resolutions(document))
    windows = split_into_windows(document, lambda window: len(window) <= limit)
    assert all(list(chain(*level)) == list(document) for level in [*levels, windows])
    assert all(max(map(len, level)) - min(map(len, level)) <= 1 for level in levels)
    assert (len(levels[0]), len(levels[-1])) == (1, count)
    assert max(map(len, windows)) <= limit


@pytest.mark.parametrize("family", ["marian-tags", "mbart25", "mbart50", "t5"])
def test_document_token_ids_match_tokenized_joined_text(toy, family):
    documents = [toys.TRAIN[:5], toys.TRAIN[5:6], toys.TRAIN[6:8]]
    trainer = create_trainer(toy(family), documents, positions=256)
    task = trainer.tasks[0]
    sources, targets = zip(*MultiResolutionCollator()(documents), strict=True)
    for side, expected in (
        (task.sources, trainer.translation_tokenizer.encode_sources(sources)),
        (task.targets, trainer.translation_tokenizer.encode_targets(targets)),
    ):
        assert [side[index].tolist() for index in range(len(task))] == expected
        assert list(side.lengths) == list(map(len, expected))
    assert len(create_trainer(toy(family), documents, positions=256, documents="single").tasks[0]) == 3


@pytest.mark.parametrize("family", ["marian", "mbart50", "m2m100", "t5"])
def test_extend_positions_preserves_short_input_logits_after_reload(toy, family, tmp_path):
    model = LoadedModel.load(toy(family))
    ids = torch.arange(5, 25).unsqueeze(0)
    expected_logits = model.model(input_ids=ids, decoder_input_ids=ids).logits
    model.extend_positions(200)
    model.save(tmp_path / "long")
    reloaded_model = LoadedModel.load(tmp_path / "long")
    long_ids = ids.repeat(1, 10)
    torch.testing.assert_close(reloaded_model.model(input_ids=ids, decoder_input_ids=ids).logits, expected_logits)
    torch.testing.assert_close(
        *(loaded.model(input_ids=long_ids, decoder_input_ids=long_ids).logits for loaded in (model, reloaded_model))
    )
    assert reloaded_model.spec.max_tokens == 200


def test_doc2doc_trains_on_two_thousand_word_sequence(toy):
    document = [pair for pair in toys.TRAIN if pair[0].count(" ") == 5][:120] * 3
    trainer = create_trainer(
        toy(trained=True), [document], positions=8192, documents="single", batch_tokens=None, max_steps=1
    )
    assert len(trainer.tasks[0]) == 1
    assert sum(len(source.split()) for source, _ in document) > 2000
    trainer.train()
    assert trainer.history.tokens > 4000
    assert trainer.main_model.spec.manifest.window > 10_000


@pytest.fixture(scope="module")
def doc2doc_result(toy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stories")
    tests = stories.create_stories(60, seed=1)
    recipe_keys = {
        "train": stories.write_data_item(directory / "train.tsv", stories.create_stories(400)),
        "test": stories.write_data_item(directory / "test.tsv", tests),
    }
    # All documents share the same few sentences, so the default threshold would drop them as duplicates.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_lowres.corpus.documents._MIN_DUPLICATE_SENTENCES", 9)
        return run(
            "doc2doc",
            FAST_OPTIONS | recipe_keys | {"training.max_steps": 1600, "training.eval_strategy": "no"},
            model=toy("marian"),
            out=directory / "run",
        )


def test_doc2doc_disambiguates_word_from_previous_sentence(doc2doc_result):
    documents = stories.create_stories(100, seed=2)

    def count_correct(translator):
        hypotheses = translator.translate_documents([[source for source, _ in pairs] for pairs in documents])
        return sum(translations[-1] == pairs[-1][1] for translations, pairs in zip(hypotheses, documents, strict=True))

    assert count_correct(Translator(doc2doc_result.model, documents=True)) > 95
    assert count_correct(Translator(doc2doc_result.model)) < 65
    (test,) = doc2doc_result.metrics["test"]
    assert test["after"]["document_bleu"] > 95
    assert "As documents" in (doc2doc_result.folder / "report.html").read_text(encoding="utf-8")


def test_compare_measures_context_use_with_wrong_context_and_contrastive_pairs(doc2doc_result, toy):
    def create_example(opening, correct, incorrect):
        translations = {"correct": [opening[1], f"rot {correct}."], "incorrect": [opening[1], f"rot {incorrect}."]}
        return {"src": [opening[0], "red house."], "trg": translations}

    examples = [create_example(("dog.", "Hund."), "Haus", "Baum"), create_example(("cat.", "Katze."), "Baum", "Haus")]
    Path("pairs.json").write_text(json.dumps({"1": {"examples": examples}}), encoding="utf-8")
    test = stories.write_data_item("test.tsv", stories.create_stories(60, seed=3))
    comparison = compare(
        [doc2doc_result.model, toy(trained=True)], test, wrong_context=True, contrastive=["pairs.json"]
    )
    correct, _, incorrect = comparison["test"][0]["systems"]
    assert incorrect["name"].endswith("wrong context")
    assert incorrect["chrf"] < correct["chrf"] - 5
    assert [system["accuracy"] for system in comparison["contrastive"][0]["systems"]] == [1, 0.5]


def test_translate_documents_preserves_lines_of_long_input(doc2doc_result):
    lines = [line for pairs in stories.create_stories(1300) for line in (*(source for source, _ in pairs), "")]
    lines[10:10] = ["12", "dog ¶ cat.", "red house. green house.", "   ", *(source for source, _ in toys.TRAIN)]
    process = toys.run_cli(
        "translate", doc2doc_result.model, "--documents", "--beam", 1, stdin="".join(f"{line}\n" for line in lines)
    )
    hypotheses = process.stdout.split("\n")[:-1]
    assert [bool(line.strip()) for line in hypotheses] == [bool(line.strip()) for line in lines]
    assert len(lines) > 5000
    assert hypotheses[10] == "12"
    assert "were halved" in process.stderr
    assert "¶" not in "".join(hypotheses[12:])


def drop_last_sentence(text):
    """Return `text` in upper case, without its last sentence if it contains an `x`."""
    return (text.rpartition(" ¶ ")[0] or text if "x" in text else text).upper()


@given(st.lists(st.sampled_from(["ab", "cde", "x", "f ¶ g"]), min_size=1, max_size=20), st.integers(1, 60))
def test_translate_in_context_splits_segment_after_omission(sentences, window):
    events = Counter()
    progress_counts = []
    search = ScriptedSearch(drop_last_sentence)
    results = translate_in_context(search, sentences, [range(len(sentences))], window, events, progress_counts.append)
    hypotheses = [candidates[0].text for candidates in results]
    assert hypotheses == list(map(str.upper, sentences))
    assert sum(progress_counts) == len(sentences)
    assert events["stretches_retried"] <= min(events["stretches"], sentences.count("x"))


def test_compute_lexical_consistency_matches_hand_computed_value():
    sources = [source for source, _ in toys.TRAIN] + ["red dog.", "small dog.", "green dog.", "dog here.", "dog today."]
    hypotheses = [target for _, target in toys.TRAIN] + [
        "rot Hund.",
        "klein Hund.",
        "grün Köter.",
        "Hund hier.",
        "Hund heute.",
    ]
    test = Corpus.from_pairs(
        Direction("en", "de"), sources, hypotheses, continuation_mask=[False] * 601 + [True, True, False, True]
    )
    # One of three pairs in the first document, and the one pair of the second.
    assert compute_lexical_consistency(test, hypotheses)["consistency"] == pytest.approx(2 / 4)


def test_annotations_match_words_within_twenty_tokens():
    Path("labels").write_text("0:went,has gone\t40:said\n0:but\n50:she\n", encoding="utf-8")
    filler = " x" * 49
    references = [f"went{filler}", f"but{filler}", f"{filler}{filler} x she"]
    hypotheses = [f"has gone said{filler[4:]}", f"but, {filler}", f"{filler[:50]} she{filler[50:]}"]
    scores = Annotations(Path("labels"), [1, 1, 1], 3).compute_scores(hypotheses, references)
    assert scores == pytest.approx({"tc": 50, "cp": 100, "pt": 100, "tcp": (50 * 100 * 100) ** (1 / 3)})
    with pytest.raises(UserError, match="has 3 lines, and the test data 4 documents"):
        Annotations(Path("labels"), [1, 1, 1], 4)


def test_documents_combine_with_adapters_discriminator_and_curriculum(trilingual):
    documents = [toys.TRAIN[start : start + 3] for start in range(0, 300, 3)]
    train = [
        stories.write_data_item(f"{name}.tsv", documents[index::2]) | {"domain": name}
        for index, name in enumerate("ab")
    ]
    training_options = {
        "documents": "multi",
        "discriminator": 1,
        "curriculum": "loss",
        "competence": "sqrt",
        "max_steps": 3,
    }
    result = run(
        "language-adapters",
        FAST_OPTIONS | {f"training.{key}": value for key, value in training_options.items()},
        model=trilingual,
        train=train,
    )
    assert result.metrics["stages"][0]["updates"] == 3
    assert "document_bleu" in result.metrics["test"][0]["after"]


def test_doc2doc_rejects_invalid_options(toy):
    recipe_keys = FAST_OPTIONS | {"model": toy(trained=True), "train": toys.write_tsv("t.tsv", toys.TRAIN)}
    with pytest.raises(UserError, match="needs to know where they end"):
        run("doc2doc", recipe_keys, dry_run=True)
    with pytest.raises(UserError, match="was not trained on documents"):
        Translator(toy(trained=True), documents=True)
    with pytest.raises(UserError, match="over half of the model's 64"):
        create_trainer(toy(), stories.create_stories(3), window_tokens=40)
