"""The settings that our trainers read from a plans file, validated in one place."""

import math
from collections.abc import Mapping
from typing import Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.planning.class_weights import resolve_class_weights

PLANS_KEY = "slender"
FORMAT: Final = 1


class Settings(BaseModel):
    """The defaults are nnU-Net's schedule and the CMR paper's loss. Each trainer has its own optimiser."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    format: Literal[1] = FORMAT
    origin: str | None = None  # the plans that preprocessed the data
    epochs: int = Field(1000, ge=1)
    iterations: int = Field(250, ge=1)
    minutes: float | None = Field(None, gt=0, le=10**6)  # instead of the iterations
    optimizer: Literal["sgd", "adamw", "muon"] | None = None
    learning_rate: float | None = Field(None, gt=0)
    warmup: float | None = Field(None, ge=0, lt=1)
    class_weights: dict[str, float] | None = None
    ce_weight: float = Field(0.8, ge=0)
    contour_weight: float = Field(0.3, ge=0)
    skeleton_weight: float = Field(0.0, ge=0)
    seed: int | None = Field(None, ge=0)
    mirroring: Literal["on", "training", "off"] = "on"
    checkpointing: Literal["auto", "on", "off"] = "auto"

    @model_validator(mode="after")
    def _with_epochs_for_the_minutes(self) -> Settings:
        """Enough for a smooth schedule, and each long beside its validation and checkpoint."""
        if self.minutes is None or "epochs" in self.model_fields_set:
            return self
        return self.model_copy(update={"epochs": max(5, round(4 * math.sqrt(self.minutes)))})


def validation_steps(training_steps: int) -> int:
    """At nnU-Net's ratio."""
    return max(1, training_steps // 5)


def stored_settings(plans: Mapping[str, Any]) -> dict[str, Any]:
    """Unchecked, for comparing. Those that the plans leave out have their defaults."""
    return Settings.model_construct().model_dump() | plans.get(PLANS_KEY, {})


def check_format(values: Any) -> None:
    stored = values.get("format") if isinstance(values, dict) else None
    if isinstance(stored, int) and stored > FORMAT:
        raise SlenderError(f"These settings have format {stored}, which needs a newer nnunetv2_slender.")


def validate_settings(values: Any, labels: Mapping[str, Any]) -> Settings:
    """Settings from what a user typed or a plans file holds, for a dataset with these labels."""
    check_format(values)
    if isinstance(values, dict):
        # Before pydantic, so that every fault in the weights is answered with the dataset's labels.
        resolve_class_weights(values.get("class_weights"), labels)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise SlenderError(explain(error, Settings)) from error


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    lines = []
    for problem in error.errors():
        name = ".".join(map(str, problem["loc"])) or PLANS_KEY
        if problem["type"] == "extra_forbidden":
            lines.append(
                f"There is no setting {name!r}. The settings are: {format_list(model.model_fields)}."
            )
        else:
            lines.append(f"{name} cannot be {problem['input']!r}. {problem['msg']}.")
    return "\n".join(lines)
