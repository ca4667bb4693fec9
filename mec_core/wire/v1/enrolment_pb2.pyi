from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Token(_message.Message):
    __slots__ = ("root_der", "secret", "role", "server", "endpoints")
    ROOT_DER_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    root_der: bytes
    secret: bytes
    role: str
    server: str
    endpoints: _containers.RepeatedCompositeFieldContainer[Endpoint]
    def __init__(self, root_der: _Optional[bytes] = ..., secret: _Optional[bytes] = ..., role: _Optional[str] = ..., server: _Optional[str] = ..., endpoints: _Optional[_Iterable[_Union[Endpoint, _Mapping]]] = ...) -> None: ...

class Endpoint(_message.Message):
    __slots__ = ("server", "host", "port")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    server: str
    host: str
    port: int
    def __init__(self, server: _Optional[str] = ..., host: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class Dismissal(_message.Message):
    __slots__ = ("server", "signature")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    server: str
    signature: bytes
    def __init__(self, server: _Optional[str] = ..., signature: _Optional[bytes] = ...) -> None: ...

class GreetRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("protocol", "time", "dismissals")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    DISMISSALS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    time: float
    dismissals: _containers.RepeatedCompositeFieldContainer[Dismissal]
    def __init__(self, protocol: _Optional[int] = ..., time: _Optional[float] = ..., dismissals: _Optional[_Iterable[_Union[Dismissal, _Mapping]]] = ...) -> None: ...

class EnrolRequest(_message.Message):
    __slots__ = ("secret", "request_der", "name", "cluster")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    REQUEST_DER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    request_der: bytes
    name: str
    cluster: str
    def __init__(self, secret: _Optional[bytes] = ..., request_der: _Optional[bytes] = ..., name: _Optional[str] = ..., cluster: _Optional[str] = ...) -> None: ...

class EnrolReply(_message.Message):
    __slots__ = ("chain_pem",)
    CHAIN_PEM_FIELD_NUMBER: _ClassVar[int]
    chain_pem: str
    def __init__(self, chain_pem: _Optional[str] = ...) -> None: ...
