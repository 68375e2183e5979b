import gzip

import pytest

from tests.support import AS_CLUSTER, GPT2, ROOT, ids_in, reference, write

SAMPLE = ROOT / "configs/sample/crawl.warc.wet"


@pytest.mark.slow
@pytest.mark.parametrize("runner", [(), AS_CLUSTER])
def test_the_recipe_takes_wet_files_to_shards(cli, runner):
    write("crawl/a.warc.wet.gz", gzip.compress(SAMPLE.read_bytes()))
    run = ("run", ROOT / "configs/fineweb.toml", "--input", "crawl", "--output", "out", "--json", *runner)
    counts = cli(*run).json["counts"]
    assert counts["dropped"] == {
        "language:other": 1,
        "gopher_repetition:duplicate_lines": 1,
        "gopher_quality:too_few_words": 1,
        "c4:curly_bracket": 1,
        "fineweb_quality:few_punctuated_lines": 1,
    }
    assert counts["changed"]["mask_pii"] == 1
    whole = SAMPLE.read_text()
    mill = whole[whole.index("The old mill") : whole.index("\nThis site uses cookies")]
    mill = mill.replace("[1]", "").replace("anna@mill.example.org", "email@example.com")
    bees = whole[whole.index("Keeping bees") :].strip()
    assert ids_in("out") == [[*reference(GPT2)(text).ids, 50256] for text in (mill, bees)]
    assert cli(*run).json["bytes_processed"] == 0
    cli("verify", "out", "--sample", 2)
