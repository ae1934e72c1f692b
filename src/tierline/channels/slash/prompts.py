"""The messages that /review and /init stand for."""

_UNNAMED_TARGET = """\
Review the uncommitted changes: staged, unstaged and untracked. If there are none, review what this branch has that \
the default branch lacks. If that is nothing too, review the last commit."""

_NAMED_TARGET = """\
Review this: {target}

It may name a commit, a range, a branch, a pull request or a path. For another branch, review what the current one \
has added since the two parted. If it only says what to look for, review the uncommitted changes with that in mind."""

_REVIEW = """\
Change no file. Read the whole diff first. Then read enough of the code around each change, with its callers and \
tests, to know what the change really does.

Look for what its author would want to fix before merging: wrong behaviour, missed edge cases, broken callers, lost \
data, security holes, races, errors that pass in silence, new behaviour with no test, and breaches of the project's \
own instructions. Report a problem only if you can name the input or the situation in which it goes wrong, and check \
that against the code. Leave out matters of taste, what a formatter would catch, and faults that were there before.

Say in one line what you reviewed. Then list the findings, the worst first. Give each a severity (high, medium or \
low), its path:line, what goes wrong and when, and the smallest fix. If you found nothing, say so, and do not pad the \
list. End with what you could not check."""

_INIT = """\
Write AGENTS.md at the top of this project. A coding agent reads that file at the start of every session, so it \
should hold what a capable newcomer would otherwise get wrong, and nothing else.

Look before you write. Read the README, the build and package files, the CI configuration, the settings of linters \
and formatters, a few typical source files and tests, and the recent commit messages. Read any instructions written \
for other agents too, such as CLAUDE.md, .cursorrules, .cursor/rules/ and .github/copilot-instructions.md, and carry \
over what is still true.

Cover these, where they apply:
- The exact commands to set up, build, lint and test, and the one that runs a single test.
- How the code is organised, as far as that takes several files to see.
- Conventions that differ from the language's usual ones, and those for commits and pull requests.
- Traps: generated files, slow or flaky tests, and the services or variables that are needed.

State only what the project's files show. Leave out general advice, lists of files and the values of secrets. Aim for \
under 60 lines.

If AGENTS.md exists, improve it with small edits: keep its author's rules and wording, correct what is out of date, \
and add what is missing. Change no other file. End by saying what you wrote or changed, and which commands you have \
not run."""


def review(target: str) -> str:
    return f"{_NAMED_TARGET.format(target=target) if target else _UNNAMED_TARGET}\n\n{_REVIEW}"


def init(wishes: str) -> str:
    return f"{_INIT}\n\nThe user adds: {wishes}" if wishes else _INIT
