"""The commands that the README and the docs give are ones that samerun accepts, and they run."""

import ast
import csv
import json
import pkgutil
import re
import shlex
import shutil
import sys

import pytest
import typer.main
from projects import ROOT, SCRIPTS

import samerun
from samerun.cli import app

PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8") for path in (*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md"))
}
PROGRAM = typer.main.get_command(app)
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
PLACEHOLDER = re.compile(r"(?<![\w./'\"-])\[?[A-Z][A-Z_]+\b(?![\w./=-])| \[--")
CHEAP = ("README.md",)


def block_lines(page):
    """The lines of shell blocks, and the commands that other blocks quote."""
    for language, text in BLOCK.findall(PAGES[page]):
        for line in text.replace("\\\n", " ").splitlines():
            if (
                line.startswith("$ ")
                or language == "sh"
                or (language not in ("python", "console") and line.startswith("samerun "))
            ):
                yield line.removeprefix("$ ")


def python_blocks(page):
    return [text for language, text in BLOCK.findall(PAGES[page]) if language == "python"]


def calls(line):
    """The arguments of each samerun in a line, with a synopsis filled in."""
    line = re.sub(r"\[(--[^][]*)\](\.\.\.)?", r"\1", line).replace("\\|", "|").replace("N|all", "all")
    line = line.replace("torch|paddle", "torch")
    words = [re.sub(r"^[NSX]$", "2", word) for word in shlex.split(line, comments=True)]
    return [words[at + 1 :] for at, word in enumerate(words) if word == "samerun" and words[at - 1] != "import"]


def parse(arguments, command=PROGRAM):
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        assert arguments[0] in command.commands, f"there is no command {arguments[0]}"
        command, arguments = command.commands[arguments[0]], arguments[1:]
    if hasattr(command, "commands") or "--help" in arguments:  # these options would act while they are parsed
        assert set(arguments) <= {"--help", *options_of(command)}
    else:
        command.make_context("samerun", list(arguments))


def options_of(command):
    return [name for each in command.params for name in each.opts if name.startswith("--")]


def every_command(command=PROGRAM, name="samerun"):
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from every_command(inner, f"{name} {word}")


def faults(line, *, whole):
    """Within a sentence, a command may be named without all that it needs."""
    for arguments in calls(line):
        try:
            parse(arguments)
        except Exception as error:
            message = error.format_message() if hasattr(error, "format_message") else str(error)
            if whole or not re.search("Missing (argument|option)|requires an argument", message):
                yield f"{line}: {message}"


@pytest.mark.parametrize(
    "line", ["samerun chek", "samerun run --pins -- x", "samerun diff a", "samerun check --runs 1"]
)
def test_a_wrong_command_would_be_noticed(line):
    assert list(faults(line, whole=True))


@pytest.mark.parametrize("page", PAGES)
def test_every_command_parses(page):
    inline = re.findall(r"`(samerun [^`]*)`", BLOCK.sub("", PAGES[page]))
    assert not [fault for line in block_lines(page) for fault in faults(line, whole=True)]
    assert not [fault for line in inline for fault in faults(line, whole=False)]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", PAGES[page])):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


def test_the_reference_has_every_command_and_option():
    synopses = list(block_lines("docs/reference.md"))
    for name, command in every_command():
        ours = " ".join(line for line in synopses if line.startswith(f"{name} "))
        assert ours, name
        assert not set(options_of(command)) - set(re.findall(r"--[\w-]+", ours)), name


def test_the_reference_has_every_public_name():
    section = PAGES["docs/reference.md"].partition("\n## Python\n")[2].partition("\n## ")[0]
    assert set(samerun.__all__) <= set(re.findall(r"`(?:samerun\.)?(\w+)`", section))


@pytest.mark.parametrize("page", PAGES)
def test_every_python_name_exists(page):
    names = set(re.findall(r"(?<![\w./-])samerun\.(?!json|pth|guard\b)\w[\w.]*\w", PAGES[page]))
    for block in python_blocks(page):
        for node in ast.walk(ast.parse(block)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("samerun"):
                names |= {f"{node.module}.{each.name}" for each in node.names}
    for name in names:
        assert pkgutil.resolve_name(name) is not None


def runnable(page):
    """Installing is left to scripts/check_installs.py, and measuring to the benchmarks."""
    elsewhere = re.compile(r"^(pip|make|git|cd) |scripts/|benchmarks/|-completion")
    lines = (line for line in block_lines(page) if not elsewhere.search(line))
    return [line for line in lines if not PLACEHOLDER.search(line.partition(" #")[0]) or line.startswith("awk")]


def lay_checkpoints(project):
    import ckpt_models
    import torch

    model, optimizer = ckpt_models.in_torch(steps=1)
    ckpt_models.save_torch(project / "last.pt", model, optimizer)
    torch.save(optimizer.state_dict(), project / "optimizer.pt")
    torch.save({"embeddings.weight": torch.ones(5, 2), "head.weight": torch.ones(3, 2)}, project / "bert.bin")
    for name in ("latest", "best_accuracy"):
        ckpt_models.save_paddle(project / "output" / name, *ckpt_models.in_paddle(steps=1))


def lay_texts(project):
    """Stand-ins for the model on the hub and for the hotel reviews, under the names that the docs use."""
    rows = list(csv.DictReader((ROOT / "examples/reviews-train.csv").read_text("utf-8").splitlines()))
    with (project / "ChnSentiCorp_htl_all.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows([("label", "review"), *((row["label"], row["review"][:8]) for row in rows * 2)])
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({each for row in rows for each in row["review"]})]
    project.write("google-bert/bert-base-chinese/vocab.txt", "\n".join(words) + "\n")
    settings = {"model_type": "bert", "vocab_size": len(words)}
    project.write("google-bert/bert-base-chinese/config.json", json.dumps(settings))


def lay_images(project):
    """A PaddleOCR project, with a released model of the config's tiny size."""
    import paddleocr_project

    paddleocr_project.lay_images(project)
    project.write("sast.yml", paddleocr_project.CONFIG)
    for folder in ("sast", "photos"):
        (project / folder).mkdir()
    paddleocr_project.release(project / "sast/best_accuracy", {})
    shutil.copy(next(project.folder.glob("*.png")), project / "photos")


def lay_what_is_named(project, page):
    text = "\n".join(runnable(page))
    shutil.copytree(ROOT / "examples", project / "examples")
    project.adopt(SCRIPTS / "resume/paddle_steps.py")
    lay_texts(project)
    if "last.pt" in text:
        lay_checkpoints(project)
    if "sast.yml" in text:
        lay_images(project)
    if "pytest" in text:
        project.write("test_train.py", next(block for block in python_blocks(page) if "def test_" in block))
    for name in re.findall(r'--(?:ref|port) "python (\S+\.py)', text):
        if not (project / name).exists():
            shutil.copy(project / "train.py", project / name)


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=() if page in CHEAP else pytest.mark.slow) for page in PAGES if runnable(page)]
)
def test_the_commands_of_a_page_run(project, page):
    """In their order, and on a sound script, so each must exit with 0."""
    lay_what_is_named(project, page)
    for line in runnable(page):
        if (out := re.match(r"samerun train .*--out (\S+)", line)) and "--resume" not in line:
            shutil.rmtree(project / out[1], ignore_errors=True)  # two examples may name one folder
        done = project.call("sh", "-c", line)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        if " convert " in line:  # or one output
            for converted in project.folder.glob("port.*"):
                converted.unlink()


@pytest.mark.slow
def test_the_script_that_does_not_repeat_gives_the_report_shown(project):
    page = "docs/runs-differ.md"
    project.write("train.py", python_blocks(page)[0])
    shown = next(text for language, text in BLOCK.findall(PAGES[page]) if language == "text")
    assert shown in project.check()["text"]
    done = project.call(sys.executable, "-c", python_blocks("docs/python.md")[0])
    assert "\ntrain.py 10 pass `1234` to" in done.stdout, done.stderr
