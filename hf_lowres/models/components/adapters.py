"""Per-language LoRA adapters. The source language selects the encoder's adapter, and the target the decoder's."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from hf_lowres.models.architectures.architecture_spec import ArchitectureSpec
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.models.manifest import Manifest, get_adapter_names
from hf_lowres.models.model_directory import ADAPTERS_DIRECTORY, MODEL_CARD_FILE, SNAPSHOTS_DIRECTORY, ModelDirectory
from hf_lowres.text.languages import Direction


class AdaptableModel(Protocol):
    """The attributes of a loaded model that `LanguageAdapters` reads and replaces."""

    model: Any
    tokenizer: Any
    spec: TokenizationSpec
    architecture: ArchitectureSpec

    @property
    def has_adapter(self) -> bool: ...


class LanguageAdapters:
    """The language adapters of a model, which may have none.

    Adding a language changes the tokenization and the softmax's support. `snapshots` therefore holds the tokenizer,
    configuration and manifest from before each addition, and existing directions keep translating with those.

    Args:
        owner: The model to modify in place. The first adapter replaces `owner.model` with a `PeftModel`.
    """

    def __init__(self, owner: AdaptableModel) -> None:
        self._owner = owner
        self._lora_layers: list[Any] = []
        self.snapshots: dict[int, tuple[Any, Any, Manifest]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._owner.spec.manifest.adapters)

    def add_adapters(self, names: Iterable[str], rank: int) -> None:
        """Add newly initialized adapters.

        Args:
            names: Names from `get_adapter_names`. The prefix selects the encoder or the decoder.
            rank: The LoRA rank.
        """
        from peft import LoraConfig, get_peft_model

        owner = self._owner
        self.take_snapshot()
        for name in names:
            target_pattern = rf"(.*\.)?{name.partition('-')[0]}\..*\.({'|'.join(owner.architecture.lora_targets)})"
            config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=target_pattern)
            if owner.has_adapter:
                owner.model.add_adapter(name, config)
            else:
                owner.model = get_peft_model(owner.model, config, name)
            self._update_manifest({name: None})
        self._find_lora_layers()

    def take_snapshot(self) -> None:
        """Copy the tokenizer, configuration and manifest of the existing adapters. Call it before any extension."""
        owner = self._owner
        if names := [name for name, snapshot_id in owner.spec.manifest.adapters.items() if snapshot_id is None]:
            snapshot_id = max(self.snapshots, default=0) + 1
            self.snapshots[snapshot_id] = copy.deepcopy(
                (owner.tokenizer, owner.architecture.model.config, owner.spec.manifest)
            )
            self._update_manifest(dict.fromkeys(names, snapshot_id))

    def set_trainable(self, names: Iterable[str], train_base: bool) -> None:
        """Set `requires_grad` of all parameters. The optimizer and DDP need the complete set before the first step.

        Args:
            names: The adapters to train. All others are frozen.
            train_base: Whether to train the base model too.
        """
        names = list(names)
        self._update_manifest(dict.fromkeys(self.names if train_base else names))
        for name, parameter in self._owner.model.named_parameters():
            parameter.requires_grad_(name.split(".")[-2] in names if ".lora_" in name else train_base)
        self._owner.architecture.freeze_constants()

    def activate_adapters(self, direction: Direction) -> None:
        """Activate the adapters of `direction`. peft's `set_adapter` would freeze the others during a forward pass."""
        names = get_adapter_names(direction)
        for layer in self._lora_layers:
            layer._active_adapter = names

    def load_adapters(self, directory: ModelDirectory, names: Iterable[str]) -> None:
        from peft import PeftModel

        owner = self._owner
        for name in names:
            adapter_path = directory.path / ADAPTERS_DIRECTORY / name
            if owner.has_adapter:
                owner.model.load_adapter(adapter_path, name, torch_device="cpu")
            else:
                owner.model = PeftModel.from_pretrained(owner.model, adapter_path, name, torch_device="cpu")
        self._find_lora_layers()

    def save_adapters(self, directory: Path) -> None:
        """Write all adapters, and the snapshots that they refer to, into the model's `directory`."""
        model = self._owner.model
        manifest = self._owner.spec.manifest
        # peft would record the local path that the base model was loaded from.
        for config in model.peft_config.values():
            config.base_model_name_or_path = manifest.base_model or ""
        model.save_pretrained(directory / ADAPTERS_DIRECTORY, save_embedding_layers=False)
        (directory / ADAPTERS_DIRECTORY / MODEL_CARD_FILE).unlink(missing_ok=True)
        for snapshot_id in self.snapshots.keys() & manifest.adapters.values():
            tokenizer, config, snapshot_manifest = self.snapshots[snapshot_id]
            snapshot_directory = directory / SNAPSHOTS_DIRECTORY / str(snapshot_id)
            tokenizer.save_pretrained(snapshot_directory)
            config.save_pretrained(snapshot_directory)
            snapshot_manifest.write(snapshot_directory)

    def get_base_state_dict(self) -> dict[str, Any]:
        """Return the base model's tensors, under the keys that they have without adapters."""
        state = self._owner.architecture.model.state_dict()
        return {name.replace(".base_layer.", "."): tensor for name, tensor in state.items() if ".lora_" not in name}

    def _update_manifest(self, snapshot_ids: dict[str, int | None]) -> None:
        spec = self._owner.spec
        spec.manifest = replace(spec.manifest, adapters=spec.manifest.adapters | snapshot_ids)

    def _find_lora_layers(self) -> None:
        self._lora_layers = [module for module in self._owner.model.modules() if hasattr(module, "lora_A")]
