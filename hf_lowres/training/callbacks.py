"""The callbacks that every trainer adds for the duration of `train`."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState

from hf_lowres import processes
from hf_lowres.errors import Interrupted, UserError
from hf_lowres.progress import create_progress_bar, log
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.batch_sampler import BatchSampler
from hf_lowres.training.history import TrainingHistory
from hf_lowres.training.schedule import MIN_STEPS, TrainingSchedule, resolve_step_count

CHECKPOINT_INTERVAL_SECONDS = 300
_GPU_LOSS_CHECK_STEPS = 10
# The fraction of a time budget for evaluating checkpoints. Saving them adds about half as much again.
_EVALUATION_TIME_RATIO = 0.03


def count_affordable_evaluations(seconds_left: Callable[[], float] | None, history: TrainingHistory) -> float:
    """Return how many evaluations fit into their fraction of the time budget; infinity if either time is unknown.

    Args:
        seconds_left (`Callable[[], float]` or `None`):
            Returns the remaining time budget.
        history (`TrainingHistory`):
            Holds the duration of the latest evaluation.
    """
    if not (seconds_left and history.evaluation_seconds):
        return math.inf
    return _EVALUATION_TIME_RATIO * seconds_left() / history.evaluation_seconds


def count_affordable_steps(seconds: float, step_seconds: float, history: TrainingHistory, eval_steps: float) -> int:
    """Return how many more optimizer steps fit, including their evaluations, checkpoints and the final selection.

    Args:
        seconds (`float`):
            The remaining time budget.
        step_seconds (`float`):
            The duration of one optimizer step.
        history (`TrainingHistory`):
            Holds the durations of the latest evaluation and the latest checkpoint.
        eval_steps (`float`):
            The number of steps between two evaluations.
    """
    overhead_seconds = history.evaluation_seconds + history.saving_seconds
    available_seconds = seconds - _estimate_final_seconds(history)
    return max(0, math.floor(0.97 * available_seconds / (step_seconds + overhead_seconds / eval_steps)))


def _estimate_final_seconds(history: TrainingHistory) -> float:
    return 2 * (history.evaluation_seconds + history.saving_seconds)


def get_save_interval(
    args: TranslationArguments, schedule: TrainingSchedule, batch_sampler: BatchSampler
) -> int | None:
    """Return the number of steps between the checkpoints that `save_strategy` and `save_steps` request, if any."""
    if args.save_strategy == "epoch":
        return math.ceil(batch_sampler.steps_per_epoch)
    if args.save_strategy == "no" or not args.save_steps:
        return None
    return resolve_step_count(args.save_steps, schedule.requested_steps)


def create_divergence_error(step: int, schedule: TrainingSchedule, args: TranslationArguments) -> UserError:
    precision_advice = " or set training.fp16=false" if args.fp16 else ""
    return UserError(
        f"Training diverged: the loss or the weights are NaN or infinite at step {step}. Lower "
        f"training.learning_rate (now {schedule.learning_rate:g}){precision_advice}, in a new output directory. "
        "Earlier checkpoints are intact."
    )


class _TimeDecision(NamedTuple):
    max_steps: int
    stop_at_step: int | None
    is_checkpoint_due: bool


class TrainingControlCallback(TrainerCallback):
    """Decides after each optimizer step whether to evaluate, save or stop, and fits the schedule to the time budget.

    Args:
        args (`TranslationArguments`):
            The user's arguments.
        schedule (`TrainingSchedule`):
            Its `max_steps` and `stop_at_step` are updated in place.
        history (`TrainingHistory`):
            Updated in place.
        batch_sampler (`BatchSampler`):
            Provides the token count of a step and the length of an epoch.
        pop_loss (`Callable[[], float]`):
            Returns the sum of the losses since its last call.
        has_dev (`bool`):
            Whether there is anything to evaluate.
        seconds_left (`Callable[[], float]` or `None`):
            Returns the remaining time budget. All processes follow the main process's clock.
        may_reschedule (`bool`):
            Whether `max_steps` may change during training.
    """

    def __init__(
        self,
        args: TranslationArguments,
        schedule: TrainingSchedule,
        history: TrainingHistory,
        batch_sampler: BatchSampler,
        *,
        pop_loss: Callable[[], float],
        has_dev: bool,
        seconds_left: Callable[[], float] | None,
        may_reschedule: bool,
    ) -> None:
        self.args = args
        self.schedule = schedule
        self.history = history
        self.batch_sampler = batch_sampler
        self.pop_loss = pop_loss
        self.has_dev = has_dev
        self.seconds_left = seconds_left
        self.may_reschedule = may_reschedule
        self.step_start_time = time.perf_counter()
        self._initial_step = history.step
        self._initial_seconds = history.seconds
        self._last_save_time = time.monotonic()
        self._local_signal = 0
        self._global_signal = 0

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """On SIGINT or SIGTERM, finish the step and write a checkpoint. A second SIGINT stops immediately."""

        def record_signal(signal_number: int, _: Any) -> None:
            # A launcher forwards the signal that the terminal has already sent to every process.
            if self._local_signal == signal_number == signal.SIGINT and processes.get_world_size() == 1:
                raise KeyboardInterrupt
            self._local_signal = signal_number

        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler or signal.SIG_DFL)
        if self._local_signal:
            raise Interrupted(self._local_signal)

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.max_steps = self.schedule.max_steps

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        schedule = self.schedule
        history = self.history
        step = state.global_step
        # Reading the loss synchronizes with the GPU. The weights are checked before every evaluation and checkpoint.
        checks_loss = args.device.type == "cpu" or step % _GPU_LOSS_CHECK_STEPS == 0
        is_finite = not checks_loss or math.isfinite(self.pop_loss())
        history.step = step
        history.tokens += self.batch_sampler.count_tokens(step - 1)
        history.seconds += time.perf_counter() - self.step_start_time
        state.epoch = step / self.batch_sampler.steps_per_epoch

        reports = processes.gather_results(lambda: (is_finite, self._local_signal, self._check_time_budget()))
        finite_flags, signal_numbers, decisions = zip(*reports, strict=True)
        if not all(finite_flags):
            raise create_divergence_error(step, schedule, args)
        self._global_signal = max(signal_numbers)
        schedule.max_steps, schedule.stop_at_step, is_checkpoint_due = decisions[0]
        state.max_steps = schedule.max_steps

        history.finished = step >= min(schedule.max_steps, schedule.stop_at_step or schedule.max_steps)
        is_last_step = control.should_training_stop or history.finished
        control.should_training_stop = is_last_step
        # An evaluation just before the final one adds no information.
        is_eval_step = step % schedule.eval_steps == 0 and schedule.max_steps - step >= schedule.eval_steps / 4
        control.should_evaluate = self.has_dev and (is_last_step or (is_eval_step and step >= self.args.eval_delay))
        save_interval = get_save_interval(self.args, schedule, self.batch_sampler)
        is_requested = save_interval is not None and step % save_interval == 0
        is_save_step = self.args.save_strategy != "no" and (is_last_step or is_checkpoint_due or is_requested)
        control.should_save = control.should_evaluate or is_save_step or bool(self._global_signal)
        if self._global_signal:
            log.info("Stopping at step %d, after writing a checkpoint.", step)

    def _check_time_budget(self) -> _TimeDecision:
        schedule = self.schedule
        history = self.history
        step = history.step
        max_steps = schedule.max_steps
        stop_at_step = schedule.stop_at_step
        if self.seconds_left:
            remaining_seconds = self.seconds_left()
            timed_steps = step - self._initial_step
            step_seconds = (history.seconds - self._initial_seconds) / timed_steps
            # The length may change only while no learning rate and no evaluation step has depended on it.
            if self.may_reschedule and timed_steps > 1 and step <= schedule.decay_start:
                affordable_steps = count_affordable_steps(remaining_seconds, step_seconds, history, schedule.eval_steps)
                min_steps = max(3 * step if step > schedule.warmup_steps else step + 1, MIN_STEPS)
                if history.trained_scores:
                    min_steps = max(min_steps, history.dev_scores[-1][0] + schedule.eval_steps)
                max_steps = min(max(step + affordable_steps, min_steps), schedule.requested_steps)
            required_seconds = step_seconds + _estimate_final_seconds(history) / 2
            if remaining_seconds < required_seconds and MIN_STEPS <= step < max_steps:
                stop_at_step = step
        is_checkpoint_due = time.monotonic() - self._last_save_time >= CHECKPOINT_INTERVAL_SECONDS
        return _TimeDecision(max_steps, stop_at_step, is_checkpoint_due)

    def record_score(self, score: float, control: TrainerControl, early_stopping_patience: int) -> None:
        """Append the current step's dev score, and stop early unless `early_stopping_patience` is 0."""
        history = self.history
        history.dev_scores.append((history.step, score))
        if 0 < early_stopping_patience <= history.evaluations_since_best and not history.finished:
            log.info("Stopping early: the dev score has not improved in %d evaluations.", early_stopping_patience)
            history.finished = True
            control.should_training_stop = True

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._last_save_time = time.monotonic()
        if self._global_signal:
            raise Interrupted(self._global_signal)


class StderrProgressCallback(TrainerCallback):
    """Shows a progress bar on stderr. The Trainer's own callbacks print to stdout, which is reserved for results."""

    def __init__(self) -> None:
        self._progress_bar: Any = None

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._progress_bar = create_progress_bar(
            "Training", state.max_steps, " steps", show=not args.disable_tqdm, initial=state.global_step
        )

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._progress_bar.total = state.max_steps
        self._progress_bar.update()

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict, **_: Any) -> None:
        if self._progress_bar is not None and "loss" in logs:
            self._progress_bar.set_postfix_str(f"loss {logs['loss']:.2f}", refresh=False)

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()
