import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM

from hf_lowres import (
    DomainDiscriminatorTrainer,
    MixedTrainer,
    TranslationArguments,
    Translator,
    UserError,
    compare,
    run,
)
from hf_lowres.corpus.table import Corpus
from hf_lowres.methods.domain_adaptation.mixed_trainer import compute_data_fractions
from hf_lowres.metrics.domains import classify_in_domain
from hf_lowres.models.components.domain_head import DomainHead
from hf_lowres.report.terminal import format_summary
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.batch_sampler import EpochSampler
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.network import ForwardPass

from fixtures import toys, two_domains
from fixtures.two_domains import DRY, HOUSES, WET, convert_to_estate_domain, mentions_water, write_data_items

FAST_OPTIONS = {"src": "en", "tgt": "de", "clean": False, "training.learning_rate": 3e-3, "training.batch_tokens": 400}
UNSEEN = {name: [pair for pair in toys.UNSEEN if mentions_water(pair[0]) is (name == "wet")] for name in ("wet", "dry")}


def create_discriminator_trainer(model, data=None, cls=DomainDiscriminatorTrainer, **options):
    options = {**toys.DEVICE_OPTIONS, "disable_tqdm": True, "learning_rate": 3e-3, "batch_tokens": 400} | options
    data = data or two_domains.create_rows(wet=WET, dry=DRY)
    return cls(model, TranslationArguments("out", **options), data, src="en", tgt="de")


def create_forward_pass(trainer, indices):
    steps = []
    steps.append(ForwardPass(trainer.model.networks, pack_batch(trainer.tasks[0], np.array(indices)), 0, steps))
    return steps[0]


def test_discriminator_loss_matches_hand_computed_value(toy):
    trainer = create_discriminator_trainer(toy(trained=True))
    objective = trainer.model.objectives["discriminator"]
    step = create_forward_pass(trainer, [0, len(WET)])
    objective.head.weight.data[0, 0] = 1.0
    objective.head.bias.data[1] = 0.5
    # Normalised, the first component of these states is 1 and -1, so the logits are (1, 0.5) and (-1, 0.5).
    step.sentence_states = torch.tensor([[3.0, 1.0] * 16, [0.0, 8.0] * 16])
    assert objective(step).item() == pytest.approx(
        math.log(1 + math.exp(-0.5)) + math.log(1 + math.exp(-1.5)), abs=1e-4
    )


def test_gradient_reversal_negates_only_encoder_gradient(toy):
    def compute_gradients(adversarial):
        trainer = create_discriminator_trainer(toy(trained=True), adversarial=adversarial)
        objective = trainer.model.objectives["discriminator"]
        torch.nn.init.normal_(objective.head.weight, generator=torch.Generator().manual_seed(0))
        objective(create_forward_pass(trainer, [0, 1, len(WET)])).backward()
        return objective.head.weight.grad, trainer.main_model.architecture.encoder.layers[0].fc1.weight.grad

    head_gradient, encoder_gradient = compute_gradients(False)
    adversarial_head_gradient, adversarial_encoder_gradient = compute_gradients(True)
    torch.testing.assert_close(
        (adversarial_head_gradient, adversarial_encoder_gradient), (head_gradient, -encoder_gradient)
    )
    assert encoder_gradient.norm() > 0.01


@pytest.mark.parametrize(("family", "options"), [("marian", {}), ("t5", {"lora": 4, "domain_tags": True})])
def test_domain_head_is_trained_logged_and_saved_separately(toy, family, options):
    trainer = create_discriminator_trainer(toy(family, trained=True), max_steps=160, **options)
    trainer.train()
    assert [log["domain_accuracy"] for log in trainer.state.log_history if "domain_accuracy" in log][-1] > 0.8
    assert trainer.evaluate(two_domains.create_rows(**UNSEEN))["eval_domain_accuracy"] > 0.9
    trainer.save_model("model")
    assert not any(AutoModelForSeq2SeqLM.from_pretrained("model", output_loading_info=True)[1].values())
    assert DomainHead.from_bytes(Path("model/domain_head.safetensors").read_bytes()).domains == ["wet", "dry"]
    translator = Translator("model")
    translator([source for source, _ in toys.UNSEEN])
    expected = {f"domain {name}": len(pairs) for name, pairs in UNSEEN.items() if options}
    assert {name: count for name, count in translator.events.items() if name.startswith("domain")} == pytest.approx(
        expected, abs=3
    )

    next_trainer = toys.create_trainer("model", max_steps=2)
    next_trainer.train()
    next_trainer.save_model("model")
    assert not Path("model/domain_head.safetensors").exists()
    assert not next_trainer.main_model.spec.manifest.domains


def test_domain_tag_selects_translation_of_ambiguous_word(toy):
    unseen = [pair for pair in toys.UNSEEN if "house" in pair[0] and "tree" not in pair[0]]
    data = {
        "train": write_data_items("train", Homes=HOUSES, 不動産=convert_to_estate_domain(HOUSES)),
        "test": write_data_items("test", homes=unseen, 不動産=convert_to_estate_domain(unseen)),
        "training.eval_strategy": "no",
    }
    model = toy("mbart50", trained=True)
    Path("tags.yaml").write_text("stages: {a: {use: train, training: {domain_tags: true}}}", encoding="utf-8")
    result = run(
        "tags.yaml",
        FAST_OPTIONS
        | data
        | {
            "training.max_steps": 200,
            "dev": data["test"][1] | {"path": toys.write_tsv("d.tsv", convert_to_estate_domain(HOUSES[:20]))},
        },
        model=model,
    )
    assert [test["after"]["chrf"] > 97 for test in result.metrics["test"]] == [True, True]
    assert result.metrics["stages"][0]["chosen"]["score"] > 95
    assert Translator(result.model, domain="homes")("red house here.") == "rot Haus hier."
    assert (
        toys.run_cli("translate", result.model, "--domain", "不動産", stdin="red house here.").stdout.strip()
        == "rot Baum hier."
    )
    with pytest.raises(UserError, match=r"no tag for the domain 'law'\. Its domains are Homes, 不動産"):
        Translator(result.model, domain="law")
    with pytest.raises(UserError, match="has no domain tags"):
        Translator(model, domain="law")


def test_discriminator_recipe_reports_accuracy_and_rejects_resume_with_changed_domains(toy):
    recipe_keys = FAST_OPTIONS | {
        "model": toy("marian"),
        "train": write_data_items("train", wet=WET, dry=DRY),
        "training.max_steps": 150,
    }
    result = run("domain-discriminator", recipe_keys, out="run")
    assert result.metrics["test"][0]["after"]["domain_accuracy"] > 0.9
    assert "Discriminator, after" in format_summary(result)
    scores = compare(result.model, write_data_items("test", **UNSEEN))
    assert [test["systems"][0]["domain_accuracy"] > 0.8 for test in scores["test"]] == [True, True]
    recipe_keys["train"][0]["domain"] = "damp"
    with pytest.raises(UserError, match="domains"):
        run("domain-discriminator", recipe_keys, out="run")


def test_l2_to_start_matches_hand_computed_value_and_limits_drift(toy):
    trainer = toys.create_trainer(toy(trained=True), l2_to_start=0.5)
    trainer.main_model.architecture.encoder.layers[0].fc1.bias.data[:2] += torch.tensor([3.0, 4.0])
    batches = [pack_batch(trainer.tasks[0], np.arange(7))]
    total_loss, (translation_loss, distance) = trainer.model(
        batches, torch.tensor(trainer.model.count_units(batches)).float(), 0
    )
    assert (distance.item(), (total_loss - translation_loss).item()) == pytest.approx((25, 12.5))

    def compute_drift(weight):
        regularized_trainer = toys.create_trainer(
            toy(trained=True), data=convert_to_estate_domain(HOUSES), l2_to_start=weight, max_steps=30
        )
        regularized_trainer.train()
        regularized_trainer.save_model("model")
        initial_weights = toys.load_weights(toy(trained=True))
        final_weights = toys.load_weights("model")
        return sum((initial_weights[name] - final_weights[name]).square().sum() for name in initial_weights)

    assert compute_drift(0.1) < compute_drift(0) / 5


@given(
    st.lists(st.integers(1, 9), min_size=4, max_size=30), st.sampled_from(["shrinking", "growing"]), st.integers(9, 40)
)
def test_epoch_sampler_draws_top_ranked_fraction_in_each_epoch(costs, schedule, size):
    fractions = compute_data_fractions(schedule, 0.25, 3)
    assert sorted(fractions) == pytest.approx([0.25, 0.5, 1])
    assert (fractions[0] == 1) == (schedule == "shrinking")
    sampler = EpochSampler(np.array(costs), (0, 0), fractions)
    indices = np.concatenate(
        [sampler.get_indices(start, start + size) for start in range(0, 5 * sum(costs), size)]
    ).tolist()
    for count in (max(1, round(fraction * len(costs))) for fraction in [*fractions, fractions[-1]]):
        assert sorted(indices[:count]) == list(range(count))
        del indices[:count]


def test_mixed_trainer_samples_domain_at_requested_ratio(toy):
    extras = {"general": toys.create_rows(DRY), "share": 0.75}
    trainer = toys.create_trainer(toy(trained=True), data=WET[:60], cls=MixedTrainer, extras=extras, max_steps=10)
    trainer.train()
    token_counts = np.sum(
        [[batch.token_count for batch in trainer.batch_sampler.create_batches(step, 0, 1)] for step in range(10)],
        axis=0,
    )
    assert token_counts / token_counts.sum() == pytest.approx([0.75, 0.25], abs=0.02)


@pytest.fixture(scope="module")
def domain_pairs():
    """In-domain and general pairs. In the domain, `water` has another translation and four words never occur."""
    in_domain_pairs = [
        (source, target.replace("Wasser", "Baum"))
        for source, target in WET
        if not {"dog", "red", "sees", "here"} & {*source[:-1].split()}
    ]
    return in_domain_pairs, DRY


@pytest.mark.parametrize("recipe", ["mixed-finetune", "domain-distillation"])
def test_domain_recipe_improves_in_domain_and_reports_general_score(toy, domain_pairs, recipe):
    in_domain_pairs, general_pairs = domain_pairs
    recipe_keys = FAST_OPTIONS | {"model": toy(trained=True), "training.max_steps": 80}
    if recipe == "domain-distillation":
        recipe_keys["stages.turns.teacher_weight"] = 0.6
    recipe_keys |= {
        "train": toys.write_tsv("in.tsv", in_domain_pairs[10:]),
        "general": toys.write_tsv("out.tsv", general_pairs),
    }
    recipe_keys |= {
        "test": toys.write_tsv("test.tsv", in_domain_pairs[:5]),
        "dev": toys.write_tsv("dev.tsv", in_domain_pairs[5:10]),
    }
    result = run(recipe, recipe_keys)
    in_domain, general = result.metrics["test"]
    assert (in_domain["in_domain"], general["name"], general["in_domain"]) == (True, "general", False)
    assert in_domain["after"]["chrf"] > in_domain["before"]["chrf"] + 10
    assert general["after"]["chrf"] > 90
    assert result.metrics["data"]["general"] + general["pairs"] <= len(general_pairs)
    line = (
        f"In the domain: {in_domain['after']['chrf'] - in_domain['before']['chrf']:+.1f} chrF (test.tsv). Outside it: "
    )
    assert line in format_summary(result)
    assert line in (result.folder / "report.html").read_text(encoding="utf-8")
    if recipe == "domain-distillation":
        assert [part["name"] for part in result.metrics["stages"][1]["parts"]] == [
            "1-in-domain",
            "2-general",
            "2-in-domain",
        ]
        assert toys.has_same_weights(run(result.folder / "recipe.yaml", out="again").model, result.model)


@pytest.mark.parametrize(
    "options", [{}, {"stages.mixed.schedule": "shrinking"}, {"stages.select.scorer": "embeddings"}]
)
def test_data_selection_works_with_monolingual_data_only(toy, options):
    Path("wet.en").write_text("\n".join(source for source, _ in WET[:60]), encoding="utf-8")
    recipe_keys = FAST_OPTIONS | options | {"model": toy(trained=True), "mono_src": "wet.en", "training.max_steps": 4}
    if "embeddings" in options.values():
        recipe_keys["stages.select.encoder"] = toys.save_encoder(toys.LEXICON)
    result = run("data-selection", recipe_keys, general=toys.write_tsv("pool.tsv", WET[60:] + DRY))
    lines = (result.folder / "stages/select/pairs.jsonl").read_text(encoding="utf-8").splitlines()
    assert len(lines) == 135
    assert np.mean([mentions_water(json.loads(line)["translation"]["en"]) for line in lines]) > 0.9
    assert result.metrics["test"][0]["pairs"] > 5
    assert result.metrics["stages"][1]["updates"] == 4


@pytest.mark.parametrize(
    ("recipe", "recipe_keys", "message"),
    [
        ("domain-discriminator", {}, "need two domains or more"),
        ("finetune", {"training.domain_tags": True}, "need two domains or more"),
        ("finetune", {"training.adversarial": True}, "no effect without training.discriminator"),
        ("mixed-finetune", {}, "needs parallel data in general"),
        (
            "mixed-finetune",
            {"general": "g.tsv", "stages.mixed.schedule": "growing"},
            "that a `select` stage has ranked",
        ),
        ("data-selection", {"general": "g.tsv", "train": None}, "needs text of the domain"),
        ("domain-distillation", {"general": "g.tsv", "stages.turns.parts.9-general.max_steps": 1}, "no turn '9-gen"),
    ],
)
def test_domain_recipes_reject_invalid_options_before_training(toy, recipe, recipe_keys, message):
    toys.write_tsv("g.tsv", DRY)
    recipe_keys = FAST_OPTIONS | {"model": toy(trained=True), "train": toys.write_tsv("t.tsv", WET)} | recipe_keys
    with pytest.raises(UserError, match=message):
        run(recipe, recipe_keys, dry_run=True)


@pytest.mark.parametrize(
    ("train_domain", "names", "expected"),
    [
        ("medical", ["law", "general"], [False, False]),
        ("Medical", ["law", "medical"], [False, True]),
        ("in-domain", [None, "general"], [True, False]),
        ("in-domain", ["a", "b"], [False, True]),
        (None, [None, None], [False, True]),
    ],
)
def test_classify_in_domain_uses_names_then_word_overlap(train_domain, names, expected):
    def create_corpus(text, name):
        return Corpus.from_pairs(Direction("en", "de"), [text], [text], domains=[name])

    tests = {
        text: create_corpus(text, name)
        for text, name in zip(["the court rules", "take the tablet"], names, strict=True)
    }
    assert list(classify_in_domain(tests, create_corpus("take one tablet", train_domain)).values()) == expected


def test_stage_max_steps_override_replaces_recipe_length(toy):
    recipe_keys = {
        "train": toys.write_tsv("t.tsv", WET),
        "general": toys.write_tsv("g.tsv", DRY),
        "model": toy(trained=True),
    }
    assert "at most 7 updates" in run(
        "mixed-finetune", FAST_OPTIONS | recipe_keys | {"stages.polish.training.max_steps": 7}, dry_run=True
    )
