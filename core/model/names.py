"""Whether two names are one model, and whether a stored run is of a model. None of this makes a request."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import PurePath
from typing import Any

from lesion.core.model import hub
from lesion.core.model.spec import Identity, full_name, local_folder


def _stands_for(short: str, path: str) -> bool:
    return PurePath(path).is_absolute() and short == f"./{PurePath(path).name}"


def same_model(first: str, second: str) -> bool:
    """Return whether two names mean one model.

    They do if they are paths of one folder, or ids of one repository on the hub: the hub ignores case, and a model
    keeps its old id when it moves, as `gpt2` did to `openai-community/gpt2`. A move that Lesion does not list is
    recognised once both ids are downloaded, by their commit. An archive calls a folder `./NAME`, which stands for any
    folder of that name.
    """
    if _stands_for(first, second) or _stands_for(second, first):
        return True
    if first == second or (first := full_name(first)) == (second := full_name(second)):
        return True
    if not (hub.is_id(first) and hub.is_id(second)):
        return False
    if first.casefold() == second.casefold():
        return True
    commit = hub.downloaded_commit(first)
    return commit is not None and commit == hub.downloaded_commit(second)


def folder_unchanged(record: Mapping[str, Any]) -> bool:
    """Return whether a run's model is in a folder that is known to hold the same files as when the run was made."""
    model = record["model"]
    return hub.folders_have(model["name"], model["revision"], datetime.fromisoformat(record["created"]))


def made_with(record: Mapping[str, Any], identity: Identity) -> bool:
    """Return whether the run with this record is of this model, at this revision, in any precision."""
    model = record["model"]
    if model["revision"] == identity.revision:  # a commit or a digest of files, which holds under any name
        return True
    if not same_model(model["name"], identity.name):
        return False
    # An earlier release gave the same files another revision.
    return folder_unchanged(record) and hub.folders_have(identity.name, identity.revision)


def was_replaced(identity: Identity) -> bool:
    """Return whether a model was loaded from a folder whose files have been written since. It is quick."""
    return bool(local_folder(identity.name)) and not hub.folders_have(identity.name, identity.revision)
