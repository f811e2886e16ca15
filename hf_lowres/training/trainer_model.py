"""`trainer.model`: the training module, with the interface of the main model for inference and saving."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from hf_lowres import processes
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.data.tasks import MAIN_MODEL
from hf_lowres.training.model_saving import save_model_into
from hf_lowres.training.training_module import TrainingModule


class TrainerModel(TrainingModule):
    """Forwards `config`, `generate` and `save_pretrained` to the main model, also in the middle of training."""

    _uses_working_vocabulary = False

    @property
    def _main_model(self) -> LoadedModel:
        return self.networks[MAIN_MODEL].loaded_model

    @property
    def config(self) -> Any:
        return self._main_model.model.config

    @property
    def generation_config(self) -> Any:
        return self._main_model.model.generation_config

    @property
    def device(self) -> torch.device:
        return self._main_model.model.device

    @contextmanager
    def use_working_vocabulary(self) -> Iterator[None]:
        with super().use_working_vocabulary():
            self._uses_working_vocabulary = True
            try:
                yield
            finally:
                self._uses_working_vocabulary = False

    def sync_embeddings(self) -> None:
        """Outside of training, the models' own embeddings are the current ones, and must not be overwritten."""
        if self._uses_working_vocabulary:
            super().sync_embeddings()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Call the main model's `generate`, without dropout and with the default direction's language adapters."""
        self.sync_embeddings()
        model = self._main_model
        model.adapters.activate_adapters(next(iter(model.spec.manifest.directions)))
        with self.networks[MAIN_MODEL].disable_dropout():
            return model.model.generate(*args, **kwargs)

    def save_pretrained(self, save_directory: str | Path) -> None:
        """Save the main model and its tokenizer as `save_model` does. Only the main process writes."""
        self.sync_embeddings()
        if processes.get_rank() == 0:
            save_model_into(self._main_model, Path(save_directory))
