"""Pretrained text models, by Hugging Face name or directory. Their libraries are optional."""

import functools
import importlib
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import read_json
from jaxrec.data.items.projection import normalize_rows

_PROBE_TEXT = "The quick brown fox jumps over the lazy dog: a red cotton shirt, size 42."
_PROBE_TOLERANCE = 1e-2


def embed_texts(name: str, texts: list[str]) -> Float[np.ndarray, "N D"]:
    """Returns the unit vector that the model `name` gives each text."""
    return normalize_rows(np.asarray(_load_model(name).encode(texts), np.float32))


def compute_probe_vector(name: str) -> Float[np.ndarray, " D"]:
    """Returns the vector of a fixed text, which identifies the weights that `name` refers to."""
    return embed_texts(name, [_PROBE_TEXT])[0]


def require_same_model(name: str, expected_probe: Float[np.ndarray, " D"]) -> None:
    """Raises `JaxrecError` unless the model `name` still gives `expected_probe`."""
    probe = compute_probe_vector(name)
    if probe.shape != expected_probe.shape or np.linalg.norm(probe - expected_probe) > _PROBE_TOLERANCE:
        raise JaxrecError(
            f"data.text_encoder={name} has other weights than when the run was trained, so new items can't be encoded "
            "like the old ones. Restore that model, or train again."
        )


@functools.cache
def _load_model(name: str) -> Any:
    model2vec = _import_library("model2vec", name, 'pip install ".[text]"')
    location = str(Path(name).expanduser())
    try:
        if Path(location).is_dir():
            config_path = Path(location) / "config.json"
        else:
            location = name
            config_path = Path(importlib.import_module("huggingface_hub").hf_hub_download(name, "config.json"))
        if read_json(config_path).get("model_type", "model2vec") == "model2vec":
            return model2vec.StaticModel.from_pretrained(location, force_download=False)
        library = _import_library("sentence_transformers", name, "pip install sentence-transformers")
        return library.SentenceTransformer(location, device="cpu")
    except (OSError, ValueError) as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise JaxrecError(
            f"data.text_encoder={name} can't be loaded as a directory or a Hugging Face model: {cause}."
        ) from None


def _import_library(module_name: str, model_name: str, command: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise JaxrecError(
            f"data.text_encoder={model_name} needs {module_name} ({error}). Install it with: {command}"
        ) from None
