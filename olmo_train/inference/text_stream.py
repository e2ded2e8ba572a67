"""Turns generated tokens into text as they come."""

from olmo_train.data.tokenizer import Tokenizer


class TextStream:
    """Decodes tokens as they come, and holds back any whose text a later token could change."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._context = prompt  # Some decoders drop the space that a text begins with.
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """Return the text that this token completes, which may be none."""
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
        """Return the text of the tokens that are held back."""
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._held)
        if text.startswith(before):
            return text[len(before) :]
        return self._tokenizer.decode(self._held)
