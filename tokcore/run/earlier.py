"""Which work of earlier releases still stands.

The first misread some files, did not record where links led, and took the ETag for the version of an object on GCS.
The second too dropped the quotes around some TSV cells, and both took a sentence without spaces for one word.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile

from msgspec.structs import replace

from tokcore import storage
from tokcore.core.options import pick
from tokcore.core.units import EDITION, InputFile, Unit
from tokcore.dataset.manifest import Manifest
from tokcore.run.receipts import Receipt, receipts_of
from tokcore.run.recipe import Recipe, steps_in
from tokcore.shards.folder import Folder
from tokcore.sources.detection import correction_of, may_be_corrected
from tokcore.sources.options import ReadOptions
from tokcore.sources.streams import as_it_is_now


def is_earlier(receipt: Receipt) -> bool:
    return receipt.unit is not None and receipt.unit.edition < EDITION


def _is_of_first_release(receipt: Receipt) -> bool:
    return receipt.unit is not None and not receipt.unit.edition


def misread_in(folder: Folder, published: Manifest, inputs: Iterable[InputFile] = ()) -> list[str]:
    """Why the published records are not those that its input gives now, if they are not."""
    receipts = receipts_of(folder, published)
    # A run that does any work brings all receipts up to date, so the first one that is new ends the search.
    units = (receipt.unit for receipt in takewhile(_is_of_first_release, receipts))
    files = (file for unit in units if unit and not unit.start for file in unit.files)
    # Only a listing shows an encoding. An equal ETag proves that the object had it then too.
    encoded = {(file.path, file.etag): file for file in inputs if file.encoding}
    files = (encoded.get((file.path, file.version), file) for file in files)
    fault = next(_corrections(files, published.recorded(ReadOptions)), None)
    return [f"{fault}, by an earlier version of tokcore"] if fault else []


def _corrections(files: Iterable[InputFile], options: ReadOptions) -> Iterator[str]:
    def check(file: InputFile) -> str | None:
        if file.encoding:
            return f"{file.path} has Content-Encoding: {file.encoding}, and was read only in part"
        now = as_it_is_now(file)
        return correction_of(now, options) if now and now.size == file.size else None

    suspects = [file for file in files if file.encoding or may_be_corrected(file.name, options)]
    return filter(None, storage.for_each(suspects[0].path, check, suspects)) if suspects else iter(())


def units_by_etag(units: Sequence[Unit], published: Manifest | None) -> list[Unit]:
    """The units with the versions that the first release saw, if the dataset is on record with such. Else none."""
    if published is None or published.pages or not any(file.etag for unit in units for file in unit.files):
        return []
    first = next((file for file in published.inputs if storage.service_of(file.path) == "gcs"), None)
    return list(map(_by_etag, units)) if first and not first.version.isdigit() else []


def _by_etag(unit: Unit) -> Unit:
    return replace(unit, files=tuple(replace(file, version=file.etag or file.version) for file in unit.files))


class EarlierWork:
    """Matches earlier receipts with the units of this run."""

    def __init__(self, folder: Folder, units: Sequence[Unit], recipe: Recipe) -> None:
        self._folder, self._units, self._recipe = folder, units, recipe

    @cached_property
    def _options(self) -> ReadOptions:
        return pick(ReadOptions, self._recipe.options)

    @cached_property
    def _by_earlier_key(self) -> dict[str, tuple[str, Unit]]:
        definition, found = self._recipe.definition, {}
        for unit in self._units:
            unlinked = replace(unit, files=tuple(replace(file, target=None) for file in _by_etag(unit).files))
            found[unlinked.key(definition)] = unit.key(definition), unit
        return found

    def renewed(self, receipt: Receipt, own_file: str) -> Receipt | None:
        """The receipt as this run would write it, or None if its unit must be done again.

        `own_file` is one that was written for it, and tells when that was.
        """
        if self._may_have_miscounted_words(receipt):
            return None
        if receipt.unit and receipt.unit.edition:
            if any(_corrections(receipt.unit.files, self._options)):
                return None
            return replace(receipt, unit=replace(receipt.unit, edition=EDITION))
        if receipt.key not in self._by_earlier_key:
            return None
        key, unit = self._by_earlier_key[receipt.key]
        if linked := [file.path for file in unit.files if file.target]:
            # A link that is older than the work led to the same file then.
            written = storage.modified_at(self._folder.at(own_file))
            if any(storage.last_linked(path) > written for path in linked):
                return None
        return None if any(_corrections(unit.files, self._options)) else replace(receipt, key=key, unit=unit)

    def _may_have_miscounted_words(self, receipt: Receipt) -> bool:
        """Words are now more and shorter, so a record that passed the other two limits still does."""
        filters = [
            self._recipe.options,
            *(each.options for each in steps_in(self._recipe.options) if each.use == "words"),
        ]
        dropped = receipt.counts.dropped
        return (
            any(each.get("max_words") for each in filters) or "too_few_words" in dropped or "word_too_long" in dropped
        )
