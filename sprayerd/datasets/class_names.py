"""Classification of class names as crop, weed or ground. A name that is not recognised is never guessed."""

import re
from collections.abc import Sequence
from typing import Literal

Category = Literal["crop", "weed", "ground"]

# Matched against the whole name: corn poppy, barley grass and prickly lettuce are weeds.
CROP_PATTERN = re.compile(
    r"(barley|bean|(sugar ?)?beet|cabbage|canola|carrot|cauliflower|chickpea|corn|cotton|lentil|lettuce|lupin|maize|"
    r"oat|onion|pea|potato|rapeseed|rice|sorghum|soya?( ?bean)?|spinach|sugar ?cane|sunflower|tomato|wheat)(e?s)?"
)
GENERIC_CROP_PATTERN = re.compile(r"crops?( (plant|seedling)s?)?")
QUALIFIER_PATTERN = re.compile(r"\b(crops?|leaf|leaves|plants?|seedlings?|small|large|young|spring|winter)\b")
WEED_PATTERN = re.compile(r"weed[sy]?\b|^volunteer ")
CONJUNCTION_PATTERN = re.compile(r"\b(and|or|with|in)\b")
# Some of these are also sown, so they count as weeds only when another class is the crop.
WEED_SPECIES_PATTERN = re.compile(
    r"\b(abutilon|alopecurus|amaranth(us)?|ambrosia|capsella|chenopodium|cirsium|convolvulus|conyza|cyperus|datura|"
    r"descurainia|digitaria|echinochloa|eleusine|equisetum|erigeron|galinsoga|galium|matricaria|polygonum|portulaca|"
    r"rumex|senecio|setaria|sonchus|stellaria|taraxacum|urtica|veronica|xanthium|"
    r"(barnyard|black|couch|crab|goose|johnson|quack) ?grass|caruru|charlock|cleaver|clover|cocklebur|dandelion|dock|"
    r"fat hen|fleabane|foxtail|groundsel|kochia|lambs ?quarter|morning ?glory|nettle|nightshade|(nut)?sedge|purslane|"
    r"ragwort|sicklepod|speedwell|spurge|(sow)?thistle|velvet ?leaf|waterhemp|"
    r"wild (buckwheat|mustard|oat|radish|turnip))s?\b"
)
TURF_PATTERN = re.compile(r"(lawn|turf|turf ?grass)s?")
GROUND_PATTERN = re.compile(
    r"(bare )?(back ?ground|bg|empty|ground|negative|none|soil|unlabell?ed|void)s?|(no|non|not) .+|"
    r"(non|without ?)weeds?|weed ?(free|less)"
)
NEGATED_TARGET_PATTERN = re.compile(r"(weed|plant|vegetation|label|object)s?")
DEBRIS_PATTERN = re.compile(r"((crop )?residue|rock|shadow|stone|straw|stubble)s?")


def _normalize_name(name: str) -> str:
    """Return the words of `name` in lower case, split at separators, digits and camel case."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).casefold()))


def is_ground(name: str) -> bool:
    """Return whether `name` denotes no plant of interest, as `soil` and `no_weed` do."""
    words = _normalize_name(name)
    return bool(GROUND_PATTERN.fullmatch(words) or TURF_PATTERN.fullmatch(words))


def _get_crop_species(name: str) -> str | None:
    words = _normalize_name(name)
    if GENERIC_CROP_PATTERN.fullmatch(words) or TURF_PATTERN.fullmatch(words):
        return words
    match = CROP_PATTERN.fullmatch(QUALIFIER_PATTERN.sub("", words).strip())
    return match[1] if match else None


def is_crop(name: str) -> bool:
    return _get_crop_species(name) is not None and not is_ground(name)


def is_weed(name: str, *, include_species: bool) -> bool:
    words = _normalize_name(name)
    if is_ground(name) or CONJUNCTION_PATTERN.search(words):
        return False
    return bool(WEED_PATTERN.search(words) or (include_species and WEED_SPECIES_PATTERN.search(words)))


def categorize_names(names: Sequence[str]) -> dict[str, Category]:
    """Return the category of each name that determines one; omit the other names."""
    crop_count = len(set(filter(None, map(_get_crop_species, names))))
    categories: dict[str, Category] = {}
    for name in names:
        words = _normalize_name(name)
        negated_name = words.partition(" ")[2] if words.startswith(("no ", "non ", "not ")) else ""
        if negated_name and not NEGATED_TARGET_PATTERN.fullmatch(negated_name):
            continue  # `not_maize` may be weeds or soil, and `non-weed plant` may be the crop
        if is_ground(name) or DEBRIS_PATTERN.fullmatch(words):
            categories[name] = "ground"
        elif is_weed(name, include_species=crop_count > 0):
            categories[name] = "weed"
        elif is_crop(name) and crop_count == 1:  # of two crops, one may be a volunteer
            categories[name] = "crop"
    return categories
