"""`join` and `configure`: validate the data, redeem a token, and store the owner's settings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from edge_agent.data.dataset import DatasetSplits
from edge_agent.data.owner_options import (
    NO_OPTIONS,
    DataOptions,
    describe_disclosure,
    read_configured_data,
)
from edge_agent.state_directory import AgentSettings, AgentStateDirectory
from mec_core.pki.certificates import CertificateSubject, get_certificate_subject
from mec_core.wire.enrolment import enrol_with_token
from mec_core.wire.tokens import EnrolmentToken


def enrol_device(
    state_directory: AgentStateDirectory,
    token: str,
    data_path: Path,
    name: str,
    options: DataOptions = NO_OPTIONS,
    cluster: str = "",
    server_addresses: Sequence[str] = (),
    report_line: Callable[[str], None] = lambda line: None,
) -> tuple[CertificateSubject, int]:
    """Return the subject of the issued certificate, and the number of examples.

    The data is read first, so that an error in it does not consume the token.
    """
    decoded_token = EnrolmentToken.decode(token, "device")
    settings = AgentSettings(name, str(data_path.absolute()))
    if state_directory.settings_path.exists():
        stored = state_directory.load_settings()
        # Consent was given for particular data, but a restriction holds for any.
        settings = stored if stored.data == settings.data else replace(settings, drop=stored.drop)
    settings = options.apply_to(settings)
    splits = read_configured_data(settings, options)
    lines = _describe_data(splits, settings)
    identity = enrol_with_token(
        decoded_token, state_directory.identity_path, name, cluster, server_addresses
    )
    subject = get_certificate_subject(identity.chain)
    state_directory.save_settings(
        replace(settings, name=subject.name, servers=tuple(server_addresses))
    )
    for line in lines:
        report_line(line)
    return subject, len(splits.train)


def configure_device(
    state_directory: AgentStateDirectory, options: DataOptions, report_line: Callable[[str], None]
) -> int:
    """Change the given options, unless the data cannot be read with them. Count the examples."""
    settings = options.apply_to(state_directory.load_settings())
    splits = read_configured_data(settings, options)
    lines = _describe_data(splits, settings)
    state_directory.save_settings(settings)
    for line in lines:
        report_line(line)
    return len(splits.train)


def _describe_data(splits: DatasetSplits, settings: AgentSettings) -> list[str]:
    dropped = [f"Dropped from every job: {', '.join(map(repr, settings.drop))}."]
    disclosure = describe_disclosure(splits.train, settings)
    return [*splits.notes, *disclosure, *(dropped if settings.drop else ())]
