"""Open-class words: those that are interchangeable, and those whose small differences are not harmless."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

from submeter.gateway.meaning.grammar import words


def _to_first(groups: Iterable[str]) -> Mapping[str, str]:
    return MappingProxyType({word: group.split("/")[0] for group in groups for word in group.split("/")})


_AGREEMENT = _to_first(words("is/are/am was/were do/does have/has a/an i/I"))

# Only the verb shows whether these are one or many.
_SAME_IN_PLURAL = words("aircraft deer fish moose offspring salmon series sheep species staff")

# A group belongs here only if no ordinary sentence stays sensible, and means something else, with another member.
# So "choose/select" is out (select a font), and so is "benefit/advantage" (claim benefits).
_TAKE_S = words("""
    ad/advert/advertisement airplane/aeroplane analyze/analyse apologize/apologise begin/start/commence
    behavior/behaviour buy/purchase car/automobile catalog/catalogue cellphone/cell-phone center/centre color/colour
    counselor/counsellor defense/defence disadvantage/drawback/downside doctor/physician email/e-mail exam/examination
    favorite/favourite fiber/fibre flavor/flavour happen/occur harbor/harbour honor/honour humor/humour kilogram/kg
    kilometer/kilometre/km lawyer/attorney license/licence liter/litre memorize/memorise meter/metre mom/mum movie/film
    mustache/moustache neighbor/neighbour offense/offence optimize/optimise organization/organisation organize/organise
    photo/photograph program/programme realize/realise recognize/recognise refrigerator/fridge sofa/couch
    specialize/specialise spokesman/spokesperson summarize/summarise taxi/taxicab television/tv/TV theater/theatre
    traveler/traveller tumor/tumour website/web-site
""")
_INVARIABLE = words("""
    additional/extra almost/nearly although/though aluminum/aluminium among/amongst annual/yearly anyone/anybody
    approximately/approx began/started/commenced beginning/starting big/large bigger/larger biggest/largest
    bought/purchased buried/interred buying/purchasing canceled/cancelled cemetery/graveyard children/kids
    counseling/counselling currently/presently entire/whole everyone/everybody famous/renowned fix/repair gray/grey
    happened/occurred hardest/toughest highway/motorway huge/enormous immediately/instantly jewelry/jewellery
    labeled/labelled learned/learnt located/situated mainly/chiefly/primarily math/maths/mathematics maybe/perhaps
    modeling/modelling northeast/north-east northeastern/north-eastern northwest/north-west northwestern/north-western
    often/frequently okay/ok/OK organized/organised originally/initially partly/partially previously/formerly
    quickest/fastest quickly/rapidly rarely/seldom recognized/recognised someone/somebody southeast/south-east
    southeastern/south-eastern southwest/south-west southwestern/south-western toward/towards traveled/travelled
    traveling/travelling until/till usually/typically versus/vs wealthy/affluent while/whilst 2/two 3/three 3rd/third
    4/four 4th/fourth 5/five 5th/fifth 6/six 6th/sixth 7/seven 7th/seventh 8/eight 8th/eighth 9/nine 9th/ninth 10/ten
    10th/tenth 11/eleven 11th/eleventh 12/twelve 12th/twelfth 13/thirteen 14/fourteen 15/fifteen 16/sixteen 17/seventeen
    18/eighteen 19/nineteen 20/twenty 30/thirty 40/forty 50/fifty
""")
_SYNONYMS = _to_first(_TAKE_S | _INVARIABLE | {group.replace("/", "s/") + "s" for group in _TAKE_S})

# Near one of these, a word may be the subject and not just a name for it, so its synonym is another question.
_MENTIONS = words("""
    American British called compare define definition dictionary difference differences mean meaning means meant origin
    prefer same slang term usage
""")

# With a final "s" these are other words, or other amounts.
_NOT_PLURALS = words("""
    aids arms atlas bearings bellows bias blinds blues boxers braces briefs canvas cards chaos checkers chips contents
    crabs credits customs damages darts days degrees diabetes dollars dominoes earnings forces funds futures glasses
    goods greens grounds hives hours https jeans lens looks manners marbles means measles miles minutes months morals
    news odds pandas pants papers pounds premises proceedings quarters rails regards relations remains requests rights
    ruins sales savings scales seconds securities series shades shingles shorts species spectacles spirits terms thanks
    tights times trunks weeks windows woods works years
""")

# With and without a capital these are different words, even to a writer who uses no capitals.
CAPITONYMS = words("""
    access alphabet amazon angular apple august axe bath bill blender bolt boots buffalo cancer catholic celery chad
    chef chile china chrome cologne conservative continental corona cream crystal dart delta democrat democratic discord
    dove earth eclipse edge electron elm excel express fiat flask flutter ford friends gap guinea hive jaguar japan java
    jersey job jordan kindle labor labour lent liberal lime march mark mars mercury mint mobile morocco mustang nest
    nice notion office opera oracle orange outlook pandas pat phoenix polish prime puma puppet queen ram react reading
    republican ring rose ruby rust safari scratch shell signal sketch slack spark spring square steam stripe subway
    swift switch target teams tide tinder turkey twitch unity vault visa wales windows zoom
""")

# An article changes the sense of these: "few" and "a few", "in charge" and "in a charge", "iron" and "an iron".
NEEDS_ITS_ARTICLE = words("""
    bed board business cake case change character charge chicken chocolate church class coffee cold college company
    control copper course court credit date day duck exercise few fire first fish front future glass hair half hospital
    ice interest iron jail lamb last least less life light little lot majority man matter memory moment more most movie
    next night number office one order paper part past people pepper place play pool possession power present prison
    property python question reason rest room rubber school sea second service space speech state stock study time toast
    trust turkey turn water way while wood work world
""")

# To ask for one of these is to ask for however many there are.
ANY_NUMBER = words("""
    advantage application benefit cause chance characteristic difference disadvantage effect example feature kind
    possibility procedure qualification quality reason requirement similarity skill symptom type use
""")

KINDS_OF_PLACE = words("county district municipality province region zone")


def plain_forms(tokens: list[str]) -> list[str]:
    """The tokens of a sentence, with one word standing for all that are interchangeable with it."""
    if _SAME_IN_PLURAL.isdisjoint(tokens):
        tokens = [_AGREEMENT.get(token, token) for token in tokens]
    plain = [_SYNONYMS.get(token, token) for token in tokens]
    # A writer who uses two synonyms in one sentence may be telling them apart.
    if len(set(plain)) < len(set(tokens)) or not _MENTIONS.isdisjoint(tokens):
        return tokens
    return plain


def singular(word: str) -> str:
    """A lower-case word without its regular plural ending. Any other word is returned as it is."""
    if len(word) < 4 or not (word.isalpha() and word.islower()) or word in _NOT_PLURALS:
        return word
    if word.endswith("ies") and len(word) > 4 and word not in ("movies", "cookies", "calories"):
        return word[:-3] + "y"
    if word.endswith(("sses", "xes", "ches", "shes", "oes")) and word not in ("caches", "shoes", "toes"):
        return word[:-2]
    return word if word.endswith(("ss", "us", "is", "ics")) else word.removesuffix("s")
