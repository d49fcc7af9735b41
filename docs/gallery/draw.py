"""Redraws the gallery, by running the commands that docs/gallery.md gives above its pictures."""

import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent

for arguments, name in re.findall(r"`layoutc (show (\w+) .*?)`", FOLDER.with_suffix(".md").read_text()):
    print("layoutc", arguments)
    command = [sys.executable, "-m", "layoutc", *arguments.split(), "--size", "256", "-o", FOLDER / f"{name}.png"]
    subprocess.run(command, cwd=FOLDER.parents[1], check=True)
