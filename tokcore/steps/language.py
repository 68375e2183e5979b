"""Stores each text's language, as Compact Language Detector 2 tells it, and can keep texts by it."""

from functools import partial
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import force_setattr

from tokcore.core.blocks import Block
from tokcore.core.errors import UsageError, suggestion
from tokcore.core.options import Name, Options, Positive, option
from tokcore.steps.added_fields import require_field_name
from tokcore.steps.options import Share
from tokcore.steps.step import BuiltInStep, import_extra

_MOST_CHARS = 1_000_000  # CLD2 works out its percentages in 32 bits.
_THEIR_CODES = {"he": ["iw"], "jv": ["jw"], "nb": ["no"], "fil": ["tl"], "zh": ["zh", "zh-hant"], "zh-hans": ["zh"]}
_STORED_CODES = {"iw": "he", "jw": "jv", "zh-hant": "zh", "un": None}
# CLD2 refuses a text that has a control character or a noncharacter.
_REFUSED = (
    r"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\x{fdd0}-\x{fdef}"
    + "".join(rf"\x{{{plane:x}fffe}}\x{{{plane:x}ffff}}" for plane in range(17))
    + "]"
)


class LanguageOptions(Options, frozen=True, kw_only=True):
    keep: Annotated[tuple[Name, ...], option("language codes, such as en,de; all by default", "CODE,CODE")] = ()
    min: Annotated[Share, option("the lowest share of the text that is in these languages", "SHARE")] = 0.0
    guess: Annotated[bool, option("guess where a text is too short to be sure")] = True
    max_chars: Annotated[Positive, option("judge a text by so many characters at its start", "N")] = 100_000
    field: Annotated[
        Name | None, option("store the language as F and its share as F_score; language by default", "F")
    ] = None

    def __post_init__(self) -> None:
        force_setattr(self, "keep", tuple(sorted({code.lower() for code in self.keep})))
        require_field_name(self.field)
        if self.min and not self.keep:
            raise UsageError("min needs keep. For any language, add the step 'where field=language_score min=...'.")
        if self.max_chars > _MOST_CHARS:
            raise UsageError(f"max_chars cannot be {self.max_chars}: give at most {_MOST_CHARS}.")


class Language(BuiltInStep[LanguageOptions]):
    name = "language"
    options_type = LanguageOptions
    extras = ("language",)

    def __init__(self, options: LanguageOptions, folder: str = "") -> None:
        super().__init__(options, folder)
        cld2 = import_extra("pycld2", "language")
        self.version = f"1, CLD2 {cld2.VERSION}"
        field = options.field or self.name
        self.adds = {field: "string", f"{field}_score": "float"}
        # Without `keep` the fields are all that it is for, so a clash is refused.
        self.settling = "free_names" if options.keep and not options.field else None
        names = {name.lower(): code.lower() for name, code in cld2.LANGUAGES if name in cld2.DETECTED_LANGUAGES}
        known = {*names.values(), *_THEIR_CODES}
        for code in options.keep:
            if code not in known:
                nearest = names.get(code) or code.replace("_", "-").partition("-")[0]
                raise UsageError(f"Unknown language {code}.{suggestion(nearest, known)} Give codes such as en,de.")
        self._kept = {theirs for code in options.keep for theirs in _THEIR_CODES.get(code, [code])}

    def apply(self, block: Block) -> Block:
        cld2 = import_extra("pycld2", "language")
        detect = partial(cld2.detect, isPlainText=True, bestEffort=self.options.guess)
        faults, codes, shares = [], [], []
        for text in self._heads(block.texts):
            try:
                found = detect(text)[2]
            except cld2.error:
                found = detect(pc.replace_substring_regex(text.decode(), _REFUSED, " ").as_py())[2]
            faults.append(self._fault_of(found) if self._kept else "")
            code = found[0][1].lower()
            codes.append(_STORED_CODES.get(code, code))
            shares.append(found[0][2] / 100 if codes[-1] else None)
        language, score = self.adds
        block = block.with_codes(language, codes).with_field(score, pa.array(shares, pa.float64()))
        rules = np.array(faults, str)
        return self.drop(block, {rule: rules == rule for rule in ("unknown", "other", "mixed")})

    def _heads(self, texts: pa.Array) -> list[bytes]:
        if (pc.max(pc.binary_length(texts)).as_py() or 0) > self.options.max_chars:
            texts = pc.utf8_slice_codeunits(texts, 0, self.options.max_chars)
        return texts.cast(pa.large_binary()).to_pylist()

    def _fault_of(self, found: tuple[tuple[str, str, int, float], ...]) -> str:
        """`found` has the name, code, percentage and score of three languages, the likeliest first."""
        likeliest = found[0][1].lower()
        if likeliest not in self._kept:
            return "unknown" if likeliest == "un" else "other"
        share = sum(percent for _, code, percent, _ in found if code.lower() in self._kept) / 100
        return "mixed" if share < self.options.min else ""
