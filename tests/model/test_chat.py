"""How a text becomes a prompt: chat templates, system messages and BOS."""

import pytest
import tiny

from lesion.core import LesionError, load_model
from lesion.core.model.chat import ChatTemplate
from lesion.core.model.tokens import Tokens


def tokens_of(**options):
    tokenizer = tiny.chat_tokenizer(**options)
    return Tokens(tokenizer.backend_tokenizer, ChatTemplate(tokenizer))


def test_a_chat_is_the_template_with_a_fixed_date_and_one_bos(tmp_path):
    plain = load_model(tiny.save(tiny.random_net("llama"), tmp_path, chat=True)).tokens
    chat = plain.framed(chat=True, system="Be brief.")
    expected = "<|endoftext|>26 Jul 2024\nsystem: Be brief.<|end|>user: dog<|end|>assistant:\n"
    assert chat.prompt("dog ") == chat.decode(chat.encode_prompt("dog")) == expected
    assert chat.framed() is plain
    assert plain.encode_prompt("dog") == plain.encode("dog") == (0, *plain.framed(bos=False).encode("dog"))
    assert sorted(map(plain.text, plain.endings)) == ["<|endoftext|>", "<|end|>"]
    assert chat.fingerprint == plain.fingerprint


def test_a_chat_has_the_tokens_that_transformers_gives_even_where_that_is_no_bos():
    template = "\n" + tiny.CHAT.partition("\n")[2]
    message = [{"role": "user", "content": "dog"}]
    theirs = tiny.chat_tokenizer(template).apply_chat_template(message, add_generation_prompt=True)
    ours = tokens_of(template=template).framed(chat=True).encode_prompt("dog")
    assert list(ours) == theirs["input_ids"]
    assert 0 not in ours


@pytest.mark.parametrize(
    ("opening", "added_by_default"),
    [("{{ bos_token }}", True), ("{{ bos_token }}", False), ("<|endoftext|>", True)],
)
def test_without_bos_a_chat_loses_that_token_alone(opening, added_by_default):
    tokens = tokens_of(template=tiny.CHAT.replace("{{ bos_token }}", opening), bos=added_by_default)
    with_bos, without = (tokens.framed(chat=True, bos=bos) for bos in (True, False))
    ids, ends = with_bos.encode_with_ends(with_bos.prompt("dog"))
    assert ids[0] == 0
    assert without.encode_with_ends(without.prompt("dog")) == (ids[1:], ends[1:])


def test_without_bos_no_tokenizer_has_an_opening(tokens):
    assert tokens.framed(bos=False).encode("a dog") == tokens.encode("a dog")[len(tokens.opening) :]


@pytest.mark.parametrize(
    ("template", "choices", "sentence"),
    [
        (None, {"chat": True}, "no chat template. Leave out --chat"),
        (tiny.CHAT, {"system": "Hi"}, "Add --chat"),
        (
            "{{ raise_exception('No system role') }}",
            {"chat": True, "system": "Hi"},
            "No system role.*--system",
        ),
        ("{{ messages[-1].content }}", {"chat": True, "system": "Hi"}, "drops system messages"),
        ("{% if %}", {"chat": True}, "template failed.*Leave out --chat"),
    ],
)
def test_choices_that_cannot_be_met_get_their_remedy(template, choices, sentence):
    tokens = tokens_of(template=template) if template else Tokens(tiny.byte_level())
    with pytest.raises(LesionError, match=sentence):
        tokens.framed(**choices)
