"""The private `Trainer` methods that `TranslationTrainer` overrides, and the shape of the class hierarchy."""

import inspect

import pytest
from transformers import Seq2SeqTrainer

import hf_lowres
from hf_lowres.training.translation_trainer import TranslationTrainer

# The leading parameters that each override relies on.
PRIVATE_HOOKS = {
    "_inner_training_loop": [],
    "_wrap_model": ["model"],
    "_clip_grad_norm": ["model"],
    "_maybe_log_save_evaluate": [],
    "_save_checkpoint": ["model", "trial"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_best_model": [],
    "_load_scaler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
}
TRAINER_NAMES = [name for name in hf_lowres.__all__ if name.endswith("Trainer")]


def find_private_overrides(cls):
    names = (name for name in vars(cls) if name.startswith("_") and not name.startswith("__"))
    return {name for name in names if hasattr(Seq2SeqTrainer, name)}


def list_own_classes(name):
    classes = getattr(hf_lowres, name).__mro__
    return classes[: classes.index(Seq2SeqTrainer)]


def test_translation_trainer_overrides_exactly_the_listed_hooks():
    assert find_private_overrides(TranslationTrainer) == PRIVATE_HOOKS.keys()


@pytest.mark.parametrize("name", PRIVATE_HOOKS)
def test_private_hook_accepts_the_arguments_that_transformers_passes(name):
    parameters = list(inspect.signature(getattr(Seq2SeqTrainer, name)).parameters)
    assert parameters[1 : 1 + len(PRIVATE_HOOKS[name])] == PRIVATE_HOOKS[name]
    inspect.signature(getattr(TranslationTrainer, name)).bind(*parameters)


@pytest.mark.parametrize("name", TRAINER_NAMES)
def test_public_trainer_has_a_shallow_hierarchy_without_private_hooks(name):
    *subclasses, base = list_own_classes(name)
    assert base is TranslationTrainer
    assert len(subclasses) <= 2
    assert not any(map(find_private_overrides, subclasses))


@pytest.mark.parametrize("name", TRAINER_NAMES)
def test_public_trainer_documents_an_explicit_signature(name):
    trainer_class = getattr(hf_lowres, name)
    parameters = inspect.signature(trainer_class).parameters.values()
    assert {parameter.kind.name for parameter in parameters} == {"POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"}
    assert [
        parameter.name for parameter in parameters if f"\n    {parameter.name} (" not in trainer_class.__doc__
    ] == []
