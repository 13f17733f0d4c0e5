"""The generated files in schemas/. Write them with `python -m orts_worker.messages.schemas schemas/`."""

import json

from orts_worker.messages.schemas.asyncapi import asyncapi_document
from orts_worker.messages.schemas.examples import EXAMPLES
from orts_worker.messages.schemas.json_schemas import experiments_schema, message_schema


def generated_files() -> dict[str, str]:
    """The text of each file, by name."""
    documents = {f"{name}.schema.json": message_schema(example) for name, example in EXAMPLES.items()}
    documents["experiments.schema.json"] = experiments_schema()
    documents["asyncapi.json"] = asyncapi_document()
    return {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
