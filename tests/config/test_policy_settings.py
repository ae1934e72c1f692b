from dataclasses import fields

import pytest

from tests.support.project_files import write
from tierline import Budget, Policy, Rule
from tierline.coding.always_allow import AlwaysAllowRules
from tierline.coding.inspection import inspect_folder
from tierline.coding.project import CodingProject
from tierline.coding.session import CodingSession
from tierline.config import trust
from tierline.config.folder import ProjectFolder
from tierline.config.tierline_toml import BudgetTable, PolicyTable, RuleTable, read_config
from tierline.core.errors import UsageError
from tierline.foundation.stores import open_store
from tierline.testing import StrictProvider, call

LOOSE = """
[policy]
taint = "off"
taint_exempt = ["order"]
redact = ["INV-[0-9]+"]
[[policy.rules]]
Verdict = " Allow"
tool = "order"
[[policy.rules]]
verdict = "limit"
tool = ["order"]
per-minute = 5
[budget]
usd_per_day = 2
"""


@pytest.mark.parametrize(("table", "kind"), [(RuleTable, Rule), (PolicyTable, Policy), (BudgetTable, Budget)])
def test_the_file_can_say_all_that_python_can(table, kind):
    assert set(table.__struct_fields__) == {field.name for field in fields(kind)}


def test_a_folder_that_is_not_trusted_keeps_only_what_restricts(folder):
    write("tierline.toml", LOOSE)
    found = ProjectFolder(folder, folder / "tierline.toml", read_config(folder / "tierline.toml"))
    allow, limit = Rule("allow", tool="order"), Rule("limit", tool="order", per_minute=5)

    loose = {"taint": "off", "taint_exempt": ["order"], "redact": ["INV-[0-9]+"]}
    assert found.config.policy.build() == Policy(rules=[allow, limit], writes="ask", **loose)
    assert [power.split()[0] for power in trust.settings_needing_trust(found)] == [
        f"policy.{key}" for key in ("rules", *loose)
    ]
    kept = trust.restrict_to_untrusted(found).config
    assert kept.policy.build() == Policy(rules=[limit], writes="ask", taint="ask")
    assert kept.budget.build(5) == Budget(steps=5, usd_per_day=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("verdict = 'ask'\ntools = ['a']", r"'tools' in rule 2 of \[\[policy.rules\]\]. Did you mean tool\?"),
        ("action = 'ask'", "Did you mean verdict"),
        ("verdict = 'ask'\ndeny = ['a']", r"Move it under \[policy\]"),
        ("tool = 'a'", "rule 2 .* missing required field `verdict`"),
        ("verdict = 'block'", "Choose from: allow, ask, deny, limit"),
        ("verdict = 'ask'\ntool = 'a'\nexpires = '1h'", "rule 2 .*expires"),
        ("verdict = 'ask'\nwhen = 'n > 1'\nmatch = ['a(n=1)']", r"rule 2 .* must match a\(n=1\)"),
    ],
)
def test_a_wrong_rule_is_named_by_its_number(folder, text, message):
    write("tierline.toml", f"[[policy.rules]]\nverdict = 'deny'\ntool = 'a'\n[[policy.rules]]\n{text}")
    with pytest.raises(UsageError, match=message):
        read_config(folder / "tierline.toml")


def test_single_brackets_are_explained(folder):
    write("tierline.toml", "[policy.rules]\nverdict = 'deny'")
    with pytest.raises(UsageError, match="two brackets"):
        read_config(folder / "tierline.toml")


def test_a_pattern_to_redact_is_tried_only_once_the_folder_is_trusted(folder):
    write("tierline.toml", "[policy]\nredact = ['[a-z]+']")
    assert inspect_folder(folder / "tierline.toml", named=False).problems == []
    (problem,) = inspect_folder(folder / "tierline.toml", named=True).problems
    assert "the journal's own paths" in problem.message


@pytest.mark.parametrize(
    ("terms", "yes", "status"), [("", False, "waiting"), ("", True, "completed"), ("approver='a'", True, "waiting")]
)
@pytest.mark.slow
async def test_always_allow_answers_no_rule_and_yes_answers_no_role(folder, terms, yes, status):
    write("tierline.toml", f"[[policy.rules]]\nverdict = 'ask'\nlabel = 'edits'\npath = '*.sql'\n{terms}")
    AlwaysAllowRules(folder).add("write_file")
    writes = [call("write_file", path=name, content="a") for name in ("a.txt", "b.sql")]
    with StrictProvider(writes, "Done.") as server:
        project = CodingProject(lambda *_: False, "openai-chat:strict", server.base_url)
        coding = await CodingSession.open(project, open_store(":memory:"), yes=yes)
        result = [event async for event in coding.stream("Go")][-1].result

    assert (result.status, (folder / "a.txt").exists(), (folder / "b.sql").exists()) == (
        status,
        True,
        yes and not terms,
    )
    assert not any(coding.rule_offer(question).project for question in result.questions)
    assert {verdict for tool, verdict in await coding.tools() if tool.name == "read_file"} == {"allow"}
