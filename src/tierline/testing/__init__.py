"""Test tools for agents: scripted models, a strict mock provider, crash tests, evals, replay and deploy checks.

`StoreContract`, `MemoryStoreContract`, `SignalMailboxContract`, `TenantStoreContract` and `UsageLedgerContract` test a
store. They need pytest, so they are loaded at their first use and are not in `__all__`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tierline.orchestration.deploy_check.report import DeployFinding, DeployReport, PolicyChange
from tierline.testing.crashes import CrashFailure, CrashReport, crash_test
from tierline.testing.deploys import check_deploy
from tierline.testing.evals import EvalCase, EvalReport, evaluate
from tierline.testing.replay import replay
from tierline.testing.scripted import Scripted, call
from tierline.testing.strict import StrictProvider

if TYPE_CHECKING:
    from tierline.testing.store_contract import MemoryStoreContract as MemoryStoreContract
    from tierline.testing.store_contract import SignalMailboxContract as SignalMailboxContract
    from tierline.testing.store_contract import StoreContract as StoreContract
    from tierline.testing.store_contract import TenantStoreContract as TenantStoreContract
    from tierline.testing.store_contract import UsageLedgerContract as UsageLedgerContract
else:

    def __getattr__(name: str) -> object:
        if name not in (
            "MemoryStoreContract",
            "SignalMailboxContract",
            "StoreContract",
            "TenantStoreContract",
            "UsageLedgerContract",
        ):
            raise AttributeError(f"module 'tierline.testing' has no attribute {name!r}")
        return getattr(import_module("tierline.testing.store_contract"), name)


__all__ = [
    "CrashFailure",
    "CrashReport",
    "DeployFinding",
    "DeployReport",
    "EvalCase",
    "EvalReport",
    "PolicyChange",
    "Scripted",
    "StrictProvider",
    "call",
    "check_deploy",
    "crash_test",
    "evaluate",
    "replay",
]
