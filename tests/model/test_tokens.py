import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, processors

from lesion.core import LesionError
from lesion.core.data.spacing import spaced
from lesion.core.model.answers import cut
from lesion.core.model.tokens import Tokens
from lesion.core.model.units import Unit, format_units, parse_units


def spelt(tokens, ids):
    return b"".join(map(tokens.piece, ids)).decode()


def test_bos_comes_once_where_the_tokenizer_adds_it_and_eos_never():
    plain, with_bos = Tokens(tiny.byte_level()), Tokens(tiny.byte_level(bos=True))
    assert with_bos.encode("dog") == with_bos.encode("<|endoftext|>dog") == (0, *plain.encode("dog"))
    assert with_bos.labels(with_bos.encode("dog"))[0] == "<|endoftext|>"
    closing = Tokenizer.from_str(tiny.byte_level().to_str())
    closing.post_processor = processors.TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    assert Tokens(closing).encode("dog") == plain.encode("dog")


@given(st.text("ab Gößé雪🦉\n.7", min_size=1).map(lambda text: "x" + text))
def test_pieces_spell_the_text(tokens, text):
    assert spelt(tokens, tokens.encode(text)[len(tokens.opening) :]).removeprefix(" ") == text


def test_labels_show_spaces_and_partial_characters():
    tokens = Tokens(tiny.byte_level())
    assert "".join(tokens.labels(tokens.encode("Größe 雪山\n"))) == "Größe␣雪山↵"
    owl = tokens.encode("🦉")
    assert tokens.labels(owl) == ["🦉(1/4)", "🦉(2/4)", "🦉(3/4)", "🦉(4/4)"]
    assert tokens.labels(owl[:2]) == [tokens.label(token) for token in owl[:2]] == ["\\xf0", "\\x9f"]


def test_a_piece_that_straddles_characters_shows_both():
    vocabulary = {"Ġé": 0, "Ľªå": 1, "±±": 2}  # the bytes of " 雪山", cut inside both characters
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.ByteLevel()
    assert Tokens(backend).labels((0, 1, 2)) == ["␣雪(1/2)", "雪(2/2)山(1/2)", "山(2/2)"]


def test_a_space_belongs_to_the_answer_wherever_it_was_typed(tokens):
    assert cut(tokens, "a farm ", "animal") == cut(tokens, "a farm", " animal")
    assert spelt(tokens, cut(tokens, "a farm ", "animal")[1]) == " animal"


def test_blank_and_shared_leading_tokens_join_the_prompt():
    tokens = Tokens(tiny.byte_level())
    prompt, answer, wrong = cut(tokens, "It is", " 42")
    assert (spelt(tokens, prompt), spelt(tokens, answer), wrong) == ("It is ", "42", None)
    prompt, answer, wrong = cut(tokens, "It is", " 42", " 48")
    assert (spelt(tokens, prompt), spelt(tokens, answer), tokens.text(wrong)) == ("It is 4", "2", "8")
    with pytest.raises(LesionError, match="no token tells"):
        cut(tokens, "It is", " 4", " 48")


def test_only_a_letter_digit_or_hyphen_continues_a_word():
    tokens = Tokens(tiny.byte_level())
    continues = {
        text: tokens.continues_word(tokens.encode(text)[0])
        for text in ("s", "7", "-", " s", '"', "<|endoftext|>")
    }
    assert [text for text, does in continues.items() if does] == ["s", "7", "-"]


@pytest.mark.parametrize(
    ("prompt", "answer", "space"),
    [
        ("It is", "Paris", True),
        ("3 + 4 =", "7", True),
        ("3 - 4 =", "-1", True),
        ('He said "no"', "and", True),
        ("the dogs'", "bowl", True),
        ("It is", '"Paris"', True),
        ("It is ", "Paris", False),
        ("It is", " Paris", False),
        ("the year 173", "6", False),
        ('The word is "', "dog", False),
        ("print(", "x", False),
        ("Hello", ",", False),
        ("法国的首都是", "巴黎", False),
    ],
)
def test_a_missing_space_is_supplied_only_where_text_has_one(prompt, answer, space):
    assert spaced(prompt, answer) == " " * space + answer


def test_units_are_written_and_read_back(llama):
    units = {Unit("head", 24, 10), Unit("head", 24, 1), Unit("neuron", 3, 700), Unit("mlp", 2)}
    assert parse_units(format_units(units)) == units
    with pytest.raises(LesionError, match=r"Write 24\.2"):
        parse_units("24")
    with pytest.raises(LesionError, match=r"no 1\.8.*heads 0 to 7"):
        llama.shape.require(parse_units("1.7,1.8"))
