"""Protobuf messages declared at run time.

Generated code would tie profsync to one protobuf release, and TensorFlow's own message names would clash in a process
that imports both. Only field numbers matter on the wire, so each caller gets a private pool.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def declare(package: str, messages: Mapping[str, Mapping[int, str]]) -> dict[str, Any]:
    """Build message classes from `{"Name": {1: "repeated string tools", 2: "Other opts"}}`.

    The syntax is proto2, so `HasField` works on every field that is not repeated. Keep the whole dict: on protobuf 4, a
    message crashes the process once the class of one of its parts has been collected.
    """
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto2")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            *repeated, kind, field_name = declaration.split()
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in messages:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}")) for name in messages}
