"""The base class of validated, immutable records that are exchanged and stored as JSON."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from mec_core.errors import ConfigError, MecflError
from mec_core.toml_file import describe_unknown_key

_Model = TypeVar("_Model", bound="FrozenModel")


class FrozenModel(BaseModel):
    """Rejects unknown keys. A field's alias, if it has one, is its key in JSON."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    @classmethod
    def parse(
        cls: type[_Model],
        source: Mapping[str, Any] | str | bytes,
        origin: str,
        error_type: type[MecflError] = ConfigError,
    ) -> _Model:
        """Validate a mapping or a JSON document.

        Raises `error_type` for the first invalid key. `origin` names the source in its message.
        """
        try:
            if isinstance(source, Mapping):
                return cls.model_validate(source)
            return cls.model_validate_json(source)
        except ValidationError as error:
            # A misspelt key also causes a missing key, so unknown keys are reported first.
            details = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
            raise error_type(f"{origin}: {cls._describe_error(details)}") from None

    def to_json(self) -> bytes:
        """Serialise every field, for storage and for hashing."""
        return self.model_dump_json().encode()

    def to_wire_json(self) -> bytes:
        """Serialise for another process, without the job keys that have their default value.

        A receiver rejects unknown keys, so sending them all would make each new job key break
        older receivers, even for jobs that do not use it.
        """
        return self.model_dump_json(exclude=self._get_wire_exclusions()).encode()

    def _get_wire_exclusions(self) -> dict[str, Any]:
        """Return the fields that `to_wire_json` omits, as pydantic's nested `exclude` argument."""
        return {
            name: value._get_wire_exclusions()
            for name in type(self).model_fields
            if isinstance(value := getattr(self, name), FrozenModel)
        }

    @classmethod
    def _describe_error(cls, details: ErrorDetails) -> str:
        key = ".".join(map(str, details["loc"]))
        if details["type"] == "extra_forbidden":
            known_keys = (field.alias or name for name, field in cls.model_fields.items())
            return describe_unknown_key(key, known_keys)
        if details["type"] == "missing":
            return f"the key {key!r} is missing; add it"
        cause = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
        return f"{key} = {details['input']!r:.60}: {cause}" if key else cause
