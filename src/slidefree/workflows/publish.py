"""`slidefree publish`."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from slidefree.errors import InputError
from slidefree.hub.cards import CARD, REPOSITORY
from slidefree.hub.release import new_ids, stage_dataset, stage_model
from slidefree.outputs import folder_record, staged_file
from slidefree.progress import note
from slidefree.tables import read_table, write_table

IDS = "published-ids.csv"


def publish(
    folder: str | os.PathLike[str],
    *,
    repo: str,
    public: bool = False,
    dry_run: bool = False,
    include: Sequence[str | os.PathLike[str]] | None = None,
    keep_ids: bool = False,
) -> dict[str, int]:
    """Check a model or a dataset, and upload its own files to the Hub.

    Args:
        repo: ORG/NAME. It is private unless `public` is given.
        dry_run: Check and list, and touch no network.
        include: More files to send, such as a picture for the card.
        keep_ids: Send a dataset's slide names and patient ids. By default they are replaced, and the key stays in
            the folder as `published-ids.csv`.

    Returns:
        The size in bytes of each file that is sent.
    """
    source, is_dataset = Path(folder), (folder_record(Path(folder)) or {}).get("command", "").startswith("dataset")
    try:
        validate_repo_id(repo)
        _, _ = repo.split("/")
    except ValueError:
        raise InputError(f"--repo is {repo!r}. Write it as ORG/NAME, in letters, digits, -, _ and dots.") from None
    if not is_dataset and not (source / "config.json").is_file():
        raise InputError(f"{source}: holds neither a finished model nor a dataset. Check the path.")
    with tempfile.TemporaryDirectory() as scratch:
        (staged := Path(scratch, "release")).mkdir()
        if is_dataset:
            stage_dataset(source, staged, None if keep_ids else _ids(source, keep=not dry_run))
            note(f"This sends the tissue's pixels, with {'its own' if keep_ids else 'random'} slide and patient ids.")
        else:
            stage_model(source, staged)
        (staged / CARD).write_bytes((staged / CARD).read_bytes().replace(REPOSITORY.encode(), repo.encode()))
        for path in map(Path, include or ()):
            if not path.is_file() or (staged / path.name).exists():
                raise InputError(f"{path}: is no file, or is named as one that is sent anyway. Check --include.")
            shutil.copyfile(path, staged / path.name)
        files = {p.relative_to(staged).as_posix(): p.stat().st_size for p in sorted(staged.rglob("*")) if p.is_file()}
        note("\n".join(f"{size / 1e6:10.2f} MB  {name}" for name, size in files.items()))
        if not dry_run:
            _upload(staged, repo, "dataset" if is_dataset else "model", public)
    return files


def _ids(folder: Path, *, keep: bool) -> dict[tuple[str, str], str]:
    """Those of an earlier publication stay the same."""
    rows = read_table(folder / IDS, ("kind", "id", "published")) if (folder / IDS).exists() else []
    ids = new_ids(folder, {(row["kind"], row["id"]): row["published"] for row in rows})
    if keep and ids:
        with staged_file(folder / IDS) as staged:
            write_table(
                staged, [{"kind": kind, "id": own, "published": new} for (kind, own), new in sorted(ids.items())]
            )
    return ids


def _upload(staged: Path, repo: str, kind: str, public: bool) -> None:
    api = HfApi()
    try:
        api.create_repo(repo, repo_type=kind, private=not public, exist_ok=True)
        private = api.repo_info(repo, repo_type=kind).private
        if private or public:
            # Shards or heads of an earlier version would be read along with the new ones.
            stale = ["*/*.parquet"] if kind == "dataset" else ["*.safetensors", "model.safetensors.index.json"]
            api.upload_folder(repo_id=repo, repo_type=kind, folder_path=staged, delete_patterns=stale)
    except Exception as error:  # The Hub client's failures share no type.
        raise InputError(
            f"{repo}: the Hub refused or did not answer ({' '.join(str(error).split())}). "
            "Log in with `hf auth login`, as someone who may write there, and repeat the command."
        ) from error
    if not (private or public):
        raise InputError(f"{repo}: already exists and is public, so nothing was sent. Add --public, or change --repo.")
    note(f"{repo}: published, and {'private' if private else 'public'}.")
    if private and public:
        note("It was private before, and stays so, as its history would show. Change that in its settings on the Hub.")
