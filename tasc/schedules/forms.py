"""Cron lines as other schedulers write them: what can be read, and what to say of the rest."""

import itertools
import re

FIELDS = (
    "write five fields, minute (0-59) hour (0-23) day (1-31) month (1-12) weekday (0-7), "
    'such as "0 6 * * mon-fri"; a sixth, in front, is the second'
)
_NAMES = ("second", "minute", "hour", "day", "month", "weekday")
_SIZES = (60, 60, 24, 31, 12, 7)
_FIRSTS = ("0", "0", "0", "1", "1", "0")
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_ENDS_ON_SUNDAY = re.compile(r"\b(?!sun|0+-)(\w+)-(?:sun|0)\b", re.IGNORECASE)
_WEEKDAY_NUMBER = re.compile(r"(?<![#/\d])\d+")
_ANY_YEAR = ("*", "?")
_NUMBERS = re.compile(r"[-\d*?,/]+")
_FIELD = re.compile(rf"([-\d*?,/#LW]|{'|'.join(_DAYS + _MONTHS)})+", re.IGNORECASE)
# With the whole names too, so that "monday" is a bad weekday and no command.
_WEEKDAYS = re.compile(rf"([-\d*?,/#L]|({'|'.join(_DAYS)})([a-z]{{0,3}}day)?)++", re.IGNORECASE)
_GAP_IN_A_FIELD = re.compile(r" ?([-,/]) ?")
_SHOWN_COMMAND = 60
_HINTS = {
    r"@every (.+)": 'that is Go\'s form; write interval = "{0}" in place of cron',
    r"rate\((.+)\)": 'that is the form of AWS; write interval = "{0}" in place of cron',
    r"@reboot\b.*": "no time stands for that; give another line, and set immediate = true",
    r"(?:CRON_)?TZ=(\S+) (.+)": 'the zone is a setting; write cron = "{1}", timezone = "{0}"',
    r"(@\w+) [^#].*": 'it has a crontab\'s command; write only "{0}"',
    r"([^#]+?) #.*": 'it has a crontab\'s comment; write only "{0}"',
    r"(?:.*[ ,])?H(?:[ ,/(].*)?": "H is the form of Jenkins; write a number or *, and set jitter",
}


def translate(line: str) -> str:
    """The same times in our form. Raises `ValueError` for a form that it cannot be sure of."""
    _check_no_gap(line.split())
    check_no_command(line.split())
    for pattern, hint in _HINTS.items():
        if found := re.fullmatch(pattern, line):
            raise ValueError(hint.format(*found.groups()))
    fields = line.removeprefix("cron(").removesuffix(")").split()
    if len(fields) == 6 and (line.startswith("cron(") or "?" in (fields[2], fields[4])):
        ours = " ".join([*fields[:4], _named_as_in_quartz(fields[4])]).replace("?", "*")
        year = "" if fields[5] in _ANY_YEAR else ", and give the task a start and an end"
        raise ValueError(f'that is the form of AWS, with a year last; write "{ours}"{year}')
    fields = line.split()
    if has_year := len(fields) == 7:
        if fields.pop() not in _ANY_YEAR:
            remedy = "leave it out, and give the task a start and an end"
            raise ValueError(f"a seventh field is the year of Quartz; {remedy}")
        fields[5] = _named_as_in_quartz(fields[5])
    if len(fields) not in (5, 6):
        return line
    may_be_either = len(fields) == 6 and fields[3] == "?" and not has_year
    if may_be_either and _WEEKDAY_NUMBER.search(fields[5]):
        raise ValueError(
            'with "?" its weekday may be that of Quartz, where Sunday is 1, or of Spring, where '
            'Monday is; write names such as "mon-fri", or "*" for the "?" if Monday is 1'
        )
    fields[-3], fields[-1] = ("*" if each == "?" else each for each in (fields[-3], fields[-1]))
    fields[-1] = _ENDS_ON_SUNDAY.sub(r"\1-7", fields[-1])
    return " ".join(fields)


def check_no_command(words: list[str]) -> None:
    """Raise `ValueError` for a whole line of a crontab."""
    if len(words) <= 5 or not all(map(_FIELD.fullmatch, words[:2])):
        return
    has_seconds = _NUMBERS.fullmatch(words[5]) is not None
    before_comment = list(itertools.takewhile(lambda word: word[0] != "#", words[5:]))
    has_weekday = all(map(_WEEKDAYS.fullmatch, before_comment[:1]))
    if has_weekday and all(map(_NUMBERS.fullmatch, before_comment[1:])):
        return
    count, in_words = (6, "six") if has_seconds else (5, "five")
    fields, command = " ".join(words[:count]), " ".join(words[count:])
    if len(command) > _SHOWN_COMMAND:
        command = f"{command[:_SHOWN_COMMAND]}…"
    raise ValueError(
        f'after the {in_words} fields comes a crontab\'s command, "{command}"; '
        f'write only "{fields}"'
    )


def _check_no_gap(words: list[str]) -> None:
    written = " ".join(itertools.takewhile(_FIELD.fullmatch, words))
    closed = _GAP_IN_A_FIELD.sub(r"\1", written)
    if closed != written and len(closed.split()) >= 5:
        raise ValueError(f'a space ends a field, so none may stand inside one; write "{closed}"')


def remedy_for(line: str) -> str:
    """For a translated line that cannot be read."""
    fields = line.upper().split()
    if len(fields) in (5, 6):
        if re.search(r"\dW|L-\d", fields[-3]) or re.search(r"(^|[A-Z])L$", fields[-1]):
            return "of Quartz's forms, a day may be L or LW, and a weekday such as 5L or 1#2"
        ranges = re.findall(r"(\w+)-(\w+)", line.lower())
        if any(_number(first) > _number(last) >= 0 for first, last in ranges):
            return 'a range runs upward; split it, as in "22-23,0-2" or "fri-sun,mon"'
    return FIELDS


def without_wide_steps(line: str) -> str:
    """A step that is wider than its field matches only its first value."""
    fields = line.split()
    for at in range(-len(fields), 0):
        step = re.fullmatch(r"(\*|\d+)/(\d+)", fields[at])
        if step and int(step[2]) > _SIZES[at]:
            fields[at] = _FIRSTS[at] if step[1] == "*" else step[1]
    return " ".join(fields)


def check_steps(line: str) -> None:
    """Raise `ValueError` if a step is wider than its field. The line is in its plain form."""
    if "/" not in line:
        return
    fields = line.split()
    for at in range(-len(fields), 0):
        steps = re.findall(r"/(\d+)", fields[at])
        if any(int(step) > _SIZES[at] for step in steps):
            raise ValueError(
                f"the step in {fields[at]} is wider than the {_NAMES[at]} field, and would start "
                f"afresh after {_SIZES[at]}; use a smaller step, or in place of cron an interval "
                'such as "90m"'
            )


def _named_as_in_quartz(weekdays: str) -> str:
    """There and in AWS, Sunday is 1."""

    def name(number: re.Match[str]) -> str:
        day = int(number[0]) - 1
        if not 0 <= day < len(_DAYS):
            raise ValueError("in Quartz and AWS a weekday is from 1 to 7; write its name")
        return str(day) if weekdays.upper().endswith("L") else _DAYS[day]

    return _WEEKDAY_NUMBER.sub(name, weekdays)


def _number(word: str) -> int:
    return int(word) if word.isdecimal() else _DAYS.index(word) if word in _DAYS else -1
