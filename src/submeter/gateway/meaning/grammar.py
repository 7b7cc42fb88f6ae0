"""The closed word classes of English."""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def any_of(choices: frozenset[str]) -> str:
    """A regular expression for one whole token out of `choices`."""
    return rf"(?:{'|'.join(sorted(choices))})(?= )"


ARTICLES = words("a an the")
POSSESSIVES = words("my your his her its our their 's")
QUANTIFIERS = words("all another any both each either every few many more most much neither no other several some")
DEMONSTRATIVES = words("this that these those")
SUBJECTS = words("i you he she it we they")
QUESTION_WORDS = words("how what when where which who whom whose why")
AUXILIARIES = words("""
    am are be been being can could did do does had has have is may might must shall should was were will would
""")
PREPOSITIONS = words("""
    about above across after against along among around as at before behind below beside between beyond by down during
    except for from in inside into like near of off on onto out outside over per since than through to toward towards
    under until up upon via with within without
""")
CONJUNCTIONS = words("although and because but if nor or so though unless whereas whether while")
FUNCTION_WORDS = (
    ARTICLES
    | POSSESSIVES
    | QUANTIFIERS
    | DEMONSTRATIVES
    | SUBJECTS
    | QUESTION_WORDS
    | AUXILIARIES
    | PREPOSITIONS
    | CONJUNCTIONS
    | words("me him us them not never there here then")
)

REQUEST_VERBS = words("""
    compare create define describe draft explain find give help list name outline please provide recommend show suggest
    summarise summarize teach tell write
""")

IRREGULAR_PAST = words("""
    became been began born bought broke brought built came chose drew done drove eaten fell flew fought found gave given
    gone got grew held hit hurt kept knew led left lost made met paid ran rose said sang saw seen sent shot
    sold spent spoke stolen stood sunk taken taught thought told took went won wrote written
""")
PAST_VERB = rf"(?:[a-z]+ed(?= )|{any_of(IRREGULAR_PAST)})"
CONTENT_WORD = rf"(?!{any_of(FUNCTION_WORDS)})[A-Za-z]\S*"
NAME = r"[A-Z]\S+(?: [A-Z]\S*){0,4}"

NUMBER_WORDS = words("""
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion
""")
MONTHS = words("January February March April May June July August September October November December")
