"""Tells names from patterns.

fsspec takes any name with "*", "?" or "[" for a pattern, so that "run[1]" means the folder "run1". Here the part of
a name that exists is never a pattern.
"""

import glob
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.utils import other_paths, stringify_path


def split_pattern(path: str, exists: Callable[[str], bool]) -> tuple[str, str]:
    """Returns the start of a path that stands for itself, and the rest, which is a pattern or empty."""
    parts = path.split("/")
    for count, part in enumerate(parts):
        if glob.has_magic(part) and not exists("/".join(parts[: count + 1])):
            pattern = "/".join(parts[count:])
            return path.removesuffix(pattern), pattern
    return path, ""


def has_only_stars(pattern: str) -> bool:
    """Whether it is a pattern in which each special part has a "*"."""
    return bool(pattern) and all("*" in part for part in pattern.split("/") if glob.has_magic(part))


def _pair_up(fs: Any, source: str, target: str, *, into: bool, recursive: bool, maxdepth: int | None) -> tuple[list[str], list[str]]:
    """Returns the sources and targets that fsspec would choose for a source with no special character."""
    sources = fs.expand_path([source], recursive=recursive, maxdepth=maxdepth, assume_literal=True)
    if not recursive or maxdepth is not None:
        sources = [one for one in sources if not fs.isdir(one)]
    return sources, other_paths(sources, target, exists=into and not source.endswith("/")) if sources else []


class LiteralNames(AbstractFileSystem):  # type: ignore[misc]
    """The methods of a file system that expand patterns."""

    def _pattern_in(self, path: Any) -> str:
        return split_pattern(self._strip_protocol(path), self.exists)[1]

    def glob(self, path: Any, maxdepth: int | None = None, **options: Any) -> Any:
        slash = "/" if stringify_path(path).endswith("/") else ""
        start, pattern = split_pattern(self._strip_protocol(path), self.exists)
        if pattern or not glob.has_magic(start):
            return super().glob(glob.escape(start) + pattern + slash, maxdepth, **options)
        found = {start: self.info(start)} if self.exists(start) else {}
        return found if options.get("detail") else list(found)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, assume_literal: bool = False, **options: Any
    ) -> list[str]:
        return self._expand(path, recursive, maxdepth, lambda pattern: bool(pattern) and not assume_literal, **options)

    def _expand_stars(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> list[str]:
        """Is expand_path, but each special part of a pattern must have a "*".

        Libraries remove and read names that may not exist, such as the chunks of "scan[1]". Those must never be taken for another's.
        """
        return self._expand(path, recursive, maxdepth, has_only_stars)

    def _expand(self, path: Any, recursive: bool, maxdepth: int | None, is_pattern: Callable[[str], bool], **options: Any) -> list[str]:
        found: set[str] = set()
        for one in [path] if isinstance(path, str | os.PathLike) else path:
            is_literal = not is_pattern(self._pattern_in(one))
            with suppress(FileNotFoundError):
                found.update(super().expand_path([one], recursive, maxdepth, assume_literal=is_literal, **options))
        if not found:
            raise FileNotFoundError(path)
        return sorted(found)

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any) -> Any:
        paths = self._expand_stars(path, recursive, options.pop("maxdepth", None))
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], **options)
        values: dict[str, Any] = {}
        for one in paths:
            try:
                values[one] = self.cat_file(one, **options)
            except Exception as error:
                # With recursive, the paths include the folders.
                if recursive and isinstance(error, FileNotFoundError) and self.isdir(one):
                    continue
                if on_error == "raise":
                    raise
                if on_error == "return":
                    values[one] = error
        return values

    # fsspec chooses other targets if the source looks like a pattern. Given two lists, it takes them as they are.

    def _looks_like_pattern(self, source: Any, target: Any) -> bool:
        return isinstance(source, str) and isinstance(target, str) and glob.has_magic(source) and not self._pattern_in(source)

    def copy(self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any) -> None:
        if self._looks_like_pattern(path1, path2):
            into = path2.endswith("/") or self.isdir(path2)
            path1, path2 = _pair_up(self, path1, path2, into=into, recursive=recursive, maxdepth=maxdepth)
        super().copy(path1, path2, recursive=recursive, maxdepth=maxdepth, **options)

    def get(self, rpath: Any, lpath: Any, recursive: bool = False, *, maxdepth: int | None = None, **options: Any) -> None:
        lpath = lpath if isinstance(lpath, list) else stringify_path(lpath)
        if not isinstance(rpath, list) or not isinstance(lpath, list):
            self._refuse_escapes(self.expand_path(rpath, recursive, maxdepth))
        if self._looks_like_pattern(rpath, lpath):
            into = lpath.endswith("/") or os.path.isdir(lpath)
            rpath, lpath = _pair_up(self, rpath, make_path_posix(lpath), into=into, recursive=recursive, maxdepth=maxdepth)
        super().get(rpath, lpath, recursive=recursive, maxdepth=maxdepth, **options)

    @staticmethod
    def _refuse_escapes(names: list[str]) -> None:
        for name in names:
            if ".." in name.split("/"):
                raise ValueError(f"{name!r:.200} would be written outside the target; nothing was copied")

    def put(self, lpath: Any, rpath: Any, recursive: bool = False, *, maxdepth: int | None = None, **options: Any) -> None:
        lpath = lpath if isinstance(lpath, list) else stringify_path(lpath)
        if isinstance(lpath, str) and isinstance(rpath, str) and glob.has_magic(lpath):
            start, pattern = split_pattern(make_path_posix(lpath), os.path.lexists)
            if pattern:
                lpath = glob.escape(start) + pattern
            else:
                into, target = rpath.endswith("/") or self.isdir(rpath), self._strip_protocol(rpath)
                lpath, rpath = _pair_up(LocalFileSystem(), start, target, into=into, recursive=recursive, maxdepth=maxdepth)
        super().put(lpath, rpath, recursive=recursive, maxdepth=maxdepth, **options)
