"""The base of recipe tables and plans, whose values are checked as they are made."""

from pydantic import BaseModel, ConfigDict


class Checked(BaseModel):
    """Frozen plain data that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
