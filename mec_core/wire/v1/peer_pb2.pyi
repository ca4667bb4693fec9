from mec_core.wire.v1 import enrolment_pb2 as _enrolment_pb2
from mec_core.wire.v1 import operator_pb2 as _operator_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PollRequest(_message.Message):
    __slots__ = ("endpoints",)
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    endpoints: _containers.RepeatedCompositeFieldContainer[_enrolment_pb2.Endpoint]
    def __init__(self, endpoints: _Optional[_Iterable[_Union[_enrolment_pb2.Endpoint, _Mapping]]] = ...) -> None: ...

class News(_message.Message):
    __slots__ = ("records_digest", "heads", "devices", "training", "endpoints", "secret")
    class DevicesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RECORDS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    records_digest: str
    heads: _containers.RepeatedCompositeFieldContainer[Head]
    devices: _containers.ScalarMap[str, int]
    training: _containers.RepeatedScalarFieldContainer[str]
    endpoints: _containers.RepeatedCompositeFieldContainer[_enrolment_pb2.Endpoint]
    secret: int
    def __init__(self, records_digest: _Optional[str] = ..., heads: _Optional[_Iterable[_Union[Head, _Mapping]]] = ..., devices: _Optional[_Mapping[str, int]] = ..., training: _Optional[_Iterable[str]] = ..., endpoints: _Optional[_Iterable[_Union[_enrolment_pb2.Endpoint, _Mapping]]] = ..., secret: _Optional[int] = ...) -> None: ...

class Head(_message.Message):
    __slots__ = ("track", "epoch", "round", "digest", "opened", "lineage")
    class LineageEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TRACK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    track: str
    epoch: int
    round: int
    digest: str
    opened: float
    lineage: _containers.ScalarMap[str, int]
    def __init__(self, track: _Optional[str] = ..., epoch: _Optional[int] = ..., round: _Optional[int] = ..., digest: _Optional[str] = ..., opened: _Optional[float] = ..., lineage: _Optional[_Mapping[str, int]] = ...) -> None: ...

class RecordsRequest(_message.Message):
    __slots__ = ("held",)
    HELD_FIELD_NUMBER: _ClassVar[int]
    held: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, held: _Optional[_Iterable[bytes]] = ...) -> None: ...

class SignedRecord(_message.Message):
    __slots__ = ("body", "chain_pem", "signature")
    BODY_FIELD_NUMBER: _ClassVar[int]
    CHAIN_PEM_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    chain_pem: str
    signature: bytes
    def __init__(self, body: _Optional[bytes] = ..., chain_pem: _Optional[str] = ..., signature: _Optional[bytes] = ...) -> None: ...

class RecordList(_message.Message):
    __slots__ = ("records",)
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[SignedRecord]
    def __init__(self, records: _Optional[_Iterable[_Union[SignedRecord, _Mapping]]] = ...) -> None: ...

class Summaries(_message.Message):
    __slots__ = ("summary_json",)
    class SummaryJsonEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    SUMMARY_JSON_FIELD_NUMBER: _ClassVar[int]
    summary_json: _containers.ScalarMap[str, bytes]
    def __init__(self, summary_json: _Optional[_Mapping[str, bytes]] = ...) -> None: ...
