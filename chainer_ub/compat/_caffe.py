"""Builds Chainer's Caffe messages, whose generated code protobuf 4 and later refuse to run."""

from __future__ import annotations

import ast
from types import ModuleType


def _schema(source: str) -> bytes | None:
    """The serialized caffe.proto, which the old generator wrote as ``serialized_pb=_b('...')``."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.keyword("serialized_pb", ast.Call(args=[ast.Constant(str(text))])):
                return text.encode("latin1")
    return None


def build_messages(module: ModuleType, source: str) -> None:
    from google.protobuf import descriptor_pool
    from google.protobuf.internal import builder

    namespace = vars(module)
    schema = _schema(source)
    if schema is None:  # The user's copy has been regenerated.
        exec(compile(source, namespace["__file__"], "exec", dont_inherit=True), namespace)
        return
    # A pool of its own, because Caffe itself registers another caffe.proto in the default one.
    descriptor = descriptor_pool.DescriptorPool().AddSerializedFile(schema)
    namespace["DESCRIPTOR"] = descriptor
    builder.BuildMessageAndEnumDescriptors(descriptor, namespace)
    builder.BuildTopDescriptorsAndMessages(descriptor, module.__name__, namespace)
