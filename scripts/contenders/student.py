"""Print the sentences per second and the chrF of a teacher under several CTranslate2 setups, and of its student."""

import json
import sys
import time
from pathlib import Path

import ctranslate2
from sacrebleu import corpus_chrf

from hf_lowres import Translator
from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.decoding.backends.ctranslate2_backend import count_available_cores
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction


def main(teacher: str, student: str, data: str, beam: str) -> None:
    sources, references = (Path(data, f"test.{code}").read_text(encoding="utf-8").splitlines() for code in ("en", "de"))
    tokenizer = TranslationTokenizer(load_inference_spec(ModelDirectory(Path(teacher))), Direction("en", "de"))
    core_count = count_available_cores()
    measurements = {}
    tokens = json.loads(Path(teacher, "shared_vocabulary.json").read_text(encoding="utf-8"))
    ids = {token: index for index, token in enumerate(tokens)}

    def measure_speed(name: str, translate) -> None:
        start_time = time.perf_counter()
        hypotheses = translate()
        measurements[name] = (
            len(sources) / (time.perf_counter() - start_time),
            corpus_chrf(hypotheses, [references]).score,
        )

    for worker_count, batch_size in ((1, 64), (core_count, 32), (core_count, 64), (core_count, 128)):
        engine = ctranslate2.Translator(teacher, inter_threads=worker_count, intra_threads=core_count // worker_count)

        def translate_with_engine(engine=engine, batch_size=batch_size) -> list[str]:
            source_tokens = [[tokens[i] for i in source] for source in tokenizer.encode_sources(sources)]
            results = engine.translate_batch(source_tokens, beam_size=int(beam), max_batch_size=batch_size // int(beam))
            return tokenizer.decode([[ids[token] for token in result.hypotheses[0]] for result in results])

        measure_speed(f"teacher, {worker_count} workers, {batch_size} hypotheses a batch", translate_with_engine)
    translator = Translator(student, beam=int(beam))
    measure_speed("student", lambda: translator(sources))
    print(json.dumps(measurements))


if __name__ == "__main__":
    main(*sys.argv[1:])
