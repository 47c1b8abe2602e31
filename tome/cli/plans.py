"""Formats the plan of a dry run in readable units."""

from typing import TYPE_CHECKING

from tome.cli.command import Result

if TYPE_CHECKING:
    from tome.jobs.training.dry_run import Plan

_SI_PREFIXES = ("", "k", "M", "G", "T", "P", "E")
_TIME_UNITS = {"days": 86_400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3}


def format_plan(plan: "Plan") -> str:
    fields = vars(plan) | {
        "flops_per_step": format_quantity(plan.flops_per_step, "FLOP"),
        "bytes_per_device": {name: format_quantity(size, "B") for name, size in plan.bytes_per_device.items()},
        "bytes_sent_per_step": {name: format_quantity(size, "B") for name, size in plan.bytes_sent_per_step.items()},
        "values_on": plan.values_on or "no memory",
        "estimated_step_time": "unknown for this device",
    }
    del fields["seconds_per_step"]
    if (seconds := plan.seconds_per_step) is not None:
        fields["estimated_step_time"] = format_duration(seconds)
        fields["estimated_remaining_time"] = format_duration(seconds * max(0, plan.steps - plan.step))
    return Result.from_fields(fields).text


def format_quantity(value: float, unit: str) -> str:
    """Formats `value` with three significant digits and an SI prefix, as in `1.25 GB`."""
    value = float(f"{value:.3g}")  # rounds first, so that 999,999 is not formatted as 1e+03 k
    power = sum(value >= 1000**exponent for exponent in range(1, len(_SI_PREFIXES)))
    return f"{value / 1000**power:g} {_SI_PREFIXES[power]}{unit}"


def format_duration(seconds: float) -> str:
    """Formats `seconds` with two significant digits, in the largest unit of which it has at least two."""
    unit = next((unit for unit, size in _TIME_UNITS.items() if seconds >= 2 * size), "ms")
    return f"{float(f'{seconds / _TIME_UNITS[unit]:.2g}'):,g} {unit}"
