"""The options that say what a model is to learn from a record."""

import datetime
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec.structs import force_setattr

from tokcore.core.columns import RECORDS_IN_PARTS
from tokcore.core.errors import UsageError
from tokcore.core.options import Name, Options, Positive, flag, option
from tokcore.encoders.options import NO_TOKENIZER, EncodeOptions
from tokcore.sources.options import ReadOptions

_FOR_TEMPLATES = ("as_chat", "chat_template", "template_vars", "chat_date")
_FOR_CONVERSATIONS = (*_FOR_TEMPLATES, "json_messages", "train_on", "allow_loss")
MAY_BE_LOST = ("reasoning", "system", "tools", "template_vars", "control_tokens", "words")
_SET_BY_TOKCORE = ("messages", "add_generation_prompt")


def _read_variables(given: Any, _folder: str) -> dict[str, Any]:
    """Takes NAME=VALUE, or a table. `False` is read as the boolean too, since Jinja takes that string for true."""
    if isinstance(given, Mapping):
        try:
            return json.loads(json.dumps(dict(given), allow_nan=False))
        except (TypeError, ValueError):
            raise UsageError("template_vars takes strings, numbers, booleans, and lists or tables of those.") from None
    name, equals, value = str(given).partition("=")
    if not equals or not name.isidentifier():
        raise UsageError(f"Cannot read --template-var {given}. Write it as enable_thinking=false.")
    try:
        return {name: json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))}
    except ValueError:
        return {name: value}


class TuningOptions(Options, frozen=True, kw_only=True):
    """Fine-tuning"""

    as_chat: Annotated[
        bool,
        option(
            "render string prompts and completions with the chat template; any option for the template implies this"
        ),
    ] = False
    chat_template: Annotated[
        Name | None,
        option("a Jinja file, or another model's folder or name, to take the template from", "PATH", path="if-found"),
    ] = None
    template_vars: Annotated[
        tuple[dict[str, Any], ...],
        option(
            "a variable for the chat template, such as enable_thinking=false; repeat it for more",
            "NAME=VALUE",
            each=("template_var", _read_variables),
        ),
    ] = ()
    train_on: Annotated[
        Literal["assistant", "last", "all"] | None,
        option("train every answer (the default), the last answer, or all tokens"),
    ] = None
    chat_date: Annotated[
        datetime.date | None, option("the date for templates that print today's; 2024-07-26 by default", "YYYY-MM-DD")
    ] = None
    allow_loss: Annotated[
        tuple[Name, ...],
        option(
            f"what the template or the tokenizer may leave out or spell out, among {', '.join(MAY_BE_LOST)}", "KIND"
        ),
    ] = ()
    json_messages: Annotated[
        bool,
        option("with --tokenizer none, leave room for tools and reasoning that the first records lack"),
    ] = False
    max_target_length: Annotated[
        Positive | None, option("truncate targets to N tokens, markers included; --max-length by default", "N")
    ] = None

    def __post_init__(self) -> None:
        kinds = sorted({kind.strip() for each in self.allow_loss for kind in each.split(",")})
        force_setattr(self, "allow_loss", tuple(kinds))
        for kind in set(kinds).difference(MAY_BE_LOST):
            raise UsageError(f"--allow-loss cannot be {kind!r}: give some of {', '.join(MAY_BE_LOST)}.")
        for name in self.variables.keys() & _SET_BY_TOKCORE:
            raise UsageError(f"--template-var cannot set {name}, which tokcore gives the template. Leave it out.")

    @property
    def variables(self) -> dict[str, Any]:
        return {name: value for each in self.template_vars for name, value in each.items()}

    @property
    def asks_for_a_template(self) -> bool:
        return any(getattr(self, name) for name in _FOR_TEMPLATES)

    def require_fit(self, reading: ReadOptions, tokenizing: EncodeOptions) -> None:
        if "words" in self.allow_loss and not reading.word_label_field:
            raise UsageError("--allow-loss words needs --word-label-field.")
        for name in _FOR_CONVERSATIONS:
            if getattr(self, name) not in (None, False, (), ("words",)) and not reading.reads_conversations:
                raise UsageError(f"{flag(name).replace('vars', 'var')} needs --chat-field or --prompt-field.")
        if self.max_target_length and not reading.target_field:
            raise UsageError("--max-target-length needs --target-field.")
        if reading.chat_field and tokenizing.eos:
            raise UsageError("A chat template ends each turn itself. Leave out --eos and --eos-token.")
        if self.json_messages and tokenizing.tokenizer not in (NO_TOKENIZER, (NO_TOKENIZER,)):
            raise UsageError("--json-messages needs --tokenizer none.")
        if reading.parts:
            self._require_fit_for_parts(reading, tokenizing)

    def _require_fit_for_parts(self, reading: ReadOptions, tokenizing: EncodeOptions) -> None:
        records = RECORDS_IN_PARTS[len(reading.parts)]
        if tokenizing.pad:
            raise UsageError(f"Trainers pad {records} themselves, once they have joined their parts. Leave out --pad.")
        if self.train_on:
            raise UsageError(f"With {records}, the trainer decides what is trained. Leave out --train-on.")
        if tokenizing.eos and len(reading.parts) == 1:
            raise UsageError("A model is to go on after a prompt, so it gets no EOS. Leave out --eos and --eos-token.")
