"""From a step as the user asked for it to one that is ready to travel. Every mistake is refused here."""

from collections.abc import Iterable
from pkgutil import resolve_name

from tokcore.core.errors import UsageError, suggestion
from tokcore.core.options import options_of
from tokcore.core.runtime import PerProcess
from tokcore.steps import BUILT_IN
from tokcore.steps.function.source import Loaded, source_code
from tokcore.steps.function.step import FunctionStep
from tokcore.steps.options import StepCall, built
from tokcore.steps.step import Step


def load_steps(calls: Iterable[StepCall]) -> list[Step]:
    """This runs the top level of a user's module, so `calls` must come from the user, and never from a manifest."""
    loaded: dict[str, PerProcess[Loaded]] = {}
    return [_load(call, loaded) for call in calls]


def _load(call: StepCall, loaded: dict[str, PerProcess[Loaded]]) -> Step:
    if not isinstance(call.use, str):
        from tokcore.steps.function.snapshot import snapshot  # Only the Python API needs cloudpickle.

        return FunctionStep(snapshot(call.use), call)
    if ":" in call.use:
        return FunctionStep(source_code(call.use, call.folder, loaded), call)
    return built_in_step(call, may_open_files=True)


def built_in_step(call: StepCall, may_open_files: bool = False) -> Step:
    """A call that comes from a manifest must not name files, since a manifest may come from anybody."""
    name = str(call.use)
    if name not in BUILT_IN:
        example = f"{name}:FUNCTION" if "." in name else "FILE.py:FUNCTION"
        raise UsageError(
            f"Unknown step {name}.{suggestion(name, BUILT_IN)} "
            f"Give a built-in one ({', '.join(BUILT_IN)}), or a function of your own as {example}."
        )
    kind = resolve_name(BUILT_IN[name])
    left_out = [each.name for each in options_of(kind.options_type) if each.path and not may_open_files]
    try:
        options = {key: value for key, value in call.options.items() if key.replace("-", "_") not in left_out}
        return kind(built(kind.options_type, options), call.folder)
    except UsageError as error:
        raise UsageError(f"In the step {name}: {error}") from None
