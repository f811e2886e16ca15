import pytest
from filelock import FileLock

from hf_lowres import TranslationArguments, TranslationTrainer

from fixtures import toys

_CONFUSIONS = {"en": {"dog": "cat", "today": "here"}, "de": {"Hund": "Katze", "heute": "hier"}}


def _mistranslate_row(row, tgt):
    words = (_CONFUSIONS[tgt].get(word, word) for word in row["translation"][tgt][:-1].split())
    return {"translation": row["translation"] | {tgt: " ".join(words) + "."}}


@pytest.fixture(scope="session")
def model_pair(toy, shared_directory):
    """`model_pair()` returns the directories of an English-German and a German-English Marian model.

    With `confused=True`, two thirds of each model's training targets mistranslate the words in `_CONFUSIONS`.
    """

    def get_model_directory(src, tgt, confused):
        path = shared_directory / (f"{src}-{tgt}-confused" if confused else f"{src}-{tgt}")
        with FileLock(f"{path}.lock"):
            if not path.exists():
                rows = toys.create_rows(toys.TRAIN)
                if confused:
                    rows += [_mistranslate_row(row, tgt) for row in rows * 2]
                    initial_model = get_model_directory(src, tgt, False)
                    max_steps = 100
                    learning_rate = 3e-3
                else:
                    initial_model = toy("marian")
                    max_steps = 400
                    learning_rate = 1e-2
                options = {
                    "learning_rate": learning_rate,
                    "batch_tokens": 400,
                    "max_steps": max_steps,
                    **toys.DEVICE_OPTIONS,
                }
                args = TranslationArguments(f"{path}.work", disable_tqdm=True, **options)
                trainer = TranslationTrainer(initial_model, args, rows, src=src, tgt=tgt)
                trainer.train()
                trainer.save_model(path)
        return path

    return lambda confused=False: [get_model_directory("en", "de", confused), get_model_directory("de", "en", confused)]
