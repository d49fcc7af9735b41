"""`layoutc schema`."""

from layoutc.cli import output
from layoutc.spec.schema import build_schema


def schema() -> None:
    """Print the JSON Schema of spec files, with which editors complete and check them.

    Save it as layoutc.schema.json, and begin a spec with `# yaml-language-server: $schema=layoutc.schema.json`
    """
    output.print_json(build_schema())
