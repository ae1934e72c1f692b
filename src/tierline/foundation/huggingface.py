"""Lists the files of a Hugging Face repository. Downloads name one commit, so two versions are never mixed."""

from typing import NamedTuple

import huggingface_hub as hub

TIMEOUT_SECONDS = 30


class HuggingFaceListing(NamedTuple):
    commit: str | None
    sizes: dict[str, int]


def list_repository(repo: str) -> HuggingFaceListing:
    """The commit is the one that a file is served from. A mirror may describe a repository by one that it lacks."""
    # Listing has no time limit, and would wait for a silent host for ever.
    hub.model_info(repo, timeout=TIMEOUT_SECONDS)
    sizes = {f.path: f.size for f in hub.list_repo_tree(repo, recursive=True) if isinstance(f, hub.RepoFile)}
    if not sizes:
        return HuggingFaceListing(None, sizes)
    metadata = hub.get_hf_file_metadata(hub.hf_hub_url(repo, min(sizes)), timeout=TIMEOUT_SECONDS)
    return HuggingFaceListing(metadata.commit_hash, sizes)
