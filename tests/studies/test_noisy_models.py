"""A model whose own arithmetic is noisy is studied, and a chat that an earlier rule scored is not served."""

import tiny

from lesion.core import load_model
from lesion.core.methods.circuits import check_edges
from lesion.core.model.answers import Pair
from lesion.core.runs.upgrade import CHAT_RULES, RULES, faults_of


def test_the_check_of_edges_allows_for_the_models_noise(tmp_path):
    model = load_model(tiny.save(tiny.noisy_net(bias=300), tmp_path))
    assert check_edges(model, [Pair((5, 9, 12, 7, 8), (5, 9, 13, 7, 8), (20,))])


def test_an_earlier_chat_of_a_model_that_begins_its_replies_with_a_space_is_faulted():
    def faults(name, **methods):
        return faults_of(
            {"settings": {"chat": True}, "model": {"name": name}, "methods": {"rules": RULES} | methods}
        )

    assert "without the space" in faults("mistralai/Mistral-7B-Instruct-v0.3")[0]
    assert not faults("mistralai/Mistral-7B-Instruct-v0.3", chat=CHAT_RULES)
    assert not faults("HuggingFaceTB/SmolLM2-135M-Instruct")
