"""Control vectors of repeng and llama.cpp, against hooks on the layers' outputs, which is how both add them."""

import json
from contextlib import ExitStack

import gguf
import numpy as np
import pandas as pd
import pytest
import torch
from reference import Reference
from steering import FIRST, SECOND, found

from lesion.core import LesionError, ask, find_direction, generate, load_model, run_arithmetic
from lesion.core.cli.parser import main
from lesion.core.experiments.samples import read_targets
from lesion.core.model.control_vectors import from_gguf
from lesion.core.runs import imported
from lesion.core.runs.store import Store
from lesion.core.tasks.direction.layers import LAYERS

PROMPT = "The sum of 3 and 4 is"


def written(path, tensors):
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_array("unused", [1, 2])
    for name, values in tensors.items():
        writer.add_tensor(name if isinstance(name, str) else f"direction.{name}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def drawn(layers, width=32):
    return {layer: np.random.default_rng(layer).normal(0, 0.3, width).astype(np.float32) for layer in layers}


def hooked(reference, ids, vectors, strength):
    def adding(vector):
        shift = strength * torch.tensor(vector)
        return lambda _, args, out: (out[0] + shift, *out[1:]) if isinstance(out, tuple) else out + shift

    with ExitStack() as stack:
        for layer, vector in vectors.items():
            stack.enter_context(reference.layers[layer].register_forward_hook(adding(vector)))
        return reference.run(ids)[0].log_softmax(-1)


@pytest.mark.parametrize(
    ("family", "layers", "chosen"),
    [("llama", (2, 1), ""), ("gpt2", (0, 2), ""), ("gemma2", (2,), ""), ("llama", (0, 1, 2), "@1-2")],
)
def test_each_vector_is_added_to_its_layers_output_at_every_token(
    folder_of, tmp_path, family, layers, chosen
):
    model, reference = load_model(folder_of(family)), Reference(folder_of(family))
    vectors = drawn(layers, model.shape.hidden)
    add = {f"{written(tmp_path / 'my, happy one.gguf', vectors)}{chosen}": -1.5}
    vectors = {layer: vectors[layer] for layer in ((1, 2) if chosen else layers)}
    ids, table = model.tokens.encode(PROMPT), ask(PROMPT, model, add=add)
    expected = hooked(reference, ids, vectors, -1.5)[-1].exp()
    np.testing.assert_allclose(table["probability"], expected[table["id"].tolist()], rtol=1e-3)
    reply = ()
    for _ in range(3):
        reply += (int(hooked(reference, ids + reply, vectors, -1.5)[-1].argmax()),)
    assert generate(PROMPT, model, tokens=3, add=f"{next(iter(add))}=-1.5")["text"][1] == model.tokens.decode(
        reply
    )


@pytest.mark.parametrize("layers", [(1, 2), (2,)])
def test_a_task_tests_one_against_the_same_numbers_with_other_signs(trained, tmp_path, layers):
    model, reference = load_model(trained), Reference(trained)
    vectors = drawn(layers, model.shape.hidden)
    run = run_arithmetic(model, samples=4, stages=["set"], add={written(tmp_path / "v.gguf", vectors): 2})
    (direction,) = imported.every(Store())
    assert len({vector.tobytes() for vector in direction.vectors}) == 20
    assert (np.abs(direction.vectors) == np.abs(direction.vectors[0])).all()
    query, rows = read_targets(run["targets"])[0].inputs["prompt"], run["set_samples"]
    controls = [{layer - 1: row for layer, row in direction.by_layer(draw).items()} for draw in range(1, 20)]
    places = range(len(query.prompt) - 1, len(query.ids))
    expected = [
        hooked(reference, query.ids, some, 2)[places, query.answer].sum() for some in (vectors, *controls)
    ]
    np.testing.assert_allclose(
        rows.query("sample == 0 and choice != 'none' and input == 'prompt'")["logprob"], expected, atol=1e-3
    )


def test_lesions_own_export_comes_back_as_the_same_change_and_is_tested_on_texts(
    llama, folder_of, tmp_path, capsys
):
    run, *_ = found(llama)
    (path := tmp_path / "direction.gguf").write_bytes(LAYERS.files["direction.gguf"](run))
    pd.testing.assert_frame_equal(ask(PROMPT, llama, add={path: 2}), ask(PROMPT, llama, add="d:sums=2"))

    def asked(*flags):
        capsys.readouterr()
        assert main(["ask", PROMPT, "--json", "--model", folder_of("llama"), *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert main(["sets", "save", "file", "--add", f"{path}=2", "--model", folder_of("llama")]) == 0
    assert (
        asked("--add", f"{path}=2")
        == asked("--set", "file")
        == asked("--add", f"{path}=2", "--add", "d:sums=0")
    )
    by_file, by_name = (
        find_direction(FIRST, SECOND, llama, add={key: 2}, side_text="a b c") for key in (path, "d:sums")
    )
    assert "direction" not in by_file and by_file["steering_tests"]["n"][0] == 18
    assert "At strength −2, " in by_file.findings["steering"]
    pd.testing.assert_frame_equal(
        *(tested["steering"].query("choice == 'top'") for tested in (by_file, by_name))
    )


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        (drawn([1], 48), "are 48 wide, and this model's residual stream is 32 wide"),
        (drawn([1, 3]), "a vector for layer 3, and this model's last layer is 2"),
        (drawn([1]) | drawn([2], 16), "different widths"),
        ({"token_embd.weight": np.ones(64, np.float32)}, "so it is no control vector"),
        ({1: np.ones((2, 64), np.float32)}, "not one row"),
        ({1: np.full(64, np.nan, np.float32)}, "NaN"),
        ({1: np.zeros(64, np.float32)}, "no vector that is not zero"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_reason_and_not_kept(llama, tmp_path, tensors, reason):
    with pytest.raises(LesionError, match=f"v.gguf cannot be used. .*{reason}"):
        ask(PROMPT, llama, add={written(tmp_path / "v.gguf", tensors): 1})
    assert not list(Store().root.glob("vectors/*"))


def test_what_cannot_be_done_with_one_is_refused(llama, tmp_path):
    name = f"d:{imported.keep(Store(), 'v.gguf', written(tmp_path / 'v.gguf', drawn([1, 2])).read_bytes(), None).name}"
    (tmp_path / "text.gguf").write_text("not a vector")
    for given, reason in (
        ({"zero": name}, "can only be added"),
        ({"add": f"{written(tmp_path / 'one.gguf', drawn([1]))}=mean"}, "came from a file"),
        ({"add": f"{tmp_path}/v.gguf"}, "one strength"),
        ({"add": f"{tmp_path}/v.gguf@7-9=1"}, "Its layers are 1 to 2"),
        ({"add": f"{tmp_path}/none.gguf=1"}, "Could not read"),
        ({"add": f"{tmp_path}/text.gguf=1"}, "not a GGUF file"),
    ):
        with pytest.raises(LesionError, match=reason):
            ask(PROMPT, llama, **given)
    with pytest.raises(LesionError, match="are 8 wide"):
        run_arithmetic(llama, add={written(tmp_path / "thin.gguf", drawn([1], 8)): 1})


def test_a_cut_file_is_refused_and_no_damaged_byte_gives_another_error(tmp_path):
    data = written(tmp_path / "v.gguf", drawn([1, 2], 8)).read_bytes()
    for end in range(4, len(data), 7):
        with pytest.raises(LesionError, match="damaged"):
            from_gguf(data[:end])
    for place in range(len(data)):
        try:
            read = from_gguf(data[:place] + b"\xf1" + data[place + 1 :])
        except LesionError:
            continue
        assert all(np.isfinite(row).all() for row in read.by_layer.values())
