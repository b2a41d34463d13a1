"""JSON Schemas for editors. They are a little stricter about spelling than kvferry is."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from kvferry.files.site import Site
from kvferry.files.topology import Topology
from kvferry.flags.table import specs


class _AsTyped(GenerateJsonSchema):
    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        """A value that is converted on reading, such as `30s`, may be text."""
        return {"anyOf": [super().function_before_schema(schema), {"type": "string"}]}


def json_schema(kind: str) -> dict[str, Any]:
    schema = (Site if kind == "site" else Topology).model_json_schema(schema_generator=_AsTyped)
    schema["patternProperties"] = {"^x-": {}}
    flags = {
        name: {"examples": spec.choices} if spec.choices else {} for name, spec in specs().items()
    }
    for section in (schema, *schema["$defs"].values()):
        keys = section.get("properties", {})
        if "engine" in keys:
            keys["engine"]["properties"] = flags
        if "env" in keys:
            keys["env"]["additionalProperties"] = {"type": ["string", "number", "boolean", "null"]}
    return schema
