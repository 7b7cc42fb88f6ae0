"""Rules that rewrite the many ways of asking one thing into one, and drop courtesies.

Each rule is a pattern and its replacement. They run in order, on a sentence whose words are already in plain form:
"is" also stands for "are", "do" for "does".
"""

import re

from submeter.gateway.meaning.grammar import CONTENT_WORD, PAST_VERB, QUESTION_WORDS, REQUEST_VERBS, any_of, words
from submeter.gateway.meaning.vocabulary import ANY_NUMBER

# A text with "<" is never judged, so none can imitate these.
HOW_TO = "<how-to>"
DEFINE = "<define>"
OWN = "<own>"
"""A "my" that may as well be left out."""

_ASKS = any_of(QUESTION_WORDS)
_REQUEST = any_of(REQUEST_VERBS)
_COMPOSE = any_of(words("compare describe draft list outline provide recommend suggest summarize write"))
_ANY_PLURAL = any_of(frozenset(re.sub("y$", "ie", noun) + "s" for noun in ANY_NUMBER))
_END = r"[.?] $"
_NOT_A_TOPIC = any_of(
    words("""
        available best better cheaper due faster going good happening included left missing needed new next open
        possible required today tomorrow tonight trending worse wrong yesterday
    """)
)

# "You" may be the assistant or its owner, as in "How do you handle refunds?". It is anyone after a hands-on verb, and
# after an everyday verb whose object is indefinite or a name.
_HANDS_ON = any_of(
    words("""
        assemble bake boil brew carve chop clean convert cook cure draw fix fold freeze fry grill install knit paint
        peel plant plot poach reheat reset roast sew sharpen tie unclog uninstall wash
    """)
)
_EVERYDAY = any_of(
    words("""
        add apply ask attach avoid beat become begin build buy calculate cancel change configure connect convince create
        cut delete deposit disable download drive enable find get grow impress improve increase invest join kill learn
        make measure memorize open overcome plan play practice prepare quit recover remove renew replace set solve stop
        study transfer unlock upload win write
    """)
)
_FOR_ANYONE = rf"(?:{_HANDS_ON}|{_EVERYDAY} (?:(?:for |up |over |into )?(?:a |[A-Z])|rid |better at )|lose weight )"
_PERSONAL = any_of(words("decision i me my our profit recommendation response these this us your yourself"))
# After these verbs the method is the same whoever owns the object. "Find my doctor" is not "find a doctor".
_UPKEEP = any_of(
    words("""
        boost cancel clean control deactivate decrease delete enhance fix grow improve increase lower maintain overcome
        promote recover reduce regulate renew reset sharpen strengthen train uninstall update whiten
    """)
)
# Neither an assistant nor a firm has these, so whoever looks after them is anyone.
_PRIVATE = any_of(
    words("""
        acne addiction anger anxiety beard concentration confidence dandruff depression emotions fat fear fears
        hair hangover headache height hiccups insomnia jealousy loneliness muscle muscles pimples pores
        posture procrastination shyness skin stamina stress teeth weight
    """)
)
_PRIVATE_MATTER = rf"(?:belly |body |facial |mental |self |social )?{_PRIVATE} (?:naturally |quickly |fast )?{_END}"
_LOOKS_AFTER = rf"(?:{_UPKEEP}|avoid|build|cope with|deal with|face|gain|get over|get rid of|keep|lose|prevent|stop)"
# "A good book" asks for a recommendation, but "a good score" is not the best score.
_RECOMMENDED = any_of(words("app book course gift laptop movie name place recipe restaurant site tool way website"))

_COURTESIES = (
    (rf" (he|she|it|that|there|here|{_ASKS}) 's (?!(?:\S+ )?{PAST_VERB})", r" \1 is "),
    (r"^ (?:hi|hello|hey)(?: there)? , (?=[a-z])", " "),
    (r"^ (?:thanks|thank you)(?: in advance)? [.!] $", " "),
    (r"(?<! yes)(?<! no) , (?:please|thanks|thank you) (?=[.?!] $)", " "),
    (rf"^ ((?:what is|where is|{_REQUEST}) .*) (?!(?:to|not|yes|i|you|we|they) )(\S+) please (?={_END})", r" \1 \2 "),
    (rf"^ (?:can|could|would|will) you (?:please|kindly) (.*) {_END}", r" \1 . "),
    (r"^ (?:please|kindly)(?: ,)? ", " "),
    (rf"^ (?:can|could|would) (?:you|someone|anyone) (?=explain |{_REQUEST} me )(.*) {_END}", r" \1 . "),
    # "Can you write a poem?" is a request, but "Can you write poems?" and "Can you find my phone?" ask about ability.
    (rf"^ (?:can|could) you (?={_COMPOSE} (?:a|the|this|my|some) )(.*) {_END}", r" \1 . "),
    (rf"^ (?:i (?:want|would like|need) to know|do (?:you|anyone) know(?! about)) (?={_ASKS}|about )", " tell me "),
    (rf"^ (?:tell me|explain(?: to me)?|(?:show|teach) me(?= how to )) (?:, )?(?={_ASKS})", " "),
)

_OPENINGS = (
    (rf"^ ({_ASKS}) (?:exactly|actually) (?=is |do |was |did |can )", r" \1 "),
    (r"^ which (?:1 |one )?(?=is (?:the |a )?(?:some|good|best|better|most|\w+est|your favorite) )", " what "),
    (rf"^ which (?=is (?:the )?(?:{_ANY_PLURAL}) of )", " what "),
    (rf"^ which (?=(?!one )(?:{CONTENT_WORD} ){{1,2}}(?:is|was|do|did|can|should|have|i) )", " what "),
    (r"^ which (?=(?:type|kind|sort)s? of )", " what "),
    (r"^ in what ways? ", " how "),
    (rf"^ ({_ASKS}(?: {CONTENT_WORD})?) (i|we|one) (can|should) ", r" \1 \3 \2 "),
    (r"^ ((?:(?:what|where) )?)could (?=(?:i|one|cause) (?!have ))", r" \1can "),
    (r"^ (?:is it possible (?:for me )?to|can one(?= [a-z]+ (?:a|the) )) ", " can i "),
    (r"^ what is some of (?=the |your )", " what is "),
    (r"^ what is (?:some (?:best|good|great)|the (?:good|top)(?= (?:\S+ )?[a-z]+[^s ]s )) ", " what is the best "),
    (rf"^ what is (?:a )?good (?={_RECOMMENDED})", " what is the best "),
    (r"^ what is best (?!for |in )", " what is the best "),
    (rf"^ what is some (?=(?:most|different|common|new|latest|{_ANY_PLURAL}) )", " what is the "),
    (r"^ what is (?:the )?different (?=(?:types|kinds) of )", " what is the "),
    # "What are some volcanoes?" wants examples and "What are volcanoes?" a definition, but nobody wants facts defined.
    (
        rf"^ what is some (?=(?:{CONTENT_WORD} ){{0,2}}(?:facts|ideas|misconceptions|myths|things) (?:about|to) )",
        " what is ",
    ),
    (r"^ is there any ", " is there a "),
    (r"^ (?:(?:how is it|what it is) like|(?:how do it feel|what do it feel like)(?= to )) ", " what is it like "),
)

_HOW_TO = (
    (r"^ what is (?:the best|some|a|the(?= ways))? ?ways? (?:to|(?:that )?(?:i|one) can) (?=[a-z])", " how to "),
    (r"^ what is (?:the best |some |the )?(?:tips|steps) (?:to|on how to) (?=[a-z])(?!take |follow )", " how to "),
    (
        r"^ (?:what (?:(?:can|should|do) (?:i|one)|to) do|what do it take|is there a way) to (?=[a-z])(?!the |a |my )",
        " how to ",
    ),
    # "How should I vote?" wants advice and "How do I look?" an opinion, not a method.
    (rf"^ how should (?:i|one) (?={_HANDS_ON}|{_EVERYDAY}|(?:approach|deal|store|use) )", " how to "),
    (rf"^ how (?:do|can|could|would) (?:you|we) (?={_FOR_ANYONE})(?!.* {_PERSONAL})", " how to "),
    (rf"^ how (?:do|can) (?:you|we) ({_LOOKS_AFTER}) (?:your|our) (?={_PRIVATE_MATTER})", r" how to \1 my "),
    (rf"^ how (?:do|can) (?:you|we) (?={_LOOKS_AFTER} {_PRIVATE_MATTER})", " how to "),
    (rf"^ how (?:do|can) (?:someone|a person) (?!.* {_PERSONAL})", " how to "),
    (
        r"^ how (?:to|(?:do|can|could(?! i be )) (?:i|one)) "
        r"(?!(?:not|have|look|sound|seem|feel|come|compare|rank|differ|know you) )",
        f" {HOW_TO} ",
    ),
    (rf"^ ({HOW_TO}) be (?=(?:a )?(?:good|better|great|successful|more) )", r" \1 become "),
    (rf"^ ({HOW_TO}) get over (?=(?:my |a |the )?(?:\S+ )?{_PRIVATE})", r" \1 overcome "),
    (rf"^ ({HOW_TO}) decrease (?=my |{_PRIVATE})", r" \1 reduce "),
    (rf"^ ({HOW_TO}) enhance (?=my (?:\S+ ){{0,2}}(?:skills?|English) )", r" \1 improve "),
    (rf"^ ({HOW_TO} (?:cope with|deal with|get rid of)) my (?={_PRIVATE_MATTER})", rf" \1 {OWN} "),
    (rf"^ ({HOW_TO} {_UPKEEP}) my ", rf" \1 {OWN} "),
    (rf"^ ({HOW_TO} .*? (?:on|in)) my ", rf" \1 {OWN} "),
    (r"^ (how (?:long|often)) do (?:i|you) (?=(?:bake|boil|cook|grill|roast) )", r" \1 should i "),
    (r"^ where (?:to|do i|can (?:one|we)) (?=buy |find |get |download |learn |watch )", " where can i "),
    (r"^ (how (?:often|long|much|many)(?: \S+)? should|why should) (?:one|someone) ", r" \1 i "),
)

_WHAT_IS = (
    (r"^ (?:explain|describe) (?=(?:the )?(?:differences?|theory|concept|meaning|principle|purpose) )", " what is "),
    (r"^ (?:the )?[Dd](?=ifferences? between )", " what is the d"),
    (r"^ tell me (?=the (?!truth |story ))", " what is "),
    (
        rf"^ what is (?:the meaning of|meant by) (?!life )((?:{CONTENT_WORD} ){{1,4}}|\"\S+ ){_END}",
        r" what do \1mean ? ",
    ),
    (rf"^ (how|why) ((?:a |the )?(?:{CONTENT_WORD} ){{1,2}})(is|was) (?={CONTENT_WORD})", r" \1 \3 \2"),
    (rf"^ (how|why) (?=(?:a |the )?(?:{CONTENT_WORD} ){{1,3}}works? {_END})", r" \1 do "),
    (rf"^ (how do .*) works {_END}", r" \1 work ? "),
    (rf"^ can (?=(?:a |the )?(?:{CONTENT_WORD} ){{1,3}}causes? )", " do "),
    (rf"^ (how|why) (?=(?:we|you|(?:some )?people|children|men|women|[a-z]{{2,}}[^isu ]s) {CONTENT_WORD})", r" \1 do "),
    (r"^ why (?=i (?!is |was |do |did |can ))", " why do "),
    # Only a bare topic: "What is the time?" and "Explain the answer" are other requests.
    (
        rf"^ (?:what is|tell me about|explain|define(?= \S+ {_END})|describe(?= (?:the )?[A-Z])) "
        rf"(?!{_NOT_A_TOPIC})((?:a |the (?=[A-Z]))?(?:{CONTENT_WORD} ){{1,4}})(?:to me )?{_END}",
        rf" {DEFINE} \1? ",
    ),
)

# Word order already marks these as questions. "You are ready" needs its question mark.
_END_MARKS = (
    (rf"^ ((?:{_ASKS}|<\S+|is|was|did|can|could|should|would|(?:do|have|will) (?:i|you|we|they)) .*)\. $", r" \1? "),
    (r" ! $", " . "),
)

RULES = _COURTESIES + _OPENINGS + _HOW_TO + _WHAT_IS + _END_MARKS
