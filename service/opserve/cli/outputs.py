"""Writing results. They go into a hidden draft, which takes the output's name only once it is whole."""

import contextlib
import functools
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import BFLOAT16
from opserve_core.arrays.specs import TensorSpec
from opserve_core.operators.problem import is_parameter

from . import coordinates, images, ome_zarr, tiff, zarr_arrays
from .description import Description, Image
from .extras import library
from .files import ARCHIVE, ARRAY, ZARR, array_path, blaming, format_of, path_and_member, real_path, suffix_of
from .interrupts import tidied_by, uninterrupted
from .overwriting import SIGNATURE, ZARR_METADATA, lost_from_file, lost_from_zarr
from .stored_arrays import NewRawArray, Transposed, ZarrArray, start_npy
from .usage import Mistake, note
from .zarr_groups import groups_around, is_group, is_zarr, refresh_listings


def _remove(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path)
    elif os.path.exists(path):
        path.unlink()


def _flush(path: Path) -> None:
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())


class Output:
    def __init__(self, text: str, inputs: Mapping[str, str], overwrite: bool) -> None:
        """`inputs` has the text of each field that names a file."""
        if (suffix := format_of(text)) is None or suffix in images.ONLY_READ:
            rule = "end the name with .npz, .zarr or .zarr/NAME for all results, or with .npy, .png or .tif for one"
            raise Mistake(f"--output {text}: {rule}")
        self.text, self.suffix = text, suffix
        self.holds_several = self.suffix in (ARCHIVE, ZARR)
        self.is_named_ome = Path(text.lower()).stem.endswith(".ome")
        self._inputs, self._overwrite = inputs, overwrite
        self._coordinates: dict[Path, Any] = {}  # by their group
        self._path = real_path(text)
        with self.blamed():  # NAME in GROUP.zarr/NAME, or a link to that
            self._is_member = self.suffix != suffix_of(text) or (
                self.suffix == ZARR != suffix_of(self._path.name) and bool(groups_around(self._path))
            )
            self._root = self._new_part()
        self._draft = self._root.with_name(f".opserve-{secrets.token_hex(8)}")

    def _new_part(self) -> Path:
        """The output, or the outermost of the groups that have to be made for it."""
        path = self._path
        while self._is_member and not path.parent.exists():
            path = path.parent
        return path

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        return blaming(f"--output {self.text}")

    def _may_be_an_image(self) -> bool:
        """An OME-Zarr image is a group. From a file or one array, programs expect a plain OUT.zarr to be arrays."""
        return self.is_named_ome or self._is_member or any(is_group(real_path(text)) for text in self._inputs.values())

    def fit(self, specs: Mapping[str, TensorSpec], description: Description) -> Description:
        """What it keeps of the results' description."""
        spec = next(iter(specs.values()))
        if self.is_named_ome:
            description = description._replace(convention="ome")
        if self.suffix in images.FORMATS:
            return images.fit(self.suffix, spec, description)
        description = description.as_plain_array()
        if self.suffix != ZARR:
            return description.keeping()
        if self._may_be_an_image() and description.convention in ("ome", "imagej") and ome_zarr.order_of(description):
            return ome_zarr.fit(description)._replace(convention="ome")
        description = description._replace(convention=None).without("channel_attributes")
        if len(specs) == 1 and not self._is_member:
            return description.keeping("attributes", "nodata")
        description = coordinates.spelled_out(description, spec.shape).keeping("attributes", "nodata", "coordinates")
        return coordinates.apart_from_others(description, self._path) if len(specs) == 1 else description

    def say_what_is_dropped(self, description: Description) -> None:
        dropped = list(description.dropped)
        if zarr_arrays.GROUP_ATTRIBUTES in dropped and self._is_in_an_inputs_group():
            dropped.remove(zarr_arrays.GROUP_ATTRIBUTES)
        if dropped:
            note(f"{self.text} does not keep the input's {'; '.join(dropped)}.")

    def address_of(self, result: str, result_count: int) -> str:
        """As a later command would name it."""
        if self.suffix != ARCHIVE and result_count == 1:
            return self.text
        return f"{self.text}:{result}" if self.suffix == suffix_of(self.text) else f"{self.text.rstrip('/')}/{result}"

    def _check_place(self) -> None:
        if self.suffix != ZARR:
            if self._path.exists() and not self._path.is_file():
                raise OSError("it is not an ordinary file")
            return
        if self._path.exists() and not is_zarr(self._path) and any(self._path.iterdir()):
            raise OSError("it is a folder of other files")
        if self._path.name in ZARR_METADATA:
            raise OSError("Zarr keeps that name for itself")
        starts_a_group = suffix_of(self._root.name) == ZARR
        if self._is_member and not starts_a_group and not groups_around(self._root):
            raise OSError(f"{self._root.parent} is not a Zarr group")

    def _input_folders(self) -> list[Path]:
        """Of the inputs that are Zarr arrays."""
        folders = []
        for field, text in self._inputs.items():
            if is_zarr(real_path(path_and_member(text)[0])):
                with contextlib.suppress(Exception):  # reading the input will say what is wrong with it
                    folders.append(array_path(text, field))
        return folders

    def _holds_an_input(self) -> bool:
        return any(folder.is_relative_to(self._path) for folder in self._input_folders())

    def _is_in_an_inputs_group(self) -> bool:
        return self._is_member and any(folder.parent in self._path.parents for folder in self._input_folders())

    def _members_read(self) -> dict[str, str | None]:
        """The NAME of each field whose FILE is the output."""
        files = {field: path_and_member(text) for field, text in self._inputs.items()}
        return {
            field: member
            for field, (name, member) in files.items()
            if real_path(name).exists() and real_path(name).samefile(self._path)
        }

    def _check_nothing_is_lost(self) -> None:
        if self._overwrite or not self._path.exists():
            return
        lost, instead = [], "another name"
        if self.suffix == ZARR and is_zarr(self._path):
            is_needed = self._holds_an_input() or ome_zarr.described(self._path, {}) is not None  # an image's level
            paths = lost_from_zarr(self._path, is_member=self._is_member, may_lose_signed=not is_needed)
            lost = [str(path.relative_to(self._path.parent)) for path in paths]
            if is_group(self._path):
                instead = f"-o {self.text.rstrip('/')}/NAME"
        elif members := self._members_read():
            lost = lost_from_file(self._path, members)
        if lost:
            names = ", ".join(lost[:10]) + (f" and {len(lost) - 10} more" if len(lost) > 10 else "")
            raise OSError(f"replacing it would lose {names}; give {instead}, or --overwrite")

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """A bad path fails here, before the work."""
        with tidied_by(lambda: _remove(self._draft)):
            with self.blamed():
                self._check_place()
                self._check_nothing_is_lost()
                if self.suffix == ZARR:
                    self._draft.mkdir()
                else:
                    self._draft.touch(exist_ok=False)
                if self._path.exists():
                    shutil.copymode(self._path, self._draft)
            yield

    def open_arrays(self, specs: Mapping[str, TensorSpec], input: Image) -> dict[str, Any]:
        """Arrays in the draft, to be filled. There are none for a format that is written all at once.

        `input` has the input's array, whose chunks are taken, and the description that `fit` gave.
        """
        (name, spec), *_ = specs.items()
        with self.blamed(), uninterrupted():
            if self.suffix == ZARR:
                return self._open_zarr(specs, input)
            if self.suffix == ARRAY:
                return {name: NewRawArray(self._draft, spec, start_npy)}
            if images.FORMATS.get(self.suffix) is tiff and spec.dtype != bool:
                return {
                    name: NewRawArray(self._draft, spec, functools.partial(tiff.start, description=input.description))
                }
            return {}

    def _open_zarr(self, specs: Mapping[str, TensorSpec], input: Image) -> dict[str, Any]:
        zarr = library("zarr", extra="zarr")
        groups = groups_around(self._root)
        zarr_format = next(iter(groups.values())).metadata.zarr_format if groups else 3
        place, description = self._path.relative_to(self._root), input.description
        members = {name: name if len(specs) > 1 else "0" if description.convention == "ome" else "" for name in specs}
        order = ome_zarr.order_of(description) if description.convention == "ome" else None
        if order:
            description, (main, spec) = description.transposed(order), next(iter(specs.items()))
            attributes = ome_zarr.group_attributes([description], spec.dtype, zarr_format, [members[main]])
            zarr.create_group(self._draft, path="/".join(place.parts), zarr_format=zarr_format, attributes=attributes)
            description = description._replace(attributes={}, nodata=None)
        elif description.coordinates:
            self._coordinates = {self._path if len(specs) > 1 else self._path.parent: description.coordinates}
        arrays: dict[str, Any] = {}
        for name, spec in specs.items():
            if spec.dtype == BFLOAT16:
                raise ValueError("Zarr has no bfloat16; write a .npy or a .npz")
            # Results of one shape get the same chunks, so that a piece is whole chunks of each.
            model = next(iter(arrays.values()), input.array)
            has_chunks = isinstance(model, ZarrArray | Transposed) and len(model.shape) == len(spec.shape)
            has_input_axes = len(spec.shape) == len(input.array.shape) and not is_parameter(name)
            axes = order if order and has_input_axes else range(len(spec.shape))
            said = description.keeping("coordinates") if arrays else description
            array = zarr.create_array(
                self._draft,
                name="/".join((place / members[name]).parts),
                zarr_format=zarr_format,
                shape=[spec.shape[at] for at in axes],
                dtype=spec.dtype,
                chunks=tuple(min(model.chunks[at], max(spec.shape[at], 1)) for at in axes) if has_chunks else "auto",
                **(zarr_arrays.array_options(said, spec.dtype, zarr_format) if has_input_axes else {}),
            )
            if self._is_member or order or self._coordinates:
                array.attrs.update(SIGNATURE)
            stored = ZarrArray(array, self.blamed)
            arrays[name] = stored if list(axes) == sorted(axes) else Transposed(stored, np.argsort(axes).tolist())
        return arrays

    def finish(self, results: Mapping[str, Any], description: Description) -> None:
        """`results` lacks those that `open_arrays` gave, which are in the draft already."""
        with self.blamed():
            if results:
                with self._draft.open("wb") as file:
                    if self.suffix == ARCHIVE:
                        np.savez(file, allow_pickle=False, **results)
                    else:
                        images.FORMATS[self.suffix].write(file, Image(next(iter(results.values())), description))
            _flush(self._draft)
            self._check_nothing_is_lost()  # again, as the work may have taken hours
            with uninterrupted():
                self._take_name()
                for group, labels in self._coordinates.items():
                    coordinates.write(labels, group)
                if self.suffix == ZARR:
                    refresh_listings(self._path)

    def _take_name(self) -> None:
        new_part = self._new_part()  # another run may have made the groups by now
        draft = self._draft / new_part.relative_to(self._root)
        if not self._path.is_dir():
            draft.replace(new_part)
            return
        # A folder cannot replace another in one step. The old one is removed only once the new one is in its place.
        old = self._path.with_name(f"{self._path.name}.old-{secrets.token_hex(4)}")
        try:
            self._path.rename(old)
            draft.rename(self._path)
        finally:
            if self._path.exists():
                _remove(old)
            else:
                old.rename(self._path)
