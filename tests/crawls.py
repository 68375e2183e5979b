"""Writes WARC files as a crawler does."""

import gzip

DATE = "2026-03-01T10:00:00Z"


def record(content, kind="response", url="http://example.org/", more=""):
    head = f"WARC/1.1\nWARC-Type: {kind}\nWARC-Target-URI: {url}\nWARC-Date: {DATE}\n"
    head += more if "Content-Type" in more else f"{more}Content-Type: application/http; msgtype={kind}\n"
    head += f"Content-Length: {len(content)}\n\n"
    return head.replace("\n", "\r\n").encode(errors="surrogateescape") + content + b"\r\n\r\n"


def response(body, headers="Content-Type: text/html\n", status="200 OK", **of_record):
    head = f"HTTP/1.1 {status}\n{headers}\n".replace("\n", "\r\n").encode()
    return record(head + (body.encode() if isinstance(body, str) else body), **of_record)


def page(text, head=""):
    return f"<!DOCTYPE html><html><head>{head}</head><body><nav>Home</nav><main><p>{text}</p></main></body></html>"


def compressed(records):
    return b"".join(gzip.compress(each, mtime=0) for each in records)
