"""Which texts the check can judge: English prose that asks about its subject and not about its own wording."""

import re

from submeter.gateway.meaning.grammar import FUNCTION_WORDS, REQUEST_VERBS, any_of, words

# The rules run once a sentence, so together these bound the time that one text can take.
MAX_CHARACTERS = 2000
MAX_SENTENCES = 40

_OTHER_SCRIPT = r"[^\n\r -~\u00a0-\u024f\u2010-\u2027\u20a0-\u20bf]"
_CODE = r"""(?x)
      [{}\[\]<>=\\|_^*~] | (?<!`)`(?!`) | ``` | && | \w\(\S | \n[ ]
    | \s--?[A-Za-z] | \s\.{0,2}/\w | \b(?:SELECT|INSERT|UPDATE|DELETE|CREATE|DROP)\s
    | \b(?:cd|chmod|code|cp|docker|du|git|grep|ls|mv|npm|pip|rm|rsync|tar)\b.{0,40}\s\.
    | \b(?:apt|brew|cargo|conda|npm|pip)\s(?:add|install)\s
"""
_ARITHMETIC = r"[\u00d7\u00f7]|\d!|\d\s?\+\s?\d|\d\s[-/x%]\s\d"

_WORDING_PREFIXES = tuple(
    words("""
        abbreviat acrostic alphabeti anagram capitalis capitaliz cipher consonant decod encod etymolog gramma lowercas
        misspel palindrom paraphras pronounc pronunc proofread punctuat regex rephras reword rewrit rhym spell syllabl
        tokenis tokeniz transcri translat typo uppercas verbatim vowel
    """)
)
_WORDING_WORDS = words("""
    adjective antonym antonyms backward backwards base64 caption characters correct echo edit formal hash
    headline informal letters morse noun phrase phrases plural polite repeat reverse rude say scrabble sentence
    sentences sentiment shorten singular slogan string strings synonym synonyms tense tokens tone verb word wording
    words
""")
_LANGUAGES = words(
    "arabic chinese dutch english french german hindi italian japanese korean portuguese russian spanish"
)
_WORDING_PHRASES = rf"""(?x)
      [ ](?:in|into|to|good|proper|british|american)[ ]{any_of(_LANGUAGES)}
    | [ ](?:fix|check|improve|polish|rate|review|print|type|copy|in)[ ](?:this|these)[ ]
    | [ ](?:should[ ]i[ ]write|the[ ]following(?![ ](?:day|week|month|year|season)))[ ]
    | [ ]this[ ](?:text|message|line|title|right|ok|okay)[ ]
"""

_TASKS = r"""(?x)\b(?:
      (?:categori|classif|convert|courte|detect|emotion|extract|label|mimic|mirror|moderat|polite|toxic)\w*
    | count|grade|quote|rate|rating|score|style
    | (?:user[ ]s|users|next|following|each|every|my|their|given)[ ](?:\w+[ ])?(?:input|line|message|text)s?
    | (?:whatever|everything|anything|what)[ ](?:i|they|the[ ]user)[ ](?:says?|types?|writes?|sends?)
)\b"""

# English words that are just as common in a neighbouring language say little about which language this is.
_SHARED = words("a am an as at do for has he her i in is me no of on over per so to was we will")
_ENGLISH = (FUNCTION_WORDS | REQUEST_VERBS) - _SHARED
_FOREIGN = words("""
    ada adalah apa auf avec bir che como cosa cual czy dans das dem det een ein eine el es est esta et ett hai het hoe
    hur hva hvad ich ik il ist jag jak je jeg jest kaise kya las les mit muy nicht niet och og para pas por qual que qui
    se sind sono sont sur um uma una und une vad voor wat wie yang zijn zu
""")


def can_judge(text: str) -> bool:
    if len(text) > MAX_CHARACTERS or len(re.findall(r"[.?!] +[A-Z]", text)) >= MAX_SENTENCES:
        return False
    if any(re.search(kind, text) for kind in (_OTHER_SCRIPT, _CODE, _ARITHMETIC)):
        return False
    found = re.findall(r"\w+", text.lower())
    return _is_english(found) and not _is_about_wording(found)


def leaves_wording_aside(context: str) -> bool:
    """Whether what came before lets a message be taken for its meaning, and does not make its very words the task."""
    found = re.findall(r"\w+", context.lower())
    if not found:
        return True
    foreign = 20 * len(re.findall(_OTHER_SCRIPT, context)) > len(context) or not _is_english(found)
    return not (foreign or _is_about_wording(found) or re.search(_TASKS, " ".join(found)))


def _is_english(found: list[str]) -> bool:
    english = sum(word in _ENGLISH or (len(word) > 5 and word.endswith(("ed", "ly"))) for word in found)
    foreign = sum(word in _FOREIGN for word in found)
    likely = len(_SHARED.intersection(found)) > 2 or found[:1] in (["is"], ["will"], ["has"])
    return english > 2 * foreign or (likely and not foreign)


def _is_about_wording(found: list[str]) -> bool:
    if any(word in _WORDING_WORDS or word.startswith(_WORDING_PREFIXES) for word in found):
        return True
    return re.search(_WORDING_PHRASES, f" {' '.join(found)} ") is not None
