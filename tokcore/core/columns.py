"""The names of tokcore's own columns, and the token sequences that a record can have.

Which of these one dataset has is said by its `Schema`. `--help` imports this module, so it must not import Arrow.
"""

from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

# What trainers see, under the names that transformers expects.
IDS, MASK, TYPE_IDS, LABEL = "input_ids", "attention_mask", "token_type_ids", "label"
SEQ_LENGTHS = "seq_lengths"  # The length of each document in a packed row.
LABELS, POSITION_IDS = "labels", "position_ids"  # Worked out from the stored columns.
NO_LOSS = -100
RECORDS_IN_PARTS = {1: "prompts", 2: "labelled completions", 3: "pairs"}  # Their names, by how many parts they have.

# tokcore's other names start with `_`, which leaves names such as `text` and `source` to kept fields.
TRAINED = "_trained"  # 1 where the model is to learn the token.
TARGET = "_target"  # The ids that a sequence-to-sequence model is to answer with.
TAGS = "_tags"  # Each token's class: its word's tag if it is that word's first token, and otherwise NO_LOSS.
PART = "_part"  # The number of the part that the token is in, such as 0 for a prompt and 1 for the chosen answer.

SOURCE, LINE = "_source", "_line"  # The name of a record's input file, and its line there.
LENGTH = "_length"  # Its tokens, without padding.
ORIGINS = "_packed_origins"  # The source and line of each document in a packed row.
OFFSET = "_shard_offset"  # The byte at which a record begins, in a shard with no index.
VERDICT = "_verdict"  # A hash of a pair, and which side won; see `chat/verdicts.py`.
BOOKKEEPING = (SOURCE, LINE, LENGTH, ORIGINS, OFFSET, VERDICT)  # Stored in a shard's sidecar, and no part of a Schema.

# Only blocks have these, on their way from the reader to the writer.
TEXT, PAIR = "_text", "_pair"
# As JSON: a record's first value, such as a conversation or a prompt; an answer to that; and a pair's rejected side.
CHAT, COMPLETION, REJECTED = "_chat", "_completion", "_rejected"
WORDS, WORD_TAGS = "_words", "_word_tags"
ASIDES = "_asides"  # A conversation's strings that are not in its text, such as names and the tools' schemas.
PROMPT = "_prompt"  # What precedes a conversation's first answer.
DRAW = "_draw"  # The hash that decides a record's split.
_IN_BLOCKS = (TEXT, PAIR, CHAT, COMPLETION, REJECTED, WORDS, WORD_TAGS, ASIDES, PROMPT, DRAW)
_STEP_FIELD, _BESIDE = "_step_field:", "_beside:"


class TokenColumn(Struct, frozen=True, omit_defaults=True):
    """A column with a number for each token of a sequence. It is cut, joined and padded together with the ids."""

    name: str
    # An attention mask is 0 on the padding. A loss mask is 1 on the tokens to learn, and is stored as runs.
    # Tags are what trainers get as the sequence's labels.
    role: Literal["attention", "loss", "tags", "part"] | None = None
    padding: int = 0


class TokenSequence(Struct, frozen=True, omit_defaults=True):
    """A list of ids in each record. Trainers see it and its columns, unless their names start with `_`."""

    name: str
    columns: tuple[TokenColumn, ...] = ()
    labels: str | None = None  # The name under which trainers get its ids as labels, with its loss mask applied.
    padding: int | None = None  # None for the tokenizer's pad token.
    padded_to: int | None = None

    @property
    def names(self) -> list[str]:
        """Its own, and those of its columns."""
        return [self.name, *(each.name for each in self.columns)]

    @property
    def attention_mask(self) -> str | None:
        return self.column_for("attention")

    @property
    def loss_mask(self) -> str | None:
        return self.column_for("loss")

    def column_for(self, role: str) -> str | None:
        return next((each.name for each in self.columns if each.role == role), None)

    def among(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that have a value for each of its tokens."""
        own = self.names
        return [name for name in names if name in own]

    def padding_of(self, name: str, pad_token: Any) -> Any:
        if name == self.name:
            return pad_token if self.padding is None else self.padding
        return next(each.padding for each in self.columns if each.name == name)

    def with_only(self, names: Collection[str | None]) -> "TokenSequence":
        """Without the columns that are not in `names`. Labels need a loss mask or tags, and no parts."""
        kept = replace(self, columns=tuple(each for each in self.columns if each.name in names))
        has_labels = self.loss_mask is None or kept.loss_mask or kept.column_for("tags")
        return kept if has_labels and not kept.column_for("part") else replace(kept, labels=None)

    def padded(self, length: int | None) -> "TokenSequence":
        """Padded to `length`, or else with no padding and so no attention mask."""
        columns = tuple(each for each in self.columns if length or each.role != "attention")
        return replace(self, columns=columns, padded_to=length)


class FurtherText(NamedTuple):
    """A text that is tokenized into a sequence of its own. The option --ROLE-field names its input field."""

    role: str
    sequence: TokenSequence
    if_blank: str  # The reason under which a record is dropped if this text is blank.

    @property
    def option(self) -> str:
        return f"{self.role}_field"

    @property
    def column(self) -> str:
        """Where a block has the text."""
        return f"_{self.role}_text"


# The sequence that a record's text or conversation becomes, with every column that it can have.
INPUT = TokenSequence(
    IDS,
    (
        TokenColumn(MASK, "attention"),
        TokenColumn(TYPE_IDS),
        TokenColumn(TRAINED, "loss"),
        TokenColumn(TAGS, "tags", padding=NO_LOSS),
        TokenColumn(PART, "part"),
    ),
    labels=LABELS,
)
# One more sequence is a line here, and its option in `ReadOptions`.
FURTHER_TEXTS = [
    FurtherText("target", TokenSequence(TARGET, labels=LABELS, padding=NO_LOSS), if_blank="nothing_to_train"),
]


def ids_name(part: str) -> str:
    """The name under which trainers get a part's ids, such as `prompt_ids`."""
    return f"{part}_ids"


def mask_name(part: str) -> str:
    return f"{part}_{MASK}"


def known_sequences() -> list[TokenSequence]:
    return [INPUT, *(each.sequence for each in FURTHER_TEXTS)]


def text_columns() -> list[str]:
    """The columns of a block that go to the tokenizer as they are."""
    return [TEXT, PAIR, *(each.column for each in FURTHER_TEXTS)]


def is_reserved(name: str) -> bool:
    """Whether the name is tokcore's own. Any other column is a field."""
    if name in (*BOOKKEEPING, *_IN_BLOCKS, SEQ_LENGTHS, *text_columns()) or name.startswith((_STEP_FIELD, _BESIDE)):
        return True
    return any(name in each.names for each in known_sequences())


def step_field(name: str) -> str:
    """The column that holds an input field which a step has asked for."""
    return _STEP_FIELD + name


def is_step_field(name: str) -> bool:
    return name.startswith(_STEP_FIELD)


def is_within(name: str, field: str) -> bool:
    """Whether the dotted `name` is `field` or a part of it."""
    return f"{name}.".startswith(f"{field}.")


def beside(name: str) -> str:
    """The column that holds a well-known field beside a conversation or a prompt, such as `system`."""
    return _BESIDE + name


def names_beside(columns: Iterable[str]) -> list[str]:
    return [name.removeprefix(_BESIDE) for name in columns if name.startswith(_BESIDE)]
