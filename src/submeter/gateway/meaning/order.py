"""Gives one order to what can move without changing a role: an opening phrase, dates, some adverbs and plain lists."""

import re

from submeter.gateway.meaning.grammar import (
    AUXILIARIES,
    CONJUNCTIONS,
    CONTENT_WORD,
    MONTHS,
    NAME,
    NUMBER_WORDS,
    PAST_VERB,
    PREPOSITIONS,
    QUESTION_WORDS,
    REQUEST_VERBS,
    SUBJECTS,
    any_of,
    words,
)

_MONTH = any_of(MONTHS)
_DAY = r"(\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?:1\d|20)\d\d"
_DAY_FIRST = rf"(?:(?<= on )|(?<= born )|(?<= by )|(?<= since )|(?<= until ))(?:the )?{_DAY} (?:of )?({_MONTH})"
_MONTH_FIRST = rf"(?<= )({_MONTH}) {_DAY}(?: ,(?= {_YEAR} ))?(?= )"
_DATE = rf"in (?:{_MONTH} )?{_YEAR}|on {_MONTH} \d\d?(?: {_YEAR})?|from {_YEAR} (?:to|until) {_YEAR}"
_ADVERB = any_of(words("also currently eventually however initially later originally recently subsequently then"))
_MOVABLE = rf"(?<! the)(?<! a)(?<! his)(?<! her)(?: ,)? ({_DATE}|{_ADVERB}(?! than))(?: ,)?(?= )"
_CLAUSE_WORDS = CONJUNCTIONS | words("that which who when where before after until")
_CLAUSE_BREAK = rf"( (?:, )?(?:(?!and [A-Z]){any_of(_CLAUSE_WORDS)}|[;.?](?= )))"
_EVENT = rf" (?:(?:is|was|have been|have|had) (?:\w+ly )?{PAST_VERB}|{PAST_VERB}|is|was|had)(?= )"
_SECOND_EVENT = r" (?:about|not|never|only|will|would|[a-z]+ing|to (?!the |a )[a-z]\w*) "
_SPEAKS_OF_ANOTHER_TIME = words("""
    announced believed booked claimed decided depicted described expected knew planned predicted promised recalled
    reported reserved said scheduled stated studied thought told warned
""")
# At the end of "Can I sue a company?", "in Canada" would describe the company, so a preposition moves less freely.
_OPENING = (
    r"^ ((?:if|when|during|according to|(?:in|on|at|for|as)(?=[^,]* , (?:how|what) )) (?:[^\s,]+ ){1,12}), (?:then )?"
    rf"((?:{any_of(QUESTION_WORDS | AUXILIARIES | SUBJECTS)}|the|[A-Z]\S*) (?:[^\s,]+ )+)(?=[.?] $)"
)

_WORD = rf"(?!{any_of(NUMBER_WORDS)}|{PAST_VERB}){CONTENT_WORD}"
_THING = rf"(?:a |the )?{_WORD}(?: {_WORD}){{0,3}}"
_CONTRAST = rf"((?:^ compare| (?:differences?|similarit(?:y|ies)) between) )({_THING}) and ({_THING})(?= [.?] $)"
_BEFORE_NAMES = rf"{any_of(PREPOSITIONS | AUXILIARIES | REQUEST_VERBS)}|{PAST_VERB}|(?:i|you) \w+|[a-z]+(?:s|ing| ,)"
_BEFORE_THINGS = rf"{any_of(PREPOSITIONS - words('to'))}|better ,|i (?:take|use|eat|drink|buy|learn|study)"
# An item, and what must come before the first one. That keeps out actions, whose order matters, and an adjective that
# belongs to the first item only.
_LISTS = (
    (rf"{PAST_VERB} by {NAME}", r" (?:[a-z]+|,) $"),
    (rf"(?:the )?{NAME}", rf"(?:^| (?:{_BEFORE_NAMES})) $"),
    (_THING, rf" (?:{_BEFORE_THINGS}) $"),
)
_BELONGS_TO_LAST_ITEM = r" (?:'s|, (?:the|a|who|which|[A-Z]\S*)|[(]|as|who|of|from) "
_PREDICATE = rf" (?:{any_of(AUXILIARIES)}|(?!together ){_WORD}|{PAST_VERB} (?!by |in ))"
_OTHER_LIST = rf" (?:and|or) (?!{PAST_VERB}|{any_of(AUXILIARIES | SUBJECTS | QUESTION_WORDS)})"
_ORDER_MATTERS = words("""
    after append before combine concatenate convert directions divide drive exchange finished finishers first flight
    flights fly former itinerary join last latter merge multiply next order ordered priorities priority product quotient
    rank ranked ranking ratio respective respectively route score second sequence sort stop stopping stops subtract then
    third through top tour trip turn via visit visiting
""")


def place_opening(sentence: str) -> str:
    """Turns "In Python, how do I sort?" into "how do I sort in Python?"."""
    match = re.match(_OPENING, sentence)
    if not match or re.search(rf"{_YEAR}|{_MONTH}", match[1]) or not _CLAUSE_WORDS.isdisjoint(match[2].split()[1:]):
        return sentence
    return f" {match[2]}{match[1]}{sentence[match.end() :]}"


def place_times(sentence: str) -> str:
    sentence = re.sub(_MONTH_FIRST, r"\1 \2", re.sub(_DAY_FIRST, r"\2 \1", sentence))
    if not re.search(_MOVABLE, sentence):
        return sentence
    return "".join(map(_times_last, re.split(_CLAUSE_BREAK, sentence)))


def sort_lists(sentence: str) -> str:
    if not re.search(" (?:and|or) ", sentence):
        return sentence
    if contrast := re.search(_CONTRAST, sentence):
        pair = " and ".join(sorted(contrast.group(2, 3), key=_rank))
        return sentence[: contrast.end(1)] + pair + sentence[contrast.end() :]
    if not _ORDER_MATTERS.isdisjoint(sentence.lower().split()):
        return sentence
    for item, opening in _LISTS:
        found = re.search(rf"(?<= )(?:{item} , ){{0,12}}{item} (?:, )?(and|or) {item}(?= )", sentence)
        if not found:
            continue
        before, after = sentence[: found.start()], sentence[found.end() :]
        if re.search(opening, before) and _stands_alone(before, after):
            items = sorted(re.split(r" (?:, )?(?:and|or) | , ", found[0]), key=_rank)
            return before + f" {found[1]} ".join(items) + after
    return sentence


def _times_last(clause: str) -> str:
    """Moves a date and adverbs to the end of their clause, if there is just one event that they can belong to."""
    padded = clause + " "
    times = list(re.finditer(_MOVABLE, padded))
    rest = re.sub(_MOVABLE, "", padded)
    events = re.findall(_EVENT, rest)
    dates = [time for time in times if re.search(r"\d", time[1])]
    if not times or len(dates) > 1 or len(events) != 1 or events[0].split()[-1] in _SPEAKS_OF_ANOTHER_TIME:
        return clause
    if sum(token in SUBJECTS for token in rest.split()) > 1 or re.search(_SECOND_EVENT, padded[times[0].end() - 1 :]):
        return clause
    # In "the winner in 1990 died" the date belongs to the noun.
    if dates and dates[0].start() and not re.search(_EVENT, padded[: dates[0].start() + 1]):
        return clause
    return rest + " ".join(sorted(time[1] for time in times))


def _stands_alone(before: str, after: str) -> bool:
    """Whether the items of a list are not the ends of a range, and nothing belongs to one or pairs off with them."""
    if before.endswith(" between ") or re.search(_OTHER_LIST, before + after):
        return False
    is_subject = set(before.split()) <= AUXILIARIES | QUESTION_WORDS or before.endswith(" , ")
    starts_a_clause = not is_subject and re.match(_PREDICATE, after)
    return not (starts_a_clause or re.match(_BELONGS_TO_LAST_ITEM, after))


def _rank(item: str) -> str:
    return item.removeprefix("the ").removeprefix("a ").lower()
