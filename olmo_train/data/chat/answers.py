"""Finds the text that counts in the loss, which is what the model must generate.

It runs from the end of each generation prompt through the token that ends the turn. Many templates
render an answer differently once more messages follow: they drop its reasoning, or end it with
another token. Such an answer gets an example of its own, in which it is the last message.
"""

import os.path
from typing import NamedTuple

from olmo_train.data.chat.conversation import REASONING_FIELDS, BadChatError, Chat, Message
from olmo_train.data.chat.template import BLANK, ChatTemplate

Span = tuple[int, int]  # of characters
THINK = "<think>"
END_THINK = "</think>"
# Marks the end of the message before an answer. No template escapes digits.
_QUESTION_END = "5820461937"
_ANY_END = "\ue006"  # Stands for any token that ends a turn.
_MAX_ANSWERS_APART = 1000
_MAX_CHARS_APART = 1 << 28
_BLANK_ANSWER = {"role": "assistant", "content": BLANK}


class RenderedExample(NamedTuple):
    text: str
    answers: list[Span]  # in order


class _Answer(NamedTuple):
    """A rendered conversation whose last message is one answer, and where that answer lies."""

    text: str
    start: int
    end_token: Span


def _shared_start(*texts: str) -> str:
    """Return the longest text that all of these begin with."""
    return os.path.commonprefix(texts)  # noqa: RUF071


def _require_affordable(n_answers: int, n_chars: int) -> None:
    if n_answers > _MAX_ANSWERS_APART or n_answers * n_chars > _MAX_CHARS_APART:
        raise BadChatError(
            f"each of its {n_answers:,} answers must be spelled apart, with up to {n_chars:,} characters; the limits "
            f"are {_MAX_ANSWERS_APART:,} answers and {_MAX_CHARS_APART:,} characters in all"
        )


def _split_thought(message: Message) -> tuple[str, str]:
    """Return an answer's reasoning, from its field or from its content, and the other content."""
    reasoning = "".join(str(message[field]) for field in REASONING_FIELDS if field in message)
    thought, has_thought, content = (message["content"] or "").rpartition(END_THINK)
    if has_thought:
        reasoning += thought.lstrip().removeprefix(THINK).lstrip()
    return reasoning, content


class AnswerFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def examples(self, chat: Chat) -> list[RenderedExample]:
        """Return one example with all the answers to learn, or several if the template rewrites some."""
        whole = RenderedExample(self._template.render(chat), [])
        examples = [whole]
        for turn in reversed(chat.learnt):
            answer = self._answer(chat, turn, whole.text)
            for example in (whole, examples[-1]):
                if span := self._find(answer, example.text, chat, turn):
                    example.answers.insert(0, span)
                    break
            else:
                examples.append(RenderedExample(answer.text, [(answer.start, answer.end_token[1])]))

            # Rendering each turn separately takes quadratic time, which most conversations can
            # avoid.
            if turn == chat.learnt[-1] and whole.answers:
                earlier = self._plain_answers(chat, whole.text)
                if earlier:
                    return [RenderedExample(whole.text, earlier + whole.answers)]
            _require_affordable(len(chat.learnt), len(whole.text))
        return [example for example in reversed(examples) if example.answers]

    def _answer(self, chat: Chat, turn: int, whole: str) -> _Answer:
        """Render the conversation up to and including `turn`. `whole` is the text of all of it."""
        render = self._template.render
        is_last = turn == len(chat.messages) - 1
        text = whole if is_last else render(chat.with_messages(chat.messages[: turn + 1]))

        if turn == 0:  # Nothing prompts a greeting.
            start = len(_shared_start(text, render(chat.with_messages([_BLANK_ANSWER]))))
        else:
            prompt = render(chat.with_messages(chat.messages[:turn]), add_generation_prompt=True)
            start = len(prompt)
            if not text.startswith(prompt):
                text, start = self._joined_to_prompt(chat, turn, prompt, text)

        ends = list(self._template.turn_end.finditer(text, start))
        if not ends:
            raise BadChatError(f"the chat template does not end its message {turn + 1} with an end-of-turn token")
        return _Answer(text, start, ends[-1].span())

    def _normalize_ends(self, text: str) -> str:
        """Replace every end-of-turn token with the same placeholder, so that texts can be compared."""
        return self._template.turn_end.sub(_ANY_END, text)

    def _after_question(self, chat: Chat, turn: int, answer: Message | None) -> str:
        """Return what follows the message before `turn`: `answer`, or else the generation prompt.

        The token that ends that message becomes a placeholder, since some templates end the last
        message with a different one.
        """
        *earlier, question = chat.messages[:turn]
        messages = [*earlier, question | {"content": (question["content"] or "") + _QUESTION_END}]
        if answer is not None:
            messages.append(answer)
        with_marker = chat.with_messages(messages)
        text = self._template.render(with_marker, add_generation_prompt=answer is None)

        _, is_rendered, tail = text.rpartition(_QUESTION_END)
        if not is_rendered:
            raise BadChatError(
                f"the chat template leaves out the 'content' of its message {turn}, whose role is {question['role']!r}"
            )

        end = self._template.turn_end.match(tail)
        return _ANY_END + tail[end.end() :] if end else tail

    def _joined_to_prompt(self, chat: Chat, turn: int, prompt: str, text: str) -> tuple[str, int]:
        """Return a text and its answer's start, for a `text` that does not begin with `prompt`."""
        message = chat.messages[turn]
        opening = self._after_question(chat, turn, None)
        reply = self._after_question(chat, turn, message)

        answer = reply[len(opening) :]
        if reply.startswith(opening) and text.endswith(answer):
            # They differ before the answer. Mistral's template has the system prompt only where
            # it asks for an answer.
            start = len(text) - len(answer)
            loses_text = len(self._normalize_ends(text[:start])) < len(self._normalize_ends(prompt))
            return (prompt + answer, len(prompt)) if loses_text else (text, start)

        # The prompt says more than the template puts before an answer. Most often, it opens a
        # thought.
        header = _shared_start(opening, reply, self._after_question(chat, turn, _BLANK_ANSWER))
        if any(end.end() > len(header) for end in self._template.turn_end.finditer(opening)):
            raise BadChatError(f"the chat template's generation prompt does not lead to its message {turn + 1}")

        thought, content = _split_thought(message)
        if not opening.rstrip().endswith(THINK):
            if thought.strip():
                raise BadChatError(
                    f"its message {turn + 1} has reasoning, but the chat template's generation prompt leaves no room "
                    "for any; turn thinking on in its 'chat_template_kwargs', or with --chat-template-kwargs"
                )
            return prompt + reply[len(header) :], len(prompt)

        bare = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        if message["content"]:
            bare["content"] = content
        rest = self._after_question(chat, turn, bare)[len(header) :]
        return prompt + thought + END_THINK + rest.split(END_THINK, 1)[-1], len(prompt)

    def _find(self, answer: _Answer, text: str, chat: Chat, turn: int) -> Span | None:
        """Find the answer in a longer `text`, between its prompt and an end-of-turn token."""
        if not text.startswith(answer.text[: answer.start]):
            return None

        body = answer.text[answer.start : answer.end_token[0]]
        if turn and not text.startswith(body, answer.start):
            # Qwen3's template opens only the last answer with an empty thought, which is optional.
            opening = self._after_question(chat, turn, None)
            before_answer = self._after_question(chat, turn, _BLANK_ANSWER).partition(BLANK)[0]
            body = body.removeprefix(before_answer.removeprefix(opening))

        end = self._template.turn_end.match(text, answer.start + len(body))
        return (answer.start, end.end()) if end and text.startswith(body, answer.start) else None

    def _plain_answers(self, chat: Chat, text: str) -> list[Span] | None:
        """Find all answers but the last in one rendering, if the template keeps them verbatim."""
        turns = chat.learnt[:-1]
        if not turns or turns[0] == 0:
            return None
        if any(chat.messages[turn].keys() != {"role", "content"} for turn in turns):
            return None

        messages = list(chat.messages)
        for turn in turns:
            messages[turn] = _BLANK_ANSWER
        between = self._template.render(chat.with_messages(messages)).split(BLANK)
        if len(between) != len(turns) + 1 or not text.startswith(between[0]):
            return None

        opening = self._normalize_ends(self._after_question(chat, turns[0], None))
        if not opening:
            return None

        spans = []
        start = len(between[0])
        for turn, before, after in zip(turns, between, between[1:], strict=False):
            content = chat.messages[turn]["content"]
            forms = (
                content,
                content.lstrip("\n"),
                content.lstrip(),
                content.rstrip(),
                content.strip(),
            )
            answer = next((form for form in forms if text.startswith(form + after, start)), None)
            end = self._template.turn_end.search(after)
            if answer is None or not end or after[: end.start()].strip():
                return None

            # Between the prompt and the answer there may be white space, which the model generates
            # too.
            _, is_prompted, space = self._normalize_ends(before).rpartition(opening)
            if not is_prompted or space.strip():
                return None
            spans.append((start - len(space), start + len(answer) + end.end()))
            start += len(answer) + len(after)
        return spans if start == len(text) else None
