"""Commands that manage the federation's devices, operators and servers."""

import getpass
import json
import socket
from typing import Annotated

import typer

from mec_core.pki.identity import OPERATOR_IDENTITY_FILENAME
from mec_core.system.state_files import get_default_state_directory
from mecfl.commands.options import JsonOption, StateOption, create_client

MemberArgument = Annotated[str, typer.Argument(help="As `mecfl devices` shows it.")]


def token(
    uses: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="How many members may enrol.")
    ] = 1,
    role: Annotated[str, typer.Option(help="device, server or operator.")] = "device",
    cluster: Annotated[str, typer.Option(help="Bind the devices to this cluster.")] = "",
    hours: Annotated[float, typer.Option(help="The token's lifetime.")] = 24,
    state: StateOption = None,
) -> None:
    """Print a token that lets a device, a server or an operator join."""
    with create_client(state) as client:
        print(client.token(role, uses, cluster, hours))


def login(
    token: Annotated[
        str, typer.Argument(help="From `mecfl token --role operator`, or - to read it.")
    ],
    servers: Annotated[
        list[str] | None, typer.Option("--server", help="A HOST[:PORT] to try.")
    ] = None,
    state: StateOption = None,
) -> None:
    """Enrol this computer as an operator."""
    from mec_core.pki.certificates import get_certificate_subject
    from mec_core.wire.enrolment import enrol_with_token
    from mec_core.wire.tokens import EnrolmentToken

    decoded_token = EnrolmentToken.decode(input() if token == "-" else token, "operator")
    path = (state or get_default_state_directory("mecfl")) / OPERATOR_IDENTITY_FILENAME
    name = f"{getpass.getuser()}@{socket.gethostname()}"[:50]
    identity = enrol_with_token(decoded_token, path, name, addresses=servers or ())
    print(f"Logged in as {get_certificate_subject(identity.chain).name}.")


def devices(as_json: JsonOption = False, state: StateOption = None) -> None:
    """Show each device, and the verdict on its last update."""
    with create_client(state) as client:
        rows = client.status()["devices"]
    if as_json:
        print(json.dumps({"devices": rows}, indent=2))
    elif rows:
        from mecfl.commands.status_display import print_devices

        print_devices(rows)
    else:
        print("No devices yet. Run `mecfl token` here, then `edge-agent join TOKEN` on a board.")


def revoke(name: MemberArgument, state: StateOption = None) -> None:
    """Revoke a device, an operator or a server permanently, and close its connections."""
    with create_client(state) as client:
        print(client.steer_device(name, "revoke"))


def quarantine(name: MemberArgument, state: StateOption = None) -> None:
    """Exclude a device from all rounds until it is pardoned."""
    with create_client(state) as client:
        print(client.steer_device(name, "quarantine"))


def pardon(name: MemberArgument, state: StateOption = None) -> None:
    """End a device's quarantine, and reset its anomaly score."""
    with create_client(state) as client:
        print(client.steer_device(name, "pardon"))


def readmit(name: MemberArgument, state: StateOption = None) -> None:
    """Let a device renew a certificate that expired while it was off."""
    with create_client(state) as client:
        print(client.steer_device(name, "readmit"))
