"""Valid ranges of the control algorithms' common parameters."""

from typing import Annotated, Literal

from pydantic import Field

MAX_STEPS = 10_000_000  # in a batch or an episode, both of which are held in memory
MAX_MAGNITUDE = 1e30  # Parameters are used in float32, and this is safely below its 3.4e38.

StepCount = Annotated[int, Field(ge=1, le=MAX_STEPS)]
RepeatCount = Annotated[int, Field(ge=1, le=10_000)]
LayerCount = Annotated[int, Field(ge=0, le=32)]
LayerSize = Annotated[int, Field(ge=1, le=4096)]
Activation = Literal["tanh", "relu"]
Positive = Annotated[float, Field(gt=0, le=MAX_MAGNITUDE)]
NonNegative = Annotated[float, Field(ge=0, le=MAX_MAGNITUDE)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
