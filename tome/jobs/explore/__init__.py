"""A web page that shows a model's answers and retrievals, its memory rows and its training curves."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tome.api.serving import ExplorerServer as Server

__all__ = ["Server"]


def __getattr__(name: str) -> Any:
    if name == "Server":  # imported on first use, because `tome.api.serving` imports this package
        from tome.api.serving import ExplorerServer

        return ExplorerServer
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
