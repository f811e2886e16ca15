"""The constructor arguments that the public trainers share: their documentation, and errors for unsupported ones."""

import inspect
import re
from functools import wraps
from textwrap import dedent, indent
from typing import Any, TypeVar

from hf_lowres.errors import UserError, format_suggestion

TrainerClass = TypeVar("TrainerClass", bound=type)

_SHARED_DOCUMENTATION = """
model (`str`, `Path`, `PreTrainedModel` or `PeftModel`):
    A Hub name, a directory or a loaded model. A loaded model and its tokenizer are changed in place.
args (`TranslationArguments` or `Seq2SeqTrainingArguments`, *optional*):
    The training arguments. `Seq2SeqTrainingArguments` keep their own defaults.
train_dataset (`Dataset` or `list[dict]`):
    Parallel data with a `translation` column, and optionally `weight`, `domain` and `document` columns.
eval_dataset (`Dataset`, `list[dict]`, or a dictionary of these, *optional*):
    The dev set, whose score selects the checkpoint. Named sets get metrics such as `eval_NAME_chrf`, and their means.
processing_class (`PreTrainedTokenizerBase`, *optional*):
    The tokenizer. By default it is loaded from the model's directory.
src (`str`, *optional*):
    The source language, if the model and the data do not determine it.
tgt (`str`, *optional*):
    The target language, if the model and the data do not determine it.
reverse_model (`str`, `Path`, `PreTrainedModel` or `PeftModel`, *optional*):
    The model for the reverse direction. By default, `model` learns both directions.
reverse_processing_class (`PreTrainedTokenizerBase`, *optional*):
    The tokenizer of `reverse_model`.
mono_src (`Dataset` or `list[str]`, *optional*):
    Monolingual data in the source language: sentences, or a dataset with a `text` column.
mono_tgt (`Dataset` or `list[str]`, *optional*):
    Monolingual data in the target language: sentences, or a dataset with a `text` column.
objectives (`Mapping[str, Objective]`, *optional*):
    Further loss terms, by the names under which they are logged.
other_models (`Mapping[str, Any]`, *optional*):
    Further models to train, by name, for a subclass that overrides `create_tasks`.
synthetic (`Sequence[SyntheticData]`, *optional*):
    Synthetic parallel data, mixed into every optimizer step.
real_share (`float`, *optional*):
    The sampling ratio of the real pairs. By default, the ratios follow the square roots of the corpus sizes.
seconds_left (`Callable[[], float]`, *optional*):
    Returns the remaining time budget, which the schedule is fitted to.
callbacks (`list[TrainerCallback]`, *optional*):
    Added to the default callbacks.
compute_metrics (`Callable[[EvalPrediction], dict[str, float]]`, *optional*):
    Returns further metrics, which `metric_for_best_model` may name. It receives lists of texts: the translations as
    `predictions`, the references as `label_ids`, and the sources as `inputs`.
model_init (`Callable`, *optional*):
    Instead of `model`: returns a new model for each call of `train`, as `hyperparameter_search` needs. It may take
    the trial as its argument.
optimizers (`tuple[Optimizer, LRScheduler]`, *optional*):
    An optimizer over the parameters of a loaded `model`, and a scheduler or `None`. Parameters that the trainer
    creates, such as LoRA weights and the working vocabulary, are added to the optimizer.
peft_config (`peft.LoraConfig`, *optional*):
    Train these LoRA adapters, which are merged on saving. `args.lora` is the short form.
"""

# What to do instead of passing an argument that a trainer does not take.
_ALTERNATIVES = {
    "tokenizer": "Pass the tokenizer as `processing_class`.",
    "data_collator": "Batches are packed from the texts in the `translation` column, so remove it.",
    "compute_loss_func": "Pass further loss terms as `objectives`.",
    "preprocess_logits_for_metrics": "Evaluation decodes texts and keeps no logits, so remove it.",
    "optimizer_cls_and_kwargs": "Set `args.optim`, or pass `optimizers`.",
    "other_models": "Pass a second model as `reverse_model` if the trainer has one, or subclass TranslationTrainer.",
    "synthetic": "Add the pairs to `train_dataset`, or train on them afterwards with TranslationTrainer.",
    "real_share": "Remove it; the trainer's own arguments determine the sampling ratios.",
}


def _parse_entries(documentation: str) -> dict[str, str]:
    entries = re.split(r"\n(?=\w)", documentation.strip())
    return {entry.partition(" ")[0]: entry for entry in entries if entry}


def public_trainer(cls: TrainerClass) -> TrainerClass:
    """Complete the `Args:` section that ends the class docstring, and raise `UserError` for an unknown argument.

    The class documents its own arguments. Inherited and shared ones are inserted, and all follow the signature's order.
    """
    initialize = cls.__init__  # type: ignore[misc]
    names = list(inspect.signature(initialize).parameters)[1:]
    if cls.__doc__:
        entries = _parse_entries(_SHARED_DOCUMENTATION)
        for documented_class in (cls.__bases__[0], cls):
            description, _, arguments = inspect.cleandoc(documented_class.__doc__ or "").partition("\n\nArgs:\n")
            entries |= _parse_entries(dedent(arguments))
        cls.__doc__ = f"{description}\n\nArgs:\n" + indent("\n".join(entries[name] for name in names), "    ")

    @wraps(initialize)
    def initialize_checked(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in kwargs:
            if name not in names:
                advice = f" {_ALTERNATIVES[name]}" if name in _ALTERNATIVES else format_suggestion(name, names)
                raise UserError(f"{cls.__name__} does not take `{name}`.{advice}")
        initialize(self, *args, **kwargs)

    cls.__init__ = initialize_checked  # type: ignore[misc]
    return cls
