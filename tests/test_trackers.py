"""A rerun sends nothing to an experiment tracker. `make test-trackers` installs the real clients and runs these."""

import base64
import hashlib
import importlib.util
import json
import os
import signal
import time

import pytest
from services import Service


def needs(*modules):
    """Unlike `importorskip`, it keeps the client out of this process, where its telemetry is not switched off."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@pytest.fixture
def server(project):
    with Service(project) as server:
        project.write("weights.txt", "WEIGHTS")
        yield server


WANDB_WRITES = r"mutation|file_stream|^PUT "


@pytest.fixture
def wandb(project, server):
    project.environment |= {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "a" * 40, "WANDB_ERROR_REPORTING": "false"}
    project.environment |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": server.url}
    owner = {"id": "1", "internalId": "1", "name": "lab", "entity": {"name": "me"}}
    collection = {"__typename": "ArtifactSequence", "name": "rows", "project": owner}
    times = {"createdAt": "2020-01-01T00:00:00", "updatedAt": None}
    artifact = {"__typename": "Artifact", "id": "1", "artifactSequence": collection, "versionIndex": 0, **times}
    artifact |= {"artifactType": {"name": "model"}, "ttlDurationSeconds": 0, "ttlIsInherited": False, "tags": []}
    artifact |= {"state": "COMMITTED", "size": 10, "digest": "1", "fileCount": 1, "digestAlgorithm": "MANIFEST_MD5"}
    artifact |= dict.fromkeys(["description", "metadata", "historyStep", "commitHash"])
    member = {"__typename": "ArtifactCollectionMembership", "id": "1", "versionIndex": 0, "aliases": [], **times}
    member |= {"artifactCollection": collection, "artifact": artifact}
    entry = {"digest": base64.b64encode(hashlib.md5(b"downloaded").digest()).decode(), "size": 10}
    manifest = {"version": 1, "storagePolicy": "wandb-storage-policy-v1", "storagePolicyConfig": {}}
    manifest["contents"] = {"rows.txt": entry}
    files = {"edges": [{"node": {"name": "rows.txt", "directUrl": f"{server.url}/rows.txt"}}]}
    files["pageInfo"] = {"__typename": "PageInfo", "hasNextPage": False, "endCursor": None}
    listing = {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
    run = {"id": "1", "name": "old", "displayName": "old", "project": owner, "state": "finished", "tags": []}
    run |= dict.fromkeys(["description", "notes", "group", "jobType"])
    server.answers = {
        "ArtifactMembershipByName": {"data": {"project": {"artifactCollectionMembership": member}}},
        "FetchArtifactManifest": {
            "data": {"artifact": {"currentManifest": {"file": {"directUrl": f"{server.url}/manifest"}}}}
        },
        "FileUrls": {"data": {"project": {"artifactCollection": listing}}},
        "^GET /manifest": manifest,
        "^GET /rows.txt": b"downloaded",
        "createRunFiles": {"data": {"createRunFiles": {"runID": "old", "uploadHeaders": [], "files": []}}},
        "upsertBucket": {"data": {"upsertBucket": {"bucket": run, "inserted": True}}},
        "query Run\\(": {"data": {"project": {"run": {**run, "config": "{}", "summaryMetrics": "{}"}}}},
        "viewer": {"data": {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}"}}},
        "graphql": {"data": {}},
    }
    return server


@needs("wandb")
@pytest.mark.parametrize(
    "start",
    [
        "wandb.init(mode='online')",
        "wandb.init(settings=wandb.Settings(mode='online'))",
        "os.environ['WANDB_MODE'] = 'online'; wandb.setup(); wandb.init()",
    ],
)
def test_wandb_runs(project, wandb, start):
    project.script(f"import os, wandb\n{start}\nwandb.log({{'loss': 1}})\nwandb.finish()")
    wandb.rerun()
    assert not wandb.got(WANDB_WRITES)
    wandb.plain()
    assert wandb.got("upsertBucket")


@needs("wandb")
def test_wandb_artifacts(project, wandb):
    key = project.environment.pop("WANDB_API_KEY")
    project.script(f"""
        import wandb
        wandb.login(key="{key}")
        run = wandb.init(project="lab", mode="online")
        print(open(run.use_artifact("rows:latest").download() + "/rows.txt").read(), flush=True)
        print(open(wandb.use_model("me/lab/rows:v0")).read())
        logged = run.log_artifact("weights.txt", type="model").wait()
        run.link_artifact(logged, "registry")
        run.save("weights.txt")
        run.finish()
    """)
    assert wandb.rerun().split() == ["downloaded"] * 2
    assert not wandb.got(WANDB_WRITES)
    wandb.plain()
    assert wandb.got("mutation.*useArtifact")


@needs("wandb")
def test_wandb_public_api(project, wandb):
    project.script("""
        import wandb
        run = wandb.Api().run("me/lab/old")
        run.tags.append("best")
        run.update()
        run.delete()
    """)
    wandb.rerun()
    assert wandb.got("query Run") and not wandb.got(WANDB_WRITES)
    wandb.plain()
    assert wandb.got("mutation.*best")


@needs("wandb")
def test_wandb_sync(project, wandb):
    project.script("import wandb; wandb.init(mode='offline').finish()")
    command = ("sh", "-c", "python train.py && wandb sync wandb/offline-run-*")
    wandb.rerun(*command)
    assert not wandb.got(WANDB_WRITES)
    wandb.plain(*command)
    assert wandb.got("upsertBucket")


MLFLOW_WRITES = r"^(POST|PUT|PATCH|DELETE) (?!\S*/(search|get-latest-versions|graphql) )"


@pytest.fixture
def mlflow(project, server):
    project.environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    project.environment |= {"DATABRICKS_HOST": server.url, "DATABRICKS_TOKEN": "madeup"}
    artifacts = f"{server.url}/api/2.0/mlflow-artifacts/artifacts/old"
    info = {"run_id": "old", "run_uuid": "old", "experiment_id": "7", "lifecycle_stage": "active"}
    run = {"info": {**info, "artifact_uri": artifacts}}
    server.answers |= {
        "experiments/get": {"experiment": {"experiment_id": "7", "name": "lab", "lifecycle_stage": "active"}},
        "experiments/create": {"experiment_id": "7"},
        "runs/(create|get)": {"run": run},
        "runs/search": {"runs": [run]},
        "get-download-uri": {"artifact_uri": artifacts},
        "^GET .*/old/rows.txt": b"downloaded",
        "^GET .*artifacts\\?path=old ": {"files": [{"path": "rows.txt", "is_dir": False, "file_size": 10}]},
    }
    return server


@needs("mlflow")
@pytest.mark.parametrize(
    "start",
    [
        "mlflow.set_tracking_uri(URL)",
        "os.environ['MLFLOW_TRACKING_URI'] = URL",
        "os.environ['MLFLOW_TRACKING_URI'] = 'databricks'",
    ],
)
def test_mlflow_runs(project, mlflow, start):
    project.script(f"""
        import os, mlflow
        URL = "{mlflow.url}"
        {start}
        mlflow.set_experiment("lab")
        for run_id in (None, "old"):
            with mlflow.start_run(run_id):
                mlflow.log_param("rate", 0.1)
                mlflow.log_metric("loss", 1, synchronous=False)
                mlflow.log_artifact("weights.txt")
    """)
    mlflow.rerun()
    assert not mlflow.got(MLFLOW_WRITES)
    mlflow.plain()
    assert mlflow.got("runs/create") and mlflow.got("^PUT .*WEIGHTS")


@needs("mlflow")
def test_mlflow_client_and_registry(project, mlflow):
    project.script(f"""
        import mlflow
        client = mlflow.MlflowClient(tracking_uri="{mlflow.url}", registry_uri="{mlflow.url}")
        run = client.create_run(client.create_experiment("new")).info.run_id
        client.log_metric(run, "loss", 2)
        client.delete_run("old")
        client.set_registered_model_alias("base", "champion", "1")
        mlflow.set_tracking_uri("{mlflow.url}")
        mlflow.set_registry_uri("{mlflow.url}")
        client.create_registered_model("new")
        client.create_model_version("new", "runs:/old/model", await_creation_for=0)
        print(client.get_run(run).data.metrics["loss"], client.search_runs(["7"])[0].info.run_id)
        print(open(mlflow.artifacts.download_artifacts("runs:/old/rows.txt")).read())
        print(open(mlflow.artifacts.download_artifacts("models:/base/1") + "/rows.txt").read())
    """)
    assert mlflow.rerun().split() == ["2.0", "old", "downloaded", "downloaded"]
    assert not mlflow.got(MLFLOW_WRITES)
    mlflow.plain()
    assert mlflow.got("runs/delete") and mlflow.got("registered-models/alias") and mlflow.got("model-versions/create")


@needs("wandb", "mlflow", "transformers", "accelerate", "lightning")
@pytest.mark.usefixtures("wandb", "mlflow")
def test_trainers_and_their_loggers(project, server):
    project.script(f"""
        import os, sys
        sys.modules.update(comet_ml=None, clearml=None, swanlab=None)  # once imported, Comet starts by itself
        os.environ.update(WANDB_MODE="online", MLFLOW_TRACKING_URI="{server.url}")
        import accelerate, transformers, wandb
        from lightning.pytorch import loggers
        config = transformers.BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
        settings = transformers.TrainingArguments("out", max_steps=1, report_to=["wandb", "mlflow"], run_name="first")
        rows = [dict(input_ids=[1, 2], labels=0)]
        transformers.Trainer(transformers.BertForSequenceClassification(config), settings, train_dataset=rows).train()
        wandb.finish()
        accelerator = accelerate.Accelerator(log_with=["wandb", "mlflow"])
        accelerator.init_trackers("second", init_kwargs=dict(wandb=dict(mode="online")))
        accelerator.log(dict(loss=1.0), step=0)
        accelerator.end_training()
        for logger in (loggers.WandbLogger("third", mode="online"), loggers.MLFlowLogger(run_name="third")):
            logger.log_metrics(dict(loss=1.0), 0)
            logger.finalize("success")
    """)
    server.rerun()
    assert not server.got(WANDB_WRITES) and not server.got(MLFLOW_WRITES)
    server.plain()
    for name in ("first", "second", "third"):
        assert server.got(f"upsertBucket.*{name}"), name
    assert len(server.got("runs/create")) == 3


COMET_WRITES = "^(POST|PUT) |/write/|consumerExperimentKey"


@pytest.fixture
def comet(project, server):
    project.environment |= {"COMET_URL_OVERRIDE": f"{server.url}/clientlib/", "COMET_API_KEY": "madeup"}
    project.environment |= {"COMET_ERROR_TRACKING_ENABLE": "false", "COMET_AUTO_LOG_ENV_DETAILS": "false"}
    project.environment |= {
        "COMET_INTERNAL_REPORTING": "false",
        "COMET_INTERNAL_SENTRY_DSN": "",
        "COMET_AUTO_LOG_CO2": "false",
    }
    artifact = {"artifactId": "1", "artifactName": "rows", "artifactType": "data", "workspaceName": "me", "tags": []}
    version = {"artifactVersionId": "1", "artifactVersion": "1.0.0", "alias": [], "tags": [], "metadata": None}
    file = {"assetId": "1", "fileName": "rows.txt", "fileSize": 10, "link": None, "metadata": None, "type": "file"}
    server.answers = {
        "isAlive/ver": {"version": "9.0.0"},
        "/run ": {"runId": "1", "project_id": "1", "focusUrl": f"{server.url}/"},
        "status-report": {"is_alive_beat_duration_millis": 60000, "gpu_monitor_interval_millis": 60000},
        "artifacts/version/files": {"files": [{**file, "artifactVersionId": "1", "remote": False, "dir": None}]},
        "artifacts/version": {**version, "artifact": artifact, "sizeInBytes": 10, "experimentKey": "1"},
        "experiment/metadata": lambda _: {} if server.got("add/run") else (400, {}, {"msg": "No such experiment"}),
        "get-asset": b"downloaded",
    }
    return server


@needs("comet_ml")
@pytest.mark.parametrize("start", ["Experiment()", "start(online=True)"])
def test_comet(project, comet, start):
    project.script(f"""
        import comet_ml.env_logging
        comet_ml.env_logging.CLOUD_METADATA_MAPPING.clear()  # or it asks the cloud providers where it runs
        experiment = comet_ml.{start}
        experiment.log_metric("loss", 1)
        experiment.log_model("model", "weights.txt")
        experiment.get_artifact("rows").download("data")
        print(open("data/rows.txt").read())
        comet_ml.API().delete_experiment("a" * 32)
        artifact = comet_ml.Artifact("weights", "model")
        artifact.add("weights.txt")
        experiment.log_artifact(artifact)
        experiment.end()
    """)
    assert comet.rerun() == "downloaded\n"
    assert not comet.got(COMET_WRITES)
    comet.plain()
    assert comet.got("add/run") and comet.got("experiment/delete") and comet.got("WEIGHTS")


CLEARML_WRITES = r"^\w+ \S*/\w+\.(?!get_|login|info|ping|txt|json)\w+ |^POST / "


@pytest.fixture
def clearml(project, server):
    project.environment |= {f"CLEARML_{name}_HOST": server.url for name in ("API", "WEB", "FILES")}
    project.environment |= {"CLEARML_API_ACCESS_KEY": "made", "CLEARML_API_SECRET_KEY": "up"}
    claims = {"exp": time.time() + 10**6, "api_version": "2.23", "identity": {"user": "me"}}
    parts = ({"alg": "HS256"}, claims, "unsigned")
    token = ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts)
    stored = {"key": "rows", "type": "custom", "uri": f"{server.url}/rows.txt", "mode": "output", "timestamp": 1}
    task = {"id": "old", "name": "old", "project": "1", "status": "created", "execution": {"artifacts": [stored]}}
    task |= {"output": {}, "script": {}, "models": {}}
    data = {"token": token, "id": "old", "updated": 1, "task": task, "tasks": [task]}
    data |= {"projects": [{"id": "1", "name": "lab"}], "project": {"id": "1", "name": "lab"}, "models": []}
    endpoint = {"name": "", "requested_version": "2.23", "actual_version": "2.23"}
    meta = {"id": "", "trx": "", "endpoint": endpoint, "result_code": 200, "result_subcode": 0, "result_msg": "OK"}
    server.answers = {"rows.txt ": b"downloaded", "": {"meta": meta, "data": data}}
    return server


@needs("clearml")
@pytest.mark.parametrize("options", ["", "continue_last_task='old'"])
def test_clearml(project, clearml, options):
    project.script(f"""
        from clearml import Task
        from clearml.utilities.check_updates import CheckPackageUpdates
        CheckPackageUpdates._package_version_checked = True  # or it asks its makers
        Task.set_offline(False)
        print("READ", open(Task.get_task("old").artifacts["rows"].get_local_copy()).read())
        task = Task.init("lab", "new", output_uri=True, auto_resource_monitoring=False, {options})
        task.connect({{"rate": 0.1}})
        print("KEPT", task.get_parameters())
        task.get_logger().report_scalar("loss", "train", 1, 0)
        task.upload_artifact("weights", "weights.txt", wait_on_upload=True)
        task.update_output_model("weights.txt", auto_delete_file=False)
        task.close()
    """)
    printed = clearml.rerun()
    assert "READ downloaded" in printed and "'General/rate': '0.1'" in printed
    assert not clearml.got(CLEARML_WRITES)
    clearml.plain()
    assert clearml.got(CLEARML_WRITES) and clearml.got("WEIGHTS")


@pytest.fixture
def neptune(project, server):
    token = json.dumps({"api_address": server.url, "api_url": server.url, "api_key": "madeup"})
    project.environment |= {"NEPTUNE_API_TOKEN": base64.b64encode(token.encode()).decode(), "NEPTUNE_PROJECT": "me/lab"}
    return server


@needs("neptune")
def test_neptune(project, neptune):
    project.script("""
        import neptune
        with neptune.init_run(mode="sync") as run:
            run["rate"] = 0.1
            run["weights"].upload("weights.txt")
            print("KEPT", run["rate"].fetch())
    """)
    assert "KEPT 0.1" in neptune.rerun()
    assert not neptune.requests
    neptune.plain()
    assert neptune.requests


@needs("neptune_scale")
def test_neptune_scale(project, neptune):
    project.script("""
        from neptune_scale import Run
        if __name__ == "__main__":
            with Run(experiment_name="new", mode="async") as run:
                run.log_metrics({"loss": 1}, step=0)
    """)
    neptune.rerun()
    assert not neptune.requests
    # Without samerun it would wait for ever for a server that understands it.
    with project.start("python", "train.py", start_new_session=True) as control:
        while not neptune.requests and control.poll() is None:
            time.sleep(0.1)
        os.killpg(control.pid, signal.SIGKILL)
    assert neptune.requests


SWANLAB_WRITES = r"^(POST|PUT|PATCH|DELETE) (?!\S*login)"


@pytest.fixture
def swanlab(project, server):
    project.environment |= {"SWANLAB_API_HOST": server.url, "SWANLAB_WEB_HOST": server.url}
    project.environment["SWANLAB_API_KEY"] = "a" * 21
    lab = {"cuid": "1", "name": "lab", "path": "/me/lab", "visibility": "PRIVATE", "group": {"username": "me"}}
    server.answers = {
        "login/api_key": {"sid": "1", "expiredAt": "2999-01-01T00:00:00.000Z", "userInfo": {"username": "me"}},
        "^GET /api/project/me/lab ": {**lab, "username": "me", "_count": {"experiments": 0}},
    }
    return server


@needs("swanlab")
@pytest.mark.parametrize("how", ["mode='cloud'", "settings=swanlab.Settings(mode='online')"])
def test_swanlab(project, swanlab, how):
    project.script(f"import swanlab\nswanlab.init(project='lab', {how})\nswanlab.log(dict(loss=1))\nswanlab.finish()")
    swanlab.rerun()
    assert not swanlab.requests
    swanlab.plain()
    assert swanlab.got(SWANLAB_WRITES)


@needs("swanlab")
def test_swanlab_sync(project, swanlab):
    project.script("import swanlab; swanlab.init(project='lab', mode='offline'); swanlab.finish()")
    command = ("sh", "-ec", "rm -rf swanlog; python train.py; swanlab sync swanlog/run-*")
    swanlab.rerun(*command)
    assert not swanlab.got(SWANLAB_WRITES)
    swanlab.plain(*command)
    assert swanlab.got(SWANLAB_WRITES)
