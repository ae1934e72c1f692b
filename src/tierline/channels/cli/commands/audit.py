"""`tierline audit`: exports and verifies journals, and writes their heads.

A journal that does not verify is never passed off as evidence: it is named, and the exit code is 1.
"""

import json
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

import click
import msgspec

from tierline.channels.cli.options import CommandFlags, json_option, sessions_argument, store_option, tenant_option
from tierline.channels.cli.output.csv_format import csv_line
from tierline.channels.cli.output.files import open_output, output_option
from tierline.channels.common.format import format_count
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import StoreError, UsageError
from tierline.core.records import StoredRecord
from tierline.governance.audit import calls, verification
from tierline.governance.audit.heads import KEY_VARIABLE, JournalHeadsWriter, load_audit_key, read_heads
from tierline.orchestration.sync import block_on

key_option = click.option(
    "--key-file", type=Path, metavar="FILE", help=f"The file that holds the key. By default the key is ${KEY_VARIABLE}."
)


@click.group()
def audit() -> None:
    """List every call and approval, and prove that the journals are as they were written."""


@audit.command()
@sessions_argument
@click.option("--format", "kind", type=click.Choice(["jsonl", "csv"]), help="By default jsonl, or csv for a .csv file.")
@output_option
@tenant_option
@store_option
def export(
    session: tuple[str, ...], kind: str | None, output: str | None, tenant: str | None, store: str | None
) -> int:
    """Write a row for each call. It has the decision, approval and outcome. No SESSION means all."""
    as_csv = kind == "csv" or (kind is None and (output or "").lower().endswith(".csv"))
    flags = CommandFlags(store)
    journals = verification.check_journals(flags.existing_store(), flags.session_ids(session), tenant)
    header = csv_line(calls.AuditRow.__struct_fields__)
    if output and output != "-":
        header = f"\ufeff{header}"  # Without the mark, Excel reads a file in the local code page.
    with open_output(output) as file:

        def write(id: str, records: Sequence[StoredRecord]) -> None:
            its_tenant = verification.tenant_of(records)
            for row in msgspec.to_builtins(calls.audit_rows(id, records)):
                if its_tenant and not as_csv:
                    row["tenant"] = its_tenant
                file.write((csv_line(row.values()) if as_csv else json.dumps(row) + "\n").encode())

        if as_csv:
            file.write(header.encode())
        return block_on(for_each_verified_journal(journals, write))


@audit.command()
@sessions_argument
@click.option("--heads", type=Path, metavar="FILE", help="Also hold the journals to what `audit head` wrote.")
@key_option
@store_option
@json_option
def verify(
    session: tuple[str, ...], heads: Path | None, key_file: Path | None, store: str | None, as_json: bool
) -> int:
    """Check the journals. Names the first event that was changed, removed or moved. No SESSION means all."""
    if key_file and not heads:
        raise UsageError("A key is only of use with --heads FILE. Make that file with: tierline audit head")
    saved_heads = read_heads(load_audit_key(key_file), heads) if heads else ()
    screen = ConsoleScreen()
    flags = CommandFlags(store)
    report = block_on(verification.verify_store(flags.existing_store(), flags.session_ids(session), saved_heads))
    erased = [{"session": one.session, "by": one.actor, "at": one.at, "reason": one.reason} for one in report.erased]
    if as_json:
        faults = [failure._asdict() for failure in report.failures]
        counts = {name: value for name, value in vars(report).items() if name != "failures"}
        screen.json(msgspec.to_builtins({"ok": not faults} | counts | {"erased": erased, "faults": faults}))
        return int(bool(faults))
    for one in report.erased:
        screen.row(f"Session {one.session}: erased by {one.actor} at {one.at:%Y-%m-%d %H:%M} UTC ({one.reason}).")
    for failure in report.failures:
        screen.row(("FAILED ", "bold red"), str(failure))
    if not report.failures:
        screen.row(
            ("OK ", "bold green"),
            f"{format_count(report.sessions, 'session')}, {format_count(report.events, 'event')}.",
        )
        screen.row(
            _describe_coverage(report) if heads else "Without --heads, a journal that was rebuilt or cut short passes."
        )
    return int(bool(report.failures))


@audit.command()
@sessions_argument
@key_option
@output_option
@store_option
def head(session: tuple[str, ...], key_file: Path | None, output: str | None, store: str | None) -> int:
    """Write where the SESSIONs, or all, end now, under a key. Keep the file away from the store."""
    key = load_audit_key(key_file)
    flags = CommandFlags(store)
    journals = verification.check_journals(flags.existing_store(), flags.session_ids(session))
    with open_output(output) as file:
        heads = JournalHeadsWriter(key, file)
        code = block_on(for_each_verified_journal(journals, lambda id, records: heads.add(id, records[-1])))
        heads.end()
    ConsoleScreen().line(f"Wrote {format_count(heads.count, 'head')}. To use them: tierline audit verify --heads FILE")
    return code


async def for_each_verified_journal(
    journals: AsyncIterator[verification.CheckedJournal], use: Callable[[str, Sequence[StoredRecord]], None]
) -> int:
    """Use each journal that verifies, and report the others. Returns the exit code."""
    code = 0
    session = None
    async for session, records, failure in journals:
        try:
            if not failure:
                use(session, records)
        except StoreError as error:  # Such as an event of a later release.
            failure = verification.AuditFailure(session, None, str(error))
        if failure:
            ConsoleScreen().problem("error", f"{failure} It is left out.")
            code = 1
    if session is None:
        ConsoleScreen().problem("warning", verification.EMPTY_STORE_MESSAGE)
    return code


def _describe_coverage(report: verification.VerificationReport) -> str:
    unheaded = report.sessions - report.heads
    return f"Matching a head: {report.heads:,}, of which {report.grown:,} went on after it. With no head: {unheaded:,}."
