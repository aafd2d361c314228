"""The layout of --help: verbs and options are grouped under headings."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

MOST_UNGROUPED = 12  # a verb with no more options has them in one list
OPTION_GROUPS = {
    "Which GPUs": "--gpus --gpu-ids --type --gpu-mem --share --max-util --window",
    "Other resources": "--cpus --ram --res",
    "When it starts": "--priority --max-wait --after --after-any --alone --begin --hold --unhold --all-or-nothing",
    "When it ends or makes way": "--time --signal --grace --preemptible --suspendable --idle --keep",
    "Running it again": "--cause --with-dependants --retries --no-restart",
    "Sweeps": "--param --params --array --file --max-failures",
    "What it runs": "--chdir --env --script --snapshot --tty",
    "Its name, log and messages": "--name --output --error --overwrite --notify --mail --webhook",
    "Bookings": "--from --until --reason",
    "The kernel": "--python --kernel-name --display-name --prefix --no-suspend",
    "Other machines": "--on --nodes --slurm-arg --dry-run",
}
VERB_GROUPS = {
    "Start a job": "run submit shell exec kernel",
    "See what happens": "ls show logs attach wait history events web",
    "Change a job": "cancel update retry suspend resume",
    "Hold GPUs in a script": "request release adopt",
    "Share the machine": "reserve limits report drain metrics",
}

Row = tuple[str, str]


def _write_groups(formatter: Any, rows: dict[str, Row], groups: dict[str, str], rest: str) -> None:
    """The rows that are in no group come last, under the heading `rest`."""
    left = dict(rows)
    for heading, names in groups.items():
        chosen = [left.pop(name) for name in names.split() if name in left]
        if chosen:
            with formatter.section(heading):
                formatter.write_dl(chosen)
    if left:
        with formatter.section(rest):
            formatter.write_dl(list(left.values()))


def _option_rows(command: Any, context: Any) -> dict[str, Row]:
    """By each option's long flag."""
    rows = {}
    for option in command.get_params(context):
        if option.param_type_name == "option":
            flag = next(each for each in option.opts if each.startswith("--"))
            rows[flag] = option.get_help_record(context)
    return rows


class Verb(TyperCommand):
    """Its arguments are in the usage line alone, where typer shows no Python type."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        return ["[OPTIONS]", *(str(each.metavar) for each in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = _option_rows(self, ctx)
        if len(rows) > MOST_UNGROUPED:
            _write_groups(formatter, rows, OPTION_GROUPS, "Other options")
        else:
            _write_groups(formatter, rows, {}, "Options")


class Verbs(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Each verb gets its whole first sentence, which typer would cut."""
        rows = {name: (name, verb.get_short_help_str(200)) for name, verb in self.commands.items()}
        _write_groups(formatter, rows, VERB_GROUPS, "Other commands")
        _write_groups(formatter, _option_rows(self, ctx), {}, "Options")
