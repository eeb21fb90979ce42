"""The writing system of a code point, by ICU's number for it. RE2 has Unicode's tables."""

import functools

from savedmodel.ops.common import INT32, for_each
from savedmodel.ops.op import Kernel, row
from savedmodel.ops.text.patterns import compile_re2

# In the order of their numbers. A dash is a script that no character belongs to.
_SCRIPTS = """
Common Inherited Arabic Armenian Bengali Bopomofo Cherokee Coptic Cyrillic Deseret Devanagari Ethiopic
Georgian Gothic Greek Gujarati Gurmukhi Han Hangul Hebrew Hiragana Kannada Katakana Khmer Lao Latin
Malayalam Mongolian Myanmar Ogham Old_Italic Oriya Runic Sinhala Syriac Tamil Telugu Thaana Thai Tibetan
Canadian_Aboriginal Yi Tagalog Hanunoo Buhid Tagbanwa Braille Cypriot Limbu Linear_B Osmanya Shavian Tai_Le
Ugaritic - Buginese Glagolitic Kharoshthi Syloti_Nagri New_Tai_Lue Tifinagh Old_Persian Balinese Batak -
Brahmi Cham - - - - Egyptian_Hieroglyphs - - - Pahawh_Hmong Old_Hungarian - Javanese Kayah_Li - - Lepcha
Linear_A Mandaic - Meroitic_Hieroglyphs Nko Old_Turkic Old_Permic Phags_Pa Phoenician Miao - - - - - - Vai -
Cuneiform - - Carian - Tai_Tham Lycian Lydian Ol_Chiki Rejang Saurashtra SignWriting Sundanese -
Meetei_Mayek Imperial_Aramaic Avestan Chakma - Kaithi Manichaean Inscriptional_Pahlavi Psalter_Pahlavi -
Inscriptional_Parthian Samaritan Tai_Viet - - Bamum Lisu - Old_South_Arabian Bassa_Vah Duployan Elbasan
Grantha - - Mende_Kikakui Meroitic_Cursive Old_North_Arabian Nabataean Palmyrene Khudawadi Warang_Citi - -
Mro Nushu Sharada Sora_Sompeng Takri Tangut - Anatolian_Hieroglyphs Khojki Tirhuta Caucasian_Albanian
Mahajani Ahom Hatran Modi Multani Pau_Cin_Hau Siddham Adlam Bhaiksuki Marchen Newa Osage - - - Masaram_Gondi
Soyombo Zanabazar_Square Dogra Gunjala_Gondi Makasar Medefaidrin Hanifi_Rohingya Sogdian Old_Sogdian Elymaic
Nyiakeng_Puachue_Hmong Nandinagari Wancho Chorasmian Dives_Akuru Khitan_Small_Script Yezidi Cypro_Minoan
Old_Uyghur Tangsa Toto Vithkuqi Kawi Nag_Mundari
"""
_INVALID, _UNKNOWN = -1, 103


def _script() -> Kernel:
    numbers = {name: number for number, name in enumerate(_SCRIPTS.split()) if name != "-"}
    pattern = compile_re2("|".join(rf"(\p{{{name}}})" for name in numbers).encode())
    by_group = [_UNKNOWN, *numbers.values()]

    @functools.lru_cache(maxsize=1 << 16)
    def script_of(point: int) -> int:
        if not 0 <= point <= 0x10FFFF:
            return _INVALID
        found = pattern.match(chr(point).encode(errors="ignore"))
        return int(by_group[found.lastindex]) if found else _UNKNOWN

    return for_each(script_of, INT32)


OPS = {"UnicodeScript": row(_script, ignores="")}
