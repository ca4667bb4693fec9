"""The `mec-server` command. Each subcommand imports lazily, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

import typer

from mec_core.cli.app import create_app, format_repeated_options, read_token
from mec_core.cli.config_file import create_config_option
from mec_core.system.file_ownership import drop_privileges_to_owner
from mec_core.system.process import install_stop_handlers, run_entry_point
from mec_core.system.state_files import get_default_state_directory
from mec_core.system.systemd_unit import SystemdUnit

app = create_app("Run the training rounds for the devices of a federation.")

SYSTEMD_UNIT = SystemdUnit("mec-server")
DEFAULT_STATE_DIRECTORY = get_default_state_directory("mec-server")
SECONDS_PER_DAY = 86_400
CONFIG_KEYS = {
    "listen": str,
    "peers": list,
    "certificate_days": float,
    "dashboard": str,
    "dashboard_certificate": Path,
    "dashboard_key": Path,
}
StateOption = Annotated[
    Path | None,
    typer.Option(
        envvar="MECFL_STATE",
        show_default=str(DEFAULT_STATE_DIRECTORY),
        help="The directory that stores keys, records and models.",
    ),
]
ConfigOption = Annotated[
    Path | None, create_config_option("server.toml", "MECFL_CONFIG", CONFIG_KEYS)
]
PeersOption = Annotated[
    list[str] | None,
    typer.Option("--peer", envvar="MECFL_PEER", help="A peer's HOST[:PORT] at another site."),
]


@app.command("run")
def run_daemon(
    state: StateOption = None,
    listen: Annotated[
        str,
        typer.Option(envvar="MECFL_LISTEN", help="[HOST][:PORT]. Enrolment takes the next port."),
    ] = ":7470",
    join: Annotated[
        str | None,
        typer.Option(envvar="MECFL_JOIN", help="From `mecfl token --role server`: become a peer."),
    ] = None,
    peers: PeersOption = None,
    certificate_days: Annotated[
        float, typer.Option(min=1e-5, max=3650, help="The lifetime of issued certificates.")
    ] = 90,
    dashboard: Annotated[
        str,
        typer.Option(
            envvar="MECFL_DASHBOARD",
            show_default="127.0.0.1:7480",
            help="[HOST][:PORT] of the dashboard and /metrics, or off. "
            "A non-loopback host enables TLS and a login.",
        ),
    ] = "",
    dashboard_certificate: Annotated[
        Path | None,
        typer.Option(
            envvar="MECFL_DASHBOARD_CERTIFICATE", help="A PEM chain, instead of a self-signed one."
        ),
    ] = None,
    dashboard_key: Annotated[
        Path | None, typer.Option(envvar="MECFL_DASHBOARD_KEY", help="That certificate's PEM key.")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Serve until stopped. The first start creates the certificate authority."""
    from mec_core.system.log_config import configure_logging
    from mec_server.daemon import ServerOptions, run_server
    from mec_server.storage.state_directory import ServerStateDirectory

    configure_logging()
    state_directory = ServerStateDirectory(state or DEFAULT_STATE_DIRECTORY)
    drop_privileges_to_owner(state_directory.path)
    options = ServerOptions(
        listen,
        certificate_days * SECONDS_PER_DAY,
        join,
        peers or (),
        dashboard=dashboard,
        dashboard_certificate=dashboard_certificate,
        dashboard_key=dashboard_key,
    )
    run_server(state_directory, options, install_stop_handlers())


@app.command("join")
def join_as_peer(
    token: Annotated[
        str, typer.Argument(help="From `mecfl token --role server`, or - to read it.")
    ],
    peers: PeersOption = None,
    state: StateOption = None,
    config: ConfigOption = None,
) -> None:
    """Become a peer, and restart the service if there is one and no --state is given.

    If this server created a federation that nothing has joined, that state is moved to replaced-*.
    """
    token = read_token(token)
    if state is None and SYSTEMD_UNIT.is_installed():
        SYSTEMD_UNIT.require_root()
        SYSTEMD_UNIT.stop()
        try:
            options = format_repeated_options(peer=peers, state=[SYSTEMD_UNIT.state_directory])
            SYSTEMD_UNIT.run_in_sandbox("mec_server", ["join", *options, "--", token])
        finally:
            SYSTEMD_UNIT.start()
        return

    from mec_server.federation.join import join_federation
    from mec_server.storage.state_directory import ServerStateDirectory

    state_directory = ServerStateDirectory(state or DEFAULT_STATE_DIRECTORY)
    drop_privileges_to_owner(state_directory.path)
    print(f"Joined as {join_federation(state_directory, token, peers or ())}.")


@app.command("doctor")
def run_doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    state: StateOption = None,
    config: ConfigOption = None,
) -> None:
    """Check the ports, multicast, peers, certificates, the clock, the database and the disk."""
    if state is None and SYSTEMD_UNIT.is_installed():
        options = (
            format_repeated_options(state=[SYSTEMD_UNIT.state_directory]) + ["--json"] * as_json
        )
        SYSTEMD_UNIT.run_in_sandbox("mec_server", ["doctor", *options])
        return

    from mec_core.diagnostics import run_checks
    from mec_server.doctor import build_checks
    from mec_server.storage.state_directory import ServerStateDirectory

    state_directory = ServerStateDirectory(state or DEFAULT_STATE_DIRECTORY)
    drop_privileges_to_owner(state_directory.path)
    run_checks(
        build_checks(state_directory) | SYSTEMD_UNIT.get_checks(state_directory.path), as_json
    )


def main() -> None:
    run_entry_point(app)
