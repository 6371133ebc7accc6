"""Fast, exact speculative decoding for encoder-decoder models in JAX.

The names in `__all__` are the public interface. Submodules are internal.
"""

from typing import TYPE_CHECKING, Any

from specdec_jax.errors import SpecDecError

if TYPE_CHECKING:
    from specdec_jax.api import Result, SpecDec, Tree, evaluate, train

__version__ = "0.1.0"
__all__ = ["Result", "SpecDec", "SpecDecError", "Tree", "evaluate", "train"]


def __getattr__(name: str) -> Any:
    """Imports JAX on first use, so that the command line can reject a mistake without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from specdec_jax import api

    return getattr(api, name)
