import re

from tests.supervisors.stage import run_python


def test_the_device_manager_survives_a_crash_and_ends_by_itself():
    done = run_python("import runpy; runpy.run_path('examples/device_manager.py')")
    assert (done.returncode, done.stdout.count("attic is online")) == (0, 2)
    assert done.stdout.index("readings: [20.5, 21.0]") < done.stdout.index("the survey is done")


def test_the_example_keeps_a_plain_pykka_program_going_through_two_crashes():
    result = run_python(
        "import runpy; runpy.run_path('examples/supervised_pykka.py', run_name='__main__')"
    )
    # The tree is live: a supervisor may not yet have read the exit of a child that it stopped.
    assert re.sub(r"  mailbox=\d+", "", result.stdout).splitlines() == [
        "tea still costs 250",
        "takings: 900",
        "Supervisor  running  one_for_one",
        "├── ledger  running",
        "└── shop  running  rest_for_one",
        "    ├── prices  running  restarts=1  "
        "ValueError: invalid literal for int() with base 10: 'two fifty'",
        "    └── till  running  restarts=2  KeyError: 'coffee'",
    ]
    assert (result.returncode, result.stderr.count("child_crashed")) == (0, 2)
