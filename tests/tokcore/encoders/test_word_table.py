import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tokcore.core.ragged import Ragged
from tokcore.encoders.tfds_engines import LONGEST, WordTable

# Long common beginnings, and NULs that look like the padding of a key.
words = st.builds(str.__add__, st.sampled_from(["", "a" * 7, "a" * 13]), st.text("ab\0é", max_size=4))


@given(st.lists(words, unique=True, max_size=200), st.lists(words))
def test_it_finds_what_a_dict_does(vocabulary, others):
    ids = {word: number for number, word in enumerate(vocabulary, 1)}
    asked = Ragged.from_bytes(pa.array(others + vocabulary, pa.string()))
    found = WordTable(ids).find(asked.values, asked.offsets[:-1], asked.lengths)
    assert found.tolist() == [ids.get(word, 0) * (len(word.encode()) <= LONGEST) for word in others + vocabulary]
