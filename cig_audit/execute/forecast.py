"""What a run will cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from certify.samples import PILOT
from certify.sampling.schedule import checkpoints
from cig_audit.audit.attack_cost import attack_cost
from cig_audit.audit.job import RunContext
from cig_audit.audit.recorder import UNCERTIFIED_SAMPLES
from cig_audit.execute import lanes
from cig_audit.execute.prepared import PreparedRun
from cig_audit.execute.timings import Timings, measure
from cig_audit.prepare.certifying import clean_requests
from cig_audit.progress import duration
from cig_core.errors import QueryError
from cig_core.models.kernels import cpu_has_bf16


@dataclass(frozen=True)
class Prices:
    """Seconds for one query, in one process. Stopping early, and sharing a reference, can only shorten them."""

    certifying: float
    attacking: float
    weakest: float  # to take a certified query up again, and attack it

    @classmethod
    def of(cls, context: RunContext, timings: Timings, with_pilot: bool = False) -> "Prices":
        again = replace(context, settings=context.settings.changed(certify=False, attack_retriever=("smoothed",)))
        attacking = _attacking(context, timings)
        return cls(
            _certifying(context, timings, with_pilot), attacking, _certifying(again, timings, with_pilot) + attacking
        )

    def total(self, context: RunContext) -> float:
        attacked = min(context.planned, context.settings.attacks.attack_queries or context.planned)
        return context.planned * self.certifying + attacked * self.attacking + _weakest(context) * self.weakest


def _weakest(context: RunContext) -> int:
    sampled = context.settings.attacks.attack_queries or context.planned
    return max(0, min(context.settings.weakest, context.planned - sampled))


def needs_pilot(run: PreparedRun) -> bool:
    return any(len(run.inputs.task.queries[position].targets) != 1 for position in run.inputs.order)


def expected_seconds(run: PreparedRun, positions: Sequence[int], timings: Timings | None = None) -> dict[int, float]:
    """Nobody knows yet which queries are the weakest, so the attacks on those are counted with the last."""
    try:
        prices = Prices.of(run.context, timings or measure(run, positions[0]), needs_pilot(run))
    except QueryError:
        return dict.fromkeys(positions, 0.0)
    seconds = {each: prices.certifying + (prices.attacking if run.attacked(each) else 0) for each in positions}
    seconds[positions[-1]] += _weakest(run.context) * prices.weakest
    return seconds


def _certifying(context: RunContext, timings: Timings, with_pilot: bool) -> float:
    settings = context.settings.certificates
    if not context.settings.draws_noise:
        return timings.query
    n = settings.n if settings.certify else min(settings.n, UNCERTIFIED_SAMPLES)
    samples = n + clean_requests(settings) * settings.serve_samples + (PILOT if with_pilot else 0)
    each_offset = samples * timings.smoothed_forward + sum(checkpoints(n)) * timings.bounds
    searched = sum(mode != "none" for mode in settings.offset)
    offsets = searched * settings.offset_steps * timings.smoothed_gradient
    return timings.query + len(settings.sigma) * (len(settings.offset) * each_offset + offsets)


def _attacking(context: RunContext, timings: Timings) -> float:
    cost = attack_cost(context, timings.shares_right)
    return (
        cost.plain_forwards * timings.plain_forward
        + cost.plain_gradients * timings.plain_gradient
        + cost.smoothed_forwards * timings.smoothed_forward
        + cost.smoothed_gradients * timings.smoothed_gradient
        + cost.text_bindings * timings.text
    )


def in_words(run: PreparedRun, todo: dict[int, float]) -> str:
    """`todo` has the expected seconds of each query that is left."""
    settings, planned = run.settings, run.context.planned
    queries = "1 query" if len(todo) == 1 else f"{len(todo):,} queries"
    if len(todo) < planned:
        queries += f" ({planned - len(todo):,} are already done)"
    may_be_faster = settings.certificates.stop_at_radius or run.inputs.shared_references or lanes.suit(run, len(todo))
    bound = "at most" if may_be_faster else "about"
    where = " on one worker" if settings.machine.ray else ""
    return (
        f"{queries} over {len(run.context.ids):,} items, n = {settings.certificates.n:,}. "
        f"Expected duration: {bound} {duration(sum(todo.values()))}{where}.{_advice_on_precision(run)}"
    )


def _advice_on_precision(run: PreparedRun) -> str:
    if run.device != "cpu" or run.retriever.plain.may_change:  # --precision does not reach the user's own code
        return ""
    if run.settings.retriever.precision == "bf16":
        return "" if cpu_has_bf16() else " This processor only emulates bf16, so float32 is several times faster."
    if cpu_has_bf16() and run.retriever.student is None and run.settings.retriever.model != "demo":
        return " This processor has bf16: if you deploy in it, --precision bf16 is much faster."
    return ""
