"""The options that say how input files are read. `--help` imports this module, so it must not import Arrow."""

import codecs
import re
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import fields, force_setattr

from tokcore.core.columns import LABEL, LABELS, POSITION_IDS, ids_name, is_reserved
from tokcore.core.errors import UsageError
from tokcore.core.options import Name, Options, flag, option
from tokcore.sources.formats import FORMATS

LabelType = Literal["int", "float", "string"]

_FOR_CONVERSATIONS = ("chat_field", "prompt_field", "completion_field", "chosen_field")
_FOR_TEXTS = ("text_field", "pair_field", "target_field", "word_label_field", "label_type", "label_names")
# An option on the left needs one of those on its right.
_NEEDS = {
    "label_type": ("label_field",),
    "label_names": ("label_field", "word_label_field"),
    "multi_label": ("label_names",),
    "chosen_field": ("rejected_field",),
    "rejected_field": ("chosen_field",),
    "completion_field": ("prompt_field", "text_template"),
    "tools_field": _FOR_CONVERSATIONS,
    "ignore_field": (*_FOR_CONVERSATIONS, "target_field"),
}
# An option on the left cannot be given with any on its right.
_EXCLUDES = {
    "chat_field": (*_FOR_TEXTS, "prompt_field", "chosen_field"),
    "completion_field": (*_FOR_TEXTS, "chosen_field"),
    "chosen_field": (*_FOR_TEXTS, "label_field"),
    "prompt_field": _FOR_TEXTS,
    "word_label_field": ("text_template", "pair_field", "target_field", "label_field", "multi_label"),
    "target_field": ("label_field",),
    "text_template": ("text_field", "chat_field", "prompt_field"),
    "separator": ("records",),
    "label_names": ("label_type",),
}
_BESIDE_CONVERSATIONS = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs")
LIKELY_PROMPTS = ("question", "instruction", "query")  # Beside a pair for which no prompt was named.
# Alpaca's and Dolly's records divide a prompt between two fields.
_BESIDE_PROMPTS = {"instruction": ("input", "context"), "input": ("instruction",)}

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]|[^{}]+")
_BRACKETED_INDEX = re.compile(r"\[(-?[0-9]+)\]")


class TextTemplate:
    """A parsed --text-template, which makes one text of several fields."""

    def __init__(self, text: str) -> None:
        self.pieces: list[tuple[str, bool]] = []  # Each with whether it is a field's name.
        for piece in _PIECE.finditer(text):
            name = piece[1]
            if piece[0] in ("{", "}") or (name is not None and not name.strip()):
                fault = f"a lone {piece[0]}" if name is None else "braces with no name"
                raise UsageError(
                    f"--text-template has {fault} at character {piece.start() + 1}. "
                    "Write a field as {title}, and a brace as {{ or }}."
                )
            if name is None:
                self.pieces.append((piece[0][0] if piece[0] in ("{{", "}}") else piece[0], False))
            else:
                self.pieces.append((_BRACKETED_INDEX.sub(r".\1", name.strip()), True))
        self.names = list(dict.fromkeys(piece for piece, is_name in self.pieces if is_name))
        if not self.names:
            raise UsageError("--text-template names no field. Put each in braces, as in '{title}: {body}'.")


class ReadOptions(Options, frozen=True, kw_only=True):
    """Reading"""

    input_format: Annotated[
        str | None, option("read every file as this, whatever its name and content", among=FORMATS)
    ] = None
    records: Annotated[Literal["line", "paragraph", "file"], option("what one record of a text file is")] = "line"
    separator: Annotated[Name | None, option("in a text file, a line that is exactly this ends a record", "TEXT")] = (
        None
    )
    encoding: Annotated[Name, option("the encoding of files that have no byte-order mark", "NAME")] = "utf-8"
    # Where the input has a WARC, `settle_crawl` fills this in, and adds the versions.
    extractor: Annotated[
        Name | None,
        option("what finds the main text of a WARC's pages; resiliparse by default", "resiliparse|trafilatura"),
    ] = None
    text_field: Annotated[
        Name, option("the field or column with the text; a.b is b inside a, and a.0 its first item", "F")
    ] = "text"
    text_template: Annotated[
        Name | None, option("make the text or the prompt of several fields, as in '{title}: {body}'", "TEXT")
    ] = None
    pair_field: Annotated[Name | None, option("a second text, encoded with the first as a pair", "F")] = None
    chat_field: Annotated[Name | None, option("the field with a conversation, as messages or ShareGPT", "F")] = None
    tools_field: Annotated[
        Name | None, option("the field with a conversation's tools, if that is not `tools`", "F")
    ] = None
    prompt_field: Annotated[Name | None, option("the field with a prompt: a string, or messages", "F")] = None
    completion_field: Annotated[Name | None, option("the field with the answer to the prompt", "F")] = None
    chosen_field: Annotated[
        Name | None, option("the field with a pair's better answer, or with a whole conversation that ends in it", "F")
    ] = None
    rejected_field: Annotated[Name | None, option("the field with a pair's worse answer", "F")] = None
    target_field: Annotated[Name | None, option("the field with a sequence-to-sequence model's answer", "F")] = None
    ignore_field: Annotated[
        tuple[Name, ...], option("well-known fields, such as `system` or `input`, to leave out of the prompt", "F")
    ] = ()
    keep_field: Annotated[tuple[Name, ...], option("fields to carry into the dataset", "F")] = ()
    columns: Annotated[str | tuple[str, ...], option("column names for CSV or TSV with no header", "A,B,C")] = ()
    quoting: Annotated[
        Literal["standard", "none"] | None,
        option("whether quotes enclose cells or are text; by default each TSV file is judged by its cells"),
    ] = None
    label_field: Annotated[
        Name | None, option("the field to store as `label`; beside an answer, true or false", "F")
    ] = None
    word_label_field: Annotated[
        Name | None, option("the field with a tag for each word, where --text-field holds a list of words", "F")
    ] = None
    label_type: Annotated[LabelType | None, option("the labels' type; by default it is inferred from a sample")] = None
    label_names: Annotated[
        str | tuple[str | int, ...], option("the classes, which are stored as ids from 0 in this order", "A,B,C")
    ] = ()
    multi_label: Annotated[
        bool, option("a label names any number of classes, as in a,b; implied if the first labels are lists")
    ] = False
    max_record_bytes: Annotated[
        int, Meta(ge=1, le=1 << 29), option("reject records of more bytes than this, which can be up to 512 MiB", "N")
    ] = 64 << 20

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)  # Also refuses codecs such as base64, which are no text encodings.
            force_setattr(self, "encoding", codecs.lookup(self.encoding).name.removesuffix("-sig"))
        except (LookupError, ValueError):
            raise UsageError(f"Unknown --encoding {self.encoding}. Try utf-8, cp1252, latin-1 or utf-16.") from None
        if isinstance(self.columns, str):
            force_setattr(self, "columns", tuple(name.strip() for name in self.columns.split(",")))
        force_setattr(self, "keep_field", tuple(dict.fromkeys(self.keep_field)))
        force_setattr(self, "label_names", _class_names(self.label_names))
        self._require_agreement()
        for name in ("separator", "text_template"):
            if re.search("[\ud800-\udfff]", getattr(self, name) or ""):
                raise UsageError(f"{flag(name)} is not valid UTF-8. Check your terminal's encoding.")
        if re.search("[\r\n]", self.separator or ""):
            raise UsageError(
                "--separator is one line, so give it without line ends. For blank lines, give --records paragraph."
            )
        if self.text_template:
            TextTemplate(self.text_template)
        has_labels = (self.reads_conversations and not self.parts) or self.target_field or self.word_label_field
        for name in self.keep_field:
            is_taken = self.label_field if name == LABEL else has_labels and name in (LABELS, POSITION_IDS)
            if is_reserved(name) or is_taken or name in map(ids_name, self.parts):
                raise UsageError(f"--keep-field {name} clashes with a column that tokcore writes. Leave it out.")

    @property
    def reads_conversations(self) -> bool:
        """A prompt counts as one, with its completion, with the two sides of a pair, or alone."""
        return any(getattr(self, name) for name in _FOR_CONVERSATIONS)

    @property
    def parts(self) -> tuple[str, ...]:
        """The parts of a record that its trainer wants apart, under TRL's names. Most kinds of record have none."""
        if self.chosen_field:
            return "prompt", "chosen", "rejected"
        if self.label_field and self.reads_conversations:
            return "prompt", "completion"
        return ("prompt",) if self.prompt_field and not self.completion_field else ()

    @property
    def fields_beside(self) -> dict[str, str]:
        """The well-known fields that belong to a record's conversation or prompt, each with its name in the file."""
        lacks_prompt = self.chosen_field and not (self.prompt_field or self.text_template)
        main = (
            self.chat_field or self.prompt_field or self.chosen_field or (self.target_field and self.text_field) or ""
        )
        outer, dot, own = main.rpartition(".")
        keys = [
            *(_BESIDE_CONVERSATIONS if self.reads_conversations else ()),
            *(["history"] if self.reads_conversations and not self.chat_field else ()),
            *(("prompt", *LIKELY_PROMPTS) if lacks_prompt else ()),
        ]
        names = {key: key if own.lstrip("-").isdecimal() else outer + dot + key for key in keys}
        for key in () if self.chat_field else _BESIDE_PROMPTS.get(own.lower(), ()):
            names[key] = outer + dot + (key.upper() if own.isupper() else key.title() if own.istitle() else key)
        taken = {main, self.completion_field, self.target_field, self.pair_field, self.tools_field, *self.ignore_field}
        taken.update((self.chosen_field, self.rejected_field, self.label_field))
        taken.update(TextTemplate(self.text_template).names if self.text_template else ())
        names = {key: name for key, name in names.items() if name not in taken}
        return names | ({"tools": self.tools_field} if self.tools_field else {})

    def _require_agreement(self) -> None:
        given = {each.name for each in fields(self) if getattr(self, each.name) != each.default}
        for name, partners in _NEEDS.items():
            if name in given and given.isdisjoint(partners):
                raise UsageError(f"{flag(name)} needs {' or '.join(map(flag, partners))}.")
        for name, rivals in _EXCLUDES.items():
            if name in given and (rival := next((each for each in rivals if each in given), None)):
                raise UsageError(f"{flag(name)} and {flag(rival)} do not go together. Leave one of them out.")
        if self.label_field and self.prompt_field and not self.completion_field:
            raise UsageError("--label-field judges the answer to --prompt-field, so it needs --completion-field.")


def _class_names(given: str | tuple[str | int, ...]) -> tuple[str, ...]:
    names = tuple(str(name).strip() for name in (given.split(",") if isinstance(given, str) else given))
    if "" in names or len(set(names)) < len(names):
        raise UsageError(f"--label-names {','.join(names)} has an empty or a repeated name. Name each class once.")
    return names
