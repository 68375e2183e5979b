"""Finds e-mail addresses and public IP addresses in text, and replaces them."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_network

import pyarrow as pa
import pyarrow.compute as pc

# Latin, Greek and Cyrillic. Scripts that put no space between words would lose the sentence around an address.
_LETTERS = "A-Za-zÀ-ÖØ-öø-ɏ\u0300-\u036fΆΈ-ӿḀ-ỿ"
# Arrow runs this in linear time, which Python's re would not.
_EMAIL = rf"[{_LETTERS}0-9_][{_LETTERS}0-9_.%+'-]*@([{_LETTERS}0-9-]+\.)+(xn--[a-z0-9-]+|[{_LETTERS}]{{2,}})"
_MAY_HAVE_IP = r"[0-9]\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]|[23][0-9a-fA-F]{3}:[0-9a-fA-F]{0,4}:"
_IP = re.compile(
    r"(?<![0-9vV])(?<![0-9]\.)(?P<four>[0-9]{1,3}(?:\.[0-9]{1,3}){3})(?!\.?[0-9])"
    r"|\b(?P<six>[23][0-9a-fA-F]{3}(?:::?[0-9a-fA-F]{1,4}\b){1,7}(?:::)?)",
    re.ASCII,
)
# Listed here, since Python's is_global changes with its version.
_NOT_PUBLIC = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
    192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 2001:db8::/32 3fff::/20"""
_NETWORKS = [ip_network(each) for each in _NOT_PUBLIC.split()]


def mask_emails(texts: pa.Array, mask: str) -> pa.Array:
    """Puts `mask` in the place of each e-mail address. Nulls stay null."""
    suspects = pc.fill_null(pc.match_substring_regex(texts, "@"), False)
    masked = pc.replace_substring_regex(texts.filter(suspects), _EMAIL, mask.replace("\\", "\\\\"))
    return pc.replace_with_mask(texts, suspects, masked)


def mask_ips(texts: pa.Array, mask: str) -> pa.Array:
    """Puts `mask` in the place of each public IP address. Nulls stay null."""
    suspects = pc.fill_null(pc.match_substring_regex(texts, _MAY_HAVE_IP), False)
    masked = [
        _IP.sub(lambda found: mask if _is_public(found) else found[0], text)
        for text in texts.filter(suspects).to_pylist()
    ]
    return pc.replace_with_mask(texts, suspects, pa.array(masked, texts.type))


def _is_public(found: re.Match[str]) -> bool:
    try:
        four = found["four"] and IPv4Address(bytes(map(int, found["four"].split("."))))
        address = four or IPv6Address(found["six"])
    except ValueError:
        return False
    return not any(address in network for network in _NETWORKS)
