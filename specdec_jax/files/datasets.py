"""TensorFlow Datasets, read without TensorFlow: `tfds:NAME[/CONFIG]:SPLIT`."""

import importlib
import re
from collections.abc import Iterator
from typing import Any

from specdec_jax.errors import explained, require
from specdec_jax.files.paths import Path

_SCHEME = "tfds:"
# TFDS knows these by name only once their modules are imported.
_MODULES = {
    "cnn_dailymail": "summarization.cnn_dailymail",
    **{f"wmt{year}_translate": f"translate.wmt{year}" for year in range(13, 20)},
}
_READ_AT_ONCE = 1024


def is_dataset(path: Path) -> bool:
    return str(path).startswith(_SCHEME)


def builder_of(path: Path) -> tuple[Any, str]:
    """Returns the dataset's builder, and the split that `path` names."""
    # A version and a slice have colons too, as in name:1.0.0:test[:100].
    before, bracket, after = str(path).removeprefix(_SCHEME).partition("[")
    name, _, split = before.rpartition(":")
    is_version = re.fullmatch(r"[\d*]+(\.[\d*]+)+", split)
    require(
        name and split and not is_version,
        f"{path} names no split; put one last, as in tfds:wmt14_translate/de-en:test or "
        "tfds:cnn_dailymail:3.4.0:test",
    )
    with explained(f"cannot open {path}"):
        import tensorflow_datasets as tfds  # It is slow to import.

        # Otherwise TFDS would ask Cloud Storage for a public copy.
        tfds.core.utils.gcs_utils._is_gcs_disabled = True
        try:
            builder = tfds.builder(name)
        except tfds.core.DatasetNotFoundError:
            module = _MODULES.get(name.replace(":", "/").split("/")[0])
            if module is None:
                raise
            importlib.import_module(f"tensorflow_datasets.{module}")
            builder = tfds.builder(name)
    return builder, split + bracket + after


def records(path: Path) -> Iterator[dict[str, Any]]:
    builder, split = builder_of(path)
    require(
        builder.is_prepared(),
        f"{path} is not prepared in {builder.data_dir_root}; set TFDS_DATA_DIR, or run: "
        f"`tfds build {builder.info.full_name.rpartition('/')[0]} --file_format=array_record`",
    )
    with explained(f"cannot read {path}"):
        source = builder.as_data_source(split)
        for first in range(0, len(source), _READ_AT_ONCE):
            yield from source.__getitems__(range(first, min(first + _READ_AT_ONCE, len(source))))
