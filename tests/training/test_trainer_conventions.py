"""What a user of Transformers' `Trainer` expects of every trainer."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForSeq2SeqLM, HfArgumentParser, Seq2SeqTrainingArguments

import hf_lowres
from hf_lowres import TranslationArguments, TranslationTrainer, Translator, UserError
from hf_lowres.training.recipe_options import create_arguments

from fixtures import toys
from fixtures.dev_scores import list_checkpoint_steps, mock_dev_scores

DEV = toys.UNSEEN[:2]
ROWS = toys.create_rows(toys.TRAIN[:40])


def has_checkpoint_weights(trainer, checkpoint):
    saved = toys.load_weights(checkpoint)
    with trainer.model.use_working_vocabulary():
        return all(value.cpu().equal(saved[name]) for name, value in trainer.model.get_trained_state().items())


def test_train_keeps_the_last_weights_without_load_best_model_at_end(toy, monkeypatch):
    mock_dev_scores(monkeypatch, 50, 40, 30, 20, 10, 5, 1)
    args = Seq2SeqTrainingArguments("out", max_steps=6, eval_strategy="steps", eval_steps=1, use_cpu=toys.USE_CPU)
    trainer = TranslationTrainer(toy(), args, ROWS, toys.create_rows(DEV))
    assert trainer.train().global_step == 6
    assert has_checkpoint_weights(trainer, "out/checkpoint-6")
    assert not has_checkpoint_weights(trainer, "out/checkpoint-0")
    assert trainer.state.best_metric == 50
    assert Path(trainer.state.best_model_checkpoint) == Path("out/checkpoint-0")


def test_state_names_the_selected_checkpoint(toy, monkeypatch):
    mock_dev_scores(monkeypatch, 10, 30, 20, 25)
    trainer = toys.create_trainer(toy(), dev=DEV, max_steps=2, eval_steps=1, save_total_limit=1)
    trainer.train()
    assert trainer.state.best_metric == 30
    assert trainer.state.best_global_step == 1
    assert has_checkpoint_weights(trainer, trainer.state.best_model_checkpoint)


def test_recipe_arguments_always_select_on_dev(messages):
    assert create_arguments({"load_best_model_at_end": False}, Path("out"), 0).load_best_model_at_end
    assert "a recipe always selects on the dev set" in messages.text


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [7]), ({"save_steps": 2}, [2, 4, 6, 7]), ({"save_steps": 2, "save_total_limit": 3}, [4, 6, 7])],
)
def test_train_retains_the_requested_checkpoints(toy, options, expected):
    toys.create_trainer(toy(), data=toys.TRAIN[:40], max_steps=7, **options).train()
    assert list_checkpoint_steps() == expected
    assert all(Path(f"out/checkpoint-{step}/optimizer.pt").exists() for step in expected)


def test_translator_opens_a_checkpoint_and_the_selected_average(toy, monkeypatch):
    mock_dev_scores(monkeypatch, 10, 20, 21, 22)
    options = {"max_steps": 2, "eval_steps": 1, "learning_rate": 1e-4, "save_full_model": True, "lora": 2}
    trainer = toys.create_trainer(toy(trained=True), dev=DEV, **options)
    trainer.train()
    trainer.save_model("selected")
    assert "Hund" in Translator("out/checkpoint-2", backend="transformers")("red dog sees here.")
    assert trainer.state.best_metric == 22
    assert toys.has_same_weights(Path(trainer.state.best_model_checkpoint, "model"), "selected")
    assert not toys.has_same_weights("out/checkpoint-2/model", "selected")


def test_checkpoint_model_equals_the_saved_model(toy):
    rows = [row | {"domain": "ab"[index % 2]} for index, row in enumerate(ROWS)]
    args = TranslationArguments("out", max_steps=1, domain_tags=True, **toys.DEVICE_OPTIONS)
    trainer = TranslationTrainer(toy(), args, rows)
    trainer.train()
    trainer.save_model("saved")
    assert toys.has_same_weights("out/checkpoint-1/model", "saved")
    assert Path("out/checkpoint-1/model/hf_lowres.json").read_bytes() == Path("saved/hf_lowres.json").read_bytes()


@pytest.mark.parametrize("output_directory", ["out", "other"])
def test_train_resumes_from_an_explicit_checkpoint(toy, monkeypatch, output_directory):
    mock_dev_scores(monkeypatch, 50, 10, 20, 15, 20, 15)
    options = {"data": toys.TRAIN[:40], "dev": DEV, "max_steps": 4, "eval_steps": 2, "save_steps": 2}
    toys.create_trainer(toy(), **options).train()
    expected = {name: tensor.clone() for name, tensor in toys.load_weights("out/checkpoint-4").items()}
    resumed = toys.create_trainer(toy(), output_directory, **options)
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    torch.testing.assert_close(toys.load_weights(f"{output_directory}/checkpoint-4"), expected, atol=0, rtol=0)
    assert resumed.selection.kind == "start"
    assert list_checkpoint_steps(output_directory) == [0, 2, 4]


def test_train_resumes_from_a_checkpoint_without_its_best_sibling(toy, monkeypatch, messages):
    mock_dev_scores(monkeypatch, 50, 10, 20, 15, 20, 15)
    options = {"data": toys.TRAIN[:40], "dev": DEV, "max_steps": 4, "eval_steps": 2, "save_steps": 2}
    toys.create_trainer(toy(), **options).train()
    shutil.copytree("out/checkpoint-2", "backup/copy")
    resumed = toys.create_trainer(toy(), "other", **options)
    resumed.train(resume_from_checkpoint="backup/copy")
    assert "checkpoint-0 had the best dev score" in messages.text
    assert resumed.selection.step == 4


def test_train_rejects_a_checkpoint_without_optimizer_state(toy):
    options = {"data": toys.TRAIN[:40], "max_steps": 2, "save_steps": 1}
    toys.create_trainer(toy(), **options).train()
    Path("out/checkpoint-1/optimizer.pt").unlink()
    with pytest.raises(UserError, match=r"optimizer\.pt is missing.*pass it as `model`"):
        toys.create_trainer(toy(), **options).train(resume_from_checkpoint="out/checkpoint-1")
    assert list_checkpoint_steps() == [1, 2]
    with pytest.raises(UserError, match="save_full_model=true"):
        Translator("out/checkpoint-2")


@pytest.mark.parametrize("family", ["marian", "mbart50"])
def test_model_offers_generate_config_and_save_pretrained(toy, family):
    trainer = toys.create_trainer(toy(family, trained=True), data=toys.TRAIN[:40], max_steps=1, learning_rate=1e-4)
    expected_config = trainer.translation_model.config.to_dict()
    trainer.train()
    tokenizer = trainer.processing_class
    inputs = tokenizer("red dog sees here.", return_tensors="pt").to(trainer.model.device)
    assert "Hund" in tokenizer.decode(trainer.model.generate(**inputs, num_beams=1)[0])
    assert trainer.model.config.to_dict() == expected_config
    trainer.model.save_pretrained("pretrained")
    trainer.save_model("saved")
    assert toys.has_same_weights("pretrained", "saved")
    assert AutoConfig.from_pretrained("pretrained").use_cache


@pytest.mark.parametrize(("lora_words", "expected"), [([], False), (["--lora"], True), (["--lora", "8"], 8)])
def test_argument_parser_parses_translation_arguments(lora_words, expected):
    parser = HfArgumentParser(TranslationArguments)
    words = ["--output_dir", "out", "--freeze", "encoder", "--no_load_best_model_at_end", *lora_words]
    (args,) = parser.parse_args_into_dataclasses(words)
    assert repr(args.lora) == repr(expected)
    assert args.freeze == "encoder"
    assert args.learning_rate is None
    assert args.bf16 is None
    assert not args.load_best_model_at_end
    assert "--batch_tokens" in parser.format_help()


def test_train_follows_changed_arguments(toy, monkeypatch):
    mock_dev_scores(monkeypatch, 50, 10)
    trainer = toys.create_trainer(toy(), data=toys.TRAIN[:40], dev=DEV, max_steps=1)
    trainer.args.output_dir = "changed"
    trainer.args.load_best_model_at_end = False
    trainer.train()
    assert trainer.selection.kind == "last"
    assert list_checkpoint_steps("changed") == [0, 1]
    assert list_checkpoint_steps("out") == []


def test_compute_metrics_receives_texts_and_selects_the_checkpoint(toy):
    predictions = []
    error_counts = iter([9, 3, 5, 4])

    def compute_metrics(prediction):
        predictions.append(prediction)
        return {"errors": next(error_counts)}

    options = {"max_steps": 2, "eval_steps": 1, "metric_for_best_model": "errors", "greater_is_better": False}
    trainer = toys.create_trainer(toy(trained=True), dev=DEV, extras={"compute_metrics": compute_metrics}, **options)
    trainer.train()
    assert list(zip(predictions[0].inputs, predictions[0].label_ids, strict=True)) == DEV
    assert predictions[0].predictions == predictions[0].label_ids
    assert trainer.state.best_metric == 3
    assert has_checkpoint_weights(trainer, "out/checkpoint-1")


def test_train_names_the_available_metrics_for_an_unknown_one(toy):
    extras = {"compute_metrics": lambda _: {"errors": 0}}
    trainer = toys.create_trainer(toy(), dev=DEV, metric_for_best_model="eror", extras=extras)
    with pytest.raises(UserError, match="one of chrf, errors, got 'eror'"):
        trainer.train()


def test_eval_loss_equals_the_transformers_loss(toy):
    trainer = toys.create_trainer(toy("mbart50", trained=True), data=toys.TRAIN[:2], compute_eval_loss=True)
    # The target has tokens outside the working vocabulary, and the unknown token.
    source, target = "red dog sees here.", "QUIZ \u2603 Katze."
    inputs = trainer.processing_class(source, text_target=target, return_tensors="pt").to(trainer.model.device)
    labels = inputs["labels"]
    start_ids = torch.full_like(labels[:, :1], trainer.model.generation_config.decoder_start_token_id)
    logits = trainer.translation_model.eval()(
        **inputs, decoder_input_ids=torch.cat([start_ids, labels[:, :-1]], 1)
    ).logits
    # The language tag is forced, and has no loss.
    expected = torch.nn.functional.cross_entropy(logits[0, 1:], labels[0, 1:]).item()
    assert trainer.evaluate(toys.create_rows([(source, target)]))["eval_loss"] == pytest.approx(expected, rel=1e-4)


def test_transformers_arguments_select_by_the_lowest_loss(toy, monkeypatch):
    mock_dev_scores(monkeypatch, *[0] * 4)
    options = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "learning_rate": 1e-3}
    args = Seq2SeqTrainingArguments("out", load_best_model_at_end=True, use_cpu=toys.USE_CPU, **options)
    trainer = TranslationTrainer(toy(), args, ROWS, ROWS[:2])
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert trainer.state.best_metric == min(losses)


def test_named_eval_sets_get_their_own_metrics(toy):
    eval_sets = {"right": toys.create_rows(DEV), "wrong": toys.create_rows([(DEV[0][0], "xyz")])}
    args = TranslationArguments("out", max_steps=1, metric_for_best_model="wrong_bleu", **toys.DEVICE_OPTIONS)
    trainer = TranslationTrainer(toy(trained=True), args, ROWS, eval_sets)
    trainer.train()
    metrics = trainer.evaluate()
    assert trainer.state.best_metric == 0
    assert metrics["eval_right_chrf"] == 100
    assert metrics["eval_chrf"] == pytest.approx(50 + metrics["eval_wrong_chrf"] / 2)
    assert metrics["eval_right_loss"] < metrics["eval_wrong_loss"]
    assert trainer.evaluate("right")["eval_chrf"] == 100


def test_predict_passes_num_beams_to_the_decoder(toy, monkeypatch):
    beam_sizes = []
    from_backend = Translator.from_backend

    def record_beam_size(backend, tokenizer, beam_size, **options):
        beam_sizes.append(beam_size)
        return from_backend(backend, tokenizer, beam_size, **options)

    monkeypatch.setattr(Translator, "from_backend", record_beam_size)
    trainer = toys.create_trainer(toy(trained=True), data=toys.TRAIN[:40])
    assert trainer.predict(toys.create_rows(DEV), num_beams=3).predictions == [target for _, target in DEV]
    assert beam_sizes == [3]
    with pytest.raises(UserError, match="but not max_length"):
        trainer.predict(toys.create_rows(DEV), max_length=5)


def test_hyperparameter_search_trains_a_new_model_for_each_trial(toy, monkeypatch):
    import optuna

    mock_dev_scores(monkeypatch, *[0] * 35)
    args = TranslationArguments("out", max_steps=3, metric_for_best_model="loss", **toys.DEVICE_OPTIONS)
    trainer = TranslationTrainer(args=args, train_dataset=ROWS, eval_dataset=ROWS[:2], model_init=lambda: toy())
    best_run = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", [1e-6, 1e-2])},
        n_trials=2,
        sampler=optuna.samplers.GridSampler({"learning_rate": [1e-6, 1e-2]}, seed=0),
    )
    assert best_run.hyperparameters == {"learning_rate": 1e-2}
    assert list_checkpoint_steps("out/run-1")[-1] == 3
    trainer.args.learning_rate = 1e-2
    trainer.train()
    assert trainer.state.best_metric == best_run.objective


def test_peft_config_selects_the_trained_layers(toy):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], task_type="SEQ_2_SEQ_LM")
    trainer = toys.create_trainer(toy(), data=toys.TRAIN[:40], max_steps=2, extras={"peft_config": config})
    trainer.train()
    trainer.save_model("merged")
    initial_weights = toys.load_weights(toy())
    changed = [name for name, value in toys.load_weights("merged").items() if not value.equal(initial_weights[name])]
    assert {name.split(".")[-2] for name in changed} == {"v_proj"}


def test_optimizers_train_the_embeddings_with_the_given_schedule(toy):
    model = AutoModelForSeq2SeqLM.from_pretrained(toy())
    optimizer = torch.optim.SGD([weight for name, weight in model.named_parameters() if "fc1" not in name], lr=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    extras = {"optimizers": (optimizer, scheduler)}
    trainer = toys.create_trainer(model, data=toys.TRAIN[:40], max_steps=2, logging_steps=1, extras=extras)
    trainer.train()
    trainer.save_model("saved")
    initial_weights = toys.load_weights(toy())
    changed = [name for name, value in toys.load_weights("saved").items() if not value.equal(initial_weights[name])]
    assert [entry["learning_rate"] for entry in trainer.state.log_history[:2]] == [0.5, 0.25]
    assert "model.shared.weight" in changed
    assert not any("fc1" in name for name in changed)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("TranslationTrainer", {"train_dataset": Dataset.from_list(ROWS).to_iterable_dataset()}, "streaming dataset"),
        ("TranslationTrainer", {"train_dataset": {"train": ROWS}}, "dictionary of train"),
        ("TranslationTrainer", {"tokenizer": None}, "as `processing_class`"),
        ("TranslationTrainer", {"model_init": list}, "either `model` or `model_init`"),
        ("TranslationTrainer", {"optimizers": (torch.optim.SGD([torch.ones(1)]), None)}, "none of the model's"),
        ("TranslationTrainer", {"peft_config": peft.IA3Config()}, "must be a LoraConfig"),
        ("TranslationTrainer", {"peft_config": peft.LoraConfig(target_modules=["lm_head"])}, "embeddings among"),
        ("Doc2DocTrainer", {"data_collator": None}, "Doc2DocTrainer does not take `data_collator`"),
        ("DualLearningTrainer", {"other_models": {}}, "as `reverse_model`"),
        ("DualLearningTrainer", {"reward_funcs": len, "duality_weight": 1}, "needs round trips"),
        ("DualLearningTrainer", {"reward_funcs": "some/model"}, "must be functions"),
        ("DistillationTrainer", {"synthetic": []}, "Add the pairs to `train_dataset`"),
        ("LanguageAdapterTrainer", {"adaptors": 4}, "adapters"),
    ],
)
def test_constructor_explains_an_unsupported_argument(toy, name, arguments, message):
    args = TranslationArguments("out", **toys.DEVICE_OPTIONS)
    with pytest.raises(UserError, match=message):
        getattr(hf_lowres, name)(toy(), args, **{"train_dataset": ROWS} | arguments)


def test_reward_funcs_change_the_policy_gradient(toy):
    calls = []

    def reward_length(prompts, completions, src_lang, tgt_lang):
        calls.append((prompts[0], src_lang, tgt_lang))
        return [len(completion) for completion in completions]

    def train_with_weight(weight):
        extras = {"mono_src": [DEV[0][0]], "samples": 8, "temperature": 2.0}
        extras |= {"reward_funcs": reward_length, "reward_weights": [weight]}
        options = {"data": toys.TRAIN[:20], "max_steps": 1, "logging_steps": 1, "optim": "sgd"}
        trainer = toys.create_trainer(
            toy("mbart50", trained=True), cls=hf_lowres.DualLearningTrainer, extras=extras, **options
        )
        trainer.train()
        return trainer

    rewarded = train_with_weight(10.0)
    penalized = train_with_weight(-10.0)
    assert calls[0] == (DEV[0][0], "en", "de")
    assert rewarded.state.log_history[0]["reward_funcs_en-de"] > 0
    assert rewarded.state.log_history[0]["reward_funcs_en-de"] == -penalized.state.log_history[0]["reward_funcs_en-de"]
    assert not has_checkpoint_weights(rewarded, "out/checkpoint-1")
