"""This module holds the base class for the JSON maps of the routes under `/v2`."""

from pydantic import BaseModel, model_validator

from opserve_core.errors import shown, suggestion

from ..errors import Refusal


class ProtocolMap(BaseModel):
    """This map refuses unknown keys, since ignoring a misspelt or misplaced one would change the result."""

    @classmethod
    def advice_on(cls, key: str) -> str:
        return suggestion(key, cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise Refusal(
                    "invalid_argument", f"{shown(key)} has no meaning in that place; {cls.advice_on(key)}", key
                )
        return given
