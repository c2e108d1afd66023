"""Compensation and damage."""

from lesion.ui import frame
from lesion.ui.panels import live

with frame.study("Roles", "head", "neuron") as results:
    if results.finding("roles"):
        live.role_buttons(results)
        results.figures("role_groups", "role_tests", "roles")
