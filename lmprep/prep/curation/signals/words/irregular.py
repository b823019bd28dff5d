"""English spellings that the general rules would split wrongly, in a table for compiled code."""

import functools
from collections.abc import Iterator
from itertools import accumulate, product
from string import ascii_lowercase

import numpy as np

from lmprep.prep.compiling import inlined, unsigned, wide

LONGEST = 14  # characters in an entry
WORD, UNIT = 1 << 32, 2 << 32  # where a hash starts, which keeps the two kinds of entry apart

_FACTOR = 0x9E3779B97F4A7C15
_SLOT_BITS = 14
_ENDS = 0xFFFF  # an entry's low bits, of which bit n says that a word ends after n characters

_ASKING = "who what when where why how there"
_CONTRACTIONS = {  # endings: the words that take them
    "'ll 'd 'll|'ve 'd|'ve": f"i you he she it we they that this these those {_ASKING}",
    "'ve": f"i you we they these those could might must should would not {_ASKING}",
    "'re": f"you we they these those {_ASKING}",
    "'s": f"he she it that this let {_ASKING}",
    "'m": "i",
    "n't": "ai are ca could dare did do does had has have is may might must need ought sha "
    "should was were wo would",
}
_WORDS_ALREADY = "hell shell ill well shed were whore its lets"  # so no contractions without "'"
_FUSED = "can|not gon|na got|ta y'|all c'm|on"
_CLIPPED = "'s 'S 'd 'll 're 'em 'bout 'cause doin' goin' havin' lovin' nothin' somethin' ol' ''"
_ABBREVIATIONS = """
    Mr Mrs Ms Messrs Dr Prof Jr St Mt Adm Gen Gov Rep Rev Sen Ph.D Bros Co co Corp Inc Ltd
    e.g E.g E.G i.e I.e I.E vs a.m p.m Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec
    Ala Ariz Ark Calif Colo Conn D.C Del Fla Ga Id Ill Ind Kan Ky La Mass Md Mich Minn Miss Mo
    Mont N.C N.D N.H N.J N.M N.Y Neb Nev Okla Ore Pa S.C Tenn Va Wash Wis
"""
_FACES = r"""
    :) :)) :( :(( :() :] :} :> :/ :| :* :0 :1 :3 :o :O :p :P :x :X :D ;) ;D 8) =) =( =[ =] =/ =| =3
    =D (: (; (= ): [: [= ]= <3 :-) :-( :-/ :-D :-P ;-) (-: ^_^ -_- ._. \")
"""
_OTHERS = r"and/or w/o C++ \n \t <space>"
_UNITS = """
    % + K M G T kb mb gb tb KB MB GB TB nm µm mm cm dm m km mm² cm² m² km² mm³ cm³ m³ km³
    ha in ft yd µg mg g kg t oz lb m/s km/h kmh mph Pa hPa mbar
"""


def _contractions() -> Iterator[str]:
    for endings, stems in _CONTRACTIONS.items():
        for stem, ending in product(stems.split(), endings.split()):
            yield f"{stem}|{ending}"
            bare = ending.replace("'", "")
            if stem + bare not in _WORDS_ALREADY.split():
                yield f"{stem}|{bare}"


def _spellings() -> Iterator[list[str]]:
    """Each as the words that it splits into."""
    for entry in [*_contractions(), *_FUSED.split(), *_CLIPPED.split()]:
        for cased, apostrophe in product((entry, entry[0].upper() + entry[1:]), "'’"):
            yield cased.replace("'", apostrophe).split("|")
    yield from ([f"{short}."] for short in [*_ABBREVIATIONS.split(), *ascii_lowercase])
    yield from ([whole] for whole in [*_FACES.split(), *_OTHERS.split()])


@functools.cache
def irregular_table() -> np.ndarray:
    """An open hash table, which `word_ends` reads."""
    table = [0] * (1 << _SLOT_BITS)
    entries = [(WORD, words) for words in _spellings()] + [(UNIT, [u]) for u in _UNITS.split()]
    for value, words in entries:
        for character in "".join(words):
            value = (value + ord(character)) * _FACTOR % 2**64
        slot = value >> 64 - _SLOT_BITS
        while table[slot]:
            slot = (slot + 1) % len(table)
        table[slot] = value & ~_ENDS | sum(1 << end for end in accumulate(map(len, words)))
    return np.array(table, np.uint64).view(np.int64)


@inlined
def hashed(value: int, point: int) -> int:
    """The hash `value` with one more character. Its high bits are the best."""
    return wide((unsigned(value) + unsigned(point)) * unsigned(_FACTOR))


@inlined
def word_ends(table: np.ndarray, value: int) -> int:
    """For the spelling with this hash, a bit at the end of each word; 0 if it is regular."""
    slot = value >> 64 - _SLOT_BITS
    while True:
        entry = table[unsigned(slot & (1 << _SLOT_BITS) - 1)]
        if entry == 0 or (entry ^ value) & ~_ENDS == 0:
            return entry & _ENDS
        slot += 1
