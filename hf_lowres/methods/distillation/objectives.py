"""Token-level knowledge distillation (Chen et al., 2017)."""

import numpy as np
import torch
from torch import Tensor

from hf_lowres.training.data.packing import Batch, pack_batch
from hf_lowres.training.data.tasks import MAIN_MODEL, TRANSLATION_TASK, Task
from hf_lowres.training.network import ForwardPass, Network
from hf_lowres.training.objectives import Objective, compute_kl_divergences

DISTILLATION = "distillation"


class DistillationObjective(Objective):
    """The loss Σ KL(P_teacher(· | p, y<t) ‖ P_student(· | x, y<t)), over the teacher's translation y of the pivot p.

    Args:
        teacher: Teacher network. It receives no gradients.
        teacher_task: The teacher's inputs for the student's pairs, with the same indices. If `None`, the teacher
            receives the student's translation batches.
        student_ids: The student's token id for each of the teacher's token ids. If `None`, the vocabularies are equal.
        weight: Weight of the loss.
    """

    def __init__(
        self,
        teacher: Network,
        teacher_task: Task | None = None,
        student_ids: np.ndarray | None = None,
        weight: float = 1.0,
    ) -> None:
        super().__init__(weight)
        # A plain dict does not register the teacher as a submodule, so it is not trained, synchronized or checkpointed.
        self._networks = {MAIN_MODEL: teacher.eval()}
        self._teacher_task = teacher_task
        self._student_ids = None if student_ids is None else torch.from_numpy(student_ids)

    def applies_to(self, batch: Batch) -> bool:
        return batch.task == (DISTILLATION if self._teacher_task else TRANSLATION_TASK)

    def forward(self, step: ForwardPass) -> Tensor:
        batch = step.batch
        device = batch.labels.device
        if self._networks[MAIN_MODEL].model.device != device:
            self._networks[MAIN_MODEL].to(device)
        with torch.no_grad():
            teacher_batch = pack_batch(self._teacher_task, batch.indices).to(device) if self._teacher_task else batch
            teacher_log_probabilities = ForwardPass(self._networks, teacher_batch, None).compute_log_probabilities()
        student_log_probabilities = step.compute_log_probabilities()
        if self._student_ids is not None:
            student_log_probabilities = student_log_probabilities[:, self._student_ids.to(device)]
        divergences = compute_kl_divergences(teacher_log_probabilities, student_log_probabilities)
        return (divergences * batch.weights[batch.label_pair_indices]).sum()
