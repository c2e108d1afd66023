"""A seeded random walk over every page, in a browser. `LESION_WALK=STEPS,SEED,SEED…` makes it longer."""

import os
import random
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from lesion.core.model.spelling import read_change
from lesion.core.model.units import parse_units
from lesion.core.runs.run import model_of
from lesion.core.tasks.ranking import top_units
from lesion.core.tasks.registry import from_record
from lesion.ui import navigation

pytestmark = pytest.mark.slow

STEPS, *SEEDS = map(int, os.environ.get("LESION_WALK", "6,0").split(","))
#: The keys of the URL that hold the ablations, and what is looked at.
ABLATIONS = {"off", "on", "ranking", "heads", "neurons", "unit", "chart", "action", "at"}
SEEN = ".st-key-heading h1, .label, .headline, .st-key-charts .finding"


class Walker:
    """Each action returns the keys of the query that it may change, or `None` if the page does not offer it."""

    def __init__(self, tab, runs, generator):
        self.tab, self.runs, self.random, self.active = tab, runs, generator, set()
        self.placed = {}  # each unit's positions before the action
        self.unvisited = set(navigation.PAGES) - {"app"}

    def toggle(self, name, at=None):
        """A click at another position than a unit's own adds that position, and so leaves the unit off."""
        (unit,) = parse_units(name)
        own = set(self.placed.get(unit, "all").split(","))
        stays = at and "all" not in own and own != {at}
        self.active = self.active if stays else self.active ^ {unit}

    def has(self, selector):
        return self.tab.page.locator(selector).count() > 0

    def follow_link(self):
        labels = [text.partition(" · ")[0].strip() for text in self.tab.links.all_inner_texts()]
        new = [label for label in labels if label.replace(" ", "_") in self.unvisited]
        label = self.random.choice(new or labels)
        self.unvisited.discard(label.replace(" ", "_"))
        self.tab.go(label)
        return set()

    def click_unit(self):
        marks = self.tab.page.locator(".st-key-charts [data-unit]")
        if not marks.count():
            return None
        mark = marks.nth(self.random.randrange(marks.count()))
        self.tab.reach(mark)
        # Dots can overlap, and the one on top is the one that is clicked.
        box = mark.bounding_box()
        point = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        found = self.tab.page.evaluate("([x, y]) => ({...document.elementFromPoint(x, y)?.dataset})", point)
        if "unit" not in found:
            return None
        self.tab.page.mouse.click(*point)
        self.toggle(found["unit"], found.get("at"))
        return ABLATIONS

    def name_unit(self):
        if not self.has('[aria-label="Toggle by name"]'):
            return None
        unit = self.random.choice(["0.1", "1.2", "2.3", "n1.7", "m1"])
        self.tab.type("Toggle by name", unit)
        self.toggle(unit)
        return ABLATIONS

    def slide(self):
        slider = self.tab.page.locator('[class*="st-key-top-heads"]').get_by_role("slider")
        count = sum(unit.kind == "head" for unit in self.active) + 1
        if not slider.count() or count > 12:
            return None
        slider.press("ArrowRight")
        self.tab.page.wait_for_url(lambda url: f"heads={count}" in url)
        ranked = top_units(self.runs[self.tab.query["ranking"]], "head", count)
        self.active = {unit for unit in self.active if unit.kind != "head"} | set(ranked)
        return ABLATIONS

    def scale(self):
        if not self.has('[aria-label="Scale them by"]'):
            return None
        factor = self.random.choice(["0.5", "1.5", "2"])
        self.tab.type("Scale them by", factor).has_query(
            lambda query: float(query.get("scale", 0)) == float(factor)
        )
        return {"scale", "action", "at"}

    def clear(self):
        if not self.active or not self.has(".st-key-clear") or self.has(".st-key-figure-edges"):
            return None
        self.tab.page.locator(".st-key-clear button").first.click()
        self.active = set()
        return ABLATIONS | {"scale", "only"}

    def hurry(self):
        """Move the slider, and clear it and name a unit while the panel is still measuring."""
        slider = self.tab.page.locator('[class*="st-key-top-heads"]').get_by_role("slider")
        if not slider.count():
            return None
        before = self.tab.query
        slider.press("ArrowLeft" if sum(unit.kind == "head" for unit in self.active) > 6 else "ArrowRight")
        self.tab.has_query(lambda query: query != before).page.locator(".st-key-clear button").first.click()
        self.tab.has_query(lambda query: not self.active_in(query))
        self.active = set()
        self.name_unit()
        return ABLATIONS | {"scale", "only"}

    def set_setting(self):
        """A seed that has no run, and then back again."""
        had = "seed" in self.tab.query
        self.tab.press("Settings").type("Seed", "0" if had else "7")
        self.tab.has_query(lambda query: ("seed" in query) != had).press("Settings")
        return {"seed"}

    def active_in(self, query):
        run = self.runs.get(query.get("ranking"))
        ranked = {
            u
            for kind in ("head", "neuron")
            for u in (top_units(run, kind, int(query.get(f"{kind}s", 0))) if run else ())
        }
        return (ranked - parse_units(query.get("on", ""))) | read_change(
            query.get("off", ""), ablation="zero", where="all"
        ).units


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("study", ["arithmetic", pytest.param("typos", marks=pytest.mark.thorough)])
def test_a_random_walk(app, stocked, study, seed):
    run, tab, fresh = stocked[study], app(), app()
    query = {"model": model_of(run).name, "task": study} | ({"data": run.id} if study == "typos" else {})
    preset, changed = from_record(run.record).differences()
    options = from_record(run.record).options()
    tab.open(
        "Find",
        **query,
        **{name: options[name].text(value) for name, value in changed.items()},
    )
    assert preset == "quick"
    tab.says(".label", "Your run")

    runs = {stocked[name].id: stocked[name] for name in ("arithmetic", "typos", "pairs")}
    walker, path = Walker(tab, runs, random.Random(seed)), []
    actions = [walker.follow_link, walker.click_unit] * 3
    actions += [walker.name_unit, walker.slide, walker.scale, walker.clear, walker.set_setting, walker.hurry]
    while len(path) < STEPS:
        before, action = tab.query, walker.random.choice(actions) if path else walker.hurry
        walker.placed = dict.fromkeys(walker.active, before.get("at")) | dict(
            read_change(before.get("off", ""), ablation="zero", where=before.get("at", "all")).placed
        )
        if (allowed := action()) is None:
            continue
        print(action.__name__, "on", tab.page.url)  # shown if a wait below fails
        after = tab.has_query(lambda query: walker.active_in(query) == walker.active).settle().query
        path.append(f"{action.__name__} → {tab.page.url}")
        assert {key for key in {*before, *after} if before.get(key) != after.get(key)} <= allowed, path
        assert walker.active_in(after) == walker.active, path
        inactive = "".join(f':not([data-unit="{unit}"])' for unit in walker.active)
        expect(tab.page.locator(f".st-key-charts [data-active]{inactive}"), str(path)).to_have_count(0)
        assert not tab.page.get_by_test_id("stAlertContentError").count(), path
        fresh.open(urlsplit(tab.page.url).path[1:], **after).has_query(after)
        fresh.reads(fresh.page.locator(SEEN), tab.page.locator(SEEN).all_text_contents())
        assert fresh.query == after, path
