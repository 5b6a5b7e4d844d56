"""The location of a publication: a directory, an fsspec URL or a hub repository."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import fsspec

from tessera.errors import EngineError, InputError, TesseraError, summarize_error
from tessera.flows.options.base import expand_path

HUB_URL_PATTERN = re.compile(r"hf://(?!buckets/)(?:models/)?([\w.-]+/[\w.-]+)(?:@(.+?))?/?")
URL_SECRET_PATTERN = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]+")  # a user name and password, or a query
HTTP_TIMEOUT_SECONDS = 60  # without receiving a byte


class HubRepository(NamedTuple):
    """`name` is owner/name. `revision` is None for the default branch."""

    name: str
    revision: str | None


def redact_urls(text: str) -> str:
    """Remove the credentials and the query from each URL in `text`."""
    return URL_SECRET_PATTERN.sub("", text)


def get_http_status(error: BaseException) -> int | None:
    """Return the status of the response that caused `error`, if the hub's client or aiohttp raised it."""
    return getattr(getattr(error, "response", None), "status_code", getattr(error, "status", None))


@dataclass(frozen=True)
class Location:
    """A parsed location.

    Attributes:
        url: The URL for fsspec. For a directory, its absolute path.
        directory: Set if the location is on the local file system.
        repository: Set if it is a model repository on the hub.
    """

    url: str
    directory: Path | None = None
    repository: HubRepository | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the user's `text`, and raise InputError if it is empty or is an invalid hub URL."""
        if not text.strip():
            raise InputError("The location is empty. Give a directory, a URL, or hf://OWNER/NAME.")
        if match := HUB_URL_PATTERN.fullmatch(text):
            return cls(text, repository=HubRepository(match[1], match[2]))
        if text.startswith("hf://") and not text.startswith("hf://buckets/"):
            raise InputError(f"{text} is not a model repository. Give hf://OWNER/NAME or hf://OWNER/NAME@REVISION.")
        if "://" in text and not text.startswith("file://"):
            return cls(text.rstrip("/"))
        directory = expand_path(text.removeprefix("file://")).absolute()
        return cls(str(directory), directory=directory)

    def __str__(self) -> str:
        return self.url if self.directory else redact_urls(self.url)

    @property
    def is_http(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    def open_file_system(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return the file system and the path within it. A hub repository is pinned to its current commit.

        Raises:
            InputError: fsspec does not know the protocol, or its package is not installed.
        """
        if self.directory:  # fsspec would parse "::" in the path as a chain of URLs
            return fsspec.filesystem("file"), self.url
        url = self.url
        options: dict[str, Any] = {"skip_instance_cache": True}  # a cached instance has outdated listings
        if self.repository:
            from huggingface_hub import HfApi

            commit = HfApi().model_info(self.repository.name, revision=self.repository.revision).sha
            url = f"hf://{self.repository.name}@{commit}"
        elif self.is_http:
            from aiohttp import ClientTimeout

            # The default limits a whole download to five minutes.
            timeout = ClientTimeout(total=None, sock_connect=HTTP_TIMEOUT_SECONDS, sock_read=HTTP_TIMEOUT_SECONDS)
            options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
        try:
            file_system, path = fsspec.url_to_fs(url, **options)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {self}: {redact_urls(str(error)).rstrip('.')}.") from error
        return file_system, path

    @contextmanager
    def translate_errors(self, remedy: str) -> Iterator[None]:
        """Report the exceptions of storage clients, which share no base class, without credentials.

        Raises:
            InputError: The location does not exist, or access to it is denied.
            EngineError: A transfer failed. The message ends with `remedy`.
        """
        try:
            yield
        except TesseraError:
            raise
        except Exception as error:
            cause = redact_urls(summarize_error(error))
            if isinstance(error, PermissionError) or get_http_status(error) in (401, 403, 404):
                raise InputError(f"Cannot access {self} ({cause}). Check the name and your credentials.") from error
            raise EngineError(f"The transfer with {self} failed ({cause}). {remedy}") from error
