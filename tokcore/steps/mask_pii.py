"""The step `mask_pii`, which replaces e-mail addresses and public IP addresses.

Code and version numbers often have the same shape, so each match is judged by its parts and by the text around it. In
doubt, it is an address. Arrow picks the texts that may have one, and every pattern here takes linear time.
"""

import re
from collections.abc import Callable, Iterator
from importlib import resources
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.errors import UsageError
from tokcore.core.options import Options, option
from tokcore.steps.step import BuiltInStep

_Stretches = Iterator[tuple[int, int]]
_AROUND = 60  # Characters on each side that a verdict may rest on.

# Latin, Greek and Cyrillic. Scripts that put no space between words would lose the sentence around an address.
_LETTERS = "A-Za-zÀ-ÖØ-öø-ɏ\u0300-\u036fΆΈ-ӿḀ-ỿ"
_MAY_HAVE_EMAIL = rf"[{_LETTERS}0-9_.%+'-](@|%40)[{_LETTERS}0-9-]+\."
_HOST = re.compile(rf"(@|%40)((?:[{_LETTERS}0-9-]++\.)+(?:xn--[a-z0-9-]++|[{_LETTERS}]{{2,}}+))")
_USER_BACKWARDS = re.compile(rf"[{_LETTERS}0-9_.%+'-]*+")
_ESCAPE = re.compile(r"[nrtfb]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}")  # What may follow a backslash.
# What comes before the user: a URL's escapes, a format's %s, a Python string's prefix and quote, and punctuation.
_LEAD = re.compile(r"(?:.*%(?:2[02C]|3[ACDF]|0[AD])|'?%s$|(?i:[bfru]|[bf]r|r[bf])')?[.%+'-]*")
_DOMAINS_FILE = resources.files(__package__).joinpath("top-level-domains.txt")
_TOP_LEVEL_DOMAINS = frozenset(re.sub("#.*", "", _DOMAINS_FILE.read_text("ascii")).split())
_USUAL = {"com", "org", "net", "edu", "gov", "mil"}
# Endings that count too: private, reserved, mistyped and retired ones, and those in other alphabets.
_UNLISTED = re.compile(
    r"local(domain|host)?|internal|intra(net)?|lan|corp|home|private|example|test|invalid|onion|uucp|bitnet|xn--.*"
    r"|(com|org|edu|gov).*|con|cmo|ocm|an|cs|tp|yu|zr|.*[^a-z].*"
)
# In code, @ multiplies matrices, as in a@self.weights and x@w.data.
_OBJECTS = {"self", "cls", "this", "np", "jnp", "numpy", "torch", "tf", "scipy"}
_ATTRIBUTES = {"data", "dot", "net", "next", "map", "new", "plus", "total", "target", "storage", "cloud", "mm", "id"}
_FILE_NAME = re.compile(r"(\d(\.\d)?x|v?\d+\.\d[\w.-]*)\.\w+")  # After the @ of logo@2x.zip and tool@1.2.3.sh.
_LOGIN = re.compile(r"\b(?P<scheme>[a-z][a-z0-9+]*)://(?P<name>[^\s/@:]*:)?$")

_MAY_HAVE_IP = r"[0-9]\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]|[23][0-9a-fA-F]{3}:[0-9a-fA-F]{0,4}:"
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=\\u[0-9a-fA-F]{4})|(?<=%[0-9a-fA-F]{2})"
_IP = re.compile(
    rf"(?=[0-9])(?:(?:(?<![0-9])(?<![0-9]\.)|{_AFTER_ESCAPE})(?P<four>[0-9]{{1,3}}(?:\.[0-9]{{1,3}}){{3}})(?!\.?[0-9])"
    rf"|(?:\b|{_AFTER_ESCAPE})(?P<six>[23][0-9a-fA-F]{{3}}(?=:)(?:::?[0-9a-fA-F]{{1,4}}\b){{0,7}}(?:::)?))",
    re.ASCII,
)
# Listed here, since Python's is_global changes with its version.
_NOT_PUBLIC = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
    192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 2001:db8::/32 3fff::/20"""
_NETWORKS = [ip_network(each) for each in _NOT_PUBLIC.split()]
_RESOLVERS = {"1.1.1.1", "1.0.0.1", "8.8.8.8", "8.8.4.4", "9.9.9.9", "4.2.2.1", "4.2.2.2"}
_OID = re.compile(r"2\.5\.(4|6|29)\.|1\.3\.(6\.1$|101\.|132\.)")
_NAMED_AN_ADDRESS = re.compile(r"(//|(?<![a-z])(ips?|ipv4|addr|address|host|dns|server|inet)[\s\"':=/_>-]*)$", re.I)
_NAMED_A_NUMBER = re.compile(
    r"((?<![a-z])(v|ver|rev)\.?\s?|(versions?|(?<![a-z])(oids?|sections?|subsections?|secs?\.|sect\.|chapters?|"
    r"clauses?|subclauses?|paragraphs?|para\.|appendix|annex)|§)_*(\s+(is|to))?[\s\"'`:=(>\[*#]*|\.so\.)$",
    re.I,
)
# Firefox/139.0.0.1, but not the end of a path, or of a proxy's DIRECT/8.8.8.8.
_PRODUCT = re.compile(r"(?<![\w./-])(?!(?i:direct|hier_direct|tcp|udp|localhost)/)[A-Za-z][\w+-]*/$")
# The patterns below apply only to a number whose parts are low, as a version's are.
_ABOUT_NUMBERS = re.compile(
    r"(?<![a-z])(version|releas|build|firmware|revision|upgrad|bump|patch|changes|fixes|requires?\b|kernel|section|"
    r"chapter|table\b|figure|fig\.|article|rfc|ec\b)[^\n]*\Z",
    re.I,
)
_ABOUT_NETWORKS = re.compile(r"(?<![a-z])(ips?\b|addr|host|server|client|connect|login|user|from\W*$)[^\n]*\Z", re.I)
# As in pkg>=1.2.3.4, pkg-1.2.3.4, a changelog's "pkg (1.2.3.4)", and the next of a list of such numbers.
_VERSIONS_START = re.compile(r"(\w ?\(?[<>~]= ?|\w==|(?<!ip)[a-z][-_]|(^|\n)[a-z][a-z0-9+-]* \((\d:)?)$")
_VERSIONS_END = re.compile(
    r"[-+~.]?(a|b|rc|alpha|beta|dev|post|pre|final)\d*\b|[-+~]\w++(?!\.\d+\.\d)|\.(tar|zip|jar|exe)\b", re.I
)
_PACKAGE = re.compile(r"(?<![\w.-])(?!(root|admin|ubuntu|user|pi)@)[\w.-]+@$")
_LINES_START, _TITLE = re.compile(r"(^|\n|\\n|>)[ \t#*-]*$"), re.compile(r"\.?[ \t\xa0]+(<\w+>)?[A-Z][a-z]")


class MaskPiiOptions(Options, frozen=True, kw_only=True):
    emails: Annotated[bool, option("replace e-mail addresses")] = True
    ips: Annotated[bool, option("replace public IP addresses")] = True
    email_mask: Annotated[str, option("what takes the place of an e-mail address", "TEXT")] = "email@example.com"
    ip_mask: Annotated[str, option("what takes the place of an IP address", "TEXT")] = "192.0.2.1"

    def __post_init__(self) -> None:
        if not self.emails and not self.ips:
            raise UsageError("With emails=false and ips=false there is nothing to mask. Leave the step out.")


class MaskPii(BuiltInStep[MaskPiiOptions]):
    name = "mask_pii"
    options_type = MaskPiiOptions
    version = "2"
    hides, reach = "text", "all"

    def apply(self, block: Block) -> Block:
        texts = block.texts
        if self.options.emails:
            texts = mask_emails(texts, self.options.email_mask)
        if self.options.ips:
            texts = mask_ips(texts, self.options.ip_mask)
        return block.with_texts(texts)


def mask_emails(texts: pa.Array, mask: str) -> pa.Array:
    """Puts `mask` in the place of each e-mail address. Nulls stay null."""
    return _masked(texts, _MAY_HAVE_EMAIL, _emails_in, mask)


def mask_ips(texts: pa.Array, mask: str) -> pa.Array:
    """Puts `mask` in the place of each public IP address. Nulls stay null."""
    return _masked(texts, _MAY_HAVE_IP, _ips_in, mask)


def _masked(texts: pa.Array, sign: str, find: Callable[[str], _Stretches], mask: str) -> pa.Array:
    suspects, masked = pc.fill_null(pc.match_substring_regex(texts, sign), False), []
    for text in texts.filter(suspects).to_pylist():
        edges = [0, *(edge for span in find(text) for edge in span), len(text)]
        masked.append(mask.join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)))
    return pc.replace_with_mask(texts, suspects, pa.array(masked, texts.type))


# E-mail addresses.


def _emails_in(text: str) -> _Stretches:
    done = 0  # The search for a user name stops here, so that no character is looked at twice.
    for found in _HOST.finditer(text):
        at = found.start()
        start = _start_of_user(text, done, at, found.end())
        before, after = text[max(start - _AROUND, 0) : start], text[found.end() : found.end() + _AROUND]
        host = _host_of_address(text[start:at], found[2], before, after) if start < at else None
        done = found.start(2) + len(host or "")
        if host:
            yield start, done


def _start_of_user(text: str, earliest: int, at: int, end: int) -> int:
    start = at - _end_of(_USER_BACKWARDS.match(text[earliest:at][::-1]))
    if text[start - 1 : start] == "\\" and (escape := _ESCAPE.match(text, start, at)):
        start = escape.end()
    lead = _end_of(_LEAD.match(text, start, at))
    is_apostrophe = text[start:lead].lower() in ("b'", "f'", "r'", "u'") and "'" not in text[end : end + _AROUND]
    return start if is_apostrophe else lead


def _end_of(found: re.Match[str] | None) -> int:
    return found.end() if found else 0


def _host_of_address(user: str, host: str, before: str, after: str) -> str | None:
    """None unless this is an e-mail address. A next sentence that was joined on without a space is left out."""
    labels = host.split(".")
    if before.lower().endswith("mailto:"):
        return host
    if _is_login(user, before, after):
        return None
    if labels[0] in _OBJECTS and labels[1:] not in (["com"], ["org"], ["edu"]):
        return None
    if len(labels) > 2 and labels[-1].lower() not in _TOP_LEVEL_DOMAINS:
        ends = (place for place in range(len(labels) - 1, 1, -1) if _ends_a_sentence(*labels[place - 1 : place + 1]))
        labels = labels[: next(ends, len(labels))]
    host, ending = ".".join(labels), labels[-1].lower()
    if ending in _USUAL and not (ending == "net" and after.startswith("(") and "." not in user):
        return host
    if _FILE_NAME.fullmatch(host) or re.match(r"[(\[_]|\.T\b", after) or re.fullmatch("[a-z][A-Z]", labels[-1]):
        return host if ending in _TOP_LEVEL_DOMAINS and re.match(r"\([A-Z][a-z]+[ )]", after) else None
    if ending in _ATTRIBUTES and len(labels) == 2 and min(len(user), len(labels[0])) == 1:
        return None
    is_known = ending in _TOP_LEVEL_DOMAINS or _UNLISTED.fullmatch(ending)
    is_joined = re.match("[a-z]{2,4}(?=[A-Z][a-z])", labels[-1])  # As in jo@corp.dePhone.
    if not is_known and is_joined and is_joined[0] in _TOP_LEVEL_DOMAINS:
        return host[: len(host) - len(ending) + is_joined.end()]
    is_announced = re.search(r"(?i)mail\W{0,4}$", before) or re.search(r"(^|\W)<$", before)
    return host if is_known or is_announced else None


def _ends_a_sentence(label: str, following: str) -> bool:
    return label.lower() in _USUAL - {"net"} or (
        label in _TOP_LEVEL_DOMAINS and re.match("[A-Z][a-z]", following) is not None
    )


def _is_login(user: str, before: str, after: str) -> bool:
    """As in git@host:repo, deploy@host:/srv and postgres://app:secret@host/db."""
    if user in ("git", "hg") and (re.match(r"[:/]\S", after) or re.search(r"\bssh\b[^\n]*\Z", before)):
        return True
    if url := _LOGIN.search(before):
        # Pages often link an e-mail address as http://jo@corp.com by mistake.
        return not url["scheme"].startswith("http") or bool(url["name"] or re.match(r"/\w|:\d", after))
    return re.match(r":(~?/|[\w./-]+\.git\b)", after) is not None


# IP addresses.


def _ips_in(text: str) -> _Stretches:
    for found in _IP.finditer(text):
        start, end = found.span()
        if not _is_public(found):
            continue
        before, after = text[max(start - _AROUND, 0) : start], text[end : end + _AROUND]
        if not (_is_slice(found[0], before) if found["six"] else _is_other_number(found[0], before, after)):
            yield start, end


def _is_public(found: re.Match[str]) -> bool:
    try:
        four = found["four"] and IPv4Address(bytes(map(int, found["four"].split("."))))
        address = four or IPv6Address(found["six"])
    except ValueError:
        return False
    return not any(address in network for network in _NETWORKS)


def _is_slice(address: str, before: str) -> bool:
    """As in rows[2000::2]."""
    return bool(re.fullmatch(r"\d+::\d*", address)) and not _NAMED_AN_ADDRESS.search(before)


def _is_other_number(number: str, before: str, after: str) -> bool:
    """Whether it is a version, a section's number or an OID."""
    if _NAMED_AN_ADDRESS.search(before) or re.match(r":\d{2,5}\b|/\d\d?\b(?!\.\d)", after):
        return False
    parts = [int(part) for part in number.split(".")]
    if _NAMED_A_NUMBER.search(before) or _OID.match(number) or parts[2:] == [0, 0]:  # The last is no one's address.
        return True
    is_low = parts[0] <= 30 and max(parts[1:3]) <= 30 and number not in _RESOLVERS  # Few real addresses are.
    if _PRODUCT.search(before):
        return is_low or 0 in parts[1:]
    if not is_low or _ABOUT_NETWORKS.search(before):
        return False
    if _PACKAGE.search(before):
        return not re.search(r"\b(ssh|scp|sftp|rsync)\b", before)
    is_heading = _LINES_START.search(before) and _TITLE.match(after)
    return bool(
        is_heading or _ABOUT_NUMBERS.search(before) or _VERSIONS_START.search(before) or _VERSIONS_END.match(after)
    )
