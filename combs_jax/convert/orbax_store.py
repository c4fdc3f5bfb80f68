"""One Orbax checkpoint of a flat dict of arrays.

Orbax writes it. TensorStore, on which Orbax stands, reads it one array at a time, from any thread of any process,
which Orbax's own restore, a collective call for a whole tree, cannot do.
"""

import errno
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from combs_jax.errors import CombsError
from combs_jax.weights import nbytes

ROOT_FILE = "manifest.ocdbt"
CHUNK_BYTES = 2**25  # bounds what a read holds beside its result


def _cause(error: Exception) -> str:
    return str(error).partition(" [")[0]  # TensorStore appends its whole spec, and places in its source


def _save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=True, use_zarr3=True, use_compression=False, multiprocessing_options=alone
    )
    chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES))
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(arrays, save_args=chunks))


def write(path: Path, arrays: dict[str, np.ndarray]) -> None:
    if jax.process_index() != 0:  # Orbax writes host arrays on no other
        raise CombsError("among several processes, call save on process 0 alone")
    # Orbax prints a traceback for each write that a failure overtakes. Some mounts report no size at all.
    if (disk := shutil.disk_usage(path.parent)).total and disk.free < nbytes(arrays):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    logging.root.addHandler(quiet := logging.NullHandler())  # without a handler, Orbax configures the user's logging
    try:
        _save(path, arrays)
    except ValueError as error:  # TensorStore's type for every failure of the file system
        full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
        raise OSError(errno.ENOSPC if full else errno.EIO, _cause(error)) from error
    finally:
        logging.root.removeHandler(quiet)
    for marker in path.glob("commit_success.txt"):  # it only has to exist, and would publish a local path
        marker.write_text("Committed.\n")


def open_reader(path: Path) -> Callable[[str, tuple[int, ...], np.dtype], np.ndarray]:
    """A function that reads an array by its name, and checks its shape and dtype."""
    import tensorstore

    context, base = tensorstore.Context(), {"driver": "file", "path": f"{path.resolve()}/"}

    def read(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        store = {"driver": "ocdbt", "base": base, "path": f"{name}/"}
        spec = {"driver": "zarr3", "kvstore": store, "fill_missing_data_reads": False}  # a lost chunk is not zeros
        try:
            array = tensorstore.open(spec, read=True, shape=shape, dtype=dtype, context=context).result()
            return array.read().result()
        except ValueError as error:
            raise CombsError(
                f"{path} is cut short or damaged at {name} ({_cause(error)}); copy or fetch it again"
            ) from error

    return read
