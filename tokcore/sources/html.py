"""Turns the HTTP responses of a crawl into text. FastWARC reads HTTP, and resiliparse knows the charsets.

Parsers can crash or stall on a page, so this module runs as a program of its own, which `extraction.py` starts. It
imports little, in order to start quickly.
"""

import codecs
import os
import pickle
import re
import signal
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

MOST_HTML_BYTES = 16 << 20  # Common Crawl cuts its pages at 5 MiB.
MOST_HTTP_HEADER_BYTES = 1 << 18
# Parsing takes time by the square of the depth. Browsers stop nesting at 512.
_DEEPEST = 2000
_CONTAINER = re.compile(
    rb"<(/?)(?:div|section|article|aside|main|nav|header|footer|blockquote|center|fieldset|figure|details|pre|[dou]l)"
    rb"(?=[\s>/])",
    re.IGNORECASE,
)
# The last guards, which are far beyond what an ordinary page needs.
_MOST_MEMORY_BYTES = 1 << 30
_MOST_IDLE_SECONDS = 600

_HTML_TYPES = ("text/html", "application/xhtml+xml")
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<[A-Za-z!?]")
_BINARY = re.compile(rb"%PDF-|\x1f\x8b|[^\0]{0,1000}\0")

# A page is its record's content, whether that begins with HTTP headers, the type that the record gives the payload,
# and the most bytes of HTML to accept. An answer is an empty reason and the text, or a reason for a drop and its cause.
Page = tuple[bytes, bool, str, int]
Answer = tuple[str, str]


class _Drop(Exception):
    """Holds the reason and the cause."""


def _resiliparse() -> Callable[[str], str | None]:
    from resiliparse.extract.html2text import extract_plain_text

    # An image's text mostly repeats its caption. `alt_texts=False` would also skip the code and tables in a <figure>.
    return partial(extract_plain_text, main_content=True, skip_elements=["img", "area"])


def _trafilatura() -> Callable[[str], str | None]:
    from trafilatura import extract

    # As for FineWeb, but without `deduplicate`, which makes a text depend on the pages before it.
    return partial(extract, favor_precision=True, include_comments=False, deduplicate=False)


class Extractor(NamedTuple):
    load: Callable[[], Callable[[str], str | None]]
    extra: str  # That of tokcore's which installs it.
    packages: tuple[str, ...]  # Those whose versions can change a text.
    cpu_seconds: float  # For one page. It is not the time on the wall, which a busy machine would stretch.


EXTRACTORS = {
    "resiliparse": Extractor(_resiliparse, "html", ("resiliparse",), 20),
    "trafilatura": Extractor(_trafilatura, "trafilatura", ("trafilatura", "lxml", "resiliparse"), 60),
}


def text_of(page: Page, extract: Callable[[str], str | None]) -> Answer:
    try:
        html, charset = _html_in(*page)
        if _is_too_deep(html):
            raise _Drop("page_too_deep", f"over {_DEEPEST:,} elements lie within each other")
        text = extract(_decoded(html, charset)) or ""
        return ("", text) if text.strip() else ("empty", "the page has no main text")
    except _Drop as drop:
        return drop.args[0], drop.args[1]
    except BaseException as error:  # A panic in Rust is no Exception.
        return "extractor_failed", f"the extractor raised {type(error).__name__}"


def _html_in(content: bytes, is_http: bool, kind: str, most_bytes: int) -> tuple[bytes, str | None]:
    """Also gives the charset that the headers name."""
    html, charset = content, None
    if is_http:
        response = _response(content, "none")
        if not response or not (status := response.http_headers.status_code):
            raise _Drop("bad_response", "it does not begin with HTTP's headers")
        if status != 200:
            raise _Drop("not_200", f"the status is {status}")
        kind, charset = kind or response.http_content_type or "", response.http_charset
    kind = re.split("[;,]", kind)[0].strip().lower()
    if kind and kind not in _HTML_TYPES:
        raise _Drop("not_html", f"the type is {kind[:80]}")
    if is_http and len(content) <= most_bytes + MOST_HTTP_HEADER_BYTES:
        html = _payload(content, most_bytes + 1)
    if len(html) > most_bytes:
        raise _Drop("page_too_large", f"the page is over {most_bytes:,} bytes")
    if not (_MARKUP.match(html) or html.startswith(_UTF16_MARKS)) and (not kind or _BINARY.match(html)):
        raise _Drop("not_html", "the content is not markup")
    return html, charset


def _response(content: bytes, decoding: Any) -> Any:
    """None if the headers are damaged, or name an encoding that FastWARC does not know."""
    from fastwarc.warc import WarcRecord

    record = WarcRecord()
    record.set_bytes_content(content)
    record.is_http = True
    try:
        record.parse_http(decoding, MOST_HTTP_HEADER_BYTES, quirks_mode=True)
    except OSError:
        return None
    return record


def _payload(content: bytes, size: int) -> bytes:
    """Some crawlers join the chunks or decompress the page, and leave the headers as they were."""
    for decoding in ("all", "content", "transfer", "none"):
        if response := _response(content, decoding):
            try:
                payload = response.reader.read(size)
            except OSError:
                continue
            if decoding == "all" or _MARKUP.match(payload):
                return payload
    raise _Drop("bad_response", "its chunks or its compression cannot be read")


def _is_too_deep(html: bytes) -> bool:
    if html.count(b"<") < 2 * _DEEPEST:
        return False
    depths = accumulate(_CONTAINER.findall(html), lambda depth, end: max(depth - 1, 0) if end else depth + 1, initial=0)
    return max(depths) > _DEEPEST


def _decoded(html: bytes, charset: str | None) -> str:
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5

    named = map_encoding_to_html5(charset or "", fallback_utf8=False)
    # The library's own fallbacks would read a whole page in another charset, if it is cut inside a character.
    others = [] if named else [detect_encoding(html, from_html_meta=True) or "utf-8"]
    return bytes_to_str(html, named or "utf-8", "replace", fallback_encodings=others)


# The program. It reads lists of pages, and writes an answer for each page as soon as it has one.


def send(pipe: BinaryIO, message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def serve(extractor: Extractor) -> None:
    """Its first message is empty, or says why it cannot work. The timers end the process, even inside native code."""
    import resource

    questions, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library may print.
    try:
        import resiliparse.parse.encoding  # noqa: F401

        extract = extractor.load()
    except Exception as error:
        send(answers, f"{type(error).__name__}: {error}")
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY_BYTES, _MOST_MEMORY_BYTES))
    send(answers, "")
    while True:  # Until the job closes the pipe.
        for page in pickle.load(questions):
            signal.setitimer(signal.ITIMER_VIRTUAL, extractor.cpu_seconds)
            signal.alarm(_MOST_IDLE_SECONDS)
            answer = text_of(page, extract)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.alarm(0)
            send(answers, answer)


if __name__ == "__main__":
    serve(EXTRACTORS[sys.argv[1]]._replace(cpu_seconds=float(sys.argv[2])))
