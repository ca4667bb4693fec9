"""`mecfl`: the operator's command-line program."""

from mec_core.cli.app import create_app
from mec_core.system.process import run_entry_point
from mecfl.commands import (
    backups,
    compare,
    doctor,
    jobs,
    members,
    models,
    monitoring,
    simulate,
    stats,
    tokens,
    tune,
)

app = create_app("Operate a federation, or simulate one on this computer.")

for command in (
    simulate.demo,
    simulate.simulate,
    compare.compare,
    tune.tune,
    tune.pick,
    jobs.submit,
    jobs.status,
    monitoring.dashboard,
    monitoring.explain,
    monitoring.report,
    monitoring.audit,
    jobs.stop,
    jobs.resume,
    jobs.rollback,
    jobs.export,
    models.models,
    models.deploy,
    models.evaluate,
    stats.stats,
    members.token,
    tokens.tokens,
    members.login,
    members.devices,
    members.revoke,
    members.quarantine,
    members.pardon,
    members.readmit,
    backups.backup,
    backups.restore,
):
    app.command()(command)
app.command("doctor")(doctor.run_doctor)


def main() -> None:
    run_entry_point(app)
