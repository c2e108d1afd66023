"""Small templates with the habits of published ones. What is scored equals the finished conversation's tokens."""

import json

import pytest
import tiny
from tokenizers import Tokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast

from lesion.core import LesionError
from lesion.core.data.pairs import tokenise_pair
from lesion.core.data.papers import arithmetic
from lesion.core.data.papers.typos import Question
from lesion.core.data.papers.words import DEFAULT_PROMPT
from lesion.core.loading import loading
from lesion.core.loading.tokenizers import tokens_of
from lesion.core.model.spec import ModelSpec

EMPTY = "<think>\n\n</think>\n\n"
MARKS = ["<t>", "</t>", "[INST]", "[/INST]", "<think>", "</think>", "[THINK]", "[/THINK]"]
OWN_SYSTEM = "messages[0].role == 'system'"


def template(first="", role="m.role", content="m.content", asking="<t>assistant\n"):
    turns = "{% for m in messages %}<t>{{ " + role + " }}\n{{ " + content + " }}</t>\n{% endfor %}"
    return first + turns + "{% if add_generation_prompt %}" + asking + "{% endif %}"


def default_system(text):
    return "{% if not " + OWN_SYSTEM + " %}<t>system\n" + text + "</t>\n{% endif %}"


def instructions(reply):
    """The system message goes into the user's last message, and is lost once a reply follows."""
    return (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {% if loop.last and " + OWN_SYSTEM + " %}"
        "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}{{ " + reply + " }}</t>{% endif %}{% endfor %}"
    )


WITHOUT_THOUGHT = "m.content.split('</think>')[-1]"
#: For each: the template, and the empty thought that its model writes and its finished conversation lacks.
TEMPLATES = {
    "Llama 3": (template("{{ bos_token }}{{ strftime_now('%Y') }}", content="m.content | trim"), ""),
    "Qwen 2.5": (template(default_system("You are helpful.")), ""),
    "Qwen 3": (
        template(
            content=f"({EMPTY!r} if m.role == 'assistant' else '') + {WITHOUT_THOUGHT}",
            asking="<t>assistant\n{% if enable_thinking is false %}" + EMPTY + "{% endif %}",
        ),
        "",
    ),
    "Gemma": (
        template(
            "{{ bos_token }}", "m.role | replace('assistant', 'model')", "m.content | trim", "<t>model\n"
        ),
        "",
    ),
    "Mistral v0.3": ("{{ bos_token }}" + instructions("' ' + m.content | trim"), ""),
    "Mistral Nemo": ("{{ bos_token }}" + instructions("m.content"), ""),
    "Phi 3": (template(asking="<t>assistant\n{% else %}{{ eos_token }}"), ""),
    "Granite 3.3": (
        template(default_system("{% if thinking %}Think within <think></think>.{% else %}Help.{% endif %}")),
        "",
    ),
    "OLMo 2": (template("{{ bos_token }}"), ""),
    "OLMo 3 Think": (template(asking="<t>assistant\n<think>"), "<think>\n</think>\n\n"),
    "R1 distilled": (template(content=WITHOUT_THOUGHT, asking="<t>assistant\n<think>\n"), EMPTY),
    "R1 distilled, first release": (template(content=WITHOUT_THOUGHT), EMPTY),
    "Phi-4-mini-reasoning": (template("<t>You are an AI math expert.</t>"), EMPTY),
    "Ministral 3 Reasoning": (template(default_system("Draft in [THINK]here[/THINK].")), "[THINK][/THINK]"),
    "gpt-oss": (
        "{% for m in messages %}<t>{{ m.role }}{{ '<|channel|>final<|message|>' if m.role == 'assistant' else ':' }}"
        "{{ m.content }}</t>{% endfor %}{% if add_generation_prompt %}<t>assistant{% endif %}",
        "",
    ),
}


@pytest.fixture(scope="module", params=["sentencepiece", "bytes"])
def tokenizer(request, tmp_path_factory):
    own = (
        tiny.byte_level() if request.param == "bytes" else tiny.llama_style(tmp_path_factory.mktemp("pieces"))
    )
    backend = Tokenizer.from_str(own.to_str())
    backend.add_special_tokens(MARKS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def view(tokenizer, source, name="model", **framing):
    tokenizer.chat_template = source
    return tokens_of(name, tokenizer).framed(chat=True, **framing)


def finished(tokenizer, name, system, message, reply):
    """The ids of the whole conversation, by transformers alone, with the model's empty thought."""
    source, thought = TEMPLATES[name]
    if system and name.startswith("Mistral"):  # as its makers' own library puts it
        system, message = None, f"{system}\n\n{message}"
    turns = [("system", system)] if system else []
    turns += [("user", message), ("assistant", "§" + reply)]
    text = tokenizer.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        chat_template=source.replace("strftime_now('%Y')", "2024"),
        tokenize=False,
    )
    return tuple(tokenizer.encode(text.replace("§", thought), add_special_tokens=False))


@pytest.mark.parametrize("prefill", ["", "It is"])
@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_scored_tokens_are_those_of_the_finished_conversation(tokenizer, name, system, prefill):
    tokens = view(tokenizer, TEMPLATES[name][0], system=system, prefill=prefill)

    def check(message, answer, prompt_ids, answer_ids):
        whole = finished(tokenizer, name, system, message, f"{prefill} {answer}".strip())
        assert whole[: len(prompt_ids + answer_ids)] == prompt_ids + answer_ids
        assert tokens.decode(answer_ids).strip() == answer
        assert tokens.text(whole[len(prompt_ids + answer_ids)]) == "</t>"

    for answer, wrong in (("word", ""), ("word", "sum"), (("word", "means"), "sum")):
        pair, spaced = tokenise_pair(tokens, 999, ("Say it", "Say that", answer, wrong), True)
        check("Say it", "word", pair.query.prompt, pair.query.answer)
        assert spaced == bool(prefill)
        assert pair.prompt[: len(plain := tokens.encode_prompt("Say it"))] == plain
    if not prefill:
        question = Question(tokens, DEFAULT_PROMPT, word := tiny.WORDS[0])
        check(DEFAULT_PROMPT.format(definition=word.definition), word.word, question.ids, question.answer)
        problem = arithmetic.Problem(
            arithmetic.Template("sum", "{A} + {B} ="), {"A": "3", "B": "4", "C": "7"}
        )
        check(problem.prompt, "7", problem.query(tokens).prompt, problem.query(tokens).answer)


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_a_model_that_thinks_may_think_and_its_thought_is_then_open(tokenizer, name):
    source, thought = TEMPLATES[name]
    if not (thought or name in ("Qwen 3", "Granite 3.3", "gpt-oss")):
        with pytest.raises(LesionError, match="whose template has thoughts"):
            view(tokenizer, source, thinking=True)
        return
    thinking = view(tokenizer, source, thinking=True).prompt("Hi")
    assert thinking != view(tokenizer, source).prompt("Hi")
    assert thinking.endswith(("assistant", "assistant\n", "<think>", "<think>\n"))


def test_a_system_message_that_would_silently_turn_thinking_off_is_refused(tokenizer):
    with pytest.raises(LesionError, match="only in its own system message"):
        view(tokenizer, TEMPLATES["Granite 3.3"][0], system="Be brief.", thinking=True)


@pytest.mark.parametrize("name", ["Qwen 3", "OLMo 3 Think", "R1 distilled", "Phi-4-mini-reasoning"])
def test_a_prefill_may_bring_its_own_thought(tokenizer, name):
    prefill = "<think>Add them.</think>It is"
    assert view(tokenizer, TEMPLATES[name][0], prefill=prefill).prompt("Hi").endswith(f"assistant\n{prefill}")


def test_the_name_decides_for_a_template_that_two_models_share(tokenizer):
    for name, thinks in (("lab/Small-Instruct", False), ("lab/Small-Thinking", True)):
        assert view(tokenizer, template(content=WITHOUT_THOUGHT), name).prompt("Hi").endswith(EMPTY) == thinks


def test_a_template_that_only_the_processor_has_is_read(tmp_path):
    tiny.save(tiny.random_net("mistral"), tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template()}))
    tokens = loading.describe(ModelSpec(str(tmp_path))).tokens
    assert tokens.framed(chat=True).prompt("Hi") == "<t>user\nHi</t>\n<t>assistant\n"


@pytest.mark.parametrize("mark", ["[INST]", "<|other|>"])
def test_mistrals_own_vocabulary_gets_the_pattern_that_it_was_trained_with(tmp_path, mark):
    """That pattern splits a word where its case changes. Only a vocabulary of Mistral's size is mended."""
    description = json.loads(tiny.byte_level().to_str())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {
        text: len(vocabulary) + n for n, text in enumerate(["aB", *map("x{}".format, range(100_000))])
    }
    description["model"]["merges"].append(["a", "B"])
    backend = Tokenizer.from_str(json.dumps(description))
    backend.add_special_tokens([mark])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    config = AutoConfig.for_model("mistral", num_hidden_layers=1).to_dict() | {
        "transformers_version": "4.50.0"
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = loading.describe(ModelSpec(str(tmp_path))).tokens
    assert list(map(tokens.text, tokens.encode("aB"))) == (["a", "B"] if mark == "[INST]" else ["aB"])
