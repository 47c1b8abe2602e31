"""Language settings of MediaWiki that an export does not contain."""


def _expand_keys[T](table: dict[str, T]) -> dict[str, T]:
    return {language: value for languages, value in table.items() for language in languages.split()}


# Lowercase aliases of the file and category namespaces. An export lists only the primary names.
EMBEDDED_NAMESPACE_ALIASES = _expand_keys(
    {
        "ar": ("صورة",),
        "be be-tarask": ("выява",),
        "ca": ("imatge",),
        "de sv": ("bild",),
        "es": ("imagen", "cat"),
        "fa": ("تصویر",),
        "fi": ("kuva",),
        "it": ("immagine",),
        "ja": ("画像", "カテゴリ"),
        "ko": ("그림",),
        "nl": ("afbeelding",),
        "pl": ("grafika",),
        "pt": ("imagem", "arquivo", "ficheiro"),
        "ru": ("изображение", "к"),
        "sr": ("datoteka", "slika", "слика", "fotografija", "фотографија", "kategorija"),
        "tr": ("resim", "kat"),
        "uk": ("зображення", "изображение", "категория"),
        "vi": ("hình",),
        "zh yue wuu gan": ("图像", "圖像", "图片", "圖片", "文件", "档案", "檔案", "分类", "分類", "cat"),
    }
)

# The digit group separator and the decimal separator. Numbers in other languages are left as they are written.
NUMBER_SEPARATORS = _expand_keys(
    {
        "en ja ko zh he th": (",", "."),
        "ca da de el hr id nl ro sl sr tr vi": (".", ","),
        "be bg cs eo es et fi fr hu it lt lv nb nn no pl pt ru sk sv uk": (" ", ","),
    }
)

DOTTED_I_LANGUAGES = frozenset({"az", "kaa", "tr"})  # the capital of "i" is "İ"

# Languages in which `-{…}-` is conversion markup, each with its variants in order of preference.
VARIANTS = {
    "zh": ("zh-hans", "zh-cn", "zh-sg", "zh-my", "zh"),
    "sr": ("sr-ec", "sr-cyrl", "sr"),
    **dict.fromkeys(("ban", "crh", "gan", "iu", "kk", "ku", "mni", "sh", "shi", "tg", "tly", "uz", "wuu", "zgh"), ()),
}
