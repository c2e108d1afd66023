"""AutoCircuit's integrated gradients on GPT-2: reads a job on stdin, and writes its time and scores on stdout.

It integrates along the edges' mask, where EAP-IG does along the embeddings. Both take five gradient passes.
"""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import torch
from auto_circuit.data import PromptDataLoader, PromptDataset
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.utils.graph_utils import patchable_model

from .clock import Clock, megabytes
from .scores import Job


def scored(job: Job) -> dict[str, Any]:
    cpu = torch.device("cpu")
    model = patchable_model(load_tl_model("gpt2", cpu), True, "last_seq", separate_qkv=True, device=cpu)
    prompts, others = (torch.tensor(job[name]) for name in ("prompts", "counterfactuals"))
    right, wrong = (list(torch.tensor(job[name])[:, None]) for name in ("answers", "wrong"))
    loader = PromptDataLoader(PromptDataset(prompts, others, right, wrong), None, 0, batch_size=job["batch"])
    clock = Clock()
    scores = mask_gradient_prune_scores(model, loader, None, "logit", "avg_diff", integrated_grad_samples=4)
    found: dict[str, Any] = clock.read() | {"process": megabytes("VmHWM")}
    by_edge = {edge.name: abs(float(edge.prune_score(scores))) for edge in model.edges}
    return found | {"best": sorted(by_edge, key=by_edge.__getitem__, reverse=True)[:3]}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = scored(json.load(sys.stdin))
    print(json.dumps(result))
