"""The stages for any task whose samples are pairs of a prompt and a counterfactual."""
