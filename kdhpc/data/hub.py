"""Hub data sets, as files in the hub's cache."""

from pathlib import Path

import huggingface_hub

from kdhpc.data.sources import DATA_FILE
from kdhpc.errors import KdhpcError, did_you_mean
from kdhpc.files import key_of, read_json, write_json
from kdhpc.spec.data import Source


def download(source: Source) -> Source:
    """`source` with its commit and its files. A name is resolved once, so that a run's data never moves under it."""
    name = key_of(source.path, source.subset, source.split, source.revision)
    note = Path(huggingface_hub.constants.HF_HUB_CACHE) / "kdhpc-data-sets" / f"{name}.json"
    if not note.is_file() or not all(Path(file).is_file() for file in read_json(note)["files"]):
        try:
            write_json(note, _fetch(source))
        except (OSError, ValueError, huggingface_hub.errors.HTTPError) as error:
            raise KdhpcError(
                f"'{source.path}' is no local path, and cannot be fetched as a hub data set: {error}"
            ) from None
    return source.model_copy(update=read_json(note))


def _fetch(source: Source) -> dict[str, object]:
    import datasets

    commit = huggingface_hub.dataset_info(source.path, revision=source.revision).sha
    splits = datasets.load_dataset_builder(source.path, source.subset, revision=commit).config.data_files
    split = source.split or "train"
    if split not in splits:
        raise KdhpcError(f"{source.path} has no split '{split}'. {did_you_mean(split, map(str, splits))}")
    names = [url.partition(f"@{commit}/")[2] for url in splits[split]]
    if unread := [name for name in names if not DATA_FILE.search(name)]:
        raise KdhpcError(f"{source.path} holds '{unread[0]}', and kdhpc reads JSON, Parquet and Arrow files.")
    files = [huggingface_hub.hf_hub_download(source.path, name, repo_type="dataset", revision=commit) for name in names]
    return {"revision": commit, "files": files}
