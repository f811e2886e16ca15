"""Print one trainer's non-padding source and target tokens per second, and its peak memory, as JSON."""

import json
import re
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers

WARM_UP_STEP_COUNTS = {"cpu": 1, "cuda": 5}


def read_pairs(data: str, name: str = "train") -> list[tuple[str, str]]:
    sides = [Path(data, f"{name}.{code}").read_text(encoding="utf-8").split("\n") for code in ("en", "de")]
    return [pair for pair in zip(*sides, strict=True) if all(pair)]


def create_rows(pairs: list[tuple[str, str]]) -> list[dict]:
    return [{"translation": {"en": source, "de": target}} for source, target in pairs]


class TrainingFinished(Exception):
    """Raised after the last optimizer step, to skip the trainer's final evaluation and saving."""


class Stopwatch(transformers.TrainerCallback):
    def __init__(self, warm_up_count: int) -> None:
        self.warm_up_count = warm_up_count
        self.times: list[float] = []

    def on_step_end(self, args, state, control, **_) -> None:
        # In between, the host runs ahead of the device, as it does in a real run.
        if args.device.type == "cuda" and state.global_step in (self.warm_up_count, state.max_steps):
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if state.global_step == state.max_steps:
            raise TrainingFinished

    @classmethod
    def time_training(cls, trainer, warm_up_count: int) -> float:
        """Train, and return the seconds of the optimizer steps after the first `warm_up_count`."""
        trainer.add_callback(stopwatch := cls(warm_up_count))
        with suppress(TrainingFinished):
            trainer.train()
        return stopwatch.times[-1] - stopwatch.times[warm_up_count - 1]


def create_hf_lowres_trainer(
    model: str, pairs: list[tuple[str, str]], token_count: int, warm_up_count: int, common_options: dict
) -> tuple:
    from hf_lowres import TranslationArguments, TranslationTrainer

    trainer = TranslationTrainer(model, TranslationArguments(**common_options), create_rows(pairs), src="en", tgt="de")
    step_count = warm_up_count + max(4, 2 * token_count // trainer.schedule.global_batch_size)
    trainer.user_args.max_steps = step_count
    return trainer, lambda: sum(trainer.batch_sampler.count_tokens(step) for step in range(warm_up_count, step_count))


def count_flops(trainer, steps: range) -> float:
    """Return the forward and backward FLOPs of the linear layers on non-padding tokens.

    The output layer counts only with the working vocabulary.
    """
    architecture = trainer.main_model.architecture
    task = trainer.tasks[0]
    vocabulary_size = len(trainer.model.networks["model"].vocabulary.used)
    sizes = {
        name: module.weight.numel()
        for name, module in architecture.model.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    source_parameter_count = sum(
        size for name, size in sizes.items() if re.search(r"\.encoder\.|encoder_attn\.[kv]_", name)
    )
    target_parameter_count = (
        sum(sizes.values())
        - source_parameter_count
        - sizes["lm_head"]
        + vocabulary_size * architecture.model.config.d_model
    )
    indices = [index for step in steps for index in trainer.batch_sampler.get_indices(step)[0]]
    return 6.0 * sum(
        source_parameter_count * len(task.sources[i]) + target_parameter_count * len(task.targets[i]) for i in indices
    )


def measure_matmul_flops(device: str) -> float:
    """Return the FLOPs per second of a large float32 matrix product, the best of ten runs."""
    size = 2048 if device == "cpu" else 8192
    times = []
    matrix = torch.randn(size, size, device=device)
    for _ in range(10):
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(times)


def tokenize_pairs(tokenizer, pairs: list[tuple[str, str]]) -> list[dict]:
    return [dict(tokenizer(source, text_target=target, truncation=True, max_length=512)) for source, target in pairs]


def sample_batches(trainer, count: int) -> list[list[int]]:
    """Return `count` of an epoch's batches as example indices, evenly spaced from the smallest to the largest.

    Grouping by length puts the longest batches first, so the first batches would be unfair to it.
    """
    order = list(trainer._get_train_sampler())
    size = trainer.args.per_device_train_batch_size
    lengths = [(len(row["input_ids"]), len(row["labels"])) for row in trainer.train_dataset]
    batches = [order[start : start + size] for start in range(0, len(order) - size + 1, size)]
    batches.sort(key=lambda batch: sum(map(max, zip(*(lengths[i] for i in batch), strict=True))))
    return [batches[len(batches) * (2 * position + 1) // (2 * count)] for position in range(count)]


def create_stock_trainer(
    model: str, pairs: list[tuple[str, str]], token_count: int, warm_up_count: int, common_options: dict
) -> tuple:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    # On a CPU, the fused attention's backward pass is very slow in bf16.
    attention = "eager" if common_options["bf16"] and common_options["use_cpu"] else None
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, attn_implementation=attention)
    rows = tokenize_pairs(tokenizer, pairs)
    args = transformers.Seq2SeqTrainingArguments(**common_options, num_train_epochs=1)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, network)
    trainer = transformers.Seq2SeqTrainer(network, args, collator, rows)
    sizes = [len(row["input_ids"]) + len(row["labels"]) for row in rows]
    batch_count = max(4, round(token_count * (len(rows) // args.per_device_train_batch_size) / sum(sizes)))
    sampled_batches = sample_batches(trainer, batch_count)
    indices = [
        index for batch in [sampled_batches[batch_count // 2]] * warm_up_count + sampled_batches for index in batch
    ]
    trainer._get_train_sampler = lambda *_: indices
    return trainer, lambda: sum(sizes[index] for batch in sampled_batches for index in batch)


def main(contender: str, precision: str, batch_size: str, model: str, data: str, device: str, token_count: str) -> None:
    pairs = read_pairs(data)
    common_options = {
        "output_dir": f"{model}-out",
        "use_cpu": device == "cpu",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    common_options["bf16"] = precision == "bf16"
    if contender == "tuned":
        common_options |= {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": int(batch_size)}
        common_options |= {"optim": "adamw_torch_fused"}
    create_trainer = create_hf_lowres_trainer if contender == "hf-lowres" else create_stock_trainer
    trainer, count_timed_tokens = create_trainer(
        model, pairs, int(token_count), WARM_UP_STEP_COUNTS[device], common_options
    )
    seconds = Stopwatch.time_training(trainer, WARM_UP_STEP_COUNTS[device])
    resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    memory = torch.cuda.max_memory_allocated() if device == "cuda" else resident_bytes
    result = {"speed": count_timed_tokens() / seconds, "memory": memory / 1e9}
    if contender == "hf-lowres":
        flop_count = count_flops(trainer, range(WARM_UP_STEP_COUNTS[device], trainer.state.global_step))
        result["of_matrix_rate"] = flop_count / seconds / measure_matmul_flops(device)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
