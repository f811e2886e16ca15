"""Adapt a pretrained translation model with little data, and prove that it got better."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that the command line and `Translator` start without torch.
_EXPORTS = {
    "run": "recipes.launch",
    "load_corpus": "corpus.load",
    "Translator": "decoding.translator",
    "export": "decoding.export",
    "compare": "pipeline.comparison",
    "inspect": "pipeline.inspection",
    "build_dictionary": "lexicon.dictionaries.dictionary_building",
    "induce_dictionary": "lexicon.dictionaries.induced_dictionary",
    "push": "hub.upload",
    "TranslationTrainer": "training.translation_trainer",
    "DualLearningTrainer": "methods.dual_learning.dual_learning_trainer",
    "MultilingualTrainer": "methods.multilingual.multilingual_trainer",
    "LanguageAdapterTrainer": "methods.multilingual.language_adapter_trainer",
    "DistillationTrainer": "methods.distillation.distillation_trainer",
    "MixedTrainer": "methods.domain_adaptation.mixed_trainer",
    "DomainDiscriminatorTrainer": "methods.domain_adaptation.domain_discriminator_trainer",
    "Doc2DocTrainer": "methods.doc2doc.doc2doc_trainer",
    "CurriculumTrainer": "methods.curriculum.curriculum_trainer",
    "MultitaskTrainer": "methods.multitask.multitask_trainer",
    "PretrainingTrainer": "methods.pretraining.pretraining_trainer",
    "UnsupervisedTrainer": "methods.unsupervised.unsupervised_trainer",
    "MultiResolutionCollator": "training.extensions.documents",
    "TranslationArguments": "training.arguments",
    "Objective": "training.objectives",
    "UserError": "errors",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
