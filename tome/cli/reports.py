"""Formats the reports of commands that read or remove documents."""

from typing import Any

from tome.cli.command import Result


def tabulate_report(report: Any) -> Result:
    """Formats `report` as a table with counts in place of ID lists, and without notices. The JSON keeps both."""
    fields = {name: len(value) if isinstance(value, tuple) else value for name, value in vars(report).items()}
    fields.pop("notices", None)
    return Result(report, Result.from_fields(fields).text)
