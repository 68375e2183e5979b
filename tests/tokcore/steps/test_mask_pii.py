import pyarrow as pa
import pytest

from tests.filtering import verdicts
from tests.support import BERT, ids_in, manifest_of, model, write_jsonl
from tokcore.steps.mask_pii import mask_emails, mask_ips

MASKED = {
    "Write to jo.lee+x@mail.example.co.uk.": "Write to E.",
    "<o'neil@a-b.org>, 'josé@müller.de' or mailto:A_1@B.COM?s=1": "<E>, 'E' or mailto:E?s=1",
    "请联系li@example.cn谢谢 a@b.xn--p1ai": "请联系E谢谢 E",
    "From 8.8.8.8, (93.184.216.34:80) and 008.008.004.004.": "From I, (I:80) and I.",
    "[2606:4700::1111]:443 2A00:1450:4001:81b:0:0:0:200e, 2a03:2880::/32": "[I]:443 I, I/32",
    "2a00::1, 2c0f::a:1/64, [2A09::]:53 and host 2600::1": "I, I/64, [I]:53 and host I",
    "root@8.8.8.8": "root@I",
    "http://8.8.8.8/ https://1.2.3.4/a ssh jo@5.6.7.8 DIRECT/3.4.5.6": "http://I/ https://I/a ssh jo@I DIRECT/I",
    "It is 1.2.3.4. A new version of the server runs at 5.6.7.8.": "It is I. A new version of the server runs at I.",
    "8.8.8.8 Google\n93.184.216.34 Example\n<ip>12.1.2.3</ip> 1.2.3.4-1.2.3.9": "I Google\nI Example\n<ip>I</ip> I-I",
    "site.org/ip/1.2.3.4 db/93.184.216.34 version 2 of 93.184.216.34": "site.org/ip/I db/I version 2 of I",
    r'"a\njo@corp.com\t8.8.8.8\n2606:4700::1111 \u003cjo@corp.com\u003e8.8.8.8"': r'"a\nE\tI\nI \u003cE\u003eI"',
    "?to=jo%40corp.com&cc=a%20jo@corp.com f'jo@corp.com' d'arcy@corp.fr": "?to=E&cc=a%20E f'E' E",
    "jo@studio.photography jo@mail.internal jo@ev.co.yu jo@gmail.con <jo@odd.ending>": "E E E E <E>",
    "jo@corp.com.Thanks jo@corp.dePhone jo@corp.com(Jo) jo@corp.com:secret": "E.Thanks EPhone E(Jo) E:secret",
    "git@corp.com, me@self.com, 123@163.com, a@b.de, http://jo@corp.com": "E, E, E, E, http://E",
}
UNTOUCHED = [
    "@handle, a@b, lodash@4.17.21, 5 @ 3.50",
    "10.0.0.1 127.0.0.1 192.168.1.1 172.31.0.9 255.255.255.0 203.0.113.7 ::1 fe80::1 2001:db8::1",
    "v1.2.3.4 1.3.6.1.4.1 1.2.3.456 1234.1.1.1 1.2.3 ٨.٨.٨.٨",
    "2024:10:30:15 std::cafe 2024::before",
    "git clone git@github.com:org/repo.git; ssh -T git@github.com; ssh://git@host.org/a; scp a app@host.org:/srv",
    "postgres://app:secret@db.host.com/main",
    "x@self.weight + q@k.transpose(-2, -1) + h@layer.bias + a@b.data + x@w.to(device) + x@W.mT + x@self.net",
    r'"code\n@pytest.fixture\n@app.post" +@app.route',
    "logo@2x.png tool@1.2.3.zip getty@tty1.service '%s@corp.com' pkg@1.2.3.4 checkout@v4.1.1",
    "Mozilla/5.0 Firefox/139.0.0.0 Chrome/120.0.6.109 (compatible; Bot/2.1.4.7)",
    'version = "4.12.88.3", pkg==1.2.3.4, pkg-1.2.3.4.tar.gz, libz.so.1.2.3.4, 1.2.3.4rc1',
    "OID 2.23.140.1, commonName (2.5.4.3), see Sections 3.2.1.4 and 3.2.1.5",
    "3.2.1.4. Stream Flags",
    "rows[2000::2] rows[:, 2048::] address[3000::10]",
    "",
]


def masked(texts, options="email_mask=E ip_mask=I"):
    return [text for _, text in verdicts(texts, f"mask_pii {options}")]


def test_it_replaces_addresses_and_nothing_else():
    assert masked([*MASKED, *UNTOUCHED]) == [*MASKED.values(), *UNTOUCHED]


def test_its_options():
    text = ["a@b.org 8.8.8.8"]
    assert masked(text, "") == masked(masked(text, ""), "") == ["email@example.com 192.0.2.1"]
    assert masked(text, "emails=false ip_mask=\\1") == ["a@b.org \\1"]
    assert masked(text, "ips=false email_mask=\\0") == ["\\0 8.8.8.8"]


def test_long_runs_that_nearly_match_are_left():
    """Each is so long that a pattern which took quadratic time would not end."""
    texts = [f"@ 1.1.1.1.1 {piece * 200_000}" for piece in ("a", "a.", "a@", "1.", "2000:g", "@a-", "%20")]
    texts += [
        "a." * 200_000 + "@x.weight",
        "x@" + "a." * 200_000 + "weight",
        "x@y.weight" * 20_000,
        "a@b.c@" + "1." * 200_000 + "js",
    ]
    assert masked(texts) == texts


def test_a_record_counts_once_and_its_second_text_is_masked_too(cli):
    pairs = [("a@b.org", "8.8.8.8"), ("plain", "c@d.org"), ("plain", "text")]
    write_jsonl("raw.jsonl", [{"text": a, "second": b} for a, b in pairs])
    write_jsonl("clean.jsonl", [{"text": a, "second": b} for a, b in [("x", "y"), ("plain", "x"), pairs[2]]])
    run = ("run", "--tokenizer", model(BERT), "--pair-field", "second")
    printed = cli(*run, "--input", "raw.jsonl", "--output", "out", "--step", "mask_pii email_mask=x ip_mask=y").out
    cli(*run, "--input", "clean.jsonl", "--output", "expected")
    assert ids_in("out") == ids_in("expected")
    assert manifest_of("out")["counts"]["changed"] == {"mask_pii": 2} and "mask_pii 2" in printed


@pytest.mark.parametrize("mask", [mask_emails, mask_ips])
def test_nulls_stay_null(mask):
    assert mask(pa.array([None, "a", "a@b.org 8.8.8.8"]), "M").is_null().to_pylist() == [True, False, False]
