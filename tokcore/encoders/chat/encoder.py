"""Conversations to ids and a loss mask."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.errors import UsageError, suggestion
from tokcore.core.ragged import Ragged
from tokcore.encoders.chat.aligning import token_edges
from tokcore.encoders.chat.conversation import Conversation
from tokcore.encoders.chat.encoded import Encoded, mask_of
from tokcore.encoders.chat.literals import Literals
from tokcore.encoders.chat.refusals import NOT_LOCATED, Refused
from tokcore.encoders.chat.renderer import Rendered, Renderer
from tokcore.encoders.chat.spec import ChatSpec
from tokcore.encoders.chat.template import Template
from tokcore.encoders.chat.vocabulary import ByteVocabulary, Text, Vocabulary
from tokcore.encoders.engine_cache import engine_for
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spec import TokenizerSpec

_RESERVED = ("messages", "tools", "add_generation_prompt")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|<(?:start|end)_of_\w+>")
_MOST_RENDERERS = 64


class ChatEncoder:
    """Safe to share between threads. A row depends on its own conversation alone."""

    def __init__(self, spec: TokenizerSpec, options: EncodeOptions, chat: ChatSpec) -> None:
        self.spec, self.options, self.chat = spec, options, chat
        self._templates = _templates(chat)
        self._vocabulary = vocabulary = _vocabulary(spec, options, chat, self._templates)
        self._literals = Literals(() if options.parse_special_tokens else vocabulary.special)
        self._renderers = lru_cache(_MOST_RENDERERS)(self._renderer)

    def __reduce__(self) -> tuple[object, ...]:
        return ChatEncoder, (self.spec, self.options, self.chat)

    def unknown_tokens(self) -> list[str]:
        """What the template writes as control tokens, and the tokenizer would cut into pieces."""
        written = _CONTROL_TOKEN.findall(self._renderers(0, "{}").sample())
        markers = self._vocabulary.markers  # The byte tokenizer has none, and is meant to spell everything out.
        return [token for token in dict.fromkeys(written) if markers and not any(token in each for each in markers)]

    def encode(self, conversations: Sequence[Conversation]) -> Encoded:
        """Neither truncates nor pads. A template that does too much work is a TokcoreError."""
        texts, edges, refused, left_out = [], [], {}, {}
        for row, conversation in enumerate(conversations):
            try:
                text, own, lost = self._render(conversation)
                if lost:
                    left_out[row] = lost
            except Refused as refusal:
                text, own, refused[row] = Text(""), [], Refused(refusal.reason, refusal.detail)  # Less its frames.
            texts.append(text)
            edges.append(own)
        try:
            array = pa.array([each.text for each in texts], pa.large_string())
        except UnicodeEncodeError:  # JSON can spell half a character.
            texts = [each._replace(text=_SURROGATE.sub("\ufffd", each.text)) for each in texts]
            array = pa.array([each.text for each in texts], pa.large_string())
        ids = self._vocabulary.encode(texts, array)
        if self.chat.train_on == "all" and not any(edges):
            return Encoded(ids, Ragged.filled(np.int8(1), ids.lengths), refused, left_out)
        places, unsure = token_edges(self._vocabulary, texts, array, ids, edges)
        trained = mask_of(ids, places[::2], places[1::2])
        if self.chat.train_on == "all":
            trained = Ragged(1 - trained.values, trained.offsets)
        if not unsure:
            return Encoded(ids, trained, refused, left_out)
        detail = "An answer starts or ends inside a word, and tokcore cannot tell at which token. Use --train-on all."
        lengths = ids.lengths
        lengths[list(unsure)] = 0
        refused |= {row: Refused(NOT_LOCATED, detail) for row in unsure}
        return Encoded(ids.head(lengths), trained.head(lengths), dict(sorted(refused.items())), left_out)

    def _render(self, conversation: Conversation) -> Rendered:
        number, switches = -1 if conversation.tools else 0, "{}"
        if variables := conversation.variables:
            # A switch such as enable_thinking changes how a turn begins, which a renderer learns once.
            own = {name: value for name, value in variables.items() if _is_switch(value)}
            switches = json.dumps({name: own[name] for name in sorted(self._templates[number].names & own.keys())})
            conversation = replace(conversation, variables={name: variables[name] for name in variables.keys() - own})
        return self._renderers(number, switches).render(conversation)

    def _renderer(self, number: int, switches: str) -> Renderer:
        template = self._templates[number].with_variables(json.loads(switches))
        return Renderer(template, self._vocabulary, self._literals, self.chat)


def _is_switch(value: Any) -> bool:
    return (
        bool(re.fullmatch(r"\w{0,16}", value))
        if isinstance(value, str)
        else not (value and isinstance(value, list | dict))
    )


def _templates(chat: ChatSpec) -> list[Template]:
    """The first is for conversations without tools, and the last for those with."""
    if "default" not in chat.templates:
        known = ", ".join(sorted(chat.templates)) or "none"
        raise UsageError(f"The tokenizer has no default chat template (it has {known}). Give one with --chat-template.")
    if taken := [name for name in _RESERVED if name in chat.variables]:
        raise UsageError(f"The chat template's variable {taken[0]} is set by tokcore. Leave it out.")
    try:
        today = datetime.fromisoformat(chat.date).replace(tzinfo=None)
    except ValueError:
        raise UsageError(f"The date {chat.date!r} cannot be read. Give one such as 2025-01-31.") from None
    names = [name for name in ("default", "tool_use") if name in chat.templates]
    variables = chat.special_tokens | chat.variables
    found = [
        Template("" if name == "default" else f" {name}", chat.templates[name], variables, today) for name in names
    ]
    read = {name for each in found for name in each.names}
    for name in chat.variables.keys() - read:
        cure = "Mend that --template-var, or leave it out."
        raise UsageError(f"The chat template reads no variable {name}.{suggestion(name, read)} {cure}")
    return found


def _vocabulary(spec: TokenizerSpec, options: EncodeOptions, chat: ChatSpec, templates: list[Template]) -> Vocabulary:
    engine = engine_for(spec, msgspec.structs.replace(options, parse_special_tokens=True))
    if spec.family == "bytes":
        return ByteVocabulary(engine)
    for name, token in chat.special_tokens.items():
        if token and any(name in each.names for each in templates) and engine.find_token(token) is None:
            raise UsageError(
                f"The chat template writes the {name} {token!r}, which is not a token of {spec.name}. "
                "Give the model's tokenizer.json, or a folder that holds it."
            )
    named = set(chat.special_tokens.values())
    if spec.family == "sentencepiece":
        from tokcore.encoders.chat.spm_vocabulary import SentencePieceVocabulary

        source = "\n".join(each.source for each in templates)
        return SentencePieceVocabulary(spec.read_files()["*.model"], spec.name, named, source)
    from tokcore.encoders.chat.hf_vocabulary import HuggingFaceVocabulary
    from tokcore.encoders.hf.engine import HuggingFaceEngine

    if isinstance(engine, HuggingFaceEngine):
        return HuggingFaceVocabulary(engine, named, protects=not options.parse_special_tokens)
    raise UsageError(f"{spec.name} cannot tokenize conversations. Use a Hugging Face or SentencePiece tokenizer.")
