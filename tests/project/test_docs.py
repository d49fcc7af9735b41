"""Every sample in the docs is run or held to the code, and their links lead somewhere."""

import ast
import importlib.util
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

import layoutc as lc
from command_line import succeeds
from layoutc.cli.app import app
from processes import ROOT
from public_names import resolve, signature_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These take minutes at the docs' sizes, so only their command lines are checked. Each has a test file of its own.
SLOW_COMMANDS = ("bench", "emit", "fit")
# What each other command must print, by its first two words. Runs of white space count as one space.
PRINTED = {
    "show strided": ["^strided: 4,096 tokens", "─ pattern ─", "pass 1, natural order", "pass 2"],
    "estimate strided": [r"q \[1, 16, 32768, 64\]", "pair density 0.779%", r"the fused path is [\d.]+ times faster"],
    "estimate longformer": [r"q \[4, 16, 16384, 64\]", "pair density 3.12%", r"the fused path is [\d.]+ times faster"],
    "estimate streaming": [r"q \[1, 16, 18932, 64\]", "packed 3 documents of 500 to 16,384 tokens"],
    "estimate local": [r"k and v \[1, 8, 65536, 128\]", "On 4 ranks, keys are exchanged: at most 8 MiB received"],
    "compile gemma3": ["8,192 0 11.7% 1 ", "8,192 5 50% 1 ", r"32,768 47 50% 1 [\w. ,]+ hit$"],
    "compile model.yaml": [r"4,096 6.15% .* model-4096\.layout 16,384 1.57% .* model-16384\.layout$"],
    "import ds_config.json": [r"^pattern: block: 16 any: - chunks: \{size: 4\} - columns: \{every: 4, offset: 3\}$"],
}


def samples(page, *languages):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [text for language, text in blocks if language in languages]


def pages_with(*languages):
    return pytest.mark.parametrize("page", [page for page in PAGES if samples(page, *languages)], ids=lambda p: p.name)


@pytest.fixture(autouse=True)
def a_folder_with_the_files_that_samples_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lc.save(lc.load("streaming"), "model.yaml")
    Path("ds_config.json").write_text('{"sparse_attention": {"mode": "fixed"}}')
    np.save("flags.npy", np.isin(np.arange(1024), [0, 300, 700])[None])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_sample_escapes(page):
    text = page.read_text(encoding="utf-8")
    assert len(re.findall("```|~~~", text)) == 2 * len(samples(page, "python", "yaml", "sh", "console", "text"))
    for sample in samples(page, "text"):
        assert not re.search(r"^(import |from |layoutc |\w+ = )", sample, re.MULTILINE), sample


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pages_with("python")
def test_python_runs(page):
    exec(compile("\n".join(samples(page, "python")), str(page), "exec"), {})


@pages_with("yaml")
def test_specs_load_and_compile(page):
    for sample in samples(page, "yaml"):
        assert lc.compile(lc.loads(sample), 300, layer=0).density > 0


@pages_with("sh")
def test_commands_print_what_the_docs_promise(page):
    for line in "".join(samples(page, "sh")).splitlines():
        match shlex.split(line, comments=True):
            case ["layoutc", name, *arguments] if name in SLOW_COMMANDS:
                typer.main.get_command(app).commands[name].make_context(name, arguments)
            case ["layoutc", *arguments, ">", _] | ["layoutc", *arguments]:
                printed = " ".join(succeeds(*arguments).split())
                for expected in PRINTED[" ".join(arguments[:2])]:
                    assert re.search(expected, printed), (line, expected)
            case ["make", target, *_]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case ["python", "-m", module, *_]:
                assert importlib.util.find_spec(module), line
            case ["python" | "torchrun", *_, script]:
                assert (ROOT / script).is_file(), line
            case _:
                pytest.fail(f"nothing checks `{line}`")


@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_some_test_runs_each_example(example):
    assert any(f'{example}"' in path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))


@pages_with("console")
def test_transcripts_are_what_the_commands_print(page):
    for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*?)(?=\$ |\Z)", "".join(samples(page, "console")), re.M):
        program, *arguments = shlex.split(line)
        if program == "cat":
            Path(*arguments).write_text(shown)
        else:
            printed = succeeds(*arguments)
            assert printed.startswith(shown[:-4]) if shown.endswith("...\n") else printed.strip() == shown.strip()


@pages_with("text")
def test_signatures_are_the_code_s(page):
    """A bare `forward` or `__call__` belongs to the class that its sample begins with."""
    for sample in samples(page, "text"):
        signatures = re.findall(r"^([\w.]+)\((.*?)\)(?: -> [^\n]*)?$", sample, re.DOTALL | re.MULTILINE)
        for name, parameters in signatures:
            path = name if "." in name else f"{signatures[0][0]}.{name}"
            shown = ast.unparse(ast.parse(f"def f({parameters}): ...").body[0].args)
            actual = signature_of(resolve(re.sub(r"^lc\.", "layoutc.", path)))
            # The docs may spell out what a default of None stands for.
            assert re.fullmatch(re.escape(actual).replace("=None", r"(=\w+)?"), f"({shown})"), (name, actual)


def test_the_spec_error_is_as_quoted():
    Path("model.yaml").write_text("params: {keys: 256}\ncausal: true\npattern:\n  any:\n    - window: {lats: $keys}\n")
    with pytest.raises(lc.SpecError) as caught:
        lc.load("model.yaml")
    assert f"{caught.value}\n" in samples(ROOT / "docs" / "language.md", "text")


@pytest.mark.long
def test_the_gallery_has_the_panels_that_its_commands_draw():
    for line, name in re.findall(r"`layoutc (show (\w+) .*?)`", (ROOT / "docs" / "gallery.md").read_text()):
        succeeds(*line.split(), "--size", 256, "-o", "drawn.png")
        with Image.open("drawn.png") as drawn, Image.open(ROOT / "docs" / "gallery" / f"{name}.png") as stored:
            assert drawn.size == stored.size, f"{name} is stale: run docs/gallery/draw.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (file, anchor)
