"""The crash test runner. It runs a goal without faults, then once with each possible fault, and compares."""

import asyncio
from dataclasses import replace

from tierline.core.errors import UsageError
from tierline.testing.crashes.checks import find_failures, undo_results
from tierline.testing.crashes.plan import NO_FAULT, CrashTestOptions, TrialPlan, TrialVariant
from tierline.testing.crashes.report import CrashFailure, CrashReport
from tierline.testing.crashes.side_effects import install_audit_hook
from tierline.testing.crashes.trial import CrashTrial, CrashTrialOutcome

_BASELINE = TrialPlan()
_DEPLOYED_BASELINE = TrialPlan(deploys=True)


class CrashTestRunner:
    def __init__(self, options: CrashTestOptions) -> None:
        self._options = options
        self._faultless: dict[TrialPlan, CrashTrialOutcome] = {}

    async def run(self, only: str | None) -> CrashReport:
        install_audit_hook()
        await self._run_baselines()
        plans = await self._all_plans() if only is None else [_BASELINE, TrialPlan.parse(only)]
        failures: dict[object, CrashFailure] = {}
        trials = 0
        for plan in plans:
            if (plan.deploys and not self._options.deploy) or plan.variant not in (None, *self._variants):
                raise UsageError(f"The trial {only!r:.200} needs the options of the crash test that reported it.")
            outcome = await self._outcome(plan)
            if plan.fault in outcome.observation.lost_replies + outcome.boundaries:
                trials += 1
            elif only is not None and plan.fault != NO_FAULT:
                raise UsageError(f"The run never comes to the place of the trial {only!r:.200}.")
            baselines = [self._faultless[each] for each in (_BASELINE, TrialPlan(deploys=plan.deploys))]
            for kind, subject, message in find_failures(outcome, baselines):
                failures.setdefault((kind, subject), CrashFailure(kind, str(plan), f"{plan}: {message}"))
        return CrashReport(trials, list(failures.values()))

    async def _run_baselines(self) -> None:
        for plan in (_BASELINE, _DEPLOYED_BASELINE) if self._options.deploy else (_BASELINE,):
            outcome = await self._outcome(plan)
            if not (
                outcome.result.status == "completed" or outcome.has_undone_itself or outcome.observation.mismatches
            ):
                subject = "a run of the agent that deploy= builds" if plan.deploys else "the run"
                raise UsageError(f"Without any fault, {subject} {outcome.problem}")
        baseline = self._faultless[_BASELINE]
        has_hooks = any(item.undo_tool for item in undo_results(baseline.state))
        if self._options.undo and not (has_hooks or baseline.observation.mismatches):
            raise UsageError("undo=True has nothing to try, as no write of the run can be undone. Give a tool undo=.")

    @property
    def _variants(self) -> list[TrialVariant]:
        variants: list[TrialVariant] = ["early signals"] if self._faultless[_BASELINE].signals else []
        return [*variants, "a message in a pause", "an early message"] if self._options.message else variants

    async def _all_plans(self) -> list[TrialPlan]:
        plans = []
        for variant in (None, *self._variants):
            outcome = await self._outcome(TrialPlan(variant=variant))
            if variant in (None, "early signals") or outcome.has_message:
                faults = [NO_FAULT, *outcome.boundaries, *dict.fromkeys(outcome.observation.lost_replies)]
                plans += [TrialPlan(fault, variant) for fault in faults]
            elif variant == "an early message":
                raise UsageError("message= is sent while a background call is pending, and the agent makes none.")
        return plans + [replace(plan, deploys=True) for plan in plans if self._options.deploy]

    async def _outcome(self, plan: TrialPlan) -> CrashTrialOutcome:
        if plan in self._faultless:
            return self._faultless[plan]
        signals = self._faultless[_BASELINE].signals if plan.variant else ()
        outcome = await asyncio.create_task(CrashTrial(self._options, plan, signals).run())
        if plan.fault == NO_FAULT:
            self._faultless[plan] = outcome
        return outcome
