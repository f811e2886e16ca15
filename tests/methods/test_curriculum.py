import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from hf_lowres import CurriculumTrainer, UserError, run
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.data.ragged_array import RaggedArray
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.extensions.curriculum import (
    compute_competence,
    compute_loss_declines,
    compute_pair_losses,
    compute_rarities,
)
from hf_lowres.training.network import ForwardPass

from fixtures import toys


class BatchRecorder(TrainerCallback):
    def __init__(self, trainer, interrupt_step=None):
        self.trainer = trainer
        self.interrupt_step = interrupt_step
        self.batch_indices = []
        trainer.add_callback(self)

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == self.interrupt_step:
            raise InterruptedError
        self.batch_indices.append(self.trainer.batch_sampler.get_indices(state.global_step)[0].tolist())


def test_curriculum_formulas_match_hand_computed_values():
    assert [compute_competence("linear", 0.2, progress) for progress in (-1, 0.5, 2)] == pytest.approx([0.2, 0.6, 1])
    assert compute_competence("sqrt", 0.2, 0.5) == pytest.approx(0.52**0.5)
    assert compute_loss_declines(torch.tensor([4.0, 1.0]), torch.tensor([3.0, 0.5])).tolist() == [-0.25, -0.5]
    sources = RaggedArray.from_sequences([[7, 7], [7, 9]])
    assert compute_rarities(Task(None, sources, sources, np.ones(2))) == pytest.approx(-np.log([9 / 16, 3 / 16]))


def test_compute_pair_losses_matches_single_pair_forward_pass(toy):
    trainer = toys.create_trainer(toy(trained=True))
    task = trainer.tasks[0]
    networks = trainer.model.networks
    pair_losses = compute_pair_losses(networks, task, torch.device("cpu"))
    for index in (0, 17, 599):
        assert pair_losses[index].item() == pytest.approx(
            ForwardPass(networks, pack_batch(task, np.array([index])), 0).token_losses().mean().item(), abs=1e-4
        )


def test_length_curriculum_starts_with_short_pairs_and_reaches_longest(toy):
    trainer = toys.create_trainer(toy(), cls=CurriculumTrainer, curriculum="length", competence="linear", max_steps=60)
    recorder = BatchRecorder(trainer)
    trainer.train()
    sizes = trainer.tasks[0].sizes
    assert sizes[recorder.batch_indices[0]].max() <= np.quantile(sizes, 0.2)
    assert sizes[np.concatenate(recorder.batch_indices[30:])].max() == sizes.max()


def test_dynamic_curriculum_competence_follows_dev_score(toy):
    options = {"reference_score": 95, "max_steps": 300, "eval_steps": 30, "logging_steps": 30}
    trainer = toys.create_trainer(toy(), dev=toys.UNSEEN, cls=CurriculumTrainer, early_stopping_patience=0, **options)
    trainer.train()
    competences = [log["competence"] for log in trainer.state.log_history if "competence" in log]
    scores = [score for _, score in trainer.history.dev_scores]
    assert competences[0] == 1
    assert competences[1:] == sorted(competences[1:])
    assert trainer.selection.score > 80
    assert competences[1] == pytest.approx(0.2 + 0.8 * max(scores[1] - scores[0], 0) / (0.9 * (95 - scores[0])))


def test_difficulty_bucketing_groups_pairs_of_similar_difficulty(toy):
    trainer = toys.create_trainer(toy(), cls=CurriculumTrainer, curriculum="rarity", like_batches=True, max_steps=20)
    recorder = BatchRecorder(trainer)
    trainer.train()
    difficulty = compute_rarities(trainer.tasks[0])
    assert np.mean([difficulty[indices].std() for indices in recorder.batch_indices[10:]]) < difficulty.std() / 5


def test_curriculum_resumes_with_identical_batches(toy):
    def train_and_record_batches(output_directory, interrupt_step=None):
        options = {"max_steps": 40, "eval_steps": 10, "save_steps": 7, "reference_score": 99, "batch_tokens": 900}
        recorder = BatchRecorder(
            toys.create_trainer(toy(), output_directory, dev=toys.UNSEEN, cls=CurriculumTrainer, **options),
            interrupt_step,
        )
        recorder.trainer.train(resume_from_checkpoint=True)
        return recorder.batch_indices

    for interrupt_step in (11, 23):
        with pytest.raises(InterruptedError):
            train_and_record_batches("interrupted", interrupt_step)
    assert train_and_record_batches("interrupted") == train_and_record_batches("uninterrupted")[21:]


def test_curriculum_recipe_trains_reference_model_in_two_processes(toy):
    overrides = [
        f"model={toy()}",
        "src=en",
        "tgt=de",
        "clean=false",
        f"train={toys.write_tsv('t.tsv', toys.TRAIN)}",
        "out=run",
    ]
    process = toys.launch_processes(
        "-m", "hf_lowres", "run", "curriculum", *overrides, "training.max_steps=30", "training.eval_steps=15"
    )
    assert process.returncode == 0, process.stderr
    reference_record, curriculum_record = run("run/recipe.yaml", out="run").metrics["stages"][0]["parts"]
    assert reference_record["dev"][0] == curriculum_record["dev"][0]
    assert reference_record["updates"] == curriculum_record["updates"] == 30
    assert "rescoring_seconds" in curriculum_record
    assert "rescoring_seconds" not in reference_record


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curriculum": "decline"}, "training.reference_score unless"),
        ({"curriculum": "hard"}, "one of length, rarity, loss, decline"),
        ({"like_batches": True}, "no effect without training.curriculum"),
        ({"curriculum": "length", "reference_score": 30}, "no effect with competence=sqrt"),
    ],
)
def test_curriculum_rejects_invalid_options(toy, options, message):
    with pytest.raises(UserError, match=message):
        run(
            "finetune",
            model=toy(),
            src="en",
            tgt="de",
            train=toys.write_tsv("t.tsv", toys.TRAIN),
            training=options,
            dry_run=True,
        )


def test_curriculum_reaches_full_competence_before_time_limit_or_early_stopping(toy):
    options = {"curriculum": "length", "max_steps": 60, "eval_steps": 2, "logging_steps": 1}
    early_stopping_trainer = toys.create_trainer(
        toy(trained=True), dev=toys.UNSEEN[:5], early_stopping_patience=1, **options
    )
    time_limited_trainer = toys.create_trainer(
        toy(), extras={"seconds_left": lambda: 1.0}, curriculum="length", max_steps=20_000
    )
    for trainer in (early_stopping_trainer, time_limited_trainer):
        trainer.train()
        assert trainer.model.objectives["curriculum"].competence == 1
        assert trainer.history.step < trainer.schedule.requested_steps
