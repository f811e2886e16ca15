"""Translate a file from English into German with T5, using the stock tools with length-sorted batches."""

import sys
from pathlib import Path

from transformers import AutoTokenizer

BATCH_SIZE = 32


def translate_with_generate(model_name: str, tokenizer, texts: list[str], beam: int, device: str) -> list[list[int]]:
    from transformers import AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_pretrained(model_name).to(device)
    order = sorted(range(len(texts)), key=lambda i: len(tokenizer.encode(texts[i])))
    output_ids = {}
    for start in range(0, len(order), BATCH_SIZE):
        batch = order[start : start + BATCH_SIZE]
        inputs = tokenizer([texts[i] for i in batch], padding=True, return_tensors="pt").to(device)
        outputs = model.generate(**inputs, num_beams=beam, early_stopping=beam > 1, max_new_tokens=256)
        output_ids.update(zip(batch, outputs.tolist(), strict=True))
    return [output_ids[i] for i in range(len(texts))]


def translate_with_ctranslate2(
    model_directory: str, tokenizer, texts: list[str], beam: int, device: str
) -> list[list[int]]:
    import ctranslate2

    tokens = [tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for text in texts]
    results = ctranslate2.Translator(model_directory, device).translate_batch(
        tokens, beam_size=beam, max_batch_size=BATCH_SIZE
    )
    return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]


def main(model_name: str, source: str, output: str, beam: str, device: str, converted_model: str = "") -> None:
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    lines = Path(source).read_text(encoding="utf-8").removesuffix("\n").split("\n")
    texts = [f"translate English to German: {line}" for line in lines]
    translate = translate_with_ctranslate2 if converted_model else translate_with_generate
    output_ids = translate(converted_model or model_name, tokenizer, texts, int(beam), device)
    translations = tokenizer.batch_decode(output_ids, skip_special_tokens=True)
    Path(output).write_text("".join(f"{line}\n" for line in translations), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
