"""How a text becomes a prompt: chat templates, system messages and BOS."""

import pytest
import tiny

from lesion.core import LesionError, ask, load_model, run_pairs
from lesion.core.model.chat import ChatTemplate
from lesion.core.model.tokens import Tokens


def tokens_of(**options):
    tokenizer = tiny.chat_tokenizer(**options)
    return Tokens(tokenizer.backend_tokenizer, ChatTemplate(tokenizer), bos=tokenizer.bos_token_id)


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
        (None, {"chat": True}, "no chat template. Turn off ‹chat›"),
        (tiny.CHAT, {"system": "Hi"}, "Turn on ‹chat›"),
        (tiny.CHAT, {"prefill": "It is"}, "prefill.*Turn on ‹chat›"),
        (
            "{{ raise_exception('No system role') }}",
            {"chat": True, "system": "Hi"},
            "No system role.*‹system›",
        ),
        ("{{ messages[-1].content }}", {"chat": True, "system": "Hi"}, "drops system messages"),
        ("{% if %}", {"chat": True}, "template failed.*Turn off ‹chat›"),
    ],
)
def test_choices_that_cannot_be_met_get_their_remedy(template, choices, sentence):
    tokens = tokens_of(template=template) if template else Tokens(tiny.byte_level())
    with pytest.raises(LesionError, match=sentence):
        tokens.framed(**choices)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("usual", [False, True])
def test_bos_is_as_usual_or_forced_or_left_out_and_the_view_says_which(chat, usual):
    template = tiny.CHAT if usual else tiny.CHAT.replace("{{ bos_token }}", "")
    tokens = tokens_of(template=template, bos=usual)
    for bos, expected in ((None, usual), (True, True), (False, False)):
        view = tokens.framed(chat=chat, bos=bos)
        ids = view.encode_prompt("dog")
        assert (ids[0] == 0, ids.count(0), view.has_bos) == (expected, expected, expected)


def test_a_bos_that_the_tokenizer_lacks_cannot_be_added():
    tokens = Tokens(tiny.byte_level(), endings=[0], bos=None)
    assert not tokens.has_bos
    with pytest.raises(LesionError, match=r"no BOS token to add. Leave out ‹bos›"):
        tokens.framed(bos=True)


def test_a_prefill_is_the_reply_that_transformers_continues():
    template = tiny.CHAT.partition("\n")[2]
    earlier = (("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"))
    turns = (*earlier, ("user", "dog"), ("assistant", "It is"))
    theirs = tiny.chat_tokenizer(template).apply_chat_template(
        [{"role": role, "content": content} for role, content in turns], continue_final_message=True
    )
    chat = tokens_of(template=template).framed(chat=True, prefill="It is")
    assert list(chat.within(earlier, "").encode_prompt("dog")) == theirs["input_ids"]
    assert chat.prompt("dog") == "user: dog<|end|>assistant: It is"
    assert chat.within((), "Well, ").prompt("dog") == "user: dog<|end|>assistant: Well, "
    with pytest.raises(LesionError, match="system message of its own; leave out ‹system›"):
        chat.framed(chat=True, system="Add.").within(earlier, "")


@pytest.mark.parametrize(
    "template",
    [
        tiny.CHAT,
        "{% for m in messages %}"
        "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.role | upper }}: {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT:{% endif %}",
    ],
)
def test_text_that_is_in_the_template_already_is_not_wrapped_again(template):
    plain = tokens_of(template=template)
    chat = plain.framed(chat=True)
    wrapped = chat.prompt("dog")
    with pytest.raises(LesionError, match=r"template already.*Turn off ‹chat›"):
        chat.prompt(wrapped)
    assert plain.prompt(wrapped) == wrapped
    assert "What does <|end|> mean to a USER: or a user:?" in chat.prompt(
        "What does <|end|> mean to a USER: or a user:?"
    )


def test_an_absurdly_long_text_never_reaches_the_tokenizer():
    tokens = tokens_of()
    for read in (tokens.encode, tokens.encode_prompt, tokens.framed(chat=True).prompt):
        with pytest.raises(LesionError, match=r"30,000,000 characters.*Shorten it"):
            read("a " * 15_000_000)


_TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
_TURNS += "{% if add_generation_prompt %}assistant"
THINKERS = {
    "a switch": (
        "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}",
        "assistant<think></think>",
        "assistant",
    ),
    "an open thought": ("<think>", "assistant<think>\n</think>\n\n", "assistant<think>"),
    "channels": ("{# <|channel|>final<|message|> #}", "assistant<|channel|>final<|message|>", "assistant"),
}


@pytest.mark.parametrize("kind", THINKERS)
def test_an_answer_follows_an_empty_thought_unless_the_reply_may_think(kind):
    written, answering, thinking = THINKERS[kind]
    model = load_model(tiny.random_net("llama"), tiny.chat_tokenizer(_TURNS + written + "{% endif %}"))
    for given, ending in (({}, answering), ({"thinking": True}, thinking)):
        text = f"user: Hi<|end|>{ending}"
        assert model.tokens.framed(chat=True, **given).prompt("Hi") == text
        assert ask("Hi", model, chat=True, **given).equals(ask(text, model, bos=False))
    rows = [{"prompt": "3 plus 4", "counterfactual": "3 plus 5", "answer": "7"}]
    run = run_pairs(rows, model, chat=True, stages=[])
    assert model.tokens.decode(tuple(run["targets"]["prompt_ids"][0])).endswith(answering)
    assert "thought would begin" in str(run_pairs(rows, model, chat=True, thinking=True, stages=[]))
    for given in ({"chat": False}, {"chat": True, "prefill": "It is"}):
        with pytest.raises(LesionError, match="‹thinking›"):
            ask("Hi", model, thinking=True, **given)
