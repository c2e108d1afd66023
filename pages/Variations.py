"""More typos, other kinds of typo, and typos that did damage."""

from lesion.ui import frame

with frame.study("Variations", "head", "neuron") as results:
    if results.finding("curve"):
        results.figure("curve")
    if results.finding("many", "Do many typos use the same units?"):
        results.figures("many_heads", "many_layers", "many_distribution", "many_summary")
    if results.finding("kinds", "Do other kinds of typo use the same neurons?"):
        results.figures("kind_overlap", "kind_accuracy")
    if results.finding("damage", "What is different when the typo does damage?"):
        results.figure("damage")
