"""Time several trainers on one model shape in one process, and print a line of JSON for each.

    python gpu_training.py SHAPE DATA WORK_DIRECTORY DEVICE TOKEN_COUNT VARIANTS

VARIANTS is a JSON list of objects: `trainer` (default, tuned or hf-lowres), `options` for its arguments, and optionally
`memory_limit` in bytes. Every trainer is timed on batches that it has already seen, so that no one-time cost counts.
Processes with the same WORK_DIRECTORY use the device one at a time.
"""

import gc
import json
import sys
import time
import traceback
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers
from accelerate.utils.memory import clear_device_cache
from filelock import FileLock
from shapes import SHAPES
from torch.nn.attention import SDPBackend, sdpa_kernel
from training import Stopwatch, create_rows, read_pairs, sample_batches, tokenize_pairs

from hf_lowres import TranslationArguments, TranslationTrainer
from hf_lowres.errors import summarize_error

MIN_STEP_COUNT = 4
MAX_STEP_COUNT = 40
# The stock sampler groups by length within 50 batches, so large batches need this many examples to be grouped well.
STOCK_EXAMPLE_COUNT = 100_000
TUNED_OPTIONS = {
    "train_sampling_strategy": "group_by_length",
    "optim": "adamw_torch_fused",
    "dataloader_num_workers": 2,
    # It reads the loss from the device after every batch.
    "logging_nan_inf_filter": False,
}


class Benchmark:
    def __init__(self, shape: str, data: str, work_directory: Path, device: str, token_count: int) -> None:
        self.device = device
        self.token_count = token_count
        self.options = {"output_dir": str(work_directory / shape), "use_cpu": device == "cpu", "disable_tqdm": True}
        self.options["save_strategy"] = "no"
        self.pairs = read_pairs(data)
        with torch.device("meta"):
            model, self.tokenizer = SHAPES[shape](data)
        # Each trainer gets a new model, and the device holds none in between.
        self.model_class = type(model)
        self.config = model.config
        examples = tokenize_pairs(self.tokenizer, self.pairs)
        self.examples = examples * max(1, STOCK_EXAMPLE_COUNT // len(examples))

    def create_model(self):
        with torch.device(self.device):
            return self.model_class(self.config).to(self.device)

    def measure_variant(self, variant: dict) -> dict:
        options = self.options | variant["options"]
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            total_memory = torch.cuda.get_device_properties().total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, variant.get("memory_limit", 1e15) / total_memory))
        if variant["trainer"] == "hf-lowres":
            result = self.measure_hf_lowres(options)
        else:
            result = self.measure_stock(options, variant["trainer"] == "tuned")
        return result | {"memory": torch.cuda.max_memory_reserved() / 1e9 if self.device == "cuda" else 0.0}

    def count_steps(self, tokens_per_step: float) -> int:
        return min(max(round(self.token_count / tokens_per_step), MIN_STEP_COUNT), MAX_STEP_COUNT)

    def time_trainer(self, trainer, warm_up_count: int) -> tuple[float, float]:
        """Return the seconds of the steps after the warm-up, and of the whole run."""
        start_time = time.perf_counter()
        seconds = Stopwatch.time_training(trainer, warm_up_count)
        return seconds, time.perf_counter() - start_time

    def measure_hf_lowres(self, options: dict) -> dict:
        args = TranslationArguments(**options, add_characters=False)
        trainer = TranslationTrainer(
            self.create_model(), args, create_rows(self.pairs), None, self.tokenizer, src="en", tgt="de"
        )
        step_count = self.count_steps(trainer.schedule.global_batch_size)
        # A shape runs eagerly in the first cycle, and is captured by the end of the second.
        trainer.user_args.max_steps = 3 * step_count
        trainer.add_callback(cycle := BatchCycle(trainer, step_count))
        seconds, total_seconds = self.time_trainer(trainer, 2 * step_count)
        return {
            "speed": sum(map(trainer.batch_sampler.count_tokens, range(step_count))) / seconds,
            "batch_tokens": trainer.schedule.global_batch_size,
            "start_seconds": total_seconds - 3 * seconds,
            "graph_count": cycle.graph_count,
            "micro_batch_count": trainer.micro_batcher.micro_batch_count,
        }

    def measure_stock(self, options: dict, is_tuned: bool) -> dict:
        model = self.create_model()
        args = transformers.Seq2SeqTrainingArguments(**options, **TUNED_OPTIONS if is_tuned else {}, num_train_epochs=1)
        collator = transformers.DataCollatorForSeq2Seq(self.tokenizer, model)
        trainer = transformers.Seq2SeqTrainer(model, args, collator, self.examples)
        sizes = [len(example["input_ids"]) + len(example["labels"]) for example in self.examples]
        step_count = self.count_steps(args.per_device_train_batch_size * sum(sizes) / len(sizes))
        indices = [index for batch in sample_batches(trainer, step_count) for index in batch]
        trainer._get_train_sampler = lambda *_: indices * 2
        # cuDNN's attention builds an execution plan for every new shape, and nearly every batch has a new one.
        kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(kernels) if is_tuned else nullcontext():
            seconds, _ = self.time_trainer(trainer, step_count)
        token_count = sum(sizes[index] for index in indices)
        return {"speed": token_count / seconds, "batch_tokens": token_count // step_count}


class BatchCycle(transformers.TrainerCallback):
    """Makes the trainer repeat its first `step_count` batches, which it still packs anew each time."""

    def __init__(self, trainer: TranslationTrainer, step_count: int) -> None:
        self.trainer = trainer
        self.step_count = step_count
        self.graph_count = 0

    def on_train_begin(self, *_, **__) -> None:
        get_indices = self.trainer.batch_sampler.get_indices
        self.trainer.batch_sampler.get_indices = lambda step: get_indices(step % self.step_count)

    def on_optimizer_step(self, *_, **__) -> None:
        self.graph_count = (
            self.trainer.micro_batcher.graphed_module.graph_count if self.trainer.micro_batcher.graphed_module else 0
        )


def main(shape: str, data: str, work_directory: str, device: str, token_count: str, variants: str) -> None:
    benchmark = Benchmark(shape, data, Path(work_directory), device, int(token_count))
    # Keeps the libraries' objects out of each garbage collection.
    gc.collect()
    gc.freeze()
    with FileLock(Path(work_directory, "device.lock")):
        for variant in json.loads(variants):
            start_time = time.perf_counter()
            try:
                result = benchmark.measure_variant(variant)
            except torch.OutOfMemoryError:
                result = {"error": "out of memory"}
            except Exception as error:
                traceback.print_exc()
                result = {"error": summarize_error(error), "is_failure": True}
            clear_device_cache(garbage_collection=True)
            print(json.dumps(variant | result | {"seconds": time.perf_counter() - start_time}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
