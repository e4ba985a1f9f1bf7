"""Escaping of any text for pdflatex, which then needs no package and no specific font encoding."""

import itertools
import unicodedata

_SYMBOL_COMMANDS = {
    "±": "pm", "×": "times", "·": "cdot", "≤": "leq", "≥": "geq", "≈": "approx",
    "∞": "infty", "√": "surd", "→": "to", "←": "gets", "∈": "in", "‖": "Vert", "⊥": "perp",
    "ℓ": "ell", "∑": "Sigma", "∗": "ast", "★": "star", "†": "dagger", "∼": "sim", "÷": "div",
}  # fmt: skip
_LETTER_COMMANDS = {
    "ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L",
}  # fmt: skip
_REPLACEMENTS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*`'"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}'}
    | {"-": "-{}", "–": "--{}", "—": "---{}", "−": "$-$", "⁄": "/", "°": r"$^\circ$"}
    | {"‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}", "ı": r"\i{}", "′": "$'$"}
    | {letter: rf"\{name}{{}}" for letter, name in _LETTER_COMMANDS.items()}
    | {symbol: rf"$\{name}$" for symbol, name in _SYMBOL_COMMANDS.items()}
    | dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))
)
_TEXT_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_MATH_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030c\u0342\u0338",
        ["grave", "acute", "hat", "tilde", "bar", "breve", "dot", "ddot", "check", "tilde", "not"],
        strict=True,
    )
)
_MATH_RELATIONS = {"=": "$=$", r"\textless{}": "$<$", r"\textgreater{}": "$>$"}


def escape_latex(text: str) -> str:
    """Return `text` as LaTeX. An unsupported character becomes its code point, such as [U+4E2D]."""
    tokens: list[str] = []
    for character in unicodedata.normalize("NFD", text):
        previous_token = tokens[-1] if tokens else ""
        math_token = _MATH_RELATIONS.get(previous_token, previous_token)
        if character in _MATH_ACCENTS and math_token.startswith("$"):
            accented_token = rf"$\{_MATH_ACCENTS[character]}{{{math_token[1:-1]}}}$"
            tokens[-1] = accented_token.replace(r"\not{=}", r"\neq")
        elif character in _TEXT_ACCENTS and previous_token.isalpha():
            tokens[-1] = rf"\{_TEXT_ACCENTS[character]}{{{previous_token}}}"
        elif character not in _TEXT_ACCENTS:
            tokens.append(_escape_character(character))
    return _join_tokens(tokens)


def _join_tokens(tokens: list[str]) -> str:
    """Concatenate `tokens`, with {} between two dollar signs, since $$ starts display math."""
    return "".join(
        token + "{}" if token.endswith("$") and next_token.startswith("$") else token
        for token, next_token in itertools.pairwise([*tokens, ""])
    )


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    if "Α" <= character <= "Ω" or "α" <= character <= "ω":
        unicode_name = unicodedata.name(character, "SIGMA")
        letter_name = unicode_name.split()[-1].lower().replace("lamda", "lambda")
        return rf"$\{letter_name.title() if character.isupper() else letter_name}$"
    decomposed = unicodedata.normalize("NFKD", character)
    if decomposed != character and "U+" not in escape_latex(decomposed):
        tag = unicodedata.decomposition(character).split()[0]
        command = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}.get(tag, "")
        return f"{command}{{{escape_latex(decomposed)}}}"
    return f"{{[}}U+{ord(character):04X}]"
