"""How the texts of a direction reach the model, and how they are split."""

import pytest
import tiny

from lesion.core import load_model
from lesion.core.requests.execute import runner_for
from lesion.core.runs.store import Store
from lesion.core.seeds import digest
from lesion.core.stages.progress import Progress
from lesion.core.stages.study import Study
from lesion.core.tasks.direction.reading import read
from lesion.core.tasks.direction.texts import SAMPLES, THIRDS
from lesion.core.tasks.registry import TASKS


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return load_model(tiny.save(tiny.random_net("llama"), tmp_path_factory.mktemp("chat"), chat=True))


@pytest.fixture
def studied(chatty, fixtures):
    def study(name, second=None, **given):
        given |= {"name": "x", "second": second and fixtures / "texts" / second}
        settings, _ = read(fixtures / "texts" / name, "quick", given)
        return Study(TASKS["direction"], settings, lambda _: runner_for(chatty, Store()), Progress())

    return study


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["two-columns.jsonl", "a-or-b.json"])
def test_the_two_texts_of_a_row_are_in_one_third(studied, name, seed):
    table = SAMPLES.compute(studied(name, seed=seed))["samples"]
    things = (table["message"] + table["prompt"]).str.extract(r"The (\w+) was")[0]
    assert table.groupby(things)["third"].agg(["size", "nunique"]).to_numpy().tolist() == [[2, 1]] * 10
    assert table["third"].value_counts().to_dict() == {"find": 8, "test": 6, "choose": 6}


def test_texts_that_stand_alone_are_dealt_to_the_thirds_in_turn(studied):
    study = studied("list-glad.json", "list-glum.json")
    expected = [
        (text, THIRDS[place % 3])
        for texts in (study.settings.first, study.settings.second)
        for place, text in enumerate(sorted(texts, key=lambda text: digest(0, text)))
    ]
    assert [(sample.facts["prompt"], sample.facts["third"]) for sample in study.samples] == expected


@pytest.mark.parametrize("chat", [False, True])
def test_an_answer_follows_its_question_and_in_a_chat_is_the_reply(studied, chat):
    study = studied("a-or-b.json", chat=chat)
    for sample in study.samples:
        query, answer = (
            sample.inputs["prompt"],
            sample.facts["prompt"] if chat else f" {sample.facts['prompt']}",
        )
        assert study.tokens.decode(query.answer) == answer
        assert query.prompt == study.tokens.encode_prompt(sample.facts["message"])
        assert sample.ids("whole") == query.prompt + query.answer


def test_a_chat_is_suggested_unless_the_texts_are_typed_in_its_template(studied, chatty, tmp_path):
    for side in ("glad", "glum"):
        lines = [
            chatty.info.tokens.framed(chat=True).prompt(f"{side} {n}").replace("\n", "\\n") for n in range(6)
        ]
        (tmp_path / f"{side}.txt").write_text("\n".join(lines))
    typed, plain = studied(tmp_path / "glad.txt", tmp_path / "glum.txt"), studied("two-lists.json")
    for study in (typed, plain):
        SAMPLES.compute(study)
    assert ["chat template" in " ".join(study.notes) for study in (typed, plain)] == [False, True]
    assert "The direction points from" in " ".join(plain.notes)
