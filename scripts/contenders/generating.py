"""Print a method's throughput in monolingual sentences per second, for hf-lowres and for a baseline on `generate()`.

The baseline runs the same passes over batches of the same size, but has no language model and no output checks.
"""

import json
import sys
import time
from itertools import islice

import torch
import transformers
from training import Stopwatch, create_rows, read_pairs

import hf_lowres

STEP_COUNT = 5
SAMPLE_COUNT = 2
PREFIXES = "translate English to German: ", "translate German to English: "


class BaselineTrainer:
    def __init__(self, name: str, device: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)

    def encode(self, texts: list[str], side: int | None = None):
        texts = texts if side is None else [PREFIXES[side] + text for text in texts]
        return self.tokenizer(texts, padding=True, return_tensors="pt").to(self.model.device)

    def translate(self, texts: list[str], side: int, **options) -> list[str]:
        inputs = self.encode(texts, side)
        output_ids = self.model.eval().generate(**inputs, max_new_tokens=2 * inputs.input_ids.shape[1], **options)
        return self.tokenizer.batch_decode(output_ids, skip_special_tokens=True)

    def compute_losses(self, sources: list[str], targets: list[str], side: int) -> torch.Tensor:
        labels = self.encode(targets)
        ids = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
        decoder_input_ids = self.model.prepare_decoder_input_ids_from_labels(ids)
        logits = self.model.train()(**self.encode(sources, side), decoder_input_ids=decoder_input_ids).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten(), reduction="none")
        return losses.view_as(ids).sum(dim=1) / labels.attention_mask.sum(dim=1)

    def compute_dual_loss(self, texts: list[str], side: int, real_pairs: list[tuple[str, str]]) -> torch.Tensor:
        options = {"do_sample": True, "top_k": 10, "temperature": 0.5, "num_return_sequences": SAMPLE_COUNT}
        samples = self.translate(texts, side, **options)
        originals = [text for text in texts for _ in range(SAMPLE_COUNT)]
        reconstruction_losses = self.compute_losses(samples, originals, 1 - side)
        rewards = -reconstruction_losses.detach().view(-1, SAMPLE_COUNT)
        advantages = (rewards - rewards.mean(dim=1, keepdim=True)) / (rewards.std(dim=1, keepdim=True) + 1e-6)
        policy_losses = self.compute_losses(originals, samples, side) * advantages.flatten()
        supervised_losses = self.compute_losses(
            [pair[side] for pair in real_pairs], [pair[1 - side] for pair in real_pairs], side
        )
        return reconstruction_losses.mean() + 0.1 * policy_losses.mean() + supervised_losses.mean()

    def compute_online_loss(self, texts: list[str], side: int, real_pairs: list[tuple[str, str]]) -> torch.Tensor:
        return self.compute_losses(self.translate(texts, side), texts, 1 - side).mean()


def main(method: str, model: str, data: str, work_directory: str, device: str) -> None:
    pairs = read_pairs(data)[:4000]
    speeds = {}
    texts = [[pair[side] for pair in pairs[2000 + 1000 * side :][:1000]] for side in (0, 1)]
    common_options = {"use_cpu": device == "cpu", "save_strategy": "no", "eval_strategy": "no", "max_steps": STEP_COUNT}
    data_options = {"mono_src": texts[0], "mono_tgt": texts[1], "src": "en", "tgt": "de"}
    for name, bf16 in (("hf-lowres, fp32", False), ("hf-lowres", None)):
        args = hf_lowres.TranslationArguments(
            work_directory, **common_options, bf16=bf16, batch_tokens=2048, learning_rate=1e-5
        )
        if method == "dual":
            trainer = hf_lowres.DualLearningTrainer(model, args, create_rows(pairs[:2000]), **data_options)
        else:
            trainer = hf_lowres.UnsupervisedTrainer(model, args, denoising=0, **data_options)
        seconds = Stopwatch.time_training(trainer, 1)
        batches = (
            zip(trainer.tasks, trainer.batch_sampler.get_indices(step), strict=True) for step in range(1, STEP_COUNT)
        )
        sizes = [(task.name == "translation", len(indices)) for batch in batches for task, indices in batch]
        real_count, monolingual_count = (
            sum(size for is_real, size in sizes if is_real == kind) for kind in (True, False)
        )
        speeds[name] = monolingual_count / seconds

    baseline = BaselineTrainer(model, device)
    streams = [*map(iter, (*texts, pairs))]
    times = []
    compute_loss = baseline.compute_dual_loss if method == "dual" else baseline.compute_online_loss
    size, real_size = (round(total / (STEP_COUNT - 1) / 2) for total in (monolingual_count, real_count))
    for _ in range(STEP_COUNT - 1):
        for side in (0, 1):
            compute_loss([*islice(streams[side], size)], side, [*islice(streams[2], real_size)]).backward()
        baseline.optimizer.step()
        baseline.optimizer.zero_grad()
        times.append(time.perf_counter())
    print(json.dumps({"plain": 2 * size * (len(times) - 1) / (times[-1] - times[0])} | speeds))


if __name__ == "__main__":
    main(*sys.argv[1:])
