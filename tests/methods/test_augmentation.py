import json

from hf_lowres import Translator, run
from hf_lowres.lexicon.words import split_words
from hf_lowres.methods.augmentation.substitution import substitute_rare_words

from fixtures import monolingual, toys


def read_synthetic_pairs(result, stage):
    lines = (result.folder / "stages" / stage / "pairs.jsonl").read_text(encoding="utf-8").splitlines()
    return [tuple(json.loads(line)["translation"].values()) for line in lines]


def create_pairs_with_rare_word():
    dog_pairs, other_pairs = (
        [pair for pair in monolingual.create_pairs()[40:] if ("dog" in pair[0]) == has_dog] for has_dog in (True, False)
    )
    return dog_pairs[:8] + other_pairs[:200]


def test_substitute_rare_words_adds_pairs_until_word_reaches_min_count():
    pairs = create_pairs_with_rare_word()
    sides = (split_words(side, code) for side, code in zip(zip(*pairs, strict=True), ("en", "de"), strict=True))
    synthetic_pairs = list(substitute_rare_words(*sides, len(pairs), 20, 0))
    assert len(synthetic_pairs) == 12
    for index, source, target in synthetic_pairs:
        animal = pairs[index][0].split()[2]
        assert source == pairs[index][0].replace(animal, "dog")
        assert target == pairs[index][1].replace(monolingual.WORDS[animal], "Hund")


def test_augment_recipe_excludes_test_pairs(toy):
    train = create_pairs_with_rare_word()
    test = [pair for pair in monolingual.create_pairs() if "dog" in pair[0] and pair not in train][::2]
    data = {"train": toys.write_tsv("a.tsv", train), "test": toys.write_tsv("t.tsv", [*test, ("sees", "sieht")])}
    options = {"stages.rare.rare": 40, "training.max_steps": 2}
    result = run("augment", options, src="en", tgt="de", model=toy(trained=True), clean=False, **data)
    substituted_pairs = read_synthetic_pairs(result, "rare")
    phrase_pairs = read_synthetic_pairs(result, "phrases")
    assert substituted_pairs
    assert result.metrics["stages"][0]["dropped"]["overlaps test"]
    assert not set(substituted_pairs) & set(test)
    assert ("cat", "Katze") in phrase_pairs
    assert ("sees", "sieht") not in phrase_pairs


def test_paraphrase_recipe_preserves_targets(trilingual):
    altered_pairs = [(source.replace("dog", "dogs"), target) for source, target in toys.TRAIN[:80]]
    data = {"train": toys.write_tsv("a.tsv", altered_pairs), "clean": False, "training": {"max_steps": 2}}
    result = run("paraphrase", src="en", tgt="de", model=trilingual, **data)
    synthetic_pairs = read_synthetic_pairs(result, "paraphrases")
    source_by_target = {target: source for source, target in altered_pairs}
    assert synthetic_pairs
    assert all(source != source_by_target[target] for source, target in synthetic_pairs)
    assert set(synthetic_pairs) & set(toys.TRAIN)
    assert result.metrics["stages"][1]["dropped"]["unchanged"]


def test_finetune_learns_dictionary_only_entry(toy):
    recipe_keys = {"src": "en", "tgt": "de", "model": toy("mbart50", trained=True), "clean": False}
    recipe_keys |= {
        "train": toys.write_tsv("a.tsv", toys.TRAIN[:12]),
        "dev": toys.write_tsv("d.tsv", [("here here dog", "Baum Baum Baum")]),
    }
    dictionary_file = toys.write_tsv(
        "words.tsv", [*((f"x{index}", f"y{index}") for index in range(30)), ("here dog", "Baum Baum")]
    )
    training = {"max_steps": 60, "learning_rate": 3e-3, "batch_tokens": 300, "eval_strategy": "no"}
    result = run("finetune", dictionary=dictionary_file, training=training, **recipe_keys)
    assert Translator(result.model, guards=False)("here dog") == "Baum Baum"
    # The number of dictionary entries is capped at the number of training pairs.
    assert f"on {2 * result.metrics['data']['train']} pairs" in run(
        "finetune", dictionary=dictionary_file, dry_run=True, **recipe_keys
    )
