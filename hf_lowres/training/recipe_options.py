"""Validation and type conversion of the training arguments in a recipe."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from hf_lowres.errors import UserError, format_suggestion, summarize_error
from hf_lowres.training.arguments import IGNORED_ARGUMENTS, TranslationArguments, apply_recipe_policy, get_ignore_reason

# Prefixes of the arguments that configure hardware and reporting. A run may resume with other values for these.
_HARDWARE_PREFIXES = (
    "use_cpu",
    "bf16",
    "fp16",
    "tf32",
    "torch_",
    "ddp_",
    "fsdp",
    "gradient_checkpointing",
    "activation_checkpointing",
    "cuda_graphs",
)
_REPORTING_PREFIXES = (
    "log",
    "report_to",
    "run_name",
    "project",
    "trackio_",
    "disable_tqdm",
    "save_",
    "skip_memory_metrics",
)


def get_identity_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that are part of a run's identity, with integral floats converted to integers."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in options.items()
        if not name.startswith(_HARDWARE_PREFIXES + _REPORTING_PREFIXES) and name not in IGNORED_ARGUMENTS
    }


def parse_training_options(options: Mapping[str, Any], key_path: str) -> dict[str, Any]:
    """Validate options against the fields of `TranslationArguments`, and convert them to the declared types.

    Args:
        options: Values by field name. `None` values are dropped.
        key_path: The dotted path of `options` in the recipe, for error messages.
    """
    type_hints = get_type_hints(TranslationArguments)
    field_names = [field.name for field in fields(TranslationArguments)]
    parsed_options = {}
    if options.get("max_steps") and options.get("num_train_epochs"):
        raise UserError(f"Give {key_path}.max_steps or {key_path}.num_train_epochs, not both.")
    for name, value in options.items():
        if name in ("output_dir", "push_to_hub") or name.startswith("hub_"):
            raise UserError(
                f"{key_path}.{name} cannot be set in a recipe. Use out= for the output directory and push= for the Hub."
            )
        if name not in field_names:
            raise UserError(f"Unknown key '{key_path}.{name}'.{format_suggestion(name, field_names)}")
        if value is None:
            continue
        try:
            adapter: TypeAdapter = TypeAdapter(
                type_hints[name], config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
            )
            parsed_options[name] = adapter.validate_python(
                _infer_types(value) if isinstance(value, dict) or name == "lora" else value
            )
        except ValidationError as error:
            raise UserError(f"{key_path}.{name}: {error.errors()[0]['msg']}, not {value!r}.") from error
        if reason := get_ignore_reason(name, parsed_options[name]):
            raise UserError(f"{key_path}.{name} would have no effect: {reason}. Remove it.")
    return parsed_options


def _infer_types(value: Any) -> Any:
    """Parse numbers and booleans in values without a declared type, such as those of `lr_scheduler_kwargs`."""
    if isinstance(value, dict):
        return {key: _infer_types(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    for number_type in (int, float):
        try:
            return number_type(value)
        except ValueError:
            pass
    return {"true": True, "false": False}.get(value.lower(), value)


def create_arguments(options: Mapping[str, Any], output_dir: Path, seed: int) -> TranslationArguments:
    """Create `TranslationArguments`. Invalid options raise `UserError`.

    Args:
        options: The result of `parse_training_options`.
        output_dir: The trainer's output directory.
        seed: The seed, unless `options` has one.
    """
    try:
        return TranslationArguments(**{"output_dir": str(output_dir), "seed": seed, **apply_recipe_policy(options)})
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise UserError(f"Bad training options: {summarize_error(error)}.") from error
