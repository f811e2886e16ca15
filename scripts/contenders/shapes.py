"""Save random weights in the shape of opus-mt, mBART-50 or NLLB-600M.

    python shapes.py marian|mbart|nllb TOKENIZER_SOURCE OUTPUT_DIRECTORY

TOKENIZER_SOURCE is a model whose SentencePiece file is reused (T5 for `marian`, XLM-R for `mbart`), or a directory
with train.en and train.de to learn subwords from, which `nllb` needs. The embedding matrix always has the real size.
"""

import json
import sys
from pathlib import Path

import transformers
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.utils import cached_file

from hf_lowres.models.from_scratch import create_marian_model, create_marian_tokenizer
from hf_lowres.models.tokenization.subwords import train_sentencepiece

MARIAN_VOCABULARY_SIZE = 58_101
MBART_VOCABULARY_SIZE = 250_054
NLLB_VOCABULARY_SIZE = 256_206
# About as many subwords as a corpus of some thousand pairs uses of a pretrained vocabulary.
LEARNED_SUBWORD_COUNT = 8000


def read_text(directory: str) -> list[str]:
    files = (Path(directory, f"train.{code}") for code in ("en", "de"))
    return [line for file in files for line in file.read_text(encoding="utf-8").split("\n")]


def load_subword_model(source: str, file_name: str) -> bytes:
    if Path(source, "train.en").is_file():
        return train_sentencepiece(read_text(source), LEARNED_SUBWORD_COUNT)
    return Path(cached_file(source, file_name)).read_bytes()


def create_marian(source: str) -> tuple:
    subword_model = load_subword_model(source, "spiece.model")
    spare_count = MARIAN_VOCABULARY_SIZE - len(SentencePieceProcessor(model_proto=subword_model))
    tokenizer = create_marian_tokenizer(subword_model, [f"<spare_{index}>" for index in range(spare_count)])
    return create_marian_model(len(tokenizer), hidden_size=512, layer_count=6, head_count=8, dropout=0.1), tokenizer


def create_mbart(source: str) -> tuple:
    processor = SentencePieceProcessor(model_proto=load_subword_model(source, "sentencepiece.bpe.model"))
    vocabulary = [(processor.id_to_piece(i), processor.get_score(i)) for i in range(len(processor))]
    # The tokenizer expects XLM-R's order of special tokens.
    special_tokens = ["<unk>", "<s>", "</s>"]
    subwords = [entry for entry in vocabulary if entry[0] not in special_tokens]
    vocabulary = [(token, 0.0) for token in special_tokens] + subwords
    tokenizer = transformers.MBart50Tokenizer(vocab=vocabulary, src_lang="en_XX", tgt_lang="de_DE")
    config = transformers.MBartConfig(
        vocab_size=MBART_VOCABULARY_SIZE, activation_function="relu", scale_embedding=True
    )
    return transformers.MBartForConditionalGeneration(config), tokenizer


def create_nllb(source: str) -> tuple:
    bpe_tokenizer = Tokenizer(models.BPE())
    bpe_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(vocab_size=LEARNED_SUBWORD_COUNT, special_tokens=special_tokens, show_progress=False)
    bpe_tokenizer.train_from_iterator(read_text(source), trainer)
    bpe_model = json.loads(bpe_tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in bpe_model["merges"]]
    tokenizer = transformers.NllbTokenizer(bpe_model["vocab"], merges, src_lang="eng_Latn", tgt_lang="deu_Latn")
    config = transformers.M2M100Config(vocab_size=NLLB_VOCABULARY_SIZE, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
    return transformers.M2M100ForConditionalGeneration(config), tokenizer


SHAPES = {"marian": create_marian, "mbart": create_mbart, "nllb": create_nllb}

if __name__ == "__main__":
    shape, source, output_directory = sys.argv[1:]
    for part in SHAPES[shape](source):
        part.save_pretrained(output_directory)
