"""Write the BConTrasT dialogues as line-aligned English and German, with a blank line after each.

python scripts/convert_chat.py DATA OUT
"""

import json
import sys
from pathlib import Path


def main(data_directory: str, output_directory: str) -> None:
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    for file in Path(data_directory).glob("*.json"):
        dialogues = json.loads(file.read_text(encoding="utf-8")).values()
        # An agent's source is English, and a customer's is German.
        for code, speaker in (("en", "agent"), ("de", "customer")):
            texts = (
                [turn["source" if turn["speaker"] == speaker else "target"] for turn in turns] for turns in dialogues
            )
            lines = (" ".join(text.split()) + "\n" for dialogue in texts for text in (*dialogue, ""))
            Path(output_directory, f"{file.stem}.{code}").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
