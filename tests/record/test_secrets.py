"""No argument, source line, variable or output that may be a secret reaches a file. All secrets here are made up."""

import argparse
import dataclasses
import json
import random
import shlex
import string

import pytest
import xxhash
from ckpt_models import as_json
from records import draw, record

import samerun
from samerun.api import diagnosing, reporting
from samerun.diagnose import stored
from samerun.findings import Diagnosis, Finding, Kind, Verdict
from samerun.record import credentials, secrets
from samerun.record.outline import RunRole
from samerun.record.run import Run
from samerun.report import excerpts, terminal

TOKEN = "Zq8Lk2Xv9Rt4Bn7Wm1Pc6Hd3Fg5Js0Ya"


def held(folder):
    return "".join(path.read_text("utf-8", "replace") for path in folder.rglob("*") if path.is_file())


def in_each_form(command):
    return shlex.split(command), ["bash", "-lc", f"cd runs && {command} 2>&1 | tee log.txt"]


@pytest.mark.parametrize(
    ("arguments", "secret"),
    [
        ("--password swordfish", "swordfish"),
        ("--password -swordfish", "swordfish"),
        ("--password 123456", "123456"),
        ("--password fish=sword", "fish"),
        ("--hfToken=swordfish", "swordfish"),
        ("--openai_key sword/fish.txt", "fish"),
        ("--auth me swordfish", "swordfish"),
        ("-p swordfish", "swordfish"),
        ("-phunter2", "hunter2"),
        ("--unheard-of hunter2", "hunter2"),
        ("hunter2", "hunter2"),
        ("-u me:swordfish", "swordfish"),
        ("--opts WANDB.API_KEY swordfish", "swordfish"),
        ("+logger.api_key=swordfish", "swordfish"),
        ("--model_args pretrained=a,token=swordfish", "swordfish"),
        ("""--cfg '{"x": "swordfish"}'""", "swordfish"),
        ("--header 'X-Id: swordfish'", "swordfish"),
        ("--data s3://me:swordfish@bucket/x", "swordfish"),
        ("'--data=https://bucket.invalid/x?Signature=swordfish'", "swordfish"),
        (f"--data https://hooks.invalid/services/{TOKEN}", TOKEN),
        (f"--name {TOKEN[:13]}/{TOKEN[13:20]}/{TOKEN[20:]}", TOKEN[:13]),
        (f"--name {TOKEN}==", TOKEN),
        ("--name 0123456789abcdef0123456789abcdef01234567", "abcdef"),
        ("--name from-the-environment", "environment"),
        ("""; python -c 'login("swordfish")'""", "swordfish"),
    ],
)
def test_a_value_that_is_not_plainly_harmless_is_hidden(monkeypatch, arguments, secret):
    monkeypatch.setenv("DB_PASSWORD", "from-the-environment")
    for command in in_each_form(f"python train.py {arguments} --lr 0.1"):
        kept = secrets.redact_command(command)
        assert secret not in " ".join(kept) and "--lr 0.1" in " ".join(kept)
        assert secrets.redact_command(kept) == kept


@pytest.mark.parametrize(
    "command",
    [
        "env OMP_NUM_THREADS=1 python3.11 -m pkg.train --lr 3e-4 --betas 0.9,0.99 --dims [64,128] --shift -1",
        "torchrun --nproc_per_node=2 --master-addr 127.0.0.1 train.py --device cuda:0 --fp16 +trainer.max_epochs=3",
        "python train.py --arch resnet50 --model Qwen/Qwen2.5-7B-Instruct --base bert-base-chinese --level DEBUG",
        "python train.py --tokenizer bert --max-tokens 5 --pad_token x --use-auth-token --seed 1234567890123",
        "python train.py 数据/训练.csv s3://bucket/shards/*.tar -o runs/2024-01-01_12-00-00 --args a=b,dtype=float32",
    ],
)
def test_numbers_short_words_and_paths_are_kept(command):
    for words in in_each_form(command):
        assert secrets.redact_command(words) == words


def test_a_placeholder_is_the_same_everywhere_and_too_short_to_confirm_a_guess():
    assert secrets.redact_command(["login", "--password", "hunter2"])[2] == "[hidden:9c]"


def command_notes(tmp_path, first, second):
    folders = [record(tmp_path / name, [1.0], command=command) for name, command in (("a", first), ("b", second))]
    return [note for note in diagnosing.diff(*folders).notes if note.startswith("command:")]


@pytest.mark.parametrize("form", [0, 1])
@pytest.mark.parametrize(
    ("older", "differs"),
    [
        ("--password *** --hfToken=abc --data s3://***@b/x --lr 1", False),
        ("--password *** --hfToken=abd --data s3://***@b/x --lr 1", True),
        ("--password *** --hfToken=abc --data s3://***@b/x --lr 2", True),
        ("--password other --hfToken=abc --data s3://***@b/x --lr 1", True),
    ],
)
def test_diff_tells_a_changed_argument_also_in_an_older_record(tmp_path, older, differs, form):
    now = secrets.redact_command(in_each_form("t.py --password abc --hfToken=abc --data s3://me:abc@b/x --lr 1")[form])
    notes = command_notes(tmp_path, in_each_form(f"t.py {older}")[form], now)
    assert bool(notes) == differs and "abc" not in "".join(notes)
    page = draw(tmp_path / "a", tmp_path / "b").text
    assert ("What differs" in page) == differs and "--hfToken=[hidden:" in page


def test_a_path_that_exists_on_one_machine_only_is_no_difference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["t.py", "my data"]
    elsewhere = secrets.redact_command(command)
    (tmp_path / "my data").mkdir()
    assert secrets.redact_command(command) == command != elsewhere
    assert command_notes(tmp_path, command, elsewhere) == []


def test_what_an_older_record_holds_in_the_clear_is_not_passed_on(tmp_path):
    command = ["t.py", "--cfg", '{"x":\n"swordfish"}']
    variables = {"$FLAGS_store": "me:swordfish@host", "$FLAGS_hubToken": "swordfish", "$OMP_NUM_THREADS": "2"}
    run = record(tmp_path / "check/run-1", [1.0], command=command, environment=variables, role=RunRole.CHECKED)
    source = {"file": "t.py", "line": 1, "code": f"load('{TOKEN}')"}
    finding = Finding(Kind.CLOCK, "m", "f", workaround=f"samerun run --pin -- {shlex.join(command)}", **source)
    summary = f"diverged: samerun check -- {shlex.join(command)}"
    fields = dataclasses.asdict(Diagnosis(Verdict.DIVERGED, summary, findings=(finding, finding)))
    fields["findings"][1]["line"] = 2
    fields["excerpts"] = [{"file": "t.py", "line": 2, "first": 2, "lines": [source["code"]]}]
    (tmp_path / "check/diagnosis.json").write_text(json.dumps({"format": 1, **fields}))
    (out := tmp_path / "out").mkdir()
    reporting.report([tmp_path / "check", run], out / "page.html")
    now = record(tmp_path / "now", [1.0], environment=secrets.redact_facts(variables))
    notes = diagnosing.diff(run, now, json_file=out / "diff.json").notes
    assert [note.partition(":")[0] for note in notes] == ["command"]
    assert "swordfish" not in held(out) and TOKEN not in held(out) and "--cfg" in held(out)
    stored.store(Run.load(run), out / "stored")
    assert "swordfish" not in (out / "stored/run.json").read_text()


@pytest.mark.parametrize(
    "line",
    [
        f"load('{TOKEN}')",
        f"x = 1  # {TOKEN}",
        "load('hf_swordfishswordfishswordfish')",
        "wandb.init('0123456789abcdef0123456789abcdef01234567swordfish')",
        "server.login(user, 'swordfish')",
        "get(url, auth=('me', 'swordfish'))",
        "dbPassword: str = 'swordfish'",
        "os.environ['HF_TOKEN'] = 'swordfish'",
        "os.getenv('HF_TOKEN', 'swordfish')",
        "parser.add_argument('--password', type=str, default='swordfish')",
        "openai_key = 'swordfish1'",
        "headers = {'X': 'Bearer swordfish'}",
        """json.loads('{"api_key": "swordfish"}')""",
        "connect('mysql://me:sword/fish@host/db?x=swordfish')",
        "os.system('upload --token swordfish')",
        "# login('swordfish')",
    ],
)
def test_a_secret_in_source_is_masked(line):
    shown = credentials.in_source(line)
    assert "***" in shown and "fish" not in shown and TOKEN not in shown
    assert credentials.in_source(shown) == shown


def test_a_secret_is_masked_across_lines(tmp_path):
    (script := tmp_path / "t.py").write_text('C = """\npassword: swordfish\n"""; fit()\nlogin(\n    "swordfish")\n')
    finding = Finding(Kind.CLOCK, "m", "f", file=str(script), line=3, code='"""; fit()')
    (excerpt,) = excerpts.of(Diagnosis(Verdict.DIVERGED, "", findings=(finding,)))
    assert excerpt.lines == ('C = """', "password: ***", '"""; fit()', "login(", '    "***")')


def test_random_tokens_are_masked_whatever_their_alphabet():
    draw = random.Random(0)
    for alphabet in (string.ascii_letters + string.digits + "+/", string.hexdigits[:16], string.ascii_uppercase):
        for token in ("".join(draw.choices(alphabet, k=40)) for _ in range(100)):
            assert token not in credentials.in_source(f"load('{token}')")
            assert secrets.redact_command(["t.py", "--name", token])[2] != token


@pytest.mark.parametrize(
    "text",
    [
        "sorted(words, key=len), rows.sort(key=lambda row: row[0]), attend(query, key=keys)",
        "df.sort_values(key='length'); pad_token='[PAD]'; state[key]; key = 'fc1.weight'",
        "aten._scaled_dot_product_flash_attention_for_cpu, NllLoss2DBackward0 of encoder.layer.0.attention.self.key",
        "MiniCPM5MoEForCausalLM.from_pretrained('meta-llama/Llama-3.1-8B-Instruct'); hf_hub_download(name)",
        "load(name, revision='86b5e0934494bd15c9632b12f734a8a67f723594')",
        "/tmp/tmpk3x_9q2z/models--bert/snapshots/86b5e0934494bd15c9632b12f734a8a67f723594/train.py:20",
    ],
)
def test_ordinary_code_and_findings_stay_as_they_are(text):
    assert credentials.in_source(text) == text == secrets.redact(text)


@pytest.mark.slow
@pytest.mark.ci
def test_a_check_shows_the_command_on_the_terminal_and_in_no_file(project):
    project.script(f"import random, tiny\nstr('{TOKEN}')\ntiny.train([random.random()])")
    arguments = ("--cfg", '{"x": "swordfish"}')
    result = project.check(command=("python", "train.py", *arguments))
    assert f"-- python train.py {shlex.join(arguments)}" in result.pop("text")
    assert "-- python train.py --cfg '[hidden:" in result["findings"][0]["workaround"]
    files = held(project / ".samerun") + json.dumps(result)
    assert "str(&#39;***&#39;)" in files and "swordfish" not in files and TOKEN not in files


def test_the_scripts_output_is_on_the_terminal_and_in_no_file(project):
    project.write("train.py", "print('sword' + 'fish')\nraise SystemExit(3)")
    result = project.check("--resume-with", "X=hunter2 python train.py")
    assert "swordfish" in result.pop("text") and "status 3" in result["summary"]
    files = held(project / ".samerun") + json.dumps(result)
    assert "swordfish" not in files and "hunter2" not in files


@pytest.mark.slow
@pytest.mark.ci
def test_a_notebook_and_a_test_report_keep_no_argument(project, capsys):
    project.script("import random, tiny\ntiny.train([random.random()])")
    found = samerun.check("python train.py --password swordfish", cwd=project.folder)
    assert found.findings[0].workaround.endswith("--password swordfish")
    for text in (capsys.readouterr().out, repr(found), found._repr_html_(), terminal.as_text(found)):
        assert "[hidden:" in text and "swordfish" not in text


def test_the_digest_of_a_variable_cannot_be_matched_with_a_guess(monkeypatch):
    digests = {xxhash.xxh3_64_hexdigest(b"hunter2"), secrets.private_digest("hunter2")}
    for key in ("of one diagnosis", "of another"):
        monkeypatch.setenv(secrets.DIGEST_KEY_VARIABLE, key)
        digests |= {secrets.private_digest("hunter2"), secrets.private_digest("hunter2")}
    assert len(digests) == 4


def test_arguments_in_a_checkpoint_stay_out_of_the_json(tmp_path):
    import torch

    for name in ("a", "b"):
        arguments = {"hub_token": f"swordfish{name}", "hub": TOKEN + name, "arch": f"resnet50{name}"}
        saved = {"model": {"w": torch.ones(2)}, "config": arguments, "args": argparse.Namespace(hub=TOKEN + name)}
        torch.save(saved, tmp_path / f"{name}.pt")
    for words in (("inspect", tmp_path / "a.pt"), ("diff", tmp_path / "a.pt", tmp_path / "b.pt")):
        text = repr(vars(as_json(tmp_path, *words)) | {"text": "what the terminal shows"})
        assert "resnet50a" in text and "swordfish" not in text and TOKEN not in text


def test_the_json_of_diff_shows_both_commands(tmp_path):
    runs = [record(tmp_path / word, [1.0], command=["t.py", "--token", word]) for word in ("one", "two")]
    notes = diagnosing.diff(*runs, json_file=tmp_path / "diff.json").notes
    assert json.loads((tmp_path / "diff.json").read_text())["notes"] == list(notes)
    assert "' against t.py --token '[hidden:" in notes[0]
