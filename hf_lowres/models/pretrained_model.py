"""Loading and saving of a model together with its tokenizer and manifest."""

import copy
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from hf_lowres.errors import UserError, summarize_error
from hf_lowres.files import match_weight_permissions
from hf_lowres.models.architectures.architecture_spec import ArchitectureSpec, create_architecture_spec
from hf_lowres.models.architectures.tokenization_spec import (
    TokenizationSpec,
    create_tokenization_spec,
    validate_architecture,
)
from hf_lowres.models.components.adapters import LanguageAdapters
from hf_lowres.models.components.second_encoder import attach_second_encoder, load_second_encoder, save_second_encoder
from hf_lowres.models.components.text_encoders import Reader, attach_reader
from hf_lowres.models.embedding_resizing import resize_embeddings
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.manifest import MANIFEST_FILE, Manifest, get_adapter_names
from hf_lowres.models.model_directory import (
    BASE_VARIANT,
    READER_DIRECTORY,
    SNAPSHOTS_DIRECTORY,
    ModelDirectory,
    require_all_weights,
)
from hf_lowres.models.tokenization.translation_tokenizer import DEFAULT_NUM_BEAMS, TranslationTokenizer
from hf_lowres.models.vocabulary import Vocabulary

# State dict keys of the weights that are saved in separate files.
_EXTRA_WEIGHT_PATTERN = re.compile(r"encoder\.(partner|reader)\.")


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Disable the progress bars of loading and saving, and Marian's warning about sacremoses, which it never calls."""
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
            yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


@contextmanager
def _catch_loading_errors(directory: ModelDirectory) -> Iterator[None]:
    if directory.is_converted:
        raise UserError(
            f"{directory} is a CTranslate2 export, which can only translate. Give the model that it was exported from."
        )
    validate_architecture(directory.read_config())
    try:
        with suppress_transformers_output():
            yield
    except UserError:
        raise
    except Exception as error:  # The exception type depends on which file is corrupted, and how.
        raise UserError(
            f"Cannot load model {directory}: {summarize_error(error)}. Is a file missing or damaged?"
        ) from error


def require_tokenizer(directory: ModelDirectory, *other_file_names: str) -> None:
    """Raise `UserError` if there are no tokenizer files. Transformers would silently build an empty vocabulary.

    Args:
        directory: The model to check.
        *other_file_names: Further names that count as tokenizer files.
    """
    file_names = ("tokenizer.json", *other_file_names)
    if not any(file.name in file_names or file.suffix in (".spm", ".model") for file in directory.list_files()):
        raise UserError(f"Model {directory} has no tokenizer files. Save its tokenizer into the same directory.")


def load_tokenizer(directory: ModelDirectory) -> Any:
    with _catch_loading_errors(directory):
        require_tokenizer(directory)
        return AutoTokenizer.from_pretrained(directory.path, trust_remote_code=False)


def load_tokenization_spec(directory: ModelDirectory) -> TokenizationSpec:
    """Load a model's tokenization spec without loading its weights."""
    tokenizer, config, _ = _load_metadata(directory.get_tokenizer_directory())
    return create_tokenization_spec(config.to_dict(), Vocabulary.from_tokenizer(tokenizer), directory.read_manifest())


def _load_metadata(directory: ModelDirectory) -> tuple[Any, Any, Manifest]:
    """Return the tokenizer, the configuration and the manifest."""
    tokenizer = load_tokenizer(directory)
    with _catch_loading_errors(directory):
        return tokenizer, AutoConfig.from_pretrained(directory.path, trust_remote_code=False), directory.read_manifest()


class LoadedModel:
    """A model in memory.

    Args:
        model: A Transformers sequence-to-sequence model, or a `PeftModel` that wraps one.
        tokenizer: Its Transformers tokenizer.
        manifest: Its manifest. Defaults to an empty one.

    Attributes:
        spec: The vocabulary, directions and manifest. It is replaced when the tokenizer changes.
        architecture: Uniform access to the modules of the unwrapped model.
        adapters: The language adapters.
    """

    def __init__(self, model: Any, tokenizer: Any, manifest: Manifest | None = None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self.spec: TokenizationSpec = create_tokenization_spec(
            model.config.to_dict(), vocabulary, manifest or Manifest()
        )
        self.architecture: ArchitectureSpec = create_architecture_spec(
            model.get_base_model() if self.has_adapter else model
        )
        self.architecture.freeze_constants()
        self.adapters: LanguageAdapters = LanguageAdapters(self)
        row_count = len(self.architecture.model.lm_head.weight)
        regular_ids = (token_id for token, token_id in vocabulary.ids.items() if token not in vocabulary.special_tokens)
        if any(token_id >= row_count for token_id in regular_ids):
            raise UserError(
                f"The tokenizer has more entries than the model's {row_count} embedding rows. "
                "Use the tokenizer that belongs to the model."
            )

    @classmethod
    def load(cls, model: "str | os.PathLike[str] | ModelDirectory") -> "LoadedModel":
        """Load a model in float32, with its adapters and additional encoders.

        Args:
            model: A path, a Hub repository id or a `ModelDirectory`. If that has a direction, its adapters are merged.
        """
        directory = model if isinstance(model, ModelDirectory) else fetch_model(model)
        tokenizer = load_tokenizer(directory)
        manifest = replace(directory, direction=None).read_manifest()
        with _catch_loading_errors(directory):
            # A checkpoint stored in fp16 would otherwise train in fp16.
            # By default, Transformers replaces activations on a GPU with code that it downloads from the Hub.
            network, loading_info = AutoModelForSeq2SeqLM.from_pretrained(
                directory.path,
                dtype=torch.float32,
                variant=BASE_VARIANT if manifest.has_extra_weights else None,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
                use_kernels=False,
            )
        require_all_weights(loading_info, str(directory))
        if manifest.second_encoder:
            with _catch_loading_errors(directory):
                load_second_encoder(network.get_encoder(), directory.path, manifest.second_encoder)
        loaded_model = cls(network, tokenizer, manifest)
        if manifest.reader:
            with _catch_loading_errors(directory):
                loaded_model.set_reader(Reader.load(directory.path / READER_DIRECTORY, network.config.d_model))
        if manifest.adapters:
            with _catch_loading_errors(directory):
                loaded_model._load_adapters(directory)
        return loaded_model

    def _load_adapters(self, directory: ModelDirectory) -> None:
        if not directory.direction:
            self.adapters.load_adapters(directory, self.adapters.names)
            for snapshot_id in set(self.spec.manifest.adapters.values()):
                if snapshot_id is not None:
                    snapshot_directory = ModelDirectory(directory.path / SNAPSHOTS_DIRECTORY / str(snapshot_id))
                    self.adapters.snapshots[snapshot_id] = _load_metadata(snapshot_directory)
            return
        self.adapters.load_adapters(directory, get_adapter_names(directory.direction))
        self.adapters.activate_adapters(directory.direction)
        self.model = self.model.merge_and_unload()
        self.spec.manifest = directory.read_manifest()
        self.adapters = LanguageAdapters(self)
        tokenizer_directory = directory.get_tokenizer_directory()
        if tokenizer_directory.path != directory.path:
            self.replace_tokenizer(load_tokenizer(tokenizer_directory), {}, {}, keep_spare_rows=True)
            self.spec.manifest = directory.read_manifest()

    def replace_tokenizer(
        self,
        tokenizer: Any,
        initialized_from: Mapping[str, Sequence[str]],
        copied_from: Mapping[str, Sequence[str]],
        keep_spare_rows: bool = False,
    ) -> None:
        """Switch to an edited tokenizer, and resize the embeddings. The model and its tokenizer change in place.

        Args:
            tokenizer: The edited Transformers tokenizer.
            initialized_from: For new tokens, the old tokens near whose mean embedding they start.
            copied_from: For new tokens, the old tokens whose mean embedding they receive exactly.
            keep_spare_rows: Whether to preserve the embedding rows that no token has. They are always preserved with
                language adapters, whose softmax was trained with them.
        """
        self.adapters.take_snapshot()
        old_vocabulary = self.spec.vocabulary
        vocabulary = Vocabulary.from_tokenizer(tokenizer)
        old_tokens = old_vocabulary.list_tokens(len(self.architecture.model.lm_head.weight))
        keep_spare_rows = keep_spare_rows or bool(self.adapters.names)
        added_tokens = resize_embeddings(
            self.architecture, old_vocabulary, vocabulary, initialized_from, copied_from, keep_spare_rows
        )
        manifest = self.spec.manifest
        if manifest.added_from is not None:
            added_tokens += old_tokens[manifest.added_from :]
        first_added_id = min((vocabulary.ids[token] for token in added_tokens if token in vocabulary.ids), default=None)
        # Updated in place, because the caller of a trainer holds a reference to this tokenizer.
        vars(self.tokenizer).update(vars(tokenizer))
        self.spec = create_tokenization_spec(
            self.model.config.to_dict(), vocabulary, replace(manifest, added_from=first_added_id)
        )
        if manifest.reader:
            self.set_reader(self.architecture.encoder.reader)

    def require_no_language_adapters(self, will_have_adapters: bool = False) -> None:
        """Raise `UserError` if the model has language adapters, or if `will_have_adapters` is set."""
        if self.adapters.names or will_have_adapters:
            raise UserError(
                "A model with language adapters can be trained further only by `language-adapters`. "
                "For anything else, first `export` one of its directions."
            )

    def require_single_encoder(self, operation: str) -> None:
        """Raise a `UserError` that names `operation` if the model has a second encoder or a reader."""
        if self.spec.manifest.has_two_encoders:
            raise UserError(
                f"{operation} requires a model with one encoder. The recipe `single-encoder` creates such a model."
            )

    def set_reader(self, reader: Reader | None) -> None:
        """Attach `reader` to the encoder, or remove it with `None`. Call it again after the vocabulary changes."""
        if reader is not None:
            reader.set_vocabulary(self.spec.vocabulary)
        attach_reader(self.architecture.encoder, reader)
        self.spec.manifest = replace(self.spec.manifest, reader=reader is not None)

    def set_second_encoder(self, other: "LoadedModel | None", weight: float = 0.0) -> None:
        """Attach a copy of the encoder of `other`, whose states are multiplied by `weight`. `None` removes it."""
        attach_second_encoder(self.architecture.encoder, other and other.architecture.encoder, weight)
        self.spec.manifest = replace(self.spec.manifest, second_encoder=weight)

    @property
    def has_adapter(self) -> bool:
        """Whether `model` is wrapped by peft."""
        return hasattr(self.model, "merge_and_unload")

    @property
    def has_frozen_base(self) -> bool:
        """Whether adapters are the only trainable parameters in the encoder and decoder layers."""
        architecture = self.architecture
        base_parameters = (
            parameter
            for stack in (architecture.encoder, architecture.decoder)
            for layer in architecture.get_layers(stack)
            for name, parameter in layer.named_parameters()
            if ".lora_" not in name
        )
        return self.has_adapter and not any(parameter.requires_grad for parameter in base_parameters)

    def get_added_token_ids(self) -> list[int]:
        """Return the ids from the first added token on.

        M2M100 numbers its pretrained tags after all added tokens. With language adapters, those tags must stay frozen,
        and are excluded.
        """
        manifest = self.spec.manifest
        if manifest.added_from is None:
            return []
        row_count = len(self.architecture.model.lm_head.weight)
        special_tokens = self.spec.vocabulary.special_tokens if self.adapters.names else {}
        frozen_ids = {
            token_id for token, token_id in special_tokens.items() if token not in manifest.added_tags.values()
        }
        return [token_id for token_id in range(manifest.added_from, row_count) if token_id not in frozen_ids]

    def extend_positions(self, position_count: int) -> None:
        """Raise the maximum sequence length to `position_count`, if it is lower."""
        if position_count > self.spec.max_tokens:
            self.architecture.extend_positions(position_count)
            self.spec.config = self.model.config.to_dict()
            self.tokenizer.model_max_length = position_count

    def add_lora(self, rank: int) -> None:
        """Wrap the model with one LoRA adapter of this `rank` on all attention and feed-forward projections."""
        from peft import LoraConfig, get_peft_model

        module_names = {name.rpartition(".")[2] for name, _ in self.model.named_modules()}
        targets = [name for name in self.architecture.lora_targets if name in module_names]
        self.model = get_peft_model(self.model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets))

    def create_merged_copy(self) -> Any:
        """Return a deep copy of the Transformers model, with the active adapters merged in."""
        model_copy = copy.deepcopy(self.model)
        return model_copy.merge_and_unload() if self.has_adapter else model_copy

    def create_generation_config(self, tokenizer: TranslationTokenizer) -> GenerationConfig:
        """Return the decoding defaults for the direction of `tokenizer`, for both backends and the saved model."""
        special_ids = tokenizer.special_ids
        return GenerationConfig(
            decoder_start_token_id=special_ids.decoder_start_id,
            forced_bos_token_id=special_ids.forced_ids[0] if special_ids.forced_ids else None,
            eos_token_id=special_ids.eos_id,
            pad_token_id=self.model.config.pad_token_id,
            suppress_tokens=self.architecture.get_suppressed_ids() or None,
            renormalize_logits=bool(self.architecture.get_suppressed_ids()),
            min_length=len(special_ids.forced_ids) + 2,
            max_length=self.spec.max_tokens,
            num_beams=DEFAULT_NUM_BEAMS,
            early_stopping=True,
            use_cache=True,
        )

    def set_default_direction(self, default: TranslationTokenizer, *others: TranslationTokenizer) -> None:
        """Set the model's directions in the manifest, the Transformers tokenizer and the generation configuration.

        Args:
            default: The tokenizer of the default direction.
            *others: The tokenizers of any further directions.
        """
        directions = {tokenizer.direction: tokenizer.tags for tokenizer in (default, *others)}
        self.spec.manifest = replace(self.spec.manifest, directions=directions)
        self.spec.set_languages(self.tokenizer, default.direction, default.tags)
        self.tokenizer.clean_up_tokenization_spaces = False
        self.architecture.model.generation_config = self.create_generation_config(default)

    def save(self, directory: Path) -> None:
        """Write the model into `directory`. Language adapters stay separate; any other LoRA adapter is merged."""
        manifest = self.spec.manifest
        with suppress_transformers_output():
            if self.adapters.names:
                state_dict = self.adapters.get_base_state_dict()
                self.architecture.model.save_pretrained(directory, state_dict=state_dict, variant=BASE_VARIANT)
                self.adapters.save_adapters(directory)
            else:
                network = self.create_merged_copy() if self.has_adapter else self.model
                state_dict = {
                    name: tensor
                    for name, tensor in network.state_dict().items()
                    if not _EXTRA_WEIGHT_PATTERN.search(name)
                }
                variant = BASE_VARIANT if manifest.has_extra_weights else None
                network.save_pretrained(directory, state_dict=state_dict, variant=variant)
                if manifest.second_encoder:
                    save_second_encoder(network.get_encoder(), directory)
                if manifest.reader:
                    network.get_encoder().reader.save(directory / READER_DIRECTORY)
            self.tokenizer.save_pretrained(directory)
        self.spec.manifest.write(directory)
        match_weight_permissions(directory, directory / MANIFEST_FILE)
