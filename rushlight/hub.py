"""From a model's name to its files: a path stays as it is, and a hub id is fetched once into Hugging Face's cache."""

import glob
import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from rushlight.core.formats.huggingface import TOKENIZER_FILES, WEIGHT_FILES
from rushlight.core.models.families import family_of_config
from rushlight.core.tensors.fields import Fields
from rushlight.errors import RushlightError, log

HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>[\w.-]+))?", re.ASCII)
PART = re.compile(r"-\d{5}-of-(\d{5})")
WEIGHT_SUFFIXES = (".gguf", ".bin", ".safetensors")
DEFAULT_TAG = "Q4_K_M"
SETTINGS = re.compile(
    r"(generation_|sentence_bert_|\w+_Pooling/)?config\.json|modules\.json|config_sentence_transformers\.json"
    r"|tokenization_chatglm\.py"  # searched as text, to tell ChatGLM3 from ChatGLM2
)


def resolve_model(name: str | os.PathLike[str]) -> Path:
    """`name` is a path, `owner/name`, or `owner/name:Q4_K_M` for one GGUF file of a repository."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
    if name and os.path.exists(path):  # noqa: PTH110 (and this one for a name that is too long)
        return path
    found = HUB_ID.fullmatch(name) if isinstance(name, str) else None
    if not found or found["repository"].lower().endswith(WEIGHT_SUFFIXES):
        raise RushlightError(f"there is no file or folder {os.fspath(name)!r}, nor is it a hub id like owner/name")
    repository, tag = found["repository"], found["tag"]
    return _cached(repository, tag) or _download(repository, tag)


def needed_files(listing: Collection[str], repository: str, tag: str | None) -> list[str]:
    """Which of a repository's files to fetch. For a GGUF model, these are its parts in order."""
    if tag is None:
        for weights in WEIGHT_FILES:
            stem, suffix = weights.split(".")
            sharded = re.compile(rf"{stem}(\.{suffix})?-\d+-of-\d+\.{suffix}|{stem}\.{suffix}\.index\.json")
            if chosen := [weights] if weights in listing else [name for name in listing if sharded.fullmatch(name)]:
                return sorted(name for name in listing if name in TOKENIZER_FILES or SETTINGS.fullmatch(name)) + chosen

    models: dict[str, list[str]] = {}
    for name in sorted(listing):
        if name.lower().endswith(".gguf") and not re.search("mmproj|imatrix", name.lower()):
            models.setdefault(PART.sub("", name), []).append(name)
    if not models:
        raise RushlightError(f"{repository} has no {'GGUF files' if tag else 'safetensors, PyTorch or GGUF weights'}")
    wanted = re.compile(rf"(^|[-._/]){re.escape(tag or DEFAULT_TAG)}(\.gguf)?$", re.IGNORECASE)
    matching = [name for name in models if wanted.search(name) or (tag is None and len(models) == 1)]
    if not matching:
        tags = ", ".join(sorted({re.split(r"[-./]", name)[-2] for name in models}))
        raise RushlightError(f"{repository} has no {tag or DEFAULT_TAG} file; choose {repository}:TYPE from {tags}")
    parts = models[min(matching, key=len)]
    return [name for name in parts if not PART.search(name)] or parts  # some hold a model both whole and split


def _target(snapshot: Path, files: list[str]) -> Path:
    return snapshot / files[0] if files[0].lower().endswith(".gguf") else snapshot


def _cached(repository: str, tag: str | None, *, unlisted: bool = False) -> Path | None:
    """Looks in the cache directly, since importing the client takes longer than loading a small model.

    The client stores a file only once it is whole, and keeps the repository's listing, which shows whether all are
    there. What older clients left has no listing, and is trusted only if `unlisted`.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    try:
        commit = (folder / "refs" / "main").read_text().strip()
        snapshot, tree = folder / "snapshots" / commit, folder / "trees" / f"{commit}.json"
        if unlisted and not tree.exists():
            listing = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        else:
            listing = json.loads(tree.read_bytes())["files"]
        files = needed_files(listing, repository, tag)
    except (OSError, ValueError, LookupError, TypeError, RushlightError):
        return None
    return _target(snapshot, files) if all((snapshot / name).is_file() for name in files) else None


def _download(repository: str, tag: str | None) -> Path:
    from huggingface_hub import errors

    try:
        return _fetch(repository, tag)
    except errors.GatedRepoError:
        raise RushlightError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise RushlightError(f"{repository} is neither a local path nor a hub model that you have access to") from None
    except RushlightError:
        raise
    except Exception as error:  # the client passes on the errors of its HTTP library, its Xet transfers and the disk
        if path := _cached(repository, tag, unlisted=True):
            return path
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise RushlightError(f"{repository} is not a local path, and cannot be downloaded: {reason}") from None


def _fetch(repository: str, tag: str | None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def snapshot(names: list[str]) -> Path:
        """Also stores the listing that `_cached` reads. Its bars would show even in a pipe."""
        with disable_progress_bars():
            return Path(hub.snapshot_download(repository, allow_patterns=[glob.escape(name) for name in names]))

    files = needed_files(hub.list_repo_files(repository), repository, tag)
    log.info("downloading %s from %s", ", ".join(files), repository)
    weights = [name for name in files if name.lower().endswith(WEIGHT_SUFFIXES)]
    if "config.json" in files:  # a model that cannot run is refused before its weights are fetched
        family_of_config(Fields.from_file(snapshot([name for name in files if name not in weights]) / "config.json"))
    for name in weights:
        hub.hf_hub_download(repository, name)
    return _target(snapshot(files), files)
