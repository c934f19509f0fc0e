"""A difference of nearly equal 16-bit values loses its digits."""

import dataclasses
from collections.abc import Iterator

from mezzo.kernels.operands import HALF
from mezzo.tools.doctor import fixes, measures
from mezzo.tools.doctor.detector import Detector, Marks, Votes, dtype_name, op_name, percent
from mezzo.tools.doctor.findings import Fault
from mezzo.tools.doctor.fixes import Fix
from mezzo.tools.doctor.record.ops import Op, Operand
from mezzo.tools.doctor.record.recorder import Recorder
from mezzo.tools.doctor.record.sites import Phase, Site

WRONG = 0.2
_CHANGED_PICKS = 0.25
_DISTANCES = ("_euclidean_dist", "_cdist_forward")
_LINEAR = ("add", "sub", "neg", "_to_copy", "clone")
_MEASURES = ("abs", "pow", "mul", "linalg_vector_norm", "max", "min", "mean", "sum", "median", "std", "var", "copy")


@dataclasses.dataclass(frozen=True)
class _Suspect:
    """An fp32 difference of widened values. It is a fault only if the script goes on to compute with it."""

    site: Site
    fault: Fault
    is_residue: bool


class Cancellation(Detector):
    kind = "cancellation"

    def __init__(self, record: Recorder) -> None:
        super().__init__(record)
        self._votes = Votes()
        self._suspects = Marks[_Suspect]()
        self._subtracted_at = Marks[Site]()
        self._broken: dict[Site, Fault] = {}

    def see(self, op: Op) -> None:
        if op.site.phase is Phase.BACKWARD:
            return
        if (suspect := self._suspects.first(op.read)) is not None:
            # A ratio of a value to its own rounded copy should be 1, so there a residue is harm.
            matters = op.name == "exp" if suspect.is_residue else bool(op.results) and op.name not in _MEASURES
            is_scaled = op.name in ("mul", "div") and (len(op.read) == 1 or not self._suspects.on(op.read[-1].trace))
            if op.results and (op.name in _LINEAR or is_scaled):
                self._suspects.put(op.results[0].trace, suspect)
            else:
                self._votes.cast(suspect.site, suspect.fault if matters else None)
        if (subtracted_at := self._subtracted_at.first(reversed(op.read))) is not None:
            self._see_use(op, subtracted_at)
        if not op.results or (result := op.results[0]).twin is None:
            return
        if op.name in (*measures.DIFFERENCES, *_DISTANCES) and op.is_due():
            self._see_difference(op)
        if op.name in (*_DISTANCES, "sub", "rsub") and result.tensor.dtype in HALF:
            self._subtracted_at.put(result.trace, op.site)
        elif subtracted_at is not None and op.signature.near:
            self._subtracted_at.put(result.trace, subtracted_at)

    def faults(self, crash: BaseException | None) -> Iterator[Fault]:
        yield from self._broken.values()
        # A difference that feeds back into its own operands is a step or a compensation. Other kinds judge those.
        yield from (fault for site, fault in self._votes.carried() if not (site.loops or site.is_undone))

    def _see_difference(self, op: Op) -> None:
        result = op.results[0]
        if op.name in _DISTANCES:
            error = result.trace.drift.relative if result.trace.drift else 0.0
            message = f"distances are taken as norms minus a product, which leaves them {percent(error)} wrong."
            self._votes.cast(
                op.site, Fault(op.site, message, fixes.in_fp32(op.site, "them")) if error >= WRONG else None
            )
        elif (difference := measures.difference(op)) is None:
            return
        elif result.tensor.dtype in HALF:
            if not difference.is_residue:
                self._votes.cast(op.site, _fault(op, difference) if difference.is_lost(WRONG) else None)
        elif any(map(_is_widened, op.read)):
            if difference.is_lost(1.5 * WRONG) or (difference.is_residue and difference.gap > 0.05):
                self._suspects.put(result.trace, _Suspect(op.site, _fault(op, difference), difference.is_residue))
            else:
                self._votes.cast(op.site, None)

    def _see_use(self, op: Op, site: Site) -> None:
        """Most differences may be sound while the smallest are not, and those decide a root, a log or an argmin."""
        if site not in self._broken and (count := measures.broken_count(op)):
            if any(o.trace.drift and o.trace.drift.size > 1e-4 and o.trace.draw is None for o in op.read):
                message = (
                    f"the smallest {dtype_name(site.dtype)} differences come out as zero or with the wrong sign, so "
                    f"{op_name(op.site)} gives {count:,} infinite or NaN values."
                )
                self._broken[site] = Fault(site, message, _fix(site), "error", damage=op.site)
        elif op.name in measures.POLES and op.is_due() and self._subtracted_at.on(op.read[-1].trace):
            share = measures.magnified_share(op)
            message = (
                f"the smallest {dtype_name(site.dtype)} differences are mostly rounding, so {percent(share)} of the "
                f"results of {op_name(op.site)} are far off."
            )
            fault = Fault(site, message, _fix(site), damage=op.site)
            self._votes.cast(op.site, fault if share >= measures.MANY else None)
        elif op.name in measures.CHOICES and op.is_due() and (choices := measures.changed_choices(op)):
            changed, picks = choices
            message = (
                f"the smallest {dtype_name(site.dtype)} differences are mostly rounding, so {changed:,} of "
                f"{picks:,} picks by {op_name(op.site)} are not those of fp32."
            )
            fault = Fault(site, message, _fix(site), damage=op.site)
            self._votes.cast(op.site, fault if picks >= 8 and changed >= _CHANGED_PICKS * picks else None)


def _is_widened(operand: Operand) -> bool:
    site = operand.trace.site
    return operand.trace.drift is not None and (
        operand.tensor.dtype in HALF or (site is not None and site.op == "_to_copy")
    )


def _fault(op: Op, difference: measures.Difference) -> Fault:
    blame = difference.blame
    cause = op.site if blame is None else blame.site
    dtype = dtype_name(op.results[0].tensor.dtype if blame is None else blame.dtype)
    wrong = "is all rounding" if difference.is_residue else f"is {percent(difference.error)} wrong"
    message = (
        f"values near {difference.operands:.3g} differ by about {difference.size:.2g}, and rounding them to {dtype} "
        f"moves that by {difference.gap:.2g}. The difference {wrong}."
    )
    return Fault(op.site, message, _fix(cause), cause=cause)


def _fix(site: Site) -> Fix:
    advice = "Widen the inputs to fp32 before either side is computed. Widening a rounded value restores nothing."
    return Fix(advice, fixes.in_fp32(site, "both sides").code)
