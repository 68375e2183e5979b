"""All that happens to a record before it is written. The graph, the definition and `verify --sample` follow this.

A `TextChain` reads records, runs the steps, and stores the text. A `Chain` tokenizes them instead.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from tokcore.chat.cleaned import Cleaning
from tokcore.chat.exchanges import JoinInput, JoinMessages, Kind
from tokcore.chat.settings import Tuning
from tokcore.chat.tags import JoinWords
from tokcore.core.blocks import Block
from tokcore.core.columns import LABEL, is_within
from tokcore.core.errors import UsageError
from tokcore.core.options import Options, that_are_set
from tokcore.core.schema import Field, Schema, stored_type
from tokcore.core.units import InputFile
from tokcore.dataset.commit import store_tokenizer
from tokcore.dataset.manifest import TEXT_DTYPE, Manifest
from tokcore.encoders.options import NO_TOKENIZER, EncodeOptions
from tokcore.encoders.spec import TokenizerRecord
from tokcore.run.blueprint import RULES, Blueprint
from tokcore.run.erasure import require_unstained
from tokcore.run.options import RunRequest, WriteOptions
from tokcore.run.splits import DrawSplits
from tokcore.run.tokenization import sequences_of
from tokcore.shards.folder import Folder
from tokcore.sources.fields import type_inside
from tokcore.sources.files import FoundInputs, find_files
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, first_records, missing_fields, none_has, settle_crawl, settle_types
from tokcore.sources.text_datasets import settle_datasets
from tokcore.steps.execution import with_late_masks
from tokcore.steps.options import WordLimits
from tokcore.steps.step import BuiltInStep, Step
from tokcore.steps.words import SpacedWords, WordFilter

_STORED_TEXT = "text"


@dataclass(frozen=True)
class TextChain:
    options: ReadOptions
    field_types: dict[str, str]  # Of the label and the kept fields.
    listed: Sequence[Step]  # The steps that the user asked for.
    filtering: WordLimits
    writing: WriteOptions
    cleaning: Cleaning = field(default=Cleaning(), kw_only=True)

    @staticmethod
    def of(
        request: RunRequest, files: Sequence[InputFile], steps: Sequence[Step], published: Manifest | None
    ) -> "TextChain":
        """The fields get the types that they have in `published`, or else those of the input's first records."""
        reading, cleaning = request.reading, Cleaning()
        types = settle_types(files, reading, published.settings.field_types if published else {})
        if not request.tokenizes:
            sample = first_records(files, reading, Reading(reading, types).fields())
            cleaning = Cleaning.settled(reading, request.tuning, sample, published.schema if published else None)
        return TextChain(reading, types, steps, request.filtering, request.writing, cleaning=cleaning)

    @property
    def steps(self) -> list[Step]:
        first: list[Step] = []
        by_prompt = bool(self.writing.split and not self.writing.split_by)
        if self.options.reads_conversations:
            kind = Kind(self._as_chat, self.options.parts)
            first.append(JoinMessages(kind, for_steps=bool(self.listed), for_splits=by_prompt))
        elif self.options.word_label_field:
            first.append(JoinWords(list(map(str, self.options.label_names))))
        elif self.options.fields_beside:
            first.append(JoinInput())
        if self.writing.split:
            first.append(DrawSplits(self.writing))
        return [*first, *with_late_masks(self.listed), self._word_filter]

    @property
    def reading(self) -> Reading:
        fields = (name for _, name in _input_fields(self.steps, with_rare=True))
        return Reading(self.options, self.field_types, tuple(dict.fromkeys(fields)))

    @property
    def input_fields(self) -> list[str]:
        """Those that the user's steps need, and that no earlier step adds."""
        return list(dict.fromkeys(name for _, name in _input_fields(self.listed)))

    @property
    def schema(self) -> Schema:
        """What the records hold in the end. It refuses a step that adds a field under a name that is taken."""
        has_label = bool(self.options.label_field)
        fields = [Field(name, kind, has_label and name == LABEL) for name, kind in self.field_types.items()]
        owners = {
            each.name: "the label of --label-field" if each.is_label else f"the field of --keep-field {each.name}"
            for each in fields
        }
        content, words = self._content, self.options.word_label_field and self.options.text_field
        if words in owners and not all(isinstance(step, BuiltInStep) for step in self.listed):
            raise UsageError(
                f"--keep-field {words} would keep what your step may mask across several words. Leave it out, "
                "or first write the masked words with --tokenizer none, and tokenize that dataset."
            )
        for name in owners.keys() & content.columns:
            raise UsageError(f"--keep-field {name} clashes with a column that tokcore writes. Leave it out.")
        for step in self.listed:
            for name, kind in step.adds.items():
                if name in owners or content.is_taken(name):
                    cure = "Leave one of them out" if name in owners else "Leave the step out"
                    raise UsageError(
                        f"The step {step.use} adds the field {name!r}, which clashes with "
                        f"{owners.get(name, 'a column that tokcore writes')}. {cure}, or give its field another name."
                    )
                owners[name] = f"the field that the earlier step {step.use} adds"
                fields.append(Field(name, kind))
        return msgspec.structs.replace(content, fields=(*content.fields, *fields))

    def as_stored(self, block: Block) -> Iterator[Block]:
        """What follows the steps, in place of a tokenizer."""
        block = self.cleaning.applied_to(block, self.options) if self.cleaning.types else block
        yield replace(block, records=self._content.measured(block.records))

    def blueprint(self) -> Blueprint:
        given = {"as_chat": self.cleaning.as_chat, "json_messages": self.cleaning.json_messages}
        blueprint = self._blueprint(None, **that_are_set(given))
        return msgspec.structs.replace(
            blueprint, options=blueprint.options | {"tokenizer": NO_TOKENIZER, "dtype": TEXT_DTYPE}
        )

    def _blueprint(self, record: TokenizerRecord | None, *tokenizing: Options, **tuning: Any) -> Blueprint:
        groups = (self.options, self.filtering, *tokenizing, self.writing)
        settled = {"field_types": {**self.cleaning.types, **self.field_types}, **tuning}
        if self.writing.split and (self.options.reads_conversations or self.options.fields_beside or self.listed):
            settled[RULES] = 2
        blueprint = Blueprint.of(record, *groups, steps=[step.record for step in self.listed], **settled)
        return msgspec.structs.replace(blueprint, schema=self.schema)

    def stored_in(self, folder: Folder) -> Self:
        """With the steps' files copied into the output, so that no worker needs the launcher's disk."""
        listed = [copy.copy(step) for step in self.listed]
        for step in listed:
            step.files = {name: file.stored_in(folder) for name, file in step.files.items()}
        return replace(self, listed=listed)

    @property
    def _content(self) -> Schema:
        """What the records hold beside their fields."""
        fields = tuple(Field(name, kind, is_content=True) for name, kind in self.cleaning.types.items())
        return Schema(fields=fields, parts=self.options.parts) if fields else Schema(text=_STORED_TEXT)

    @property
    def _as_chat(self) -> bool:
        return self.cleaning.has_messages

    @property
    def _word_filter(self) -> Step:
        return WordFilter(self.filtering)


@dataclass(frozen=True)
class Chain(TextChain):
    tokenizer: TokenizerRecord
    tokenizing: EncodeOptions
    tuning: Tuning

    @property
    def _content(self) -> Schema:
        return Schema(sequences=sequences_of(self.options, self.tokenizing, self.tuning), parts=self.options.parts)

    @property
    def _as_chat(self) -> bool:
        return bool(self.tuning.chat and self.tuning.chat.as_chat)

    @property
    def _word_filter(self) -> Step:
        return (SpacedWords if self.tokenizer.width > 1 else WordFilter)(self.filtering)

    def blueprint(self) -> Blueprint:
        return self._blueprint(self.tokenizer, self.tokenizing, **self.tuning.as_options())

    def stored_in(self, folder: Folder) -> Self:
        """With the tokenizer's files too."""
        spec = store_tokenizer(folder, self.tokenizer)[0].spec_in(folder.root)
        return replace(super().stored_in(folder), tokenizer=msgspec.structs.replace(self.tokenizer, spec=spec))


def open_inputs(
    paths: Iterable[str], output: str | None, reading: ReadOptions, keeps_text: bool = False
) -> tuple[FoundInputs, ReadOptions]:
    """How every command begins to read. Gives the files, and the options with what follows from those."""
    inputs = find_files(paths, output)
    for dataset in inputs.datasets:
        require_unstained(dataset.version, "Nothing was read")
    return inputs, settle_crawl(inputs.files, settle_datasets(inputs.files, inputs.datasets, reading), keeps_text)


def _input_fields(steps: Iterable[Step], with_rare: bool = False) -> Iterator[tuple[Step, str]]:
    """The fields that steps need and that no earlier step adds."""
    added: dict[str, str] = {}
    for step in steps:
        for name in (*step.fields, *step.rare_fields) if with_rare else step.fields:
            if outer := max((each for each in added if is_within(name, each)), key=len, default=None):
                _require_part(step, name, outer, added[outer])
            else:
                yield step, name
        added |= step.adds


def _require_part(step: Step, name: str, field: str, kind: str) -> None:
    inner = stored_type(kind)
    for key in name.removeprefix(field).split(".")[1:]:
        if (inner := type_inside(inner, key)) is None:
            raise UsageError(f"The step {step.use} needs {name!r}, but {field!r} is {kind}. Check the step's fields.")


def require_fields(files: Sequence[InputFile], request: RunRequest, steps: Sequence[Step]) -> None:
    """Refuses a field that none of the input's first records has."""
    askers: dict[str, str] = {}
    for step, name in _input_fields(steps):
        askers.setdefault(name, f"the fields of the step {step.use}")
    is_split = all(file.shard and file.shard.split for file in files)
    named = {None if is_split else request.writing.split_by: "--split-by", request.reading.tools_field: "--tools-field"}
    askers |= {name: flag for name, flag in named.items() if name}
    for name in missing_fields(files, request.reading, list(askers)):
        adder = next((step for step in steps if any(is_within(name, each) for each in step.adds)), None)
        hint = f" The step {adder.use} adds it, but only for the steps after it." if adder else ""
        raise UsageError(f"{none_has(files, name)}{hint} Check {askers[name]}.")
