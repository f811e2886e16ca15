"""`TranslationArguments`."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from transformers import Seq2SeqTrainingArguments

from hf_lowres.errors import UserError
from hf_lowres.metrics.scores import METRICS
from hf_lowres.processes import is_fsdp_launch
from hf_lowres.progress import log

# Fields for which `None` means automatic, with the values that `Seq2SeqTrainingArguments.__post_init__` sees instead.
_PLACEHOLDERS = {
    "learning_rate": 1e-4,
    "warmup_steps": 0,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 1,
    "eval_strategy": "no",
    "save_steps": 500,
    "label_smoothing_factor": 0.0,
}

_BATCHING = "batches are packed in the main process, up to batch_tokens"
_EVALUATION = "the dev set is evaluated by translating it, with automatic batch sizes"
_SAVING = "the main process writes each checkpoint, with all that resuming needs"
_RESUMING = "a run resumes exactly and automatically"
# Transformers fields without effect in a recipe: the values that describe the actual behavior, and the reason.
IGNORED_ARGUMENTS: dict[str, tuple[tuple[Any, ...], str]] = {
    **dict.fromkeys(["sortish_sampler", "dataloader_drop_last", "dataloader_persistent_workers"], ((), _BATCHING)),
    **dict.fromkeys(["train_sampling_strategy", "length_column_name", "dataloader_num_workers"], ((), _BATCHING)),
    **dict.fromkeys(["dataloader_prefetch_factor", "dataloader_multiprocessing_context"], ((), _BATCHING)),
    **dict.fromkeys(["dataloader_in_order", "label_names", "include_num_input_tokens_seen"], ((), _BATCHING)),
    **dict.fromkeys(["dataloader_pin_memory", "remove_unused_columns"], ((False,), _BATCHING)),
    **dict.fromkeys(["per_device_eval_batch_size", "eval_accumulation_steps"], ((), _EVALUATION)),
    **dict.fromkeys(["eval_do_concat_batches", "eval_use_gather_object", "batch_eval_metrics"], ((), _EVALUATION)),
    **dict.fromkeys(["include_for_metrics", "generation_max_length", "generation_config"], ((), _EVALUATION)),
    **dict.fromkeys(["bf16_full_eval", "fp16_full_eval", "prediction_loss_only", "use_cache"], ((), _EVALUATION)),
    **dict.fromkeys(["predict_with_generate", "eval_on_start", "greater_is_better"], ((True,), _EVALUATION)),
    **dict.fromkeys(["do_train", "do_eval", "do_predict"], ((True,), "a run always trains, selects and evaluates")),
    **dict.fromkeys(["save_only_model", "save_on_each_node"], ((), _SAVING)),
    "load_best_model_at_end": ((False,), "a recipe always selects on the dev set"),
    **dict.fromkeys(["resume_from_checkpoint", "ignore_data_skip", "enable_jit_checkpoint"], ((), _RESUMING)),
    "average_tokens_across_devices": ((), "losses are always averaged over all processes"),
    "logging_nan_inf_filter": ((False,), "a loss that is not finite stops the run"),
}
# Transformers fields that would change the result if they were supported, so they cannot just be ignored.
_UNSUPPORTED_ARGUMENTS = (
    "fsdp_config",
    "deepspeed",
    "parallelism_config",
    "auto_find_batch_size",
    "neftune_noise_alpha",
    "use_liger_kernel",
    "liger_kernel_config",
)
_POSITIVE_ARGUMENTS = (
    "batch_tokens",
    "per_device_train_batch_size",
    "num_train_epochs",
    "gradient_accumulation_steps",
    "stop_at_step",
    "adam_epsilon",
    "eval_steps",
    "save_steps",
    "generation_num_beams",
)
_NON_NEGATIVE_ARGUMENTS = (
    "learning_rate",
    "warmup_steps",
    "lora",
    "early_stopping_patience",
    "save_total_limit",
    "weight_decay",
    "word_shuffle",
    "l2_to_start",
    "switchout",
    "piece_sampling",
    "r_drop",
    "discriminator",
)
_PROBABILITY_ARGUMENTS = (
    "label_smoothing_factor",
    "adam_beta1",
    "adam_beta2",
    "dropout",
    "word_drop",
    "word_mask",
    "soft_words",
)
_CHOICES = {
    "documents": ("multi", "single"),
    "curriculum": ("length", "rarity", "loss", "decline"),
    "competence": ("linear", "sqrt", "score"),
}

# A recipe saves its result as a model directory, and reports no dev loss, so it spends no time or disk on these.
_RECIPE_DEFAULTS = {"save_total_limit": 1, "save_full_model": False, "compute_eval_loss": False}

MAX_POSITIONS = 16_384
CURRICULUM_OPTIONS = ("competence", "initial_competence", "reference_score", "like_batches")


def _field(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def _flag(default: Any, description: str) -> Any:
    """A field that `HfArgumentParser` sets to `True` when its option has no value."""
    return field(default=default, metadata={"help": description, "nargs": "?", "const": True})


@dataclass
class TranslationArguments(Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` with defaults for translation. `None` derives a value from the model, data and device.

    Each added or changed field is described in its `help` metadata.
    """

    batch_tokens: int | None = _field(None, "Source plus target tokens in each process's batch.")
    # `HfArgumentParser` accepts a union only if it includes `str`, and then parses its second member.
    lora: bool | int | str = _flag(False, "Train LoRA adapters of this rank (true: 16), which are merged on saving.")
    freeze: Sequence[str] | str | None = _field(None, "Parameters to freeze: embeddings, encoder, decoder.1-2.")
    dropout: float | None = _field(None, "Overrides the model's dropout probability.")
    word_drop: float = _field(0.0, "The probability of deleting a source word.")
    word_mask: float = _field(0.0, "The probability of replacing a source word with the unknown token.")
    word_shuffle: float = _field(0.0, "Sort source words by their position plus a random number up to this value.")
    switchout: float = _field(0.0, "SwitchOut temperature τ: about this many tokens per side are replaced at random.")
    piece_sampling: float = _field(0.0, "Subword regularization α for sources; lower values sample more uniformly.")
    soft_words: float = _field(0.0, "The fraction of source embeddings to mix with those of likely substitutes.")
    r_drop: float = _field(0.0, "The weight of the KL divergence between two passes with different dropout masks.")
    l2_to_start: float = _field(0.0, "The weight of the squared distance from the initial weights.")
    domain_tags: bool = _field(False, "Prefix each source with a tag for its domain.")
    discriminator: float = _field(0.0, "The weight of a loss for predicting the domain from the encoder states.")
    adversarial: bool = _field(False, "Reverse the discriminator's gradient into the encoder.")
    inline_terms: float = _field(0.0, "The fraction of sources that are annotated with target words as inline terms.")
    documents: str | None = _field(None, "Train on document segments: `multi` for every resolution, or `single`.")
    window_tokens: int | None = _field(None, "The maximum number of source tokens in a document segment.")
    positions: int | None = _field(None, "Extend the model to sequences of this many tokens.")
    curriculum: str | None = _field(None, "Train on easy pairs first, by length, rarity, loss or loss decline.")
    competence: str | None = _field(None, "How the fraction of pairs grows: linear, sqrt, or with the dev `score`.")
    initial_competence: float = _field(0.2, "The fraction of pairs at the first step.")
    reference_score: float | None = _field(None, "The dev score without a curriculum, for `competence=score`.")
    like_batches: bool = _field(False, "Difficulty bucketing: batch pairs of similar difficulty together.")
    rare_words: bool = _field(False, "Keep the model's rare-word replacements, and train with them.")
    working_vocabulary: bool = _field(True, "Train only the embedding rows that the training data uses.")
    add_characters: bool = _field(True, "Add the characters that the tokenizer would lose or change.")
    early_stopping_patience: int | None = _field(
        None, "Stop after this many evaluations without improvement; 0 disables. Default: 4, or 0 with synthetic data."
    )
    average_checkpoints: bool = _field(True, "Also evaluate the average of the last checkpoints as a candidate.")
    stop_at_step: int | None = _field(None, "Stop at this step, without shortening the schedule of max_steps.")

    per_device_train_batch_size: int | None = _field(None, "Pairs in each batch, instead of batch_tokens.")
    learning_rate: float | None = _field(None, "The peak learning rate.")
    warmup_steps: float | None = _field(None, "Warmup steps; a value below 1 is a fraction of all steps.")
    num_train_epochs: float | None = _field(None, "The number of epochs, unless max_steps is given.")
    lr_scheduler_type: str = _field("warmup_stable_decay", "By default, linear decay over the last two thirds.")
    label_smoothing_factor: float | None = _field(None, "The probability mass spread over the working vocabulary.")
    adam_beta2: float = _field(0.98, "Adam's second moment decay.")
    bf16: bool | None = _flag(None, "Mixed precision; on by default if the processor supports it natively.")
    fp16: bool | None = _flag(None, "Mixed precision; on by default on a GPU with fp16 but not bf16, such as a T4.")
    fsdp: bool | None = _flag(None, "Shard weights, gradients and the optimizer state across the processes.")
    cuda_graphs: bool = _field(True, "On a GPU, replay forward and backward passes as CUDA graphs where possible.")
    eval_strategy: str | None = _field(None, "By default up to ten times in a run; `no` evaluates start and end only.")
    load_best_model_at_end: bool = _field(True, "End on the best weights instead of the last. Recipes always do.")
    metric_for_best_model: str | None = _field(
        "chrf", "chrf, chrf++ or bleu. In Python also loss, or a key of `compute_metrics`."
    )
    compute_eval_loss: bool = _field(True, "Include the loss in every evaluation. In a recipe, off by default.")
    save_steps: float | None = _field(None, "Extra checkpoints, besides one at each evaluation and every 5 minutes.")
    save_total_limit: int | None = _field(
        None, "The number of checkpoints to keep; the latest and the best always stay. In a recipe, 1 by default."
    )
    save_full_model: bool = _field(True, "Store a loadable model in each checkpoint. In a recipe, off by default.")
    logging_steps: float = _field(10, "Steps between two entries in the Trainer's loggers.")

    def __post_init__(self) -> None:
        self.validate_values()
        automatic_names = [name for name in _PLACEHOLDERS if getattr(self, name) is None]
        for name in automatic_names:
            setattr(self, name, _PLACEHOLDERS[name])
        if not torch.accelerator.is_available():
            # Otherwise several processes on a machine without a GPU do not form a process group.
            self.use_cpu = True
        fsdp = is_fsdp_launch() or self.fsdp
        load_best_model_at_end = self.load_best_model_at_end
        self.fsdp = None
        # Transformers would require matching save and evaluation strategies, but every evaluation saves here.
        self.load_best_model_at_end = False
        super().__post_init__()
        self.fsdp = fsdp
        self.load_best_model_at_end = load_best_model_at_end
        for name in automatic_names:
            setattr(self, name, None)

    def validate_values(self) -> None:
        """Raise `UserError` for a value that is out of range, or for a field that is not supported."""
        if isinstance(self.lora, str):
            raise UserError(f"training.lora must be true, false or an integer rank, got {self.lora!r}.")
        for name in _POSITIVE_ARGUMENTS:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"training.{name} must be above 0, got {value}.")
        for name in _NON_NEGATIVE_ARGUMENTS:
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise UserError(f"training.{name} must not be negative, got {value}.")
        for name in _PROBABILITY_ARGUMENTS:
            if not 0 <= (value := getattr(self, name) or 0) < 1:
                raise UserError(f"training.{name} must be in [0, 1), got {value}.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise UserError(f"training.{name} must be one of {', '.join(choices)}, got {value!r}.")
        if not 0 < self.initial_competence <= 1:
            raise UserError(f"training.initial_competence must be in (0, 1], got {self.initial_competence}.")
        if self.positions and not 32 <= self.positions <= MAX_POSITIONS:
            raise UserError(f"training.positions must be from 32 to {MAX_POSITIONS:,}, got {self.positions}.")
        if self.window_tokens and self.window_tokens < 8:
            raise UserError(f"training.window_tokens must be at least 8, got {self.window_tokens}.")
        if not 0 <= self.inline_terms <= 1:
            raise UserError(f"training.inline_terms must be in [0, 1], got {self.inline_terms}.")
        if self.max_steps == 0 or self.max_steps < -1:
            raise UserError(
                f"training.max_steps must be above 0, got {self.max_steps}. To score a model, use `evaluate`."
            )
        if self.batch_tokens and self.per_device_train_batch_size:
            raise UserError("Set training.batch_tokens or training.per_device_train_batch_size, not both.")
        for name in _UNSUPPORTED_ARGUMENTS:
            if getattr(self, name, None):
                raise UserError(f"training.{name} does not work with this trainer. Remove it.")

    @property
    def competence_schedule(self) -> str:
        """`competence`, or its default for this `curriculum`."""
        return self.competence or ("sqrt" if self.curriculum in ("length", "rarity") else "score")

    @property
    def selection_metric(self) -> str:
        """`metric_for_best_model` without the `eval_` prefix."""
        return (self.metric_for_best_model or "chrf").removeprefix("eval_")

    @property
    def sacrebleu_metric(self) -> str:
        """The sacreBLEU metric that evaluations during training compute: the one that selects, or else chrF."""
        suffix = self.selection_metric.rpartition("_")[2]
        return suffix if suffix in METRICS else "chrf"

    @property
    def prefers_higher_scores(self) -> bool:
        return self.greater_is_better is not False

    @property
    def keeps_average(self) -> bool:
        """Whether checkpoints hold a running average, which only the selection of the best weights uses."""
        return self.average_checkpoints and self.load_best_model_at_end

    @property
    def uses_default_scheduler(self) -> bool:
        return self.lr_scheduler_type == "warmup_stable_decay" and not self.lr_scheduler_kwargs

    @classmethod
    def from_arguments(cls, args: Any) -> "TranslationArguments":
        """Copy any training arguments. `Seq2SeqTrainingArguments` keep their values, including their defaults."""
        if isinstance(args, cls):
            converted = copy.copy(args)
        else:
            converted = cls.__new__(cls)
            converted.__dict__.update({option.name: option.default for option in fields(cls)} | vars(args))
            converted.validate_values()
            if converted.fsdp:
                raise UserError("For FSDP, pass TranslationArguments(fsdp=True) instead of Seq2SeqTrainingArguments.")
        for name in ("train_sampling_strategy", "generation_max_length", "generation_config", "save_only_model"):
            if reason := get_ignore_reason(name, getattr(converted, name)):
                log.warning("%s has no effect: %s.", name, reason)
        return converted


def apply_recipe_policy(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's training options with the values in which recipes differ from a standalone trainer."""
    if options.get("load_best_model_at_end") is False:
        log.warning("training.load_best_model_at_end=false has no effect: a recipe always selects on the dev set.")
    return {**_RECIPE_DEFAULTS, **options, "load_best_model_at_end": True}


def get_ignore_reason(name: str, value: Any) -> str | None:
    """Return why setting the field `name` to `value` has no effect, or `None` if it has one or is the default."""
    if name not in IGNORED_ARGUMENTS:
        return None
    accepted_values, reason = IGNORED_ARGUMENTS[name]
    default = next((option.default for option in fields(TranslationArguments) if option.name == name), None)
    return None if value == default or value in accepted_values else reason
