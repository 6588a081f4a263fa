"""MLflow. What the script writes to a remote store goes to a temporary one, and reads see both."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any
from urllib.parse import urlsplit

from samerun.patching import Function, Wrap, replace

_FOLDER_VARIABLE = "SAMERUN_MLFLOW_FOLDER"
"""Child processes share the temporary store, since they may be handed a run's id."""
_LOOKUPS = ("get_", "batch_get_", "supports_")
_SEARCHES = ("search_", "list_")
_ARTIFACT_WRITES = ("log_", "_log_", "upload_", "delete_")


def _temporary_store(module: str) -> Any:
    import tempfile

    if _FOLDER_VARIABLE not in os.environ:
        os.environ[_FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="samerun-mlflow-")
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"  # the only kind of store that every installation has
    return importlib.import_module(module).FileStore(os.path.join(os.environ[_FOLDER_VARIABLE], module))


def _mlflow_error() -> Any:
    return sys.modules["mlflow.exceptions"].MlflowException


def _ask(store: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """None where the temporary store lacks the method, or the run or model that it is about."""
    if hasattr(store, name):
        with contextlib.suppress(_mlflow_error(), NotImplementedError):
            return getattr(store, name)(*args, **kwargs)
    return None


def _look_up(local: Function, remote: Function, /, *args: Any, **kwargs: Any) -> Any:
    return local(*args, **kwargs) or remote(*args, **kwargs)


def _search(local: Function, remote: Function, /, *args: Any, **kwargs: Any) -> Any:
    written = local(*args, **kwargs)
    try:
        found = remote(*args, **kwargs)
    except _mlflow_error() as error:
        if written is None or error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return written
    if written and isinstance(found, list):
        found.extend(written)
    return found


def _methods(instance: object) -> list[str]:
    return [name for name in dir(type(instance)) if isinstance(getattr(type(instance), name), FunctionType)]


def _divert(store: Any, local: Any) -> None:
    """Change the store itself, because MLflow tells stores apart by their class."""
    get_experiment = getattr(store, "get_experiment", None)

    def create(name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A new run or model may belong to an experiment that only the server has."""
        experiment = args[0] if args else kwargs.get("experiment_id")
        if get_experiment and experiment is not None and _ask(local, "get_experiment", experiment) is None:
            local._create_experiment_with_id(get_experiment(experiment).name, experiment, None, None)
        return getattr(local, name)(*args, **kwargs)

    for name in _methods(store):
        if name.startswith("_"):
            continue
        method: Callable[..., Any] = functools.partial(_ask, local, name)
        if name.startswith(_LOOKUPS):
            method = functools.partial(_look_up, method, getattr(store, name))
        elif name.startswith(_SEARCHES):
            method = functools.partial(_search, method, getattr(store, name))
        elif name in ("create_run", "create_logged_model"):
            method = functools.partial(create, name)
        elif name == "create_registered_model":  # callers rely on the error for a name that exists
            method = local.create_registered_model
        setattr(store, name, method)


def _diverting(local_module: str) -> Wrap:
    def wrap(original: Function) -> Function:
        def get_store(*args: Any, **kwargs: Any) -> Any:
            store = original(*args, **kwargs)
            database = getattr(store, "db_uri", "")
            in_files = type(store).__name__ == "FileStore" or urlsplit(database).scheme == "sqlite"
            if not in_files and "_diverted" not in vars(store):
                _divert(store, _temporary_store(local_module))
                store._diverted = True
            return store

        return get_store

    return wrap


def _read_only_if_remote(original: Function) -> Function:
    """Also a local store's experiment can keep its artifacts in a bucket."""

    def get_artifact_repository(*args: Any, **kwargs: Any) -> Any:
        repository = original(*args, **kwargs)
        # A `runs:` address is passed on to a second repository, which is made here as well.
        if type(repository).__name__ not in ("LocalArtifactRepository", "RunsArtifactRepository"):
            for name in _methods(repository):
                if name.startswith(_ARTIFACT_WRITES) and not name.endswith("_async"):
                    setattr(repository, name, lambda *_args, **_kwargs: None)
        return repository

    return get_artifact_repository


PATCHES = {
    "mlflow.tracking._tracking_service.registry": lambda module: replace(
        module.TrackingStoreRegistry, "get_store", _diverting("mlflow.store.tracking.file_store")
    ),
    "mlflow.tracking._model_registry.registry": lambda module: replace(
        module.ModelRegistryStoreRegistry, "get_store", _diverting("mlflow.store.model_registry.file_store")
    ),
    "mlflow.store.artifact.artifact_repository_registry": lambda module: replace(
        module.ArtifactRepositoryRegistry, "get_artifact_repository", _read_only_if_remote
    ),
}
