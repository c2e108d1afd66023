// Carries clicks on charts to the server, outlines the active units, and asks for news while work is unfinished.
// It also has the charts that are in sight drawn first.
//
// A click is numbered, and sent until the server says that it has handled that number. So it is never lost
// to a rerun or to a change of page, and never counts twice.

const CHART = '[class*="st-key-chart-"]'
const DEFERRED = `${CHART}:not([data-shown])`
const LINK = '[data-testid="stPageLink-NavLink"]'
const PATIENCE = 3000

// Vega keeps each mark's item on its element. Those that show a pointer can be clicked.
const datumOf = (element) => (element.__data__?.cursor === "pointer" && element.__data__.datum) || {}

function paint(tab) {
  // Each active unit's positions, with the clicks that the server has yet to handle.
  const active = new Map(Object.entries(tab.active))
  for (const { unit, part, position } of tab.clicks) {
    if (!unit || part) continue
    const own = active.get(unit) ?? []
    const at = String(position ?? "all")
    if (own.length && (at === "all" || own.includes("all"))) active.set(unit, [])
    else active.set(unit, own.includes(at) ? own.filter((name) => name !== at) : [...own, at])
  }
  for (const mark of document.querySelectorAll(`${CHART} .role-mark > path`)) {
    const { unit, part, at } = datumOf(mark)
    if (unit && !part) {
      if (mark.dataset.unit !== unit) mark.dataset.unit = unit // even the same value would restyle the mark
      if (at && mark.dataset.at !== String(at)) mark.dataset.at = at
      const own = active.get(unit) ?? []
      mark.toggleAttribute("data-active", own.some((name) => !at || name === "all" || name === String(at)))
    }
  }
}

// Vega names a colour bar's gradient by the page's whole address, which no longer finds it once the query has changed.
function mendGradients() {
  for (const bar of document.querySelectorAll(`${CHART} path[fill^="url(http"]`)) {
    bar.setAttribute("fill", bar.getAttribute("fill").replace(/\(.*#/, "(#"))
  }
}

// The stylesheet hides a chart until it is shown here, and Streamlit draws none that is hidden.
function watchCharts(tab) {
  for (const chart of document.querySelectorAll(DEFERRED)) tab.sight.observe(chart)
}

function cameIntoSight(entries, observer) {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    target.toggleAttribute("data-shown", true)
    observer.unobserve(target)
  }
}

// Once the page is whole, the other charts follow one at a time, so that a click can come between two.
function showNextChart(tab) {
  const next = document.querySelector(DEFERRED)
  if (!next || !tab.redraw) return
  const shown = [...document.querySelectorAll(`${CHART}[data-shown]`)]
  if (shown.some((chart) => chart.offsetWidth && !chart.querySelector(".marks"))) return
  next.toggleAttribute("data-shown", true)
  tab.sight.unobserve(next)
}

// Details that close above the clicked chart must not move it, until the user does something else.
function holdStill(tab) {
  if (!tab.held?.chart.isConnected) return
  const moved = tab.held.chart.getBoundingClientRect().top - tab.held.top
  if (Math.abs(moved) >= 1) document.querySelector('[data-testid="stMain"]').scrollTop += moved
}

// A request that follows a link's would name the old page, and so undo it. None goes until a page is drawn.
function leave(tab) {
  tab.leaving = { page: tab.page, until: Date.now() + 3 * PATIENCE }
}

function clicked(tab, event) {
  if (event.target.closest?.(LINK)) leave(tab)
  const chart = event.target.closest?.(CHART)
  const { unit, part, at } = datumOf(event.target)
  if (!chart || !(unit || part)) return
  const name = chart.className.match(/st-key-chart-(\S+)/)[1]
  tab.clicks.push({ number: ++tab.count, chart: name, unit: unit ?? null, part: part ?? null, position: at ?? null })
  tab.held = { chart, top: chart.getBoundingClientRect().top }
  paint(tab)
  ask(tab, "redraw")
}

// One request at a time, unless its answer is overdue. A poll waits at the server for news, so a redraw may cut in.
function ask(tab, role) {
  const send = tab[role]
  const polls = role === "poll"
  if (!send || Date.now() < Math.max(tab.quietUntil, polls ? tab.pollingUntil : 0, tab.leaving?.until ?? 0)) return
  Object.assign(tab, { askedAt: Date.now(), cold: false })
  if (polls) tab.pollingUntil = tab.askedAt + 1000 * tab.longestPoll + PATIENCE
  else tab.quietUntil = tab.askedAt + PATIENCE
  send({ clicks: [...tab.clicks], asked: ++tab.asked })
}

// Drawing takes processor time from the work that it shows, so news comes more rarely as the user's wait grows.
function due(tab) {
  return Date.now() - tab.askedAt >= Math.min((tab.askedAt - tab.since) / 4, 1000)
}

function tick(tab) {
  showNextChart(tab)
  if (!tab.waiting) tab.since = Date.now()
  if (tab.clicks.length || tab.stale) ask(tab, "redraw")
  else if ((tab.waiting && due(tab)) || tab.cold) ask(tab, "poll")
  document.body.toggleAttribute("data-busy", Boolean(tab.clicks.length || tab.waiting || !tab.redraw))
}

function listen() {
  const tab = { clicks: [], count: 0, asked: 0, active: {}, askedAt: 0, since: 0 }
  Object.assign(tab, { quietUntil: 0, pollingUntil: 0 })
  tab.sight = new IntersectionObserver(cameIntoSight)
  watchCharts(tab)
  const acted = () => Object.assign(tab, { held: null, since: Date.now() })
  document.addEventListener("click", (event) => clicked(tab, event), true)
  window.addEventListener("popstate", () => leave(tab))
  for (const name of ["wheel", "keydown", "pointerdown", "touchmove"]) {
    document.addEventListener(name, acted, { capture: true, passive: true })
  }
  new MutationObserver(() => {
    watchCharts(tab)
    holdStill(tab)
    tab.frame ??= requestAnimationFrame(() => {
      tab.frame = null
      paint(tab)
      mendGradients()
      showNextChart(tab)
    })
  }).observe(document.body, { childList: true, subtree: true })
  setInterval(() => tick(tab), 150)
  return tab
}

// Mounted twice: ahead of the charts, to listen and to poll, and last, to tell what was drawn.
export default function ({ data, setStateValue }) {
  const tab = (window.lesion ??= listen())
  const role = data.role
  const send = (tab[role] = (news) => setStateValue("news", news))
  if (data.answered >= tab.asked) tab.quietUntil = tab.pollingUntil = 0
  if (role === "poll") {
    Object.assign(tab, { stale: data.stale, longestPoll: data.longest })
    if (data.stale) setTimeout(() => tick(tab))
  } else {
    tab.clicks = tab.clicks.filter((click) => click.number > data.handled)
    tab.count = Math.max(tab.count, data.handled)
    Object.assign(tab, { active: data.active, waiting: data.waiting, page: data.page, stale: false, pollingUntil: 0 })
    if (tab.leaving?.page !== data.page) tab.leaving = null
    tab.cold = data.cold // the server gets ready for a click once it is asked anything
    paint(tab)
  }
  return () => {
    if (tab[role] === send) tab[role] = null
  }
}
