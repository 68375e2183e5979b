"""The columns that records can have. Code asks this table what a column is like, and lists no names of its own.

A new column is one line in `COLUMNS`, and the code that fills it.
"""

from collections.abc import Iterable
from typing import NamedTuple

IDS, MASK, TYPE_IDS, SEQ_LENGTHS, LABEL = "input_ids", "attention_mask", "token_type_ids", "seq_lengths", "label"
# tokcore's own names start with `_`, which leaves names such as `text` and `source` to kept fields.
TEXT, PAIR, SOURCE, LINE, LENGTH = "_text", "_pair", "_source", "_line", "_length"
ORIGINS, OFFSET = "_packed_origins", "_shard_offset"
TRAINED, TARGET = "_trained", "_target"
CHAT, COMPLETION, TARGET_TEXT = "_chat", "_completion", "_target_text"
ASIDES, PROMPT, DRAW = "_asides", "_prompt", "_draw"
# Worked out for trainers from the stored columns. They are not in the table, so a kept field can have such a name.
LABELS, POSITION_IDS = "labels", "position_ids"
NO_LOSS = -100
_STEP_FIELD, _BESIDE = "_step_field:", "_beside:"


class Column(NamedTuple):
    per_token: bool = False  # It has a value for each token, so it is cut, joined and padded with the ids.
    padding: int = 0  # What a per-token column is padded with. The ids alone get the tokenizer's pad token.
    numbers: bool = False  # It is a list of numbers that does not follow the tokens.
    public: bool = True  # Trainers see it. The others stay in a shard's sidecar.
    stored: bool = True  # False for what only the steps and the tokenizer need.
    as_runs: bool = False  # A per-token 0 or 1, which is stored as the lengths of its runs.

    @property
    def is_array(self) -> bool:
        """Whether a reader gives it as a NumPy array."""
        return self.per_token or self.numbers


_USERS_OWN = Column()
_TRANSIENT = Column(public=False, stored=False)

# A Parquet shard has its public columns in this order, and then the label and the kept fields.
COLUMNS = {
    IDS: Column(per_token=True),
    MASK: Column(per_token=True),
    TYPE_IDS: Column(per_token=True),
    SEQ_LENGTHS: Column(numbers=True),  # The length of each document in a packed row.
    TRAINED: Column(per_token=True, public=False, as_runs=True),  # 1 where the model is to learn the token.
    TARGET: Column(numbers=True, public=False),  # The ids that a sequence-to-sequence model is to answer with.
    TEXT: _TRANSIENT,
    PAIR: _TRANSIENT,
    CHAT: _TRANSIENT,  # The JSON text of a conversation, or of a prompt.
    COMPLETION: _TRANSIENT,
    ASIDES: _TRANSIENT,  # A conversation's strings that are not in its text, such as names and the tools' schemas.
    PROMPT: _TRANSIENT,  # What precedes a conversation's first answer.
    DRAW: _TRANSIENT,  # The hash that decides a record's split.
    TARGET_TEXT: _TRANSIENT,
    SOURCE: Column(public=False),  # The name of the input file.
    LINE: Column(public=False),
    LENGTH: Column(public=False),  # Tokens, without padding.
    ORIGINS: Column(public=False),  # The source and line of each document in a packed row.
    OFFSET: Column(public=False),  # The byte at which a record begins, in a shard with no index.
}


def column(name: str) -> Column:
    """Any name that is not in the table is the label or a kept field, which is one plain value a record."""
    return _TRANSIENT if name.startswith((_STEP_FIELD, _BESIDE)) else COLUMNS.get(name, _USERS_OWN)


def is_reserved(name: str) -> bool:
    return column(name) is not _USERS_OWN


def per_token(names: Iterable[str]) -> list[str]:
    return [name for name in names if column(name).per_token]


def padding_of(name: str, pad_token: int | tuple[int, ...] | None) -> int | tuple[int, ...] | None:
    return pad_token if name == IDS else column(name).padding


def step_field(name: str) -> str:
    """The column that holds an input field which a step has asked for."""
    return _STEP_FIELD + name


def is_step_field(name: str) -> bool:
    return name.startswith(_STEP_FIELD)


def beside(name: str) -> str:
    """The column that holds a well-known field beside a conversation or a prompt, such as `system`."""
    return _BESIDE + name


def names_beside(columns: Iterable[str]) -> list[str]:
    return [name.removeprefix(_BESIDE) for name in columns if name.startswith(_BESIDE)]
