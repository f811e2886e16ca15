"""Domain tags, and the domain discriminator (Britz et al., 2017)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hf_lowres.errors import UserError
from hf_lowres.models.components.domain_head import DomainHead
from hf_lowres.models.manifest import DOMAIN_HEAD_FILE, Manifest
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.progress import log
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.inputs import SentencePairs
from hf_lowres.training.data.packing import Batch
from hf_lowres.training.data.tasks import MAIN_MODEL, Task
from hf_lowres.training.extensions.base import ObjectiveContext, TrainingExtension
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.objectives import Objective

DISCRIMINATOR = "discriminator"
MAX_DOMAIN_COUNT = 200


class DomainDiscriminatorObjective(Objective):
    """-Σ log P(d | H), where H is the mean of a source's encoder states and d is its domain.

    Args:
        head (`DomainHead`):
            The classifier.
        weight (`float`, *optional*, defaults to `1.0`):
            The weight of this loss.
        adversarial (`bool`, *optional*, defaults to `False`):
            Reverse the gradient into the encoder, which then learns domain-invariant states.
    """

    unit: ClassVar[Literal["tokens", "sentences"]] = "sentences"
    allows_capture: ClassVar[bool] = True

    def __init__(self, head: DomainHead, weight: float = 1.0, adversarial: bool = False) -> None:
        super().__init__(weight)
        self.head = head
        self._adversarial = adversarial

    def applies_to(self, batch: Batch) -> bool:
        return batch.model == MAIN_MODEL and batch.domains is not None

    def count_units(self, batch: Batch) -> int:
        assert batch.domains is not None
        return int((batch.domains >= 0).sum())

    def forward(self, step: ForwardPass) -> Tensor:
        states = step.sentence_states
        logits = self.head(2 * states.detach() - states if self._adversarial else states)
        domains = torch.as_tensor(step.batch.domains).long().to(logits.device)
        if not step.batch.is_filler:
            self.add_metrics({"domain_accuracy": ((logits.argmax(dim=1) == domains).sum(), (domains >= 0).sum())})
        return cross_entropy(logits, domains, ignore_index=-1, reduction="sum")


class DomainExtension(TrainingExtension):
    """Implements `domain_tags`, `discriminator` and `adversarial`."""

    def __init__(self, args: TranslationArguments) -> None:
        super().__init__(args)
        self._domain_indices: dict[str, int] = {}
        # Case-folded name to its first spelling.
        self._spellings: dict[str, str] = {}
        # For each model, the tag text of each domain.
        self._tags: dict[str, dict[str, str]] = {}
        self._head: DomainHead | None = None

    @property
    def domain_count(self) -> int:
        """The number of domains in the tasks that have been created so far."""
        return len(self._domain_indices)

    @property
    def _uses_domains(self) -> bool:
        return bool(self.args.domain_tags or self.args.discriminator)

    def validate_arguments(self, model: LoadedModel) -> None:
        self._require_option("discriminator", ["adversarial"])

    def transform_task(self, task: Task, pairs: SentencePairs) -> Task:
        if self._uses_domains and pairs.domains:
            indices = [self._get_domain_index(name) if name else -1 for name in pairs.domains]
            task.domains = np.delete(indices, task.overlong_indices)
        if len(self._domain_indices) > MAX_DOMAIN_COUNT:
            raise UserError(f"The `domain` column has over {MAX_DOMAIN_COUNT} domains. Group them into fewer.")
        return task

    def _get_domain_index(self, name: str) -> int:
        spelling = self._spellings.setdefault(name.casefold(), name)
        return self._domain_indices.setdefault(spelling, len(self._domain_indices))

    def finalize_tasks(self, tasks: Sequence[Task]) -> None:
        if self._uses_domains and not self._domain_indices:
            raise UserError("training.domain_tags and training.discriminator need data with a `domain` column.")
        if self.args.domain_tags:
            for task in tasks:
                self._assign_tags(task)

    def _assign_tags(self, task: Task) -> None:
        encode_tag = task.tokenizer.encode_domain_tag
        tags = self._tags.setdefault(task.model, dict(task.tokenizer.spec.manifest.domains))
        for name in self._domain_indices:
            if name not in tags:
                # A name that is tokenized like another tag is replaced by a number.
                used_ids = [encode_tag(text) for text in tags.values()]
                candidates = (name, *map(str, range(len(tags) + 1)))
                tags[name] = next((text for text in candidates if encode_tag(text) not in used_ids), name)
        task.tags = [encode_tag(tags[name]) for name in self._domain_indices]

    def create_objectives(self, objectives: Mapping[str, Objective], context: ObjectiveContext) -> dict[str, Objective]:
        if not self.args.discriminator:
            return {}
        domains = list(self._domain_indices)
        if len(domains) == 1:
            log.info("All pairs have the domain %s, so no discriminator is trained.", domains[0])
            return {}
        self._head = DomainHead(context.networks[MAIN_MODEL].model.config.d_model, domains)
        return {DISCRIMINATOR: DomainDiscriminatorObjective(self._head, self.args.discriminator, self.args.adversarial)}

    def update_manifest(self, manifest: Manifest, model_name: str) -> Manifest:
        if self._head is not None and model_name == MAIN_MODEL:
            manifest = manifest.with_component(DOMAIN_HEAD_FILE, self._head.to_bytes())
        elif not self.args.discriminator:
            manifest = manifest.with_component(DOMAIN_HEAD_FILE, None)
        return replace(manifest, domains=self._tags.get(model_name, {}))
