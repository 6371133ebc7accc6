"""The files of a model, from a folder or from the Hugging Face hub."""

import os
import re
from pathlib import PurePosixPath

import huggingface_hub
from huggingface_hub import errors

from specdec_jax.errors import SpecDecError, first_line, require
from specdec_jax.files.paths import Path, absolute, is_remote, matching, path_of
from specdec_jax.options.decoding import HubOptions

_LOG_IN = "to log in, run `hf auth login` or set HF_TOKEN"


class Repository:
    """Downloads each file when it is first needed, so a bad config fails before the weights."""

    def __init__(self, name: str, hub: HubOptions | None = None, subfolder: str = ""):
        """`name` is a folder, a hub id, or a hub id with a revision, as in `owner/model@v2`."""
        self.hub, self._subfolder = hub or HubOptions(), PurePosixPath(subfolder)
        self.name = f"{name}/{subfolder}" if subfolder else name
        self._folder = Path(name) / subfolder if path_of(name).is_dir() else None
        # This stays right if the working directory changes.
        self.absolute_folder = absolute(self._folder) if self._folder else None
        require(self._folder or not is_remote(Path(name)), f"{name} is not a folder")
        self.id, _, revision = (name, "", "") if self._folder else name.partition("@")
        self.revision = revision or None
        self._found: dict[str, Path | None] = {}

    @property
    def is_folder(self) -> bool:
        return self._folder is not None

    @property
    def commit(self) -> str | None:
        """The hub's commit that the files come from, once one of them has been found."""
        return self.revision if re.fullmatch("[0-9a-f]{40}", self.revision or "") else None

    def find(self, filename: str) -> Path | None:
        """Returns a file's local path, or None if the repository has no such file."""
        if self._folder:
            path = self._folder / filename
            return path if path.exists() else None
        filename = str(self._subfolder / filename)
        if filename not in self._found:
            found = None if self._known_absent(filename) else self._download(filename)
            self._found[filename] = found
            # The hub's cache names the folder by its commit. Asking for that commit keeps the files
            # of one model together, and needs no request for those that are cached.
            if found:
                self.revision = found.parents[filename.count("/")].name
        return self._found[filename]

    def file(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise self.lacks(filename)

    def lacks(self, what: str) -> SpecDecError:
        """Returns the error to raise for a file that is missing."""
        if self._folder:
            problem = f"{self.name} has no {what}"
            if latest := _latest_trainer_checkpoint(self._folder):
                problem += f"; it holds a Trainer's checkpoints, so name one, such as {latest}"
            return SpecDecError(problem)
        if self._is_offline:
            cause = "--local-files-only" if self.hub.local_files_only else "HF_HUB_OFFLINE"
            return SpecDecError(f"the cache has no {what} of {self.name}, and {cause} is set")
        return SpecDecError(f"{self.name} is not a folder, and on the hub it has no {what}")

    @property
    def _is_offline(self) -> bool:
        return self.hub.local_files_only or huggingface_hub.is_offline_mode()

    def _in_cache(self, filename: str) -> object:
        """Returns the cached file's path, a mark that the hub lacks it, or None if unknown."""
        folder = os.fspath(self.hub.cache_dir) if self.hub.cache_dir else None
        return huggingface_hub.try_to_load_from_cache(self.id, filename, folder, self.revision)

    def _known_absent(self, filename: str) -> bool:
        """Returns whether the cache knows that this commit lacks the file. A branch may gain it."""
        if self.commit is None:
            return False
        known = self._in_cache(filename)
        return known is not None and not isinstance(known, str)

    def _download(self, filename: str) -> Path | None:
        try:
            settings = {"revision": self.revision, **vars(self.hub)}
            return Path(huggingface_hub.hf_hub_download(self.id, filename, **settings))
        except errors.LocalEntryNotFoundError as error:
            # Unreachable is not absent: going on without a generation config changes the output.
            # A mirror's plain 404 arrives as this error too.
            cause = error.__cause__
            if _status(cause) == 404 or self._in_cache(filename) is not None or self._is_offline:
                return None
            raise self._failure(filename, cause or error) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise self._failure(filename, error) from error

    def _failure(self, filename: str, error: BaseException) -> SpecDecError:
        if isinstance(error, errors.GatedRepoError):
            reason = f"it is gated: ask for access on its page; {_LOG_IN}"
        elif isinstance(error, errors.RevisionNotFoundError):
            reason = f"it has no revision {self.revision!r}"
        elif isinstance(error, errors.RepositoryNotFoundError) or _status(error) in (401, 403):
            reason = f"the name is misspelt, or the model is private; {_LOG_IN}"
        elif isinstance(error, errors.HfHubHTTPError | errors.HFValidationError):
            reason = first_line(error)
        else:
            reason = f"{first_line(error)}; to use the cached files alone, set HF_HUB_OFFLINE=1"
        said = getattr(error, "server_message", None)
        return SpecDecError(
            f"{self.name} is not a folder, and the hub did not give its {filename}: {reason}"
            + (f" (the hub says: {' '.join(said.split())})" if said else "")
        )


def _latest_trainer_checkpoint(folder: Path) -> Path | None:
    by_step = {
        int(found[1]): path
        for path in matching(folder, "checkpoint-*")
        if (found := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    return by_step[max(by_step)] if by_step else None


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
