"""The step `blocklist`, which drops the records whose URL is under a listed domain, or under a listed URL."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.options import Name, Options, option
from tokcore.core.runtime import PerProcess
from tokcore.steps.domain_list import LONGEST_HOST, URL, DomainList, spelt_host, spelt_path
from tokcore.steps.step import Apply, BuiltInStep
from tokcore.steps.where import values_of

_BEFORE_THE_PATH = re.compile(URL + r"(:\d*)?")
_END_OF_A_PART = re.compile(r"[/?&;#]|$")


class BlocklistOptions(Options, frozen=True, kw_only=True):
    domains: Annotated[Name, option("a list of domains or URLs, a hosts file or Adblock rules", "FILE", path="always")]
    field: Annotated[Name, option("the field with a record's URL or host; a.b is b inside a", "F")] = "url"
    keep_missing: Annotated[bool, option("keep the records that have no URL")] = False


class Blocklist(BuiltInStep[BlocklistOptions]):
    name = "blocklist"
    options_type = BlocklistOptions
    version = "1"

    def __init__(self, options: BlocklistOptions, folder: str = "") -> None:
        super().__init__(options, folder)
        self.fields = (options.field,)
        self._loaded = PerProcess[list[DomainList]](list)
        # This refuses a bad file before any work. The workers in this process then use the same list.
        self._loaded.get().append(DomainList(self.files["domains"].path, self.files["domains"].path))

    def set_up(self, files: Mapping[str, str]) -> Apply:
        loaded = self._loaded.get()
        return partial(self._filter, loaded[0] if loaded else DomainList(files["domains"], self.options.domains))

    def _filter(self, listed: DomainList, block: Block) -> Block:
        values = values_of(block, self.options.field)
        hosts = _hosts_of(values.texts)
        by_domain, by_url = np.zeros((2, len(hosts)), bool)
        for rows, domains in _with_parents(hosts):
            by_domain[rows] |= listed.has(domains)
            for at in np.flatnonzero(listed.has([each + b"/" for each in domains]) if listed.longest_url else ()):
                paths = _paths_in(values.texts[rows[at]].as_py(), listed.longest_url)
                by_url[rows[at]] |= listed.has([domains[at] + path.encode() for path in paths]).any()
        if listed.pattern:
            by_domain |= np.asarray(pc.match_substring_regex(hosts, listed.pattern))
        missing = ~values.any(pc.not_equal(hosts, "")) & (not self.options.keep_missing)
        return self.drop(block, {"domain": values.any(by_domain), "url": values.any(by_url), "missing": missing})


def _hosts_of(urls: pa.Array) -> pa.Array:
    """Empty where a value is neither a URL nor a domain."""
    scheme, hosts = pc.extract_regex(urls, URL).flatten()
    hosts = pc.utf8_slice_codeunits(hosts, -4 * LONGEST_HOST)  # Only its end can be listed.
    is_odd = pc.match_substring_regex(hosts, r"[^\x00-\x7f]|%")
    spelt = pa.array(map(spelt_host, hosts.filter(is_odd).to_pylist()), hosts.type)
    hosts = pc.replace_with_mask(pc.ascii_trim(pc.ascii_lower(hosts), "."), is_odd, spelt)
    return pc.if_else(pc.or_(pc.not_equal(scheme, ""), pc.match_substring(hosts, ".")), hosts, "")


def _with_parents(hosts: pa.Array) -> Iterator[tuple[np.ndarray, list[bytes]]]:
    """The hosts, then those without their first label, and so on. Each time, with the rows that they come from."""
    rows, domains = np.arange(len(hosts)), hosts.cast(pa.binary())
    while len(rows):
        yield rows, domains.to_pylist()
        has_parent = pc.match_substring(domains, ".")
        rows = rows[np.asarray(has_parent)]
        domains = pc.list_element(pc.split_pattern(domains.filter(has_parent), ".", max_splits=1), 1)


def _paths_in(url: str, longest: int) -> list[str]:
    """The URL's path, and each beginning of it that ends where one of its parts does."""
    path = spelt_path(_BEFORE_THE_PATH.sub("", url, count=1))[: longest + 1]
    return [path[: end.start()] for end in _END_OF_A_PART.finditer(path) if end.start() > 1]
