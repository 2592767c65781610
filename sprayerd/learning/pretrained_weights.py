"""The weights of the teacher and of the student's backbone, from the model hub or a directory. Both are Apache-2.0."""

import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from sprayerd.errors import SprayerError

TEACHER_REPOSITORY = "facebook/dinov2-small"
BACKBONE_REPOSITORY = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
FILE_NAME = "model.safetensors"
# Readable by every user and by the service, unlike the hub's cache in a home directory.
INSTALLED_DIRECTORY = Path(sys.prefix) / "share/sprayerd/weights"

Weights = dict[str, NDArray[np.float32]]


def load_weights(repository: str, directory: Path | None = None) -> Weights:
    """Use `directory`, or else the installed copy, the hub's cache or a download, in that order."""
    path = (directory or INSTALLED_DIRECTORY) / repository / FILE_NAME
    if not path.is_file():
        if directory:
            raise SprayerError(f"--weights: there is no file {path}")
        path = download_weights(repository)
    try:
        return {name: values.astype(np.float32, copy=False) for name, values in load_file(path).items()}
    except (SafetensorError, TypeError) as error:
        raise SprayerError(f"{path} is not a readable safetensors file: {error}") from error


def download_weights(repository: str, output_directory: Path | None = None) -> Path:
    """Without `output_directory`, use the hub's cache, and the network only if the file is not in it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if output_directory is None and isinstance(cached_path := try_to_load_from_cache(repository, FILE_NAME), str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(repository, FILE_NAME, local_dir=output_directory))
    except Exception as error:  # the hub client's exceptions have no common base
        raise SprayerError(
            f"cannot download {repository} ({type(error).__name__}). Connect to the internet once, "
            f"or pass --weights with a directory that contains {repository}/{FILE_NAME}"
        ) from error


def install_weights(directory: Path) -> None:
    for repository in (TEACHER_REPOSITORY, BACKBONE_REPOSITORY):
        if not (directory / repository / FILE_NAME).is_file():
            download_weights(repository, directory / repository).chmod(0o644)


if __name__ == "__main__":  # run by the installer
    try:
        install_weights(Path(sys.argv[1]) if sys.argv[1:] else INSTALLED_DIRECTORY)
    except (SprayerError, OSError) as error:
        sys.exit(f"error: {error}")
