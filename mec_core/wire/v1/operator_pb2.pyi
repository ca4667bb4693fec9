from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Text(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class TokenRequest(_message.Message):
    __slots__ = ("role", "cluster", "uses", "seconds")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    role: str
    cluster: str
    uses: int
    seconds: float
    def __init__(self, role: _Optional[str] = ..., cluster: _Optional[str] = ..., uses: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class SubmitRequest(_message.Message):
    __slots__ = ("job_json",)
    JOB_JSON_FIELD_NUMBER: _ClassVar[int]
    job_json: bytes
    def __init__(self, job_json: _Optional[bytes] = ...) -> None: ...

class JobCommand(_message.Message):
    __slots__ = ("job", "action", "round")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[JobCommand.Action]
        STOP: _ClassVar[JobCommand.Action]
        RESUME: _ClassVar[JobCommand.Action]
        ROLLBACK: _ClassVar[JobCommand.Action]
    ACTION_UNSPECIFIED: JobCommand.Action
    STOP: JobCommand.Action
    RESUME: JobCommand.Action
    ROLLBACK: JobCommand.Action
    JOB_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    job: str
    action: JobCommand.Action
    round: int
    def __init__(self, job: _Optional[str] = ..., action: _Optional[_Union[JobCommand.Action, str]] = ..., round: _Optional[int] = ...) -> None: ...

class DeployCommand(_message.Message):
    __slots__ = ("job", "round", "force", "previous", "cluster")
    JOB_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    job: str
    round: int
    force: bool
    previous: bool
    cluster: str
    def __init__(self, job: _Optional[str] = ..., round: _Optional[int] = ..., force: bool = ..., previous: bool = ..., cluster: _Optional[str] = ...) -> None: ...

class DeviceCommand(_message.Message):
    __slots__ = ("name", "action")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[DeviceCommand.Action]
        REVOKE: _ClassVar[DeviceCommand.Action]
        QUARANTINE: _ClassVar[DeviceCommand.Action]
        PARDON: _ClassVar[DeviceCommand.Action]
        READMIT: _ClassVar[DeviceCommand.Action]
    ACTION_UNSPECIFIED: DeviceCommand.Action
    REVOKE: DeviceCommand.Action
    QUARANTINE: DeviceCommand.Action
    PARDON: DeviceCommand.Action
    READMIT: DeviceCommand.Action
    NAME_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    action: DeviceCommand.Action
    def __init__(self, name: _Optional[str] = ..., action: _Optional[_Union[DeviceCommand.Action, str]] = ...) -> None: ...

class ViewRequest(_message.Message):
    __slots__ = ("kind", "name", "round")
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    kind: str
    name: str
    round: int
    def __init__(self, kind: _Optional[str] = ..., name: _Optional[str] = ..., round: _Optional[int] = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ("job", "after")
    JOB_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    job: str
    after: int
    def __init__(self, job: _Optional[str] = ..., after: _Optional[int] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("job", "round")
    JOB_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    job: str
    round: int
    def __init__(self, job: _Optional[str] = ..., round: _Optional[int] = ...) -> None: ...
