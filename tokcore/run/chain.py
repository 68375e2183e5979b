"""All that happens to a record before it is written. The graph, the definition and `verify --sample` follow this."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from tokcore.chat.exchanges import JoinInput, JoinMessages
from tokcore.chat.settings import Tuning
from tokcore.core.errors import UsageError
from tokcore.core.units import InputFile
from tokcore.dataset.commit import store_tokenizer
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spec import TokenizerRecord
from tokcore.run.options import RunRequest, WriteOptions
from tokcore.run.recipe import RULES, Recipe
from tokcore.run.splits import DrawSplits
from tokcore.shards.folder import Folder
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, missing_fields, none_has
from tokcore.steps.options import WordLimits
from tokcore.steps.step import Step
from tokcore.steps.words import SpacedWords, WordFilter


@dataclass(frozen=True)
class Chain:
    options: ReadOptions
    field_types: dict[str, str]
    listed: Sequence[Step]  # Those that the user asked for.
    filtering: WordLimits
    tokenizer: TokenizerRecord
    tokenizing: EncodeOptions
    tuning: Tuning
    writing: WriteOptions

    @property
    def steps(self) -> list[Step]:
        first: list[Step] = []
        by_prompt = bool(self.writing.split and not self.writing.split_by)
        if self.tuning.chat:
            first.append(JoinMessages(self.tuning.chat.as_chat, for_steps=bool(self.listed), for_splits=by_prompt))
        elif self.options.fields_beside:
            first.append(JoinInput())
        if self.writing.split:
            first.append(DrawSplits(self.writing))
        return [*first, *self.listed, (SpacedWords if self.tokenizer.width > 1 else WordFilter)(self.filtering)]

    @property
    def reading(self) -> Reading:
        return Reading(self.options, self.field_types, fields_of(self.steps))

    def recipe(self) -> Recipe:
        groups = (self.options, self.filtering, self.tokenizing, self.writing)
        settled = {"field_types": self.field_types, **self.tuning.as_options()}
        if self.writing.split and (self.tuning.chat or self.options.fields_beside or self.listed):
            settled[RULES] = 2
        return Recipe.of(self.tokenizer, *groups, steps=[step.record for step in self.listed], **settled)

    def stored_in(self, folder: Folder) -> "Chain":
        """With the tokenizer's and the steps' files copied into the output, so no worker needs the launcher's disk."""
        spec = store_tokenizer(folder, self.tokenizer)[0].spec_in(folder.root)
        listed = [copy.copy(step) for step in self.listed]
        for step in listed:
            step.files = {name: file.stored_in(folder) for name, file in step.files.items()}
        return replace(self, listed=listed, tokenizer=msgspec.structs.replace(self.tokenizer, spec=spec))


def fields_of(steps: Iterable[Step]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for step in steps for name in (*step.fields, *step.rare_fields)))


def require_fields(files: Sequence[InputFile], request: RunRequest, steps: Sequence[Step]) -> None:
    askers = {name: f"the fields of the step {step.use}" for step in reversed(steps) for name in step.fields}
    named = {request.writing.split_by: "--split-by", request.reading.tools_field: "--tools-field"}
    askers |= {name: flag for name, flag in named.items() if name}
    for name in missing_fields(files, request.reading, list(askers)):
        raise UsageError(f"{none_has(files, name)} Check {askers[name]}.")
