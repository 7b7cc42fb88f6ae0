"""Rules that give one form to phrases with several, anywhere in a sentence. They work like those in `questions`."""

from submeter.gateway.meaning.grammar import (
    AUXILIARIES,
    CONJUNCTIONS,
    CONTENT_WORD,
    MONTHS,
    NAME,
    PAST_VERB,
    PREPOSITIONS,
    any_of,
    words,
)
from submeter.gateway.meaning.vocabulary import KINDS_OF_PLACE

_PLACE = rf"(?i:{any_of(KINDS_OF_PLACE)})"
_NOUN_PHRASE = rf"(?:a |the |my )?(?:(?!{PAST_VERB}){CONTENT_WORD} ){{1,4}}"
_PHRASE_ENDS = rf"(?={any_of(PREPOSITIONS - words('of') | AUXILIARIES)}|{PAST_VERB}|[.?,] )"
# Only with nouns like these do "'s" and "of" agree: "Ann's photo" is hers, but "the photo of Ann" shows her.
_BELONGS = any_of(
    words("""
        address age area army band brother budget campus capital capitol climate coach coast culture currency daughter
        director district economy father flag founder future government head height history husband king language
        leader mayor meaning mother name owner population president price purpose queen sister size son successor wife
    """)
)

_SUPERLATIVE = r"(?:best|worst|most|(?!latest|newest)[a-z]{3,}est)"
_LIVED_THROUGH = any_of(words("done eaten experienced had heard met read received seen tasted visited watched"))

_A_TIME = any_of(
    MONTHS
    | words("""
        Christmas Easter Friday Lent Monday Ramadan Saturday Sunday Thanksgiving Thursday Tuesday Wednesday evening
        morning spring
    """)
)
_OWNS_AN_OR = any_of(CONJUNCTIONS | words("choose decide not that when who"))

_FILLERS = (
    # Before a verb "really" only stresses the question. Before an adjective it means "very".
    (rf"^ ((?:do|did|can) (?:a |the )?(?:i|you|we|it|{CONTENT_WORD})) (?:really|actually) (?!not )", r" \1 "),
    (r"(?<! not) (?:really|actually) (?=(?:a|the|such|true|possible|necessary|worth|works?|exists?) )", " "),
    (r"^ (why is (?:\S+ ){1,3})so (?=(?:important|hard|difficult|popular|famous|expensive|bad|good) )", r" \1"),
    (
        r" (think|believe|know|true|said|found out) that (?=(?:i|you|he|she|we|they|it|there is|my|the|[A-Z]\S*) )",
        r" \1 ",
    ),
    (r"(?<=[a-z]) (?:that|which) (?=(?:i|you|we|he|she|they|people|someone|anyone|everyone) )", " "),
    (r"^ (what do (?:\S+ ){1,3})(?:actually (?=[a-z]+ [?] $)|exactly (?=(?:do|mean) [?] $))", r" \1"),
    # A superlative already ranges over a whole life: "the best play you have (ever) seen".
    (rf"( {_SUPERLATIVE} (?:\S+ ){{1,4}}(?:i|you)) (?:have ever|ever|have) (?={_LIVED_THROUGH}(?! to ))", r"\1 have "),
    (rf"( {_SUPERLATIVE} (?:{CONTENT_WORD} ){{1,3}})of all time (?=[.?] $)", r"\1ever "),
    (rf"^ ((?:is|do|did|was|can|should) (?:(?!{_OWNS_AN_OR})\S+ )+)or not (?=[?] $)", r" \1"),
    (r" (considered|deemed) to be (?=a |the )", r" \1 "),
    (r" (born|died) (?=(?:1\d|20)\d\d [)])", r" \1 in "),
    (r" (?:at the age of|at age of|at the age) (?=\d)", " at age "),
    (r" (at age \d+) years? (?=[.?,] )", r" \1 "),
    (r" was (?=opened in \d{4} )", " "),
    (
        rf"(?<=[a-z]) which (?={any_of(AUXILIARIES - words('is was'))}|(?:is|was) (?!better|best|the )|{PAST_VERB})",
        " that ",
    ),
    (r" (?:, which|that|who) (?:is|was) (?=(?:\w+ed|known|written|made) (?:by|as|for|in|on|to) )", " "),
    (r" (?:located|situated) (?=in |on |at |near |(?:north|south|east|west)\w* of )", " "),
    (rf" ((is|was) {PAST_VERB} (?:\S+ ){{1,16}}?and) \2 (?={PAST_VERB} (?:by|in|on|at|as) )", r" \1 "),
    (rf"^ ((i|he|she|it|they) (?:\S+ ){{1,20}}?(?:and|but)) \2 (?=is |was |{PAST_VERB})", r" \1 "),
    (
        rf" ((in|to|from|for|by|of|with|at|on) (?:the )?(?:{NAME}|\d{{4}}) (?:, )?(?:and|or)) \2 (?=[A-Z\d]|the [A-Z])",
        r" \1 ",
    ),
    (r" (get|make|earn|save|need|buy|find) some (?=(?:money|sleep|help|advice|rest|time) )", r" \1 "),
    (r" any (?=good [?] $)", " "),
    (r" learn how to ", " learn to "),
    (r" (?:to the )(?=(?:north|south|east|west)(?:east|west)? of )", " "),
    (r" (all|both|half) of (?=the |my |your |his |her |their )", r" \1 "),
    (r" (outside|inside|off) of ", r" \1 "),
)

_IDIOMS = (
    (rf" ({CONTENT_WORD}) & (?=\w\w)", r" \1 and "),
    (r" ; (?=and |but )", " , "),
    (r" (?<!put )(?<!steps )in order to ", " to "),
    (r" prior to ", " before "),
    (r" (?:a lot of|lots of) ", " lots of "),
    (r" (?:pros and cons|benefits and disadvantages) ", " advantages and disadvantages "),
    # A mint makes money without earning it.
    (r" (i|you|we|one|people|to|do [A-Z]\S+) earn (?=(?:easy |more |additional )?money )", r" \1 make "),
    (rf" (make money (?:online )?)(?:by(?= [a-z])|through|via) (?!{_A_TIME})(?=[A-Z]|[a-z]+ing )", r" \1from "),
    (r" (?:with no|without any) (?=(?:money|experience|knowledge|equipment|investment|degree|internet) )", " without "),
    (r" ((?:i|you|to|one|not) (?:know|tell|see|check|sure)|unknown|unclear) whether (?!to |or )", r" \1 if "),
    (rf"^ (how (?:to|(?:do|can) (?:i|you|one))) (?:tell|find out) if (?!{PAST_VERB})", r" \1 know if "),
    (r" (?:scared|frightened) of ", " afraid of "),
    (r" (compared|comparison) with ", r" \1 to "),
    (r" ((?:band|company|club|airline|party) (?:was )?)formed (?=(?:in|by) [A-Z\d])", r" \1founded "),
    (r" was established (?=by |in \d)", " was founded "),
    (r" at (?=the (?:\d+ )?(?:census|election|final|Battle) )", " in "),
    (r" (born|died|buried|held|built) at (?=[A-Z])", r" \1 in "),
    (r" (is it|it is) hard to ", r" \1 difficult to "),
    (r" (?:kind|sort)(s?) of (?=\S+ (?:is|do|can|should) )", r" type\1 of "),
    (r"^ (what do (?:\S+ ){1,3}think) of ", r" \1 about "),
    (r"^ (what is the) (?:benefits?|advantages?) of (?=\w+ing )", r" \1 advantages of "),
    (r" (your (?:thoughts|opinions?|views?)) (?:on|of) ", r" \1 about "),
    (r" ((?:best|good) books?) on (?=[a-z])(?!sale |the |my )", r" \1 about "),
    (r" (the (?:procedures?|reasons?|recipes?)) for ", r" \1 of "),
)

_NAMES = (
    (rf" [Tt]he [Rr]iver ({NAME}) (?![A-Z])", r" the \1 River "),
    (rf" the (province|district|municipality|region|county|island|suburb) of ({NAME}) (?![A-Z]|'s )", r" \2 \1 "),
    (rf"(?<=[a-z]) ({_PLACE}) of (?=(?:the |\w+ern |central )?[A-Z])", r" \1 in "),
    (rf" the (family|genus|peninsula|program|movie|novel) ({NAME}) {_PHRASE_ENDS}", r" the \2 \1 "),
    (rf" (?:the )?({NAME}) 's ((?:{CONTENT_WORD} ){{0,3}}?{_BELONGS}) {_PHRASE_ENDS}", r" the \2 of \1 "),
)

_ROLES = (
    (rf"^ ({_NOUN_PHRASE})was (\w+ed) by (?=the |[A-Z])({_NOUN_PHRASE})\. $", r" \3\2 \1. "),
    (rf"^ who was ({_NOUN_PHRASE})(\w+ed) by \? $", r" who \2 \1? "),
    (rf" (is|was) ({PAST_VERB}) (\w+ally) by ", r" \1 \3 \2 by "),
    (
        rf" ({PAST_VERB}) ((?:in|at) (?:the )?{NAME}) ((?:by|with|against) (?:the )?{NAME}) (?![A-Z]|'s |of |and )",
        r" \1 \3 \2 ",
    ),
    (rf" to ({NAME}) from ({NAME}) {_PHRASE_ENDS}", r" from \2 to \1 "),
)

RULES = _FILLERS + _IDIOMS + _NAMES + _ROLES
