"""A precision as a value: the frozen `Policy`, the table of presets, and the policy file."""

import dataclasses
import json
import math
import os
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch

from mezzo import files
from mezzo.errors import UsageError, one_line, suggest

# Version 2 adds "tuning", and 3 the `_OPTIONS`. A policy is written in the lowest version that holds it.
FILE_VERSIONS = (1, 2, 3)
# A dtype with no ops, which PyTorch's stubs leave out.
UINT4: torch.dtype = torch.uint4  # type: ignore[attr-defined]
_UNCHANGED: Any = object()
# The fields that `replace` may set to something other than the preset's value, beside `keep_fp32`.
_OPTIONS = ("fp8_min_width", "activations", "frozen")
_FROZEN_BITS = {"int8": 8, "int4": 4, None: None}


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `tune` measured for a policy, on its calibration batches."""

    OWN_LIST: ClassVar = "the model's own list keeps it"

    reasons: tuple[tuple[str, str], ...]
    """Each glob, and why it is kept."""
    error: float
    tolerance: float
    share_in_16_bits: float
    seconds: float
    fp32_seconds: float
    runs: int

    def lines(self, lowered: str) -> list[str]:
        width = max((len(glob) for glob, _ in self.reasons), default=0)
        verdict = "within" if self.error <= self.tolerance else "ABOVE"
        return [
            *(f"  {glob:<{width}}  {reason}" for glob, reason in self.reasons),
            f"Error {self.error:.2g}, {verdict} the tolerance of {self.tolerance:g}. "
            f"{self.share_in_16_bits:.1%} of the weights are {lowered}.",
            f"One batch takes {self.seconds:.3g} s, and {self.fp32_seconds:.3g} s in fp32. Found in {self.runs} runs.",
        ]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Policy:
    """How a model is stored, computed and updated.

    Make one with `Policy.parse`. The constructor, and every field but these, are internal.

    Attributes:
        keep_fp32: The name globs of the modules and parameters that stay in fp32.
        fp8_min_width: Under an fp8 preset, the width from which a linear layer runs in fp8.
        activations: "int8" if forward keeps its activations for backward in 8 bits, and otherwise None.
        frozen: "int8" or "int4" if frozen matrices are packed in so many bits, and otherwise None.

    Example:
        >>> policy = mezzo.Policy.parse("bf16-true").replace(keep_fp32="lm_head")
        >>> print(mezzo.Runtime(policy, "cpu").policy)
        bf16-true with lm_head in fp32
    """

    name: str
    weights: torch.dtype = torch.float32
    # Whether each trainable bf16 weight keeps the other 16 bits of its fp32 value.
    remainder: bool = False
    # uint8 and uint4 stand for codes of that width, with a scale for each block.
    moments: torch.dtype = torch.float32
    compute: torch.dtype = torch.float32
    tf32: bool = False
    fp8: bool = False
    # A scale for each row, in place of one for each tensor.
    fp8_rowwise: bool = False
    fp8_min_width: int = 0
    activations: str | None = None
    frozen: str | None = None
    reduce: torch.dtype = torch.float32
    scale_loss: bool = False
    trains: bool = True
    # Presets to choose from once the device is known, fastest first.
    candidates: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()
    tuning: Tuning | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def parse(cls, text: "str | os.PathLike[str]") -> "Policy":
        """Look up a preset, or read a policy file.

        Args:
            text: A preset's name in any of its spellings, or the path of a JSON file that `save` wrote.

        Returns:
            The policy.

        Example:
            >>> mezzo.Policy.parse("bf16-mixed")
            Policy.parse('bf16')
        """
        if isinstance(text, os.PathLike):
            return _read(Path(text))
        text = str(text)
        looks_like_file = text.lower().endswith(".json") or os.sep in text or os.path.isfile(text)  # noqa: PTH113
        return _read(Path(text)) if looks_like_file and _spelling(text) not in _NAMES else _preset(text)

    def replace(
        self,
        *,
        keep_fp32: str | Iterable[str] = _UNCHANGED,
        fp8_min_width: int = _UNCHANGED,
        activations: str | None = _UNCHANGED,
        frozen: str | None = _UNCHANGED,
    ) -> "Policy":
        """Make a copy with other settings. Those that are left out stay as they are.

        Args:
            keep_fp32: One glob or several, in place of this policy's. Each matches a whole name or its dotted tail,
                and with `^` in front only a whole name.
            fp8_min_width: For an fp8 preset. A linear layer stays in bf16 if the harmonic mean of its two sizes is
                below this. With 0, its size is no obstacle.
            activations: "int8" keeps what forward saves for backward in 8 bits. None keeps it as it is.
            frozen: "int8" or "int4" packs the matrices that do not train. None leaves them as they are.

        Returns:
            The new policy, without any figures that `tune` measured for this one.

        Example:
            >>> mezzo.Policy.parse("fp16").replace(keep_fp32=["lm_head", "blocks.*.mlp"]).keep_fp32
            ('lm_head', 'blocks.*.mlp')
        """
        changes: dict[str, Any] = {}
        if keep_fp32 is not _UNCHANGED:
            changes["keep_fp32"] = _checked_globs(keep_fp32)
        if fp8_min_width is not _UNCHANGED:
            if not self.fp8:
                raise UsageError(f"fp8_min_width is for the fp8 presets, not {self.name}. Leave it out.")
            if type(fp8_min_width) is not int or fp8_min_width < 0:
                raise UsageError(f"fp8_min_width is a whole number, 0 or more, not {reprlib.repr(fp8_min_width)}.")
            changes["fp8_min_width"] = fp8_min_width
        if activations is not _UNCHANGED:
            if activations not in ("int8", None):
                raise UsageError(f"activations is 'int8' or None, not {reprlib.repr(activations)}.")
            if activations and not self.trains:
                raise UsageError(f"{self.name} is for inference, which saves no activations. Leave activations out.")
            changes["activations"] = activations
        if frozen is not _UNCHANGED:
            if frozen not in list(_FROZEN_BITS):
                raise UsageError(f"frozen is 'int8', 'int4' or None, not {reprlib.repr(frozen)}.")
            changes["frozen"] = frozen
        return dataclasses.replace(self, **changes, tuning=None)

    @property
    def _frozen_bits(self) -> int | None:
        return _FROZEN_BITS[self.frozen]

    @property
    def _lowered(self) -> str:
        """What becomes of a layer that is not kept in fp32."""
        return "packed or in 16 bits" if self.frozen else "in 16 bits"

    @property
    def _options(self) -> dict[str, Any]:
        """Those that differ from the preset's."""
        preset = PRESETS[self.name]
        return {name: getattr(self, name) for name in _OPTIONS if getattr(self, name) != getattr(preset, name)}

    def _bare(self) -> "Policy":
        """Without what `tune` measured, so that it prints on one line."""
        return dataclasses.replace(self, tuning=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that `Policy.parse`, `Runtime` and `--precision` accept.

        Args:
            path: The file. One that exists is replaced in one step.

        Example:
            >>> policy = mezzo.Policy.parse("fp16").replace(keep_fp32="lm_head")
            >>> policy.save("policy.json")
            >>> mezzo.Policy.parse("policy.json") == policy
            True
        """
        fields: dict[str, object] = {"version": 1, "preset": self.name, "keep_fp32": self.keep_fp32}
        if self.tuning is not None:  # JSON has no infinity.
            figures = {
                key: value if math.isfinite(value) else None for key, value in list(vars(self.tuning).items())[1:]
            }
            fields |= {"version": 2, "tuning": {"reasons": dict(self.tuning.reasons), **figures}}
        if self._options:
            fields |= {"version": 3, **self._options}
        files.write_text(Path(path), json.dumps(fields, indent=2) + "\n")

    def __str__(self) -> str:
        phrases = {
            "fp8_min_width": f" from width {self.fp8_min_width}",
            "activations": f", {self.activations or 'exact'} activations",
            "frozen": f", {self.frozen or 'unpacked'} where frozen",
        }
        name = self.name + "".join(phrases[option] for option in self._options)
        if self.tuning is None:
            return f"{name} with {', '.join(self.keep_fp32)} in fp32" if self.keep_fp32 else name
        title = f"{name}, with {'these in fp32:' if self.tuning.reasons else 'nothing in fp32.'}"
        return "\n".join(map(one_line, [title, *self.tuning.lines(self._lowered)]))

    def __repr__(self) -> str:
        kept = f".replace(keep_fp32={self.keep_fp32!r})" if self.keep_fp32 else ""
        options = "".join(f".replace({name}={value!r})" for name, value in self._options.items())
        return f"Policy.parse({self.name!r}){kept}{options}"


PRESETS = {
    policy.name: policy
    for policy in (
        Policy(name="auto", candidates=("bf16", "fp16", "fp32")),
        Policy(name="fp32"),
        Policy(name="tf32", tf32=True),
        Policy(name="bf16", compute=torch.bfloat16),
        Policy(name="fp16", compute=torch.float16, scale_loss=True),
        Policy(name="bf16-split", weights=torch.bfloat16, remainder=True, compute=torch.bfloat16),
        Policy(name="bf16-true", weights=torch.bfloat16, moments=torch.bfloat16, compute=torch.bfloat16),
        Policy(name="bf16-compact", weights=torch.bfloat16, moments=torch.uint8, compute=torch.bfloat16),
        Policy(name="bf16-minimal", weights=torch.bfloat16, moments=UINT4, compute=torch.bfloat16, activations="int8"),
        Policy(name="fp16-true", weights=torch.float16, compute=torch.float16, trains=False),
        Policy(name="int8", compute=torch.bfloat16, frozen="int8"),
        Policy(name="int4", compute=torch.bfloat16, frozen="int4"),
        # torchao's own filter finds no gain at 4096 by 1024, a width of 1638, nor rowwise at 2048 by 4096, one of 2731.
        Policy(name="fp8", compute=torch.bfloat16, fp8=True, fp8_min_width=2048),
        Policy(name="fp8-rowwise", compute=torch.bfloat16, fp8=True, fp8_rowwise=True, fp8_min_width=3072),
    )
}

_OTHER_SPELLINGS = {
    "fp32": ("float32", "32", "32-true", "no"),
    "bf16": ("bfloat16", "bf16-mixed"),
    "fp16": ("float16", "half", "16", "16-mixed"),
    "fp16-true": ("16-true",),
    "fp8": ("float8", "float8-e4m3fn", "fp8-tensorwise"),
}

_NAMES = {spelling: name for name in PRESETS for spelling in (name, *_OTHER_SPELLINGS.get(name, ()))}


def _checked_globs(keep_fp32: str | Iterable[str]) -> tuple[str, ...]:
    several = isinstance(keep_fp32, Iterable) and not isinstance(keep_fp32, str)
    globs = tuple(keep_fp32) if several else (keep_fp32,)
    names = tuple(glob for glob in globs if isinstance(glob, str) and glob)
    if len(names) != len(globs):
        raise UsageError(f"keep_fp32 takes name globs such as ('lm_head', '*.norm'), not {keep_fp32!r:.200}.")
    return names


def _spelling(text: str) -> str:
    return text.strip().lower().removeprefix("torch.").replace("_", "-")


def _preset(text: str) -> Policy:
    spelling = _spelling(text)
    if spelling in _NAMES:
        return PRESETS[_NAMES[spelling]]
    hint = suggest(spelling, _NAMES)
    choices = ", ".join(PRESETS)
    raise UsageError(f"Unknown precision {text[:80]!r}.{hint} Use one of {choices}, or a policy's JSON file.")


def _read(path: Path) -> Policy:
    fields = files.read_json(path, "policy file", "Fix it, or write it with Policy.save.")
    try:
        return _from_fields(fields)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _from_fields(fields: object) -> Policy:
    example = 'A policy file looks like {"version": 1, "preset": "bf16", "keep_fp32": ["lm_head"]}.'
    if not isinstance(fields, dict):
        raise UsageError(f"This is not a policy. {example}")
    version = fields.get("version", 1)
    if version not in FILE_VERSIONS:
        fix = "Upgrade mezzo" if type(version) is int else "Write it as a whole number, with no quotes"
        raise UsageError(f"This release reads versions 1 to 3, not {reprlib.repr(version)}. {fix}.")
    keys = ("version", "preset", "keep_fp32", *_OPTIONS, "tuning")
    for key in fields:
        if key not in keys:
            raise UsageError(f"Unknown key {reprlib.repr(key)}.{suggest(key, keys)} {example}")
    if not isinstance(fields.get("preset"), str) or isinstance(fields.get("keep_fp32"), dict):
        raise UsageError(f"'preset' must be a name, and 'keep_fp32' a list. {example}")
    options = {name: fields[name] for name in _OPTIONS if name in fields}
    policy = _preset(fields["preset"]).replace(keep_fp32=fields.get("keep_fp32", ()), **options)
    return dataclasses.replace(policy, tuning=_tuning(fields["tuning"], policy)) if "tuning" in fields else policy


def _tuning(fields: object, policy: Policy) -> Tuning | None:
    """None if the globs have been edited since, as the figures then describe another policy."""
    names = [field.name for field in dataclasses.fields(Tuning)][1:]
    reasons = fields.get("reasons") if isinstance(fields, dict) else None
    if not isinstance(fields, dict) or not isinstance(reasons, dict) or not all(name in fields for name in names):
        raise UsageError("'tuning' is not what mezzo.tune wrote. Remove it; the policy needs none.")
    figures: dict[str, Any] = {name: math.inf if fields[name] is None else fields[name] for name in names}
    if not all(type(value) is float or (type(value) is int and abs(value) < 2**53) for value in figures.values()):
        raise UsageError("A figure under 'tuning' is no number. Remove 'tuning'; the policy needs none.")
    is_current = tuple(glob for glob in reasons if reasons[glob] != Tuning.OWN_LIST) == policy.keep_fp32
    return Tuning(tuple((glob, str(why)) for glob, why in reasons.items()), **figures) if is_current else None
