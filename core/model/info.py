"""All that can be known of a model without its weights."""

from dataclasses import dataclass
from typing import Any

from lesion.core.errors import LesionError
from lesion.core.model.families import Family
from lesion.core.model.hub import Source
from lesion.core.model.spec import Identity, ModelSpec, memory_needed
from lesion.core.model.tokens import Tokens
from lesion.core.model.units import Shape


@dataclass(frozen=True)
class ModelInfo:
    identity: Identity
    device: str
    shape: Shape
    family: Family
    tokens: Tokens
    config: Any
    architecture: Any  # the transformers class that loads the weights
    unquantised: int  # parameters outside linear layers, and in the unembedding
    #: Any adapter's files, and then the model's. One that was handed over already loaded has none.
    sources: tuple[Source, ...] = ()

    @property
    def memory(self) -> float:
        """The bytes of memory that the model needs in its precision."""
        return memory_needed(self.identity.parameters, self.unquantised, self.identity.precision)

    @property
    def spec(self) -> ModelSpec:
        """The specification with which exactly this model is loaded again."""
        return ModelSpec(self.identity.name, self.identity.precision, self.device, self.identity.revision)

    def require_length(self, length: int) -> None:
        if length > self.shape.context:
            raise LesionError(
                f"A prompt has {length} tokens, and this model reads at most {self.shape.context}. Shorten it."
            )
