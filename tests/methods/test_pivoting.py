"""Recipes for a direction whose parallel data goes through a pivot language: `pivot` and `teacher-student`."""

import math

import numpy as np
import pytest
import torch

from hf_lowres import DistillationTrainer, Translator, UserError, compare, export, inspect, run
from hf_lowres.decoding.strategies.pivot import select_best_target
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.objectives import compute_kl_divergences

from fixtures import many_languages, toys

GERMAN, FRENCH = map(list, zip(*toys.convert_to_languages(toys.UNSEEN, "de", "fr"), strict=True))


def test_select_best_target_marginalizes_over_pivots():
    to_pivots = np.log([0.5, 0.3, 0.2])
    from_pivots = np.log([[0.5, 0.3], [0.1, 0.6], [0.1, 0.6]])
    # The best pivot favors the first target, but the marginals are 0.30 and 0.45. Per token, 0.30^(1/2) > 0.45.
    assert select_best_target(to_pivots, from_pivots, np.array([1, 1])) == 1
    assert select_best_target(to_pivots, from_pivots, np.array([2, 1])) == 0


@pytest.mark.parametrize("pivot_count", [1, 3])
def test_pivot_with_one_model_can_be_pushed_evaluated_and_loaded(hub, trilingual, pivot_count):
    test = toys.write_data_item("test", toys.UNSEEN, "de", "fr")
    result = run("pivot", {"stages.pivot.pivots": pivot_count}, model=trilingual, test=test, push="me/pivot")
    scores = result.metrics["test"][0]
    assert scores["after"]["chrf"] > 85
    assert scores["before"]["chrf"] < 40
    assert not result.metrics["notes"]
    assert compare(result.folder, test["path"])["test"][0]["systems"][0]["chrf"] == scores["after"]["chrf"]
    lines = ["", "12", f"{GERMAN[0]}\t{GERMAN[1]}", "Hund %s."]
    hypotheses = Translator("me/pivot")(lines)
    assert hypotheses[:3] == ["", "12", "\t".join(row["after"] for row in result.sentences[:2])]
    assert "%s" in hypotheses[3]
    assert Translator(result.model, backend="transformers")(GERMAN[:5]) == Translator(result.model)(GERMAN[:5])
    assert not (result.model / "second").exists()


def test_pivot_is_kept_when_previous_training_does_not_improve(trilingual):
    stages = {"multilingual": {"training": {"max_steps": 2, "learning_rate": 0}}, "pivot": {"use": "pivot"}}
    train = [toys.write_data_item("a", toys.TRAIN, "en", code) for code in ("de", "fr")]
    result = run("multilingual", stages=stages, model=trilingual, src="de", tgt="fr", train=train, clean=False)
    assert Translator(result.model)(GERMAN[0]) == FRENCH[0]
    assert "source" in inspect(toys.write_data_item("test", toys.UNSEEN, "de", "fr"), model=result.model)["tokenizer"]


def test_pivot_combines_models_of_different_architectures(model_pair, trilingual):
    result = run("pivot", {"stages.pivot.second_model": trilingual}, model=model_pair()[1], src="de", tgt="fr")
    assert (
        np.mean(
            [
                hypothesis == reference
                for hypothesis, reference in zip(Translator(result.model)(GERMAN), FRENCH, strict=True)
            ]
        )
        > 0.7
    )
    assert "no pairs of these two languages" in result.metrics["notes"][0]
    with pytest.raises(UserError, match="pivot for de-fr"):
        Translator(result.model, "fr", "de")
    with pytest.raises(UserError, match="can only translate"):
        export(result.model, "plain")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tgt": "en"}, "needs a third language"),
        ({"src": "cs"}, "translates cs-en"),
        ({"stages.after": {"use": "train"}}, "must be the last"),
        ({}, "second_model must translate en-fr"),
    ],
)
def test_pivot_rejects_invalid_options(model_pair, overrides, message):
    with pytest.raises(UserError, match=message):
        run(
            "pivot",
            {"model": model_pair()[1], "stages.pivot.second_model": model_pair()[0], "src": "de", "tgt": "fr"}
            | overrides,
        )


def test_compute_kl_divergences_matches_hand_computed_values():
    teacher = torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log()
    student = torch.tensor([[0.25, 0.75], [0.9, 0.1]]).log()
    assert compute_kl_divergences(teacher, student).tolist() == pytest.approx(
        [0.5 * math.log(2) + 0.5 * math.log(2 / 3), 0]
    )


def test_distillation_loss_is_zero_for_identical_student_and_input(trilingual):
    trainer = many_languages.create_student_trainer(trilingual, "token")
    objective = trainer.model.objectives["distillation"]
    student_task = trainer.tasks[0]
    steps = [
        ForwardPass(trainer.model.eval().networks, pack_batch(task, np.arange(9)), 0)
        for task in (trainer._teacher_task, student_task)
    ]
    assert objective(steps[0]).item() == pytest.approx(0, abs=1e-4)
    assert objective(steps[1]).item() > 10
    assert not any("distillation" in name for name in trainer.model.get_trained_state())


@pytest.mark.parametrize("level", ["sequence", "token"])
def test_teacher_student_learns_zero_shot_direction(trilingual, level):
    overrides = {
        "stages.student.level": level,
        "training": {"max_steps": 100, "learning_rate": 1e-2, "eval_steps": 100},
    }
    data = {
        "train": toys.write_data_item("a", toys.TRAIN, "en", "de"),
        "test": toys.write_data_item("test", toys.UNSEEN, "de", "fr"),
    }
    result = run("teacher-student", overrides, model=trilingual, clean=False, **data)
    assert result.metrics["test"][0]["after"]["chrf"] > 85
    assert "against the teacher" in result.metrics["stages"][0]["summary"]


def test_distillation_with_different_vocabulary_requires_sequence_level(toy, trilingual):
    def create_trainer(level, **options):
        inputs = (
            toy("marian"),
            many_languages.create_arguments(),
            toys.create_rows_in_languages(toys.UNSEEN, "de", "en"),
        )
        return DistillationTrainer(
            *inputs, **{"teacher": trilingual, "src": "de", "tgt": "fr", "level": level} | options
        )

    assert (
        np.mean(
            [
                hypothesis == reference
                for hypothesis, reference in zip(create_trainer("sequence").pairs.targets, FRENCH, strict=True)
            ]
        )
        > 0.7
    )
    with pytest.raises(UserError, match="level=sequence"):
        create_trainer("token", teacher=toy("nllb"))
    with pytest.raises(UserError, match="one pivot language"):
        run("teacher-student", model=trilingual, train=toys.write_data_item("a", toys.TRAIN, "de", "fr"), clean=False)
