"""Carries out a command's plan: its runs, the student before them, and their report."""

import time
from dataclasses import replace

from cig_audit.audit import runner
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.progress import say
from cig_audit.settings.commands import HardenSettings
from cig_audit.settings.plans import Plan
from cig_audit.settings.run import Settings
from cig_audit.store import STORE, withdraw
from cig_audit.store.outputs import EXPORTS, REPORT, read_runs, refusals_kept, write_report
from cig_core.data.gallery import require_outside
from cig_core.loading import usual_torch_modes
from reports.records import Run


@usual_torch_modes()
def carry_out(plan: Plan) -> list[Run]:
    """A dry run prints what it expects, and gives no run."""
    several = len(plan.runs) > 1
    folders = [each.machine.out for each in plan.runs if each.machine.out and not each.machine.dry_run]
    with refusals_kept(plan.config, folders):
        if several and folders and plan.folder and not (plan.folder / STORE).exists():
            withdraw(plan.folder / REPORT)
        for settings in plan.runs:
            _require_outside_its_inputs(settings)
        if plan.hardening:
            _harden_before(plan.runs[0], plan.hardening)
        for settings in plan.runs:
            if several and settings.machine.out:
                say(f"Run {settings.machine.out.name}")
            if settings.machine.dry_run:
                for line in runner.dry_run(settings):
                    print(line, flush=True)
            else:
                runner.audit(settings, plan, report=not several)
            plan = replace(plan, started=time.time())  # each run has the whole time limit
    runs = read_runs(folders) if folders else []
    if several and runs and plan.folder:
        write_report(runs, plan.folder / REPORT, plan.folder / EXPORTS if plan.runs[0].machine.export else None)
    return runs


def _require_outside_its_inputs(settings: Settings) -> None:
    """These two of a run's folders hold pictures."""
    if out := settings.machine.out:
        for written in (out / "attacked", out / EXPORTS):
            require_outside(written, settings.data.gallery, settings.data.queries, settings.retriever.pseudo_targets)


def _harden_before(audit: Settings, hardening: HardenSettings) -> None:
    """The references that `audit` asks about are kept from the student."""
    from cig_audit.harden import harden

    inputs = read_inputs(audit.data)
    say("Train a student")
    references = {inputs.task.queries[position].reference for position in inputs.order}
    say(harden(hardening, time.monotonic(), references).summary)
