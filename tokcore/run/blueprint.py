"""The tokenizer, steps and options that define a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tokcore.core.errors import DatasetError
from tokcore.core.options import Options, describe_change, flag, flatten, json_digest, that_are_set
from tokcore.core.schema import Schema
from tokcore.dataset.manifest import Manifest
from tokcore.encoders.options import NO_TOKENIZER
from tokcore.encoders.spec import TokenizerRecord, TokenizerSpec
from tokcore.shards.folder import Folder
from tokcore.steps.options import WordLimits
from tokcore.steps.step import StepRecord, step_differences

# Raise this when a change to tokcore gives some job other shards or receipts. Every unit is then done again, once.
EDITION = 4
# An option that tokcore sets where a split does not follow from the record's final text, as it does in older datasets.
RULES = "rules"
EXCLUDE = "exclude"


class Blueprint(msgspec.Struct, frozen=True):
    tokenizer: TokenizerRecord | None
    options: dict[str, Any]
    schema: Schema | None = None  # It follows from the options. A user's own pipeline knows it only by its blocks.

    @classmethod
    def of(
        cls, tokenizer: TokenizerRecord | None, *groups: Options, steps: Sequence[StepRecord] = (), **settled: Any
    ) -> "Blueprint":
        options = {name: value for group in groups for name, value in flatten(group).items()} | settled
        return cls(tokenizer, options | that_are_set({"steps": msgspec.json.decode(msgspec.json.encode(steps))}))

    @property
    def definition(self) -> str:
        """A hash of all that shapes records and ids, but for the lists of `exclude`, which touch only some units."""
        engine = (self.tokenizer.spec.key, self.tokenizer.spec.engine_version) if self.tokenizer else ()
        return json_digest((EDITION, *engine, _defining(self.options)))

    @property
    def with_lists(self) -> str:
        """The definition and those lists."""
        return json_digest((self.definition, list_hashes(self.options)))

    def differences(self, published: Manifest) -> list[str]:
        before, now = published.tokenizer, self.tokenizer
        if before and now:
            found = tokenizer_differences(before.spec, now.spec)
        else:
            names = (each.spec.name if each else NO_TOKENIZER for each in (before, now))
            found = describe_change("the tokenizer", *names)
        found += step_differences(steps_in(_defining(published.options)), steps_in(_defining(self.options)))
        # Through its group, since a manifest may say 0 words where the group says no limit.
        old, new = _defining(published.options | flatten(published.recorded(WordLimits))), _defining(self.options)
        for name in dict.fromkeys([*new, *old]):
            if name not in ("steps", RULES):
                title = "the fields' types" if name == "field_types" else flag(name)
                found += describe_change(title, old.get(name), new.get(name))
        may_move = new.get("chat_field") or new.get("completion_field") or published.counts.changed
        if old.get("split") and RULES in new and RULES not in old and (may_move or not new.get("steps")):
            found.append("its splits were drawn by an earlier rule, so some held-out records would move to train")
        return found


def steps_in(options: Mapping[str, Any]) -> list[StepRecord]:
    return msgspec.convert(options.get("steps") or [], list[StepRecord])


def list_hashes(options: Mapping[str, Any]) -> list[str]:
    """The SHA-256 of each `exclude` step's list."""
    return [step.files["ids"] for step in steps_in(options) if step.use == EXCLUDE]


def tokenizer_differences(before: TokenizerSpec, now: TokenizerSpec) -> list[str]:
    if before.key != now.key:
        if before.name != now.name:
            return [f"the tokenizer was {before.name}, now {now.name}"]
        if {file.sha256 for file in before.files.values()} != {file.sha256 for file in now.files.values()}:
            return [f"the files of the tokenizer {now.name} have changed"]
        return [f"the configuration of the tokenizer {now.name} has changed"]
    if before.engine_version != now.engine_version:
        return [f"the tokenizer's engine was {before.engine} {before.engine_version}, now {now.engine_version}"]
    return []


def refuse_replacing(folder: Folder, differences: Sequence[str]) -> None:
    if differences:
        raise DatasetError(
            f"{folder.root} holds another dataset: {'; '.join(differences)}. "
            "Give --overwrite to replace it, or another --output."
        )


def _defining(options: dict[str, Any]) -> dict[str, Any]:
    if steps := options.get("steps"):
        options = options | {"steps": [step | {"files": {}} if step["use"] == EXCLUDE else step for step in steps]}
    # The tokenizer counts by its content, and the label's type stands in field_types whether given or inferred.
    return {name: value for name, value in that_are_set(options).items() if name not in ("tokenizer", "label_type")}
