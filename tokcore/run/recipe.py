"""The tokenizer, steps and options that define a dataset."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tokcore.core.errors import DatasetError
from tokcore.core.options import Options, describe_change, flag, flatten, that_are_set
from tokcore.dataset.manifest import Manifest
from tokcore.encoders.engine import Corrections
from tokcore.encoders.spec import CONVERTED, TokenizerRecord
from tokcore.shards.folder import Folder
from tokcore.steps.options import WordLimits
from tokcore.steps.step import StepRecord, step_differences

_NOT_PLAIN_TEXT = ("chat_field", "completion_field", "target_field")  # These jobs put in special tokens of their own.
# An option that tokcore sets for the jobs whose records once came out otherwise, so that such work is not reused.
RULES = "rules"


class Recipe(msgspec.Struct, frozen=True):
    tokenizer: TokenizerRecord
    options: dict[str, Any]

    @classmethod
    def of(
        cls, tokenizer: TokenizerRecord, *groups: Options, steps: Sequence[StepRecord] = (), **settled: Any
    ) -> "Recipe":
        options = {name: value for group in groups for name, value in flatten(group).items()} | settled
        return cls(tokenizer, options | that_are_set({"steps": msgspec.json.decode(msgspec.json.encode(steps))}))

    @property
    def definition(self) -> str:
        """A hash of all that shapes records and ids."""
        spec = self.tokenizer.spec
        content = (
            spec.sha256_with(_felt(spec.corrections, self.options)),
            spec.engine_version,
            _defining(self.options),
        )
        return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()

    def differences(self, published: Manifest) -> list[str]:
        found = tokenizer_differences(published.tokenizer, self.tokenizer, self.options)
        found += step_differences(steps_in(published.options), steps_in(self.options))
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


def tokenizer_differences(
    old: TokenizerRecord, new: TokenizerRecord, options: Mapping[str, Any] | None = None
) -> list[str]:
    """With a job's `options`, only those that the job would feel."""
    before, now = old.spec, new.spec
    then, since = (_felt(spec.corrections, options) for spec in (before, now))
    if options is None and old.vocab_size == new.vocab_size and not (then.special_tokens and since.special_tokens):
        # Only the way to find a special token in text differs, so the ids of two datasets still mean the same.
        then, since = (msgspec.structs.replace(each, special_tokens={}) for each in (then, since))
    if before.sha256_with(then) != now.sha256_with(since):
        if before.name != now.name:
            return [f"the tokenizer was {before.name}, now {now.name}"]
        if {file.sha256 for file in before.files.values()} != {file.sha256 for file in now.files.values()}:
            return [f"the files of the tokenizer {now.name} have changed"]
        is_converted = now.family == CONVERTED != before.family
        changes = ["the engine"] * is_converted + since.changed_since(then)
        if then == Corrections() and (is_converted or before.settings == now.settings):
            return [
                f"its ids do not follow the configuration of the tokenizer {now.name} as transformers reads it, "
                f"which changes {', '.join(changes)}"
            ]
        return [f"the configuration of the tokenizer {now.name} has changed"]
    if before.engine_version != now.engine_version:
        return [f"the tokenizer's engine was {before.engine} {before.engine_version}, now {now.engine_version}"]
    return []


def _felt(corrections: Corrections, options: Mapping[str, Any] | None) -> Corrections:
    """Without those that cannot change the job's ids, so that they make no dataset stale."""
    if options is None:
        return msgspec.structs.replace(corrections, ids={})
    is_plain_text = not any(options.get(name) for name in _NOT_PLAIN_TEXT)
    used = [role for role in corrections.ids if not is_plain_text or options.get(role)]
    return msgspec.structs.replace(
        corrections,
        special_tokens={} if is_plain_text and not options.get("parse_special_tokens") else corrections.special_tokens,
        ids={role: corrections.ids[role] for role in used if not options.get(f"{role}_token")},
    )


def refuse_replacing(folder: Folder, differences: Sequence[str]) -> None:
    if differences:
        raise DatasetError(
            f"{folder.root} holds another dataset: {'; '.join(differences)}. "
            "Give --overwrite to replace it, or another --output."
        )


def _defining(options: dict[str, Any]) -> dict[str, Any]:
    # The tokenizer counts by its content, and the label's type stands in field_types whether given or inferred.
    return {name: value for name, value in that_are_set(options).items() if name not in ("tokenizer", "label_type")}
