"""On every page, at three widths, no text lies on other text and no chart runs under the panel."""

import pytest

from lesion.ui import navigation

pytestmark = pytest.mark.slow

WIDTHS = (1024, 1280, 1440)
#: Lists what is wrong with the page. A line of text is compared with those of other elements, as far as it is shown.
FAULTS = """() => {
  const faults = [], lines = [], main = document.querySelector('[data-testid="stMain"]')
  const panel = document.querySelector('.st-key-live')?.getBoundingClientRect()
  for (const chart of main.querySelectorAll('.st-key-charts svg.marks')) {
    if (chart.getBoundingClientRect().right > (panel?.left ?? innerWidth) + 1)
      faults.push(`a chart runs on too far: ${chart.textContent.slice(-60)}`)
  }
  const walker = document.createTreeWalker(main, NodeFilter.SHOW_TEXT)
  while (walker.nextNode()) {
    const node = walker.currentNode, owner = node.parentElement
    if (!node.data.trim() || !owner.checkVisibility({opacityProperty: true, visibilityProperty: true})) continue
    if (owner.closest('.st-key-dock, [data-testid="stDataFrame"], style, [aria-hidden="true"]:not(svg *)')) continue
    const range = document.createRange()
    range.selectNode(node)
    for (let {left, right, top, bottom} of range.getClientRects()) {
      const margin = Math.min(bottom - top, right - left) / 4  // a line's box is larger than its letters
      for (let box = owner; box !== main; box = box.parentElement) {
        if (getComputedStyle(box).overflow === 'visible') continue
        const shown = box.getBoundingClientRect()
        ;[left, right] = [Math.max(left, shown.left), Math.min(right, shown.right)]
        ;[top, bottom] = [Math.max(top, shown.top), Math.min(bottom, shown.bottom)]
      }
      lines.push({node, left: left + margin, right: right - margin, top: top + margin, bottom: bottom - margin})
    }
  }
  lines.forEach((one, place) => lines.slice(0, place).forEach((other) => {
    if (one.node !== other.node && Math.min(one.right, other.right) > Math.max(one.left, other.left)
        && Math.min(one.bottom, other.bottom) > Math.max(one.top, other.top))
      faults.push(`“${one.node.data.slice(0, 40)}” lies on “${other.node.data.slice(0, 40)}”`)
  }))
  return faults
}"""


def faults_at_each_width(tab):
    found = []
    for width in WIDTHS:
        tab.page.set_viewport_size({"width": width, "height": 800})
        found += [f"{tab.page.url} at {width}: {fault}" for fault in tab.settle().page.evaluate(FAULTS)]
    return found


def test_every_page_with_a_unit_off_and_its_details_open(app, stocked):
    tab = app().open("Find", run=stocked["arithmetic"].id, show="attention").click("1.2")
    found = faults_at_each_width(tab)
    for page in navigation.PAGES.values():
        if page.name not in ("app", "Find"):
            found += faults_at_each_width(tab.go(page.label))
    found += faults_at_each_width(tab.open("Find", run=stocked["typos"].id).click("1.2"))
    assert not found + faults_at_each_width(tab.open())
    tab.page.add_style_tag(content="h1 { margin-bottom: -3rem !important }")
    assert "lies on" in tab.page.evaluate(FAULTS)[0]
