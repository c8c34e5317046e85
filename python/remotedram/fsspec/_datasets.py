"""Keeps Hugging Face datasets from loading its copy of a file that has changed since.

It asks for a file's ETag to see that the data is new, but by default it then looks its download up by the URL alone.
This has it use the ETag for our URLs too. It resolves a URL through fsspec before it downloads, which is when this takes effect.
"""

import functools
import sys
from typing import Any

from .._address import SCHEME


def use_etags_if_imported() -> None:
    utilities: Any = sys.modules.get("datasets.utils.file_utils")
    download = getattr(utilities, "get_from_cache", None)
    if download is None or hasattr(download, "uses_our_etags"):
        return

    @functools.wraps(download)
    def download_by_etag(url: Any, *arguments: Any, **options: Any) -> Any:
        if SCHEME in str(url) and "use_etag" in options:
            options["use_etag"] = True
        return download(url, *arguments, **options)

    vars(download_by_etag)["uses_our_etags"] = True
    utilities.get_from_cache = download_by_etag
