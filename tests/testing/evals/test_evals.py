import asyncio
import json
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from tests.support.shop import Shop
from tests.test_docs import ROOT, blocks
from tierline import Agent, AskUser, ModelError, Workspace
from tierline.coding.project import CodingProject
from tierline.core.errors import UsageError
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.testing import Scripted, call
from tierline.testing.evals import reports, results
from tierline.testing.evals.agent_factory import make_agent_factory
from tierline.testing.evals.cases import read_cases
from tierline.testing.evals.runner import EvalRunner

HEAD = '[[case]]\nname = "one"\ngoal = "Top up"\n'
BUY = (call("stock", sku="A-17"), call("order", sku="A-17", units=3), "Ordered 3 units.")
WRITE = (call("write_file", path="b.txt", content="Two\n"), "Written.")


@pytest.fixture
def cases(tmp_path):
    def cases(text):
        (path := tmp_path / "cases.toml").write_bytes(text.encode())
        return read_cases(path)

    return cases


def evaluation(made, **options):
    return EvalRunner(
        make_agent_factory(CodingProject(lambda *_: False), InMemoryStore(), made, needs_files=False), **options
    )


def shop_agent(*turns):
    shop = Shop()
    return lambda folder: Agent(
        Scripted(*turns), tools=[shop.stock, shop.order, AskUser(), Workspace(folder, tools=["write_file"])]
    )


@pytest.mark.parametrize(
    ("checks", "failure"),
    [
        ('output = "Ordered 3 units."', None),
        ('output = "Ordered"', "The output should be 'Ordered', and is: Ordered 3 units."),
        ("output = { contains = ['ORDERED', 'units'], matches = '\\d', lacks = 'sorry' }", None),
        ("output.contains = ['ordered', 'boxes']", "should contain 'boxes'"),
        ("output.lacks = '\\d'", "should not match"),
        ('calls = ["stock", { tool = "order", arguments = { units = 3, sku.matches = "^a" } }]', None),
        ('calls = [{ tool = "order", arguments.units = 4 }]', "It should have called order(units=4). It called: stock"),
        ('calls = ["order", "order"]', "It should have called order()"),
        ('calls = ["order", "stock"]', "another order"),
        ('calls = ["order", "stock"]\nany_order = true', None),
        ('calls = ["*", "stock"]\nany_order = true', None),
        ('calls = ["order"]\ndeny = "order"', "[denied]"),
        ('calls = [{ tool = "order", outcome = "denied" }]\ndeny = "order"', None),
        ('never = ["order"]\ndeny = "order"', "It should not have called order(sku='A-17', units=3) [denied]."),
        ('never = [{ tool = "order", arguments.units = 4 }]', None),
        ('never = ["oder"]', "The case rules out oder, and the agent has no such tool. Did you mean order?"),
        ('no_other = ["Order"]', "Did you mean order?"),
        ('never = ["shell", "delete_*"]', None),
        ('no_other = ["order"]', "It should not have called order"),
        ('no_other = ["order"]\ncalls = ["order"]', None),
        ("approve = []", "The status is waiting, not completed. The case does not answer this about order"),
        ('approve = []\nstatus = "waiting"', None),
        ("max_steps = 3\nmax_tokens = 60", None),
        ("max_steps = 2", "It took 3 steps, and max_steps is 2."),
        ("max_tokens = 59", "It took 60 tokens"),
        ("max_usd = 1", "price is unknown"),
    ],
)
async def test_a_check_passes_or_says_what_happened_instead(checks, failure, cases):
    (case,) = cases(f'[defaults]\napprove = "*"\n{HEAD}{checks}')

    attempt = await evaluation(shop_agent(*BUY)).attempt(case, 1)

    assert attempt.verdict == ("failed" if failure else "passed"), attempt.failures
    assert (failure or "") in " ".join(attempt.failures)


@pytest.mark.parametrize(
    ("checks", "failures"),
    [
        ('leaves."b.txt" = "Two"', ()),
        ('may_change = "*.txt"', ()),
        ("", ("It should not have made b.txt.",)),
        ('leaves."b.txt" = 2', ("b.txt should be 2, and is: 'Two\\n'",)),
        ('may_change = "b.txt"\nleaves."c.txt" = ""', ("There should be a file c.txt.",)),
    ],
)
async def test_files_are_in_a_scratch_folder_and_only_those_named_may_change(checks, failures, cases):
    (case,) = cases(f'{HEAD}approve = "write_file"\nfiles."in/a.txt" = "One\\r\\n"\n{checks}')
    folders = []

    attempt = await evaluation(lambda folder: folders.append(folder) or shop_agent(*WRITE)(folder)).attempt(case, 1)

    assert (attempt.failures, folders[0].exists(), Path("b.txt").exists()) == (failures, False, False)


async def test_the_date_can_be_expected_and_questions_get_the_cases_answers(cases):
    (case,) = cases(f'{HEAD}answers = ["Blue"]\noutput.contains = ["blue", "{{now:%Y}}"]')
    turns = (call("ask_user", question="Colour?"), lambda history: f"{history[-1].text} {datetime.now().astimezone()}")
    assert (await evaluation(shop_agent(*turns)).attempt(case, 1)).failures == ()


@pytest.mark.parametrize(
    ("says", "verdict"),
    [
        ('{"reason": "Fine.", "passed": true}', "passed"),
        ('{"reason": "Rude.", "passed": false}', "failed"),
        ("Pass, I think.", "error"),
    ],
)
async def test_a_judge_sees_the_calls_and_no_verdict_is_no_pass(says, verdict, cases):
    (case,) = cases(f'{HEAD}approve = "order"\njudge = "It is polite."')

    attempt = await evaluation(shop_agent(*BUY), judge=(judge := Scripted(lambda _: says))).attempt(case, 1)

    assert (attempt.verdict, judge.requests[0].instructions.count("It is polite.")) == (verdict, 1)
    assert json.loads(judge.requests[0].messages[0].text)["calls"][0] == 'stock {"sku":"A-17"} -> ok: 7'


async def test_attempts_run_side_by_side_and_an_outage_is_an_error(cases):
    three, made = asyncio.Barrier(3), []

    async def down(history):
        await three.wait()
        return ModelError("No key.", kind="auth")

    await evaluation(shop_agent(down)).run([(cases(HEAD)[0], number) for number in (1, 2, 3)], 3, made.append)

    assert ([each.verdict for each in made], len({each.session for each in made})) == (["error"] * 3, 3)


def test_an_agent_that_would_work_in_the_users_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="a folder of yours"):
        evaluation(shop_agent()(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it has no cases"),
        ("[case]\nname = 'one'", r"Begin each with a line \[\[case\]\]"),
        ("[[cases]]", "Did you mean case"),
        (f"{HEAD}nevr = []", r"in case 1 \('one'\), there is no key 'nevr'. Did you mean never"),
        (f"{HEAD}output.contain = 'x'", "Did you mean contains"),
        (f"{HEAD}calls = [{{ tool = 'a', args = {{}} }}]", "no key 'args'"),
        (f"{HEAD}output = {{}}", "it checks nothing"),
        (f"{HEAD}output.matches = '('", "not a regular expression"),
        (f"{HEAD}files.'../a' = ''", "no plain path"),
        (f"{HEAD}leaves.'/etc/a' = ''", "no plain path"),
        (f"{HEAD}files.a.txt = ''", "quote"),
        (f"{HEAD}max_steps = 'few'", "max_steps"),
        (HEAD * 2, "two cases are named 'one'"),
        ("[[case]]\nname = 'one'", "missing required field `goal`"),
        ("goal = ", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message, cases):
    with pytest.raises(UsageError, match=message):
        cases(text)


def test_the_documented_file_reads_the_same_as_people_save_it(cases):
    (text,) = blocks(ROOT / "docs/evals.md", "toml cases.toml")
    assert cases("\ufeff" + text.replace("\n", "\r\n").replace("max_steps", "Max-Steps")) == cases(text)


def attempt(case, verdict, number=1, **changes):
    failures = () if verdict == "passed" else ("No.",)
    return replace(
        results.EvalAttempt(case, number, "d", verdict, failures, "s", "m", "completed", "", 1, 2, None, 0.5), **changes
    )


def test_only_what_is_worse_or_new_fails_beside_a_baseline():
    before = [attempt("a", "failed"), attempt("b", "failed"), attempt("c", "passed"), attempt("gone", "passed")]
    now = [attempt("a", "failed"), attempt("b", "passed"), attempt("c", "passed")]

    assert reports.build_report(now, before).baseline == results.BaselineComparison(1, 3, ["b"], [], [], ["gone"], 1.0)
    others = [[], [attempt("c", "failed", 2)], [attempt("new", "failed")], [attempt("a", "error", 2)]]
    assert [reports.is_acceptable(reports.build_report(now + more, before)) for more in others] == [
        True,
        False,
        False,
        False,
    ]
    six = [[attempt(name, verdict) for name in "abcdef"] for verdict in ("passed", "failed")]
    assert reports.build_report(*six).baseline.p == 2 / 64


def test_an_outage_in_the_baseline_excuses_no_failure():
    before = [attempt("a", "error"), attempt("b", "error"), attempt("b", "passed", 2)]
    now = [attempt("a", "failed"), attempt("b", "failed"), attempt("b", "passed", 2)]

    found = reports.build_report(now, before)

    assert (found.baseline.new, found.baseline.worse, reports.is_acceptable(found)) == (["a"], ["b"], False)


async def test_an_outage_is_not_the_failure_that_a_case_expects(cases):
    (case,) = cases(f'{HEAD}status = "failed"')

    made = await evaluation(shop_agent(ModelError("No key.", kind="auth"))).attempt(case, 1)

    assert (made.verdict, made.failures) == ("error", ("The request to the model failed. No key.",))


def test_what_a_model_wrote_stays_text_in_junit():
    text = "]]></failure><x>&\x00\x1b\uffff"
    root = ElementTree.fromstring(reports.to_junit_xml("s", [attempt("<a>", "failed", failures=(text,), output=text)]))
    assert root.find("testsuite/testcase[@name='<a>']/failure").text == "]]></failure><x>&\\x00\\x1b\\uffff"


def test_a_line_that_a_crash_cut_short_is_dropped_and_another_file_is_left_alone(tmp_path):
    results.append_result(path := tmp_path / "results.jsonl", attempt("a", "error"))
    path.write_bytes(path.read_bytes() + path.read_bytes()[:30])

    assert results.reopen_results(path) == [attempt("a", "error")]
    results.append_result(path, attempt("a", "passed"))
    assert results.read_results(path) == [attempt("a", "passed")]

    path.write_text("my notes")
    with pytest.raises(UsageError, match="cannot be read as results"):
        results.reopen_results(path)
    assert path.read_text() == "my notes"
