"""A rerun publishes nothing to the Hugging Face Hub. The real client talks to a server on loopback."""

import json
import shutil
import sys
import venv
from pathlib import Path

import pytest
from services import Service

SHA = "a" * 40
WRITES = r"^(POST|PUT|PATCH|DELETE) (?!\S*/(paths-info|chat/completions))|xet-write-token"


@pytest.fixture
def hub(project):
    """It has the model me/base, and knows no other repository until one is created."""
    with Service(project) as hub:

        def preupload(request):
            files = [each["path"] for each in json.loads(request.body)["files"]]
            modes = {name: "lfs" if name.endswith(".bin") else "regular" for name in files}
            return {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in files]}

        def read(request):
            if "/me/base" not in request.path and not hub.got("repos/create"):
                return 404, {"X-Error-Code": "RepoNotFound"}, {}
            if request.path.endswith("/me/base/resolve/main/config.json"):
                return 200, {"X-Repo-Commit": SHA, "ETag": '"1"'}, b"downloaded"
            if "/resolve/" in request.path:
                return 404, {"X-Error-Code": "EntryNotFound"}, {}
            return [] if "/tree/" in request.path else {"id": "me/base", "sha": SHA, "siblings": []}

        hub.answers = {
            "whoami": {"name": "me"},
            "repos/create": lambda request: {"url": f"{hub.url}/me/{json.loads(request.body)['name']}"},
            "/preupload/": preupload,
            "/commit/": {"commitUrl": f"{hub.url}/me/new/commit/{SHA}", "commitOid": SHA},
            "/paths-info/": [{"type": "file", "path": "config.json", "size": 10, "oid": SHA}],
            "chat/completions": {"choices": [{"message": {"role": "assistant", "content": "judged"}}]},
            "xet-write-token": (403, {}, {}),
            "/objects/batch": {"objects": []},
            "^(GET|HEAD) ": read,
        }
        project.environment |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_madeup", "HF_HUB_DISABLE_TELEMETRY": "1"}
        project.environment |= {"HF_XET_TELEMETRY_ENABLED": "0", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
        project.write("out/notes.txt", "notes")
        project.write("weights.bin", "weights")
        yield hub


def test_changes_stay_here_and_reads_go_out(project, hub):
    project.script("""
        import os
        import huggingface_hub as hf
        api = hf.HfApi()
        name = api.create_repo("new", exist_ok=True).repo_id
        api.upload_folder(repo_id=name, folder_path="out", delete_patterns="*.old")
        api.upload_file(repo_id=name, path_or_fileobj=b"# Card", path_in_repo="README.md", run_as_future=True).result()
        api.create_branch(name, branch="next")
        api.create_tag(name, tag="v1")
        api.delete_file("config.json", "me/base")
        api.update_repo_settings("me/base", private=False)
        api.delete_repo("me/base")
        with hf.HfFileSystem().open("me/base/log.txt", "w") as file:
            file.write("log")
        print(name, open(hf.hf_hub_download("me/base", "config.json", force_download=True)).read())
        print(api.get_paths_info("me/base", "config.json")[0].size)
        judge = hf.InferenceClient(base_url=os.environ["HF_ENDPOINT"])
        print(judge.chat_completion([{"role": "user", "content": "?"}]).choices[0].message.content)
    """)
    printed = hub.rerun()
    assert printed.split() == ["me/new", "downloaded", "10", "judged"]
    assert not hub.got(WRITES)
    assert hub.plain().stdout == printed
    for write in ("repos/create", "/commit/.*notes", "/branch/", "/tag/", "deletedFile", "/settings", "repos/delete"):
        assert hub.got(write)


@pytest.mark.parametrize(
    ("call", "without_xet", "sent"),
    [
        ("upload_file(repo_id='me/base', path_or_fileobj='weights.bin', path_in_repo='w.bin')", "0", "xet-write-token"),
        ("upload_file(repo_id='me/base', path_or_fileobj='weights.bin', path_in_repo='w.bin')", "1", "objects/batch"),
        ("batch_bucket_files('me/base', add=[('weights.bin', 'w.bin')])", "0", "xet-write-token"),
        ("create_pull_request('me/base', 'Better weights')", "0", "POST .*discussions"),
    ],
)
def test_large_files_and_pull_requests(project, hub, call, without_xet, sent):
    project.environment["HF_HUB_DISABLE_XET"] = without_xet
    hub.answers = {"^GET .*/discussions/": (404, {}, {}), **hub.answers}
    project.script(f"import huggingface_hub\nhuggingface_hub.{call}")
    hub.rerun()
    assert not hub.got(WRITES)
    hub.plain()
    assert hub.got(sent)


@pytest.mark.parametrize("has_samerun", [True, False])
def test_the_hf_command_in_a_shell_script(project, hub, tmp_path, has_samerun):
    python = sys.executable
    if not has_samerun:
        import huggingface_hub

        venv.create(tmp_path / "tools")
        python = tmp_path / "tools/bin/python"
        packages = Path(huggingface_hub.__file__).parents[1]
        links = next((tmp_path / "tools").glob("lib/*/site-packages"))
        for package in packages.iterdir():
            if "samerun" not in package.name:
                (links / package.name).symlink_to(package)
        assert project.call(python, "-c", "import samerun").returncode == 1
    project.write("publish.sh", f"'{python}' '{Path(sys.executable).parent}/hf' upload me/new out --revision next")
    hub.rerun("sh", "publish.sh")
    assert not hub.got(WRITES)
    hub.plain("sh", "publish.sh")
    assert hub.got("/commit/.*notes")


def test_real_training_publishes(project, hub):
    project.script("import huggingface_hub; huggingface_hub.upload_folder(repo_id='me/base', folder_path='out')")
    assert project.record("real").returncode == 0
    assert hub.got("/commit/.*notes")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_push(project, hub):
    address = hub.url.replace("//", "//me:madeup@")
    hub.answers = {"": (403, {}, {})}
    project.environment |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "user.name", "GIT_CONFIG_VALUE_0": "Me"}
    project.environment["EMAIL"] = "me@example.invalid"
    project.write(
        "publish.sh",
        f"""
        set -e
        git init -q; git commit -q --allow-empty -m weights; git tag -f v1; git log -1 --format=%an
        git ls-remote {address}/me/base || true
        git push {address}/me/base HEAD:refs/heads/main v1
        """,
    )
    assert hub.rerun("sh", "publish.sh") == "Me\n"
    assert hub.got("git-upload-pack") and not hub.got("git-receive-pack")
    hub.plain("sh", "publish.sh")
    assert hub.got("git-receive-pack")


@pytest.mark.slow
def test_check_publishes_nothing(project, hub):
    project.script("""
        import huggingface_hub, torch
        huggingface_hub.upload_folder(repo_id="me/base", folder_path="out")
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    """)
    assert project.check()["verdict"] == "identical"
    assert not hub.got(WRITES)
    hub.plain()
    assert hub.got("/commit/.*notes")


@pytest.mark.slow
def test_trainer_and_datasets_push_to_hub(project, hub):
    hub.answers = {"repos/create.*dataset": {"url": f"{hub.url}/datasets/me/rows"}, **hub.answers}
    project.script("""
        import datasets, transformers
        config = transformers.BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
        rows = datasets.Dataset.from_list([{"input_ids": [1, 2], "labels": 0}] * 4)
        settings = transformers.TrainingArguments("new", max_steps=2, save_steps=1, push_to_hub=True, report_to=[])
        trainer = transformers.Trainer(transformers.BertForSequenceClassification(config), settings, train_dataset=rows)
        trainer.train()
        trainer.push_to_hub()
        trainer.model.push_to_hub("another")
        rows.push_to_hub("me/rows")
    """)
    hub.rerun()
    assert not hub.got(WRITES)
    project.environment["HF_HUB_DISABLE_XET"] = "1"  # the server has no Xet storage
    hub.plain()
    assert hub.got("/commit/.*config.json")
