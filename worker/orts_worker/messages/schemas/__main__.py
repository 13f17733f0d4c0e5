from argparse import ArgumentParser
from pathlib import Path

from orts_worker.messages.schemas import generated_files

parser = ArgumentParser(description="Write the JSON Schemas and the AsyncAPI document.")
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
folder.mkdir(parents=True, exist_ok=True)
for name, text in generated_files().items():
    (folder / name).write_text(text, encoding="utf-8")
