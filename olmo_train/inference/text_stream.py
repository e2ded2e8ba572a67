"""Turns generated tokens into text as they come."""

from olmo_train.data.tokenizer import Tokenizer


class TextStream:
    """Holds tokens back until no later token can change their text, so the pieces add up to the decoded whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._context = prompt  # Some decoders drop the space that a text begins with.
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be none."""
        self._held.append(token)
        # A run of byte tokens is decoded as one: a stray byte turns all of the run into U+FFFD.
        if self._tokenizer.spells_a_byte(token):
            return ""

        text = self.rest()
        if not text or text.endswith("\ufffd"):  # The next token may have the rest of a character.
            return ""
        self._context = self._held
        self._held = []
        return text

    def rest(self) -> str:
        """Returns the text of the tokens that are held back."""
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._held)
        return text[len(before) :] if text.startswith(before) else self._tokenizer.decode(self._held)
